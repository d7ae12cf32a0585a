"""Times adam_jax beside Optax, PyTorch's fused AdamW and other 8-bit Adams."""

import argparse
import functools
import importlib.util
import json
import os
import platform
import re
import time
from importlib import metadata
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import contenders, recipes, report, workloads
from benchmarks.contenders import Case

ALL = ("auto", "16bit", "8bit")
FACTORED = ("8bit", "4bit")
OTHERS = (*recipes.OPTIMIZERS[1:], *recipes.CHAINS)
INTERFACES = ("eager", "jit", "scan", "vmap", "flax")
DTYPES = ("float32", "bfloat16")
PROBE_BYTES = 2**28
TOLERANCE = {"float32": 1e-3, "16bit": 0.05, "8bit": 0.25, "4bit": 0.5}


def cases(preset: str) -> list[Case]:
    peers = tuple(recipes.installed_peers())
    if preset == "gpu":
        return [
            *(Case("850M", "donated", dtype=dtype, formats=ALL + peers) for dtype in DTYPES),
            *(
                Case("850M", "donated", name, "bfloat16")
                for name in ("clipped", "finite", "foreign")
            ),
            Case("850M", "donated", "master", "bfloat16", ("8bit",)),
            Case("850M", "donated", "factored", "bfloat16", FACTORED),
        ]
    large = ["25M", "250M"]
    small = ["tiny", "1.8M", "1000 leaves"]
    chosen = [
        *(Case(tree, "donated", formats=ALL) for tree in small + large),
        *(Case(tree, "donated", dtype="bfloat16", formats=ALL) for tree in large),
        Case("25M", "donated", dtype="bfloat16", formats=("float32",)),
        Case("25M", "donated", "factored", "bfloat16", FACTORED),
        # On their own, as their large temporaries slow down whatever a CPU runs next.
        *(Case("25M", "donated", dtype=dtype, formats=peers) for dtype in DTYPES if peers),
        *(Case(tree, "eager") for tree in [*small, "25M"]),
        *(Case(tree, way) for way in ("jit", "scan", "flax") for tree in ("tiny", "1.8M", "25M")),
        *(Case(tree, "vmap") for tree in ("tiny", "1.8M")),
        *(Case("25M", "donated", name) for name in OTHERS),
        *(Case(tree, "donated", "stages") for tree in small),
        *(Case(tree, "first call") for tree in ("100 leaves", "400 leaves")),
    ]
    if preset == "full":
        chosen += [
            Case("1600 leaves", "first call"),
            Case("360 leaves", "first call", dtype="bfloat16", formats=("auto", "8bit")),
            *(Case(tree, "donated", dtype="bfloat16", formats=ALL) for tree in small),
            *(Case("25M", way, formats=ALL[1:]) for way in ("jit", "scan", "flax")),
            *(Case("25M", way, dtype="bfloat16") for way in ("jit", "scan", "flax")),
            Case("1.8M", "vmap", dtype="bfloat16", formats=ALL),
            *(Case(tree, "donated", "factored", "bfloat16", FACTORED) for tree in small[:2]),
            *(Case("1.8M", way, "factored", "bfloat16", FACTORED) for way in INTERFACES),
            *(Case("1000 leaves", way) for way in ("jit", "scan")),
            *(Case("25M", "donated", name, "bfloat16") for name in OTHERS),
        ]
    return chosen


