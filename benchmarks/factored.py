"""Trains with `factored_adamw` beside AdamW and Adafactor, each at the best rate of a grid."""

import argparse
import functools
import itertools
import re
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import adam_jax
from benchmarks.problems import PROBLEMS, Problem
from benchmarks.recipes import step_of

DECAY = 0.01


def adafactor(rate, b1):
    """With no momentum, and with steps that do not follow the weights' size, as Adam's do not."""
    return optax.chain(
        optax.adafactor(multiply_by_parameter_scale=False),
        optax.scale(-1.0),  # It has flipped the sign, and the decay must be added before that.
        optax.add_decayed_weights(DECAY),
        optax.scale_by_learning_rate(rate),
    )


OPTIMIZERS = {
    "adamw": functools.partial(optax.adamw, weight_decay=DECAY),
    **{
        name: functools.partial(adam_jax.factored_adamw, weight_decay=DECAY, state_format=name)
        for name in ("float32", "8bit", "4bit")
    },
    "adafactor": adafactor,
}


class Setting(NamedTuple):
    b1: float = 0.9
    spike: float = 1.0  # The factor by which one gradient is too large.
    stride: int = 1  # The spike is in every so many elements of each leaf.


SETTINGS = {
    "defaults": Setting(),
    "b1=0.95": Setting(b1=0.95),
    "b1=0.99": Setting(b1=0.99),
    "spike": Setting(spike=1e3),
    "local spike": Setting(spike=1e5, stride=10_007),
}
# The first is refused, and Adafactor has no b1 here.
LEFT_OUT = "b1=0.99 4bit|b1=.* adafactor"


def trainer(problem: Problem, make, setting: Setting):
    """A function from a rate and a seed to the held-out loss. It compiles once."""

    def optimizer(rate):
        return make(lambda t: rate * problem.schedule(t), setting.b1)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, batch, rate, factor):
        def spiked(g):
            hit = jnp.arange(1, g.size + 1).reshape(g.shape) % setting.stride == 0
            return jnp.where(hit, factor * g, g) if setting.spike != 1 else g

        grads = jax.tree.map(spiked, jax.grad(problem.loss)(params, *batch))
        return step_of(optimizer(rate))(params, state, grads)

    evaluate = jax.jit(problem.loss)

    @functools.cache
    def train(rate: float, seed: int) -> float:
        params = jax.tree.map(jnp.array, problem.init(jax.random.key(seed)))
        state = optimizer(rate).init(params)
        for t, batch in enumerate(problem.batches(seed)):
            factor = setting.spike if t == problem.steps // 4 else 1.0
            params, state = step(params, state, batch, rate, factor)
        return float(np.nan_to_num(evaluate(params, *problem.held_out), nan=np.inf))

    return train


def best_rate(train, rate: float) -> float:
    """Walks a grid of doublings, on the first seed, until both neighbours are worse."""
    while (best := min(rate, rate / 2, rate * 2, key=lambda r: train(r, 0))) != rate:
        rate = best
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, help="holds mnist/ and imdb/; default: download")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", default="defaults", help='a regex on names like "MLP spike 4bit"')
    parser.add_argument("--rate", type=float, help="use this one, and search no grid")
    options = parser.parse_args()
    load = functools.cache(lambda name: PROBLEMS[name](options.data_dir))

    @functools.cache
    def training(problem: str, optimizer: str, setting: Setting):
        return trainer(load(problem), OPTIMIZERS[optimizer], setting)

    print("| Problem | Setting | Optimizer | Best rate | Mean loss | Each seed |")
    for case in itertools.product(PROBLEMS, SETTINGS, OPTIMIZERS):
        if re.search(options.only, " ".join(case)) and not re.search(LEFT_OUT, " ".join(case)):
            problem, setting, optimizer = case[0], SETTINGS[case[1]], case[2]
            # Nobody tunes the rate for a spike that is still to come.
            calm = training(problem, optimizer, Setting(setting.b1))
            rate = options.rate or best_rate(calm, load(problem).rate)
            train = training(problem, optimizer, setting)
            losses = [train(rate, seed) for seed in range(options.seeds)]
            each = ", ".join(f"{loss:.4f}" for loss in losses)
            print(
                f"| {' | '.join(case)} | {rate:.2g} | {np.mean(losses):.4f} | {each} |", flush=True
            )


if __name__ == "__main__":
    main()
