"""Times a whole training step by `step_in_backward` beside the usual one, on a stacked model."""

import argparse
import re

import jax
import numpy as np
import optax

import adam_jax
from benchmarks import recipes
from benchmarks.llama import LLAMA_76M, Llama
from benchmarks.speed import seconds_per_call

# The weights' dtype, the state's format and the batch. A CPU multiplies bfloat16 matrices slowly.
CASES = [
    ("float32", "auto", (1, 128)),
    ("float32", "auto", (8, 128)),
    ("bfloat16", "8bit", (1, 128)),
]


def usual_step(loss, tx):
    def step(params, state, tokens):
        value, grads = jax.value_and_grad(loss)(params, tokens)
        return *recipes.step_of(tx)(params, state, grads), value

    return step


def contenders(loss, state_format: str) -> dict:
    """Each has an optimizer and a step."""
    tx = adam_jax.adamw(1e-4, state_format=state_format)
    clipped = adam_jax.chain(optax.clip_by_global_norm(1.0), tx, skip_nonfinite=True)
    return {
        "usual": (tx, usual_step(loss, tx)),
        "in backward": (tx, adam_jax.step_in_backward(loss, tx)),
        "usual, clipped": (clipped, usual_step(loss, clipped)),
        "in backward, clipped": (clipped, adam_jax.step_in_backward(loss, clipped)),
    }


def measure(model: Llama, dtype: str, state_format: str, batch: tuple[int, int], rounds: int):
    """Yields each contender's name, seconds, time over the usual step's, and temporary bytes."""
    tokens = np.random.default_rng(0).integers(model.words, size=(batch[0], batch[1] + 1))

    def prepared(tx, step):
        carry = [params := model.init(dtype, jax.random.key(0)), tx.init(params)]
        compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*carry, tokens).compile()

        def call():
            carry[:] = compiled(*carry, tokens)[:2]
            return carry

        seconds_per_call(call)
        return call, compiled.memory_analysis().temp_size_in_bytes / model.size

    field = {name: prepared(*pair) for name, pair in contenders(model.loss, state_format).items()}
    samples = np.array(
        [[seconds_per_call(call) for call, _ in field.values()] for _ in range(rounds)]
    )
    for (name, (_, temporary)), seconds in zip(field.items(), samples.T, strict=True):
        yield name, np.median(seconds), np.median(seconds / samples[:, 0]), temporary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help='a regex on names like "float32 auto 1024"')
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, {LLAMA_76M.size:,} parameters")
    print("| Weights, state and tokens | Step | ms | × the usual time | Temporary bytes each |")
    for dtype, state_format, batch in CASES:
        if re.search(options.only, case := f"{dtype} {state_format} {np.prod(batch)}"):
            for name, seconds, ratio, temporary in measure(
                LLAMA_76M, dtype, state_format, batch, options.rounds
            ):
                cells = f"{seconds * 1e3:.0f} | {ratio:.2f} | {temporary:.2f}"
                print(f"| {case} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