def seconds_per_call(call, repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        result = call()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / repeats


@functools.cache
def _memory_probe():
    """The bandwidth of x += y on large arrays. It is no bound: on a CPU a step can beat it."""
    parts, size = (1, 8 * PROBE_BYTES) if jax.default_backend() == "gpu" else (32, PROBE_BYTES)
    x, y = ([jnp.ones(size // 4 // parts) for _ in range(parts)] for _ in range(2))
    add = jax.jit(optax.tree.add, donate_argnums=0)

    def call():
        x[:] = add(x, y)
        return x

    return lambda: 3 * size / seconds_per_call(call, 32 // parts)


def _check_same_step(case: Case, field: dict[str, contenders.Contender]) -> dict[str, float]:
    moves = {name: contender.first_step() for name, contender in field.items()}
    if case.optimizer == "factored":  # It is another algorithm, so it is held to its own float32.
        grads = workloads.random_tree(case.tree, case.dtype, seed=1)
        moves["optax"] = contenders.in_jax(case, "float32", grads).first_step()
    errors = {
        name: float(np.linalg.norm(move - moves["optax"]) / np.linalg.norm(moves["optax"]))
        for name, move in moves.items()
    }
    for name, error in errors.items():
        allowed = max(
            TOLERANCE.get("8bit" if name in recipes.installed_peers() else name, 0),
            TOLERANCE["float32" if case.dtype == "float32" else "16bit"],
        )
        if not error <= allowed:
            raise SystemExit(f"{name} is {error:.2%} away from Optax's step in {case}")
    return errors


def measure(case: Case, rounds: int) -> list[dict]:
    grads = workloads.random_tree(case.tree, case.dtype, seed=1)
    field = {name: contenders.in_jax(case, name, grads) for name in ("optax", *case.formats)}
    if case[1:3] == ("donated", "adamw") and importlib.util.find_spec("torch"):
        field["torch"] = contenders.in_torch(case, grads)
    errors = _check_same_step(case, field)

    once = {name: seconds_per_call(contender.call) for name, contender in field.items()}
    rounds = max(3, min(rounds, int(10 / sum(once.values()))))
    samples, bandwidths = {name: [] for name in field}, []
    for _ in range(rounds):
        for name, contender in field.items():
            repeats = int(np.clip(0.1 / once[name], 1, 500))
            samples[name].append(seconds_per_call(contender.call, repeats) / contender.steps)
        # Measured in every round, as on a shared machine it drifts.
        bandwidths.append(_memory_probe()())
    bytes_per_second = np.median(bandwidths)

    rows = []
    for name, contender in field.items():
        low, median, high = np.percentile(samples[name], [25, 50, 75])
        # At the least, a step reads the gradients, and reads and writes weights and state.
        least_bytes = 3 * contenders.size_in_bytes(grads) + 2 * contender.state_bytes
        rows.append(
            {
                **{key: value for key, value in case._asdict().items() if key != "formats"},
                "contender": name,
                "parameters": sum(leaf.size for leaf in jax.tree.leaves(grads)),
                "seconds": median,
                "spread": (high - low) / median,
                "speedup": np.median(np.divide(samples["optax"], samples[name])),
                "share_of_bandwidth": least_bytes / median / bytes_per_second
                if case.interface == "donated"
                else None,
                "bytes_per_second": bytes_per_second,
                "state_bytes": contender.state_bytes,
                "temporary_bytes": contender.temporary_bytes,
                "distance_from_optax": errors[name],
            }
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", choices=("standard", "full", "gpu"), default="standard")
    parser.add_argument(
        "--only", default="", help='a regex on names like "25M donated adamw float32"'
    )
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--out", type=Path, default=Path("results"))
    options = parser.parse_args()
    chosen = [case for case in cases(options.preset) if re.search(options.only, " ".join(case[:4]))]
    if not chosen:
        parser.error(f"no case matches {options.only!r}")
    os.environ.setdefault(
        "XLA_PYTHON_CLIENT_PREALLOCATE", "false"
    )  # Leave PyTorch some GPU memory.

    machine = {
        "device": f"{jax.devices()[0].device_kind}, {os.cpu_count()} {platform.machine()} cores",
        **{name: metadata.version(name) for name in ("jax", "optax")},
    }
    rows = []
    options.out.mkdir(parents=True, exist_ok=True)
    print(machine, report.HEADER, sep="\n")
    for case in chosen:
        new = measure(case, options.rounds)
        print(*map(report.table_row, new), sep="\n", flush=True)
        rows += new
        (options.out / "speed.json").write_text(
            json.dumps({"machine": machine, "rows": rows}, indent=1)
        )
    (options.out / "speed.md").write_text(
        "\n".join([report.HEADER, *map(report.table_row, rows), ""])
    )
    if importlib.util.find_spec("matplotlib"):
        report.chart(rows, machine, options.out / "speed.png")


if __name__ == "__main__":
    main()
