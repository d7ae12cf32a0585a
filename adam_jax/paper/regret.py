"""Section 4: average regret on online convex problems, and a problem on which Adam fails."""

import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

import adam_jax
from adam_jax.hyperparameters import Number
from adam_jax.paper.figures import Line, Panel
from adam_jax.paper.search import Curve, as_curve, best_line
from adam_jax.paper.training import Carry, MakeOptimizer

# Each is a loss of one coordinate x in [−1, 1] given a random target z, and the x that is
# best in hindsight for a series of targets.
PROBLEMS: dict[str, tuple[Callable[..., np.ndarray], Callable[..., np.ndarray]]] = {
    "linear": (lambda x, z: x * z, lambda z: -np.sign(z.sum(0))),
    "absolute": (lambda x, z: abs(x - z), lambda z: np.median(z, 0).clip(-1, 1)),
    "quadratic": (lambda x, z: (x - z) ** 2, lambda z: z.mean(0).clip(-1, 1)),
}
_COORDINATES = 100
_FAMILY: dict[str, MakeOptimizer] = {
    "Adam": adam_jax.adam,
    "Adamax": adam_jax.adamax,
    "AMSGrad": functools.partial(adam_jax.amsgrad, raw_max=True),
}


def inverse_root(rate: Number) -> optax.Schedule:
    return lambda count: rate / jnp.sqrt(count + 1.0)


def _as_in_theorem(optimizer: MakeOptimizer) -> MakeOptimizer:
    fading_b1 = optax.exponential_decay(0.9, 1, 1 - 1e-6)
    return lambda rate: optax.inject_hyperparams(optimizer)(inverse_root(rate), b1=fading_b1)


@functools.partial(jax.jit, static_argnums=(0, 1))
def play(
    loss: Callable[..., jax.Array], optimizer: MakeOptimizer, rate: Number, targets: jax.Array
) -> jax.Array:
    """The points that projected online descent plays, from x = 1."""

    def step(carry: Carry, target: jax.Array) -> tuple[Carry, jax.Array]:
        x, state = carry
        update, state = optimizer(rate).update(
            jax.grad(lambda x: loss(x, target).sum())(x), state, x
        )
        return (jnp.clip(x + update, -1, 1), state), x

    start = jnp.ones(targets.shape[1:])
    return jax.lax.scan(step, (start, optimizer(rate).init(start)), targets)[1]


def _regret_panel(name: str, targets: np.ndarray, grid: int) -> Panel:
    loss, best_point = PROBLEMS[name]
    horizons = np.unique(np.geomspace(10, len(targets), 25).round().astype(int))
    least = np.array([loss(best_point(targets[:t]), targets[:t]).sum() for t in horizons])

    def run(optimizer: MakeOptimizer, rates: Sequence[float]) -> list[Curve]:
        played = (np.asarray(play(loss, optimizer, rate, targets)) for rate in rates)
        totals = (loss(points, targets).sum(1).cumsum()[horizons - 1] for points in played)
        return [as_curve((total - least) / horizons / _COORDINATES) for total in totals]

    optimizers = {label: _as_in_theorem(make) for label, make in _FAMILY.items()}
    optimizers["AdaGrad"] = optax.adagrad
    lines: dict[str, Line] = {}
    late = horizons >= len(targets) / 100
    for label, optimizer in tqdm(optimizers.items(), f"regret, {name} loss", leave=False):
        line = lines[label] = best_line(functools.partial(run, optimizer), 0.316, grid)
        regrets = np.array(line["values"], float)
        line["slope"] = float(np.polyfit(np.log(horizons[late]), np.log(regrets[late]), 1)[0])
    bound = 2 * regrets[0] * np.sqrt(horizons[0] / horizons)
    lines["∝ 1/√T"] = {"values": as_curve(bound), "slope": -0.5}
    axes = {"title": f"Online {name} loss", "xlabel": "steps T", "ylabel": "R(T)/T per coordinate"}
    return Panel(x=horizons.tolist(), lines=lines, axes={**axes, "xscale": "log", "yscale": "log"})


def _counterexample_panel(steps: int = 30_000, spike: float = 3.0) -> Panel:
    """Reddi, Kale and Kumar's: the loss is spike·x on every third step, and −x on the rest."""
    slopes = np.where(np.arange(steps) % 3 == 0, spike, -1.0)
    shown = np.linspace(0, steps - 3, 100).astype(int) // 3 * 3
    lines: dict[str, Line] = {}
    for label, make in _FAMILY.items():
        optimizer = functools.partial(_forgetful, make, 1 / (1 + spike**2))
        points = np.asarray(play(PROBLEMS["linear"][0], optimizer, 0.5, slopes))
        lines[label] = {"values": as_curve(points[shown]), "learning_rate": 0.5}
    axes = {"title": "The counterexample: the best x is −1", "xlabel": "step", "ylabel": "x"}
    return Panel(x=(shown + 1).tolist(), lines=lines, axes=axes)


def _forgetful(make: MakeOptimizer, b2: float, rate: Number) -> optax.GradientTransformation:
    return make(inverse_root(rate), b1=0.0, b2=b2)


def panels(steps: int, grid: int, seed: int) -> Iterator[Panel]:
    # Means of every size, so that at each horizon some coordinates are still hard to call.
    means = np.geomspace(1e-3, 0.5, _COORDINATES) * (-1) ** np.arange(_COORDINATES)
    targets = means + np.random.default_rng(seed % 2**32).uniform(-1, 1, (steps, _COORDINATES))
    for name in PROBLEMS:
        yield _regret_panel(name, targets, grid)
    yield _counterexample_panel()
