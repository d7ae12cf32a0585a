"""Prints how far one Adam update is from the exact one, in each compact format."""

import argparse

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


def last_updates(init, step, grads):
    """Each step starts from weights of zero, so that what it returns is the update."""

    def body(state, g):
        update, state = step(jnp.zeros_like(g), state, g)
        return state, update

    return np.float64(jax.lax.scan(body, init(grads[0]), grads)[1][-10:])


def errors(steps: int, name="adam", spike=1.0, spread=1.0, **betas) -> dict[str, float | None]:
    """On noisy gradients with no mean. A spike comes halfway."""
    random = np.random.default_rng(0)
    grads = random.normal(size=(steps, 4096)) * 0.01 / spread ** random.random(4096)
    grads[steps // 2] *= spike
    with jax.enable_x64():
        tx = getattr(optax, name)(1.0, **betas)
        exact = last_updates(tx.init, recipes.step_of(tx), grads)

    def error(init, step):
        actual = last_updates(init, step, np.float32(grads))
        return np.linalg.norm(actual - exact) / np.linalg.norm(exact)

    found = {}
    for state_format in ("16bit", "8bit"):
        try:
            tx = getattr(adam_jax, name)(1.0, state_format=state_format, **betas)
            found[state_format] = error(tx.init, recipes.step_of(tx))
        except ValueError:
            found[state_format] = None
    for peer in recipes.installed_peers():
        found[peer] = error(*recipes.peer(peer, 1.0, 0.0, **betas)) if name == "adam" else None
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    steps = parser.parse_args().steps
    print("| Setting |", " | ".join(["16bit", "8bit", *recipes.installed_peers()]), "|")
    for label, setting in SETTINGS.items():
        cells = ["" if e is None else f"{e:.1%}" for e in errors(steps, **setting).values()]
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
