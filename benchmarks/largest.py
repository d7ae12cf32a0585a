"""Really trains the largest random Llama that fits, with the step of examples/finetune.py."""

import argparse
import bisect
import functools
import multiprocessing
import os
import re
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.finetuning import CONTENDERS, EXAMPLE

sys.path.append(str(EXAMPLE.parent))
import finetune  # noqa: E402

LLAMA_7B = finetune.Llama(32_000, 4096, 11_008, 32, 32)
STEPS = 3


def random_weights(like: jax.ShapeDtypeStruct) -> jax.Array:
    """Every layer gets the same, as drawing billions of values would take longer than the steps."""

    @functools.partial(jax.jit, out_shardings=like.sharding)
    def drawn():
        values = 0.02 * jax.random.normal(jax.random.key(0), like.shape[-2:])
        return jnp.broadcast_to(values.astype(like.dtype), like.shape)

    return drawn().block_until_ready()


def measure(arguments: list[str], share: float) -> str:
    """Takes as many of Llama 7B's layers as compile to within a share of the memory."""
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    budget = share * (jax.devices()[0].memory_stats() or {}).get("bytes_limit", host)
    options = finetune.parse(["--text", "none", "--steps", str(STEPS), *arguments])

    @functools.cache
    def compiled(layers: int):
        return finetune.compile_step(LLAMA_7B._replace(num_hidden_layers=layers), options)

    layers = bisect.bisect(range(1, 256), budget, key=lambda n: finetune.peak_bytes(compiled(n)[1]))
    if not layers:
        return "Not one layer fits"
    init, step = compiled(layers)
    params = jax.tree.map(random_weights, step.out_info[0])
    state, losses, start = init(params), [], time.perf_counter()
    rows = np.random.default_rng(0).integers(32_000, size=(options.batch, options.context + 1))
    for _ in range(STEPS):
        params, state, loss, _ = step(params, state, rows)
        losses.append(f"{loss:.2f}")
    process = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # Linux counts in KiB.
    peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", process)
    return (
        f"{layers} | {optax.tree.size(params) / 1e9:.2f} | {finetune.peak_bytes(step) / 1e9:.1f} | "
        f"{peak / 1e9:.1f} | {(time.perf_counter() - start) / STEPS:.0f} | {', '.join(losses)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to the example.")
    parser.add_argument("--share", type=float, default=0.85, help="of the memory, for the step")
    parser.add_argument("--only", default="", help='a regex on names like "Optax, float32"')
    own, rest = parser.parse_known_args()
    print("| Optimizer | Layers | Billions | Compiled, GB | Peak, GB | Seconds a step | Losses |")
    for name, (choice, _) in CONTENDERS.items():
        if re.search(own.only, name):
            arguments = ["--batch=1", "--context=32", "--max-norm=0", *choice.split(), *rest]
            # A process has only one peak.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                row = pool.submit(measure, arguments, own.share).result()
            print(f"| {name} | {row} |", flush=True)


if __name__ == "__main__":
    main()
