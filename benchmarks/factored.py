"""Trains with `factored_adamw` beside AdamW and Adafactor, each at the best rate of a grid."""

import argparse
import functools
import itertools
import re
from pathlib import Path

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
        optax.scale(-1.0),
        optax.add_decayed_weights(DECAY),
        optax.scale_by_learning_rate(rate),
    )


OPTIMIZERS = {
    "adamw": functools.partial(optax.adamw, weight_decay=DECAY),
    **{
        name: functools.partial(adam_jax.factored_adamw, weight_decay=DECAY, state_format=name)
        for name in ("8bit", "4bit")
    },
    "adafactor": adafactor,
}
# b1, and the factor by which one gradient is too large.
SETTINGS = {
    "defaults": (0.9, 1.0),
    "b1=0.95": (0.95, 1.0),
    "b1=0.99": (0.99, 1.0),
    "spike": (0.9, 1000.0),
}
REFUSED = ("b1=0.99", "4bit")


def trainer(problem: Problem, make, b1: float, spike: float):
    """A function from a rate and a seed to the held-out loss. It compiles once."""

    def optimizer(rate):
        return make(lambda t: rate * problem.schedule(t), b1)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, batch, rate, factor):
        grads = optax.tree.scale(factor, jax.grad(problem.loss)(params, *batch))
        return step_of(optimizer(rate))(params, state, grads)

    evaluate = jax.jit(problem.loss)

    @functools.cache
    def train(rate: float, seed: int) -> float:
        params = jax.tree.map(jnp.array, problem.init(jax.random.key(seed)))
        state = optimizer(rate).init(params)
        for t, batch in enumerate(problem.batches(seed)):
            factor = spike if t == problem.steps // 4 else 1.0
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
    print("| Problem | Setting | Optimizer | Best rate | Mean loss | Each seed |")
    for case in itertools.product(PROBLEMS, SETTINGS, OPTIMIZERS):
        if re.search(options.only, " ".join(case)) and case[1:] != REFUSED:
            problem = load(case[0])
            train = trainer(problem, OPTIMIZERS[case[2]], *SETTINGS[case[1]])
            rate = options.rate or best_rate(train, problem.rate)
            losses = [train(rate, seed) for seed in range(options.seeds)]
            each = ", ".join(f"{loss:.4f}" for loss in losses)
            print(
                f"| {' | '.join(case)} | {rate:.2g} | {np.mean(losses):.4f} | {each} |", flush=True
            )


if __name__ == "__main__":
    main()
