"""Shows when master bits help: bfloat16 training with and without them, beside float32."""

import argparse
import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import adam_jax
from benchmarks.problems import PROBLEMS, Problem
from benchmarks.recipes import step_of

# The problem, the rate, and the dtype of the first weights.
CASES = [
    *(
        ("fine-tune", rate, start)
        for start in ("bfloat16", "float32")
        for rate in (1e-6, 1e-5, 1e-4)
    ),
    ("MLP", 1e-3, "float32"),
    ("full batch", 3e-3, "float32"),
    ("least squares", 1e-3, "float32"),
]


def least_squares(_) -> Problem:
    """It has an exact answer and no noise, so that only the weights' precision limits the loss."""
    random = np.random.default_rng(0)
    inputs = random.standard_normal((512, 256), np.float32)
    examples = inputs, inputs @ random.uniform(0.5, 1.5, 256).astype(np.float32)

    def loss(weights, x, y):
        return jnp.mean((x @ weights - y) ** 2)

    return Problem(lambda key: jnp.ones(256), loss, examples, examples, 512, 5000, 1e-3)


def first_weights(problem: Problem, dtype: str):
    """In float32. SmolLM2 comes in bfloat16, so a factor near 1 gives it low bits to lose."""
    weights = problem.init(jax.random.key(0))
    return weights if dtype == "bfloat16" else optax.tree.scale(1.013, weights)


def final_losses(problem: Problem, rate: float, start) -> dict[str, float]:
    def loss(params, *batch):
        return problem.loss(optax.tree.cast(params, "float32"), *batch)

    def train(tx, dtype, load=lambda state, params: (params, state)):
        @functools.partial(jax.jit, donate_argnums=(0, 1))
        def step(params, state, batch):
            return step_of(tx)(params, state, jax.grad(loss)(params, *batch))

        params = jax.tree.map(lambda x: jnp.array(x, dtype), start)
        params, state = load(tx.init(params), params)
        for batch in problem.batches(0):
            params, state = step(params, state, batch)
        return params, state

    def schedule(t):
        return rate * problem.schedule(t)

    params, state = train(
        adam_jax.chain(adam_jax.adam(schedule), master_bits=24),
        "bfloat16",
        functools.partial(adam_jax.load_master_weights, weights=start),
    )
    weights = {
        "start": start,
        "float32": train(optax.adam(schedule), "float32")[0],
        "default": train(adam_jax.adam(schedule), "bfloat16")[0],
        "24 bits, the weights": params,
        "24 bits, the masters": adam_jax.master_weights(state, params),
    }
    evaluate = jax.jit(loss)
    return {name: float(evaluate(x, *problem.held_out)) for name, x in weights.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, help="holds mnist/ and imdb/; default: download")
    parser.add_argument(
        "--only", default="", help='a regex on names like "fine-tune 1e-06 float32"'
    )
    options = parser.parse_args()
    print("Each loss has its share of float32's fall.")
    for name, rate, dtype in CASES:
        if re.search(options.only, case := f"{name} {rate:g} {dtype}"):
            problem = {**PROBLEMS, "least squares": least_squares}[name](options.data_dir)
            found = final_losses(problem, rate, first_weights(problem, dtype))
            fall = found["start"] - found["float32"]
            cells = (f"{n}: {x:.5g}, {(found['start'] - x) / fall:.1%}" for n, x in found.items())
            print(f"| {case} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
