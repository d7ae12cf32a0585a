"""Prints how far one Adam update is from the exact one, in each compact format."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import adam_jax
from benchmarks import recipes

SETTINGS = {
    "Defaults": {},
    "b2 = 0.95": {"b2": 0.95},
    "b2 = 0.9999": {"b2": 0.9999},
    "b2 = 0.99999": {"b2": 0.99999},
    "b1 = 0.99": {"b1": 0.99},
    "b1 = 0.999": {"b1": 0.999},
    "After a gradient spike of 1e4": {"spike": 1e4},
    "Neighbours whose gradients differ by up to 1e4": {"spread": 1e4},
    "Adamax": {"name": "adamax"},
}
# Each peer at its best. Small blocks are more accurate than rollfast's default of 2,048, and which
# of its roundings is better depends on the setting.
PEERS = {
    "flashoptim-jax": ("flashoptim_jax", {"group_size": 32}),
    "rollfast, nearest": ("rollfast", {"block_size": 32, "stochastic_rounding": False}),
    "rollfast, stochastic": ("rollfast", {"block_size": 32, "stochastic_rounding": True}),
}


def installed_peers() -> list[str]:
    return [label for label, (peer, _) in PEERS.items() if peer in recipes.installed_peers()]


def last_updates(init, step, gradient, steps: int):
    """Each step starts from weights of zero, so that what it returns is the update."""

    def body(state, t):
        g = gradient(t)
        return step(jnp.zeros_like(g), state, g)[::-1]

    state = jax.lax.fori_loop(0, steps - 10, lambda t, s: body(s, t)[0], init(gradient(0)))
    return np.float64(jax.lax.scan(body, state, jnp.arange(steps - 10, steps))[1])


def errors(name="adam", spike=1.0, spread=1.0, **betas) -> dict[str, float | None]:
    """On noisy gradients with no mean, for long enough that v settles. A spike comes halfway."""
    steps = int(np.clip(3 / (1 - betas.get("b2", 0.999)), 3000, 100_000))
    scales = np.float32(0.01 / spread ** np.random.default_rng(0).random(4096))

    def gradient(t):
        noise = jax.random.normal(jax.random.fold_in(jax.random.key(0), t), scales.shape, "f")
        return noise * scales * jnp.where(t == steps // 2, spike, 1.0)

    with jax.enable_x64():
        tx = getattr(optax, name)(1.0, **betas)
        exact = last_updates(
            tx.init, recipes.step_of(tx), lambda t: jnp.float64(gradient(t)), steps
        )

    def error(init, step):
        actual = last_updates(init, step, gradient, steps)
        return np.linalg.norm(actual - exact) / np.linalg.norm(exact)

    found = {}
    for state_format in ("16bit", "8bit"):
        tx = getattr(adam_jax, name)(1.0, state_format=state_format, **betas)
        found[state_format] = error(tx.init, recipes.step_of(tx))
    for label in installed_peers():
        peer, options = PEERS[label]
        found[label] = (
            error(*recipes.peer(peer, 1.0, 0.0, **options, **betas)) if name == "adam" else None
        )
    return found


def main() -> None:
    print("| Setting |", " | ".join(["16bit", "8bit", *installed_peers()]), "|")
    for label, setting in SETTINGS.items():
        cells = ["" if e is None else f"{e:.1%}" for e in errors(**setting).values()]
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
