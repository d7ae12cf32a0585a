"""Really trains the 7B Llama on a GPU, in each set-up that `compiled.py` only compiles."""

import argparse
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np

from benchmarks.compiled import WHOLE_STEPS, model_of, peak_of
from benchmarks.llama import LLAMA_7B
from benchmarks.speed import seconds_per_call

STEPS = 8


def measure(label: str, layers: int, rows: int) -> str:
    dtype, make_step, tx = WHOLE_STEPS[label]
    model, device = model_of(label)._replace(layers=layers), jax.devices()[0]
    if device.memory_stats() is None:
        raise SystemExit(f"This needs a GPU, and found a {device.platform}. Try `make compiled`.")
    tokens = np.random.default_rng(0).integers(model.words, size=(rows, 1025))
    init = jax.jit(lambda: (params := model.init(dtype, jax.random.key(0)), tx.init(params)))
    like = init.lower().compile().out_info
    step = jax.jit(make_step(model.loss, tx), donate_argnums=(0, 1)).lower(*like, tokens).compile()
    if peak_of(step) > device.memory_stats()["bytes_limit"]:
        return f"{peak_of(step) / 1e9:.1f} | Does not fit | | |"
    carry, losses = list(init()), []

    def call():
        *carry[:], value = step(*carry, tokens)[:3]
        losses.append(float(value))
        return carry

    seconds = np.median([seconds_per_call(call) for _ in range(STEPS)])
    return (
        f"{peak_of(step) / 1e9:.1f} | {device.memory_stats()['peak_bytes_in_use'] / 1e9:.1f} | "
        f"{seconds * 1e3:.0f} | {rows * 1024 / seconds:.0f} | {losses[0]:.2f} to {losses[-1]:.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help='a regex on names like "Optax, clipped"')
    parser.add_argument("--layers", type=int, default=LLAMA_7B.layers)
    parser.add_argument("--rows", type=int, default=1, help="sequences of 1,024 tokens in a batch")
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
    print("| Step | Compiled, GB | Peak, GB | ms | Tokens a second | Loss on the one batch |")
    for label in filter(re.compile(options.only).search, WHOLE_STEPS):
        # A process has only one peak.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            row = pool.submit(measure, label, options.layers, options.rows).result()
        print(f"| {label} | {row} |", flush=True)


if __name__ == "__main__":
    main()
