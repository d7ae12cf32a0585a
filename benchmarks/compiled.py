"""Reports what XLA makes of each optimizer for an H100. It needs no GPU: see `make compiled`."""

import argparse
import re

import jax
import optax

import adam_jax
from benchmarks import h100, recipes, workloads

CARD_BYTES = 80e9
# bfloat16 or float32 weights, the recipe, and Optax or a state format.
CASES = [
    *(("float32", "adamw", name) for name in ("optax", "auto", "16bit", "8bit")),
    *(("bfloat16", "adamw", name) for name in ("optax", "auto", "16bit", "8bit")),
    *(("bfloat16", recipe, "auto") for recipe in (*recipes.OPTIMIZERS[1:], *recipes.CHAINS)),
    *(("bfloat16", recipe, "optax") for recipe in ("clipped", "accumulated", "finite")),
    *(
        ("bfloat16", recipe, "8bit")
        for recipe in ("stages", "clipped", "accumulated", "finite", "master")
    ),
]
WHOLE_STEPS = {
    "Optax, float32": ("float32", optax.adamw(1e-4)),
    "Optax, bfloat16": ("bfloat16", optax.adamw(1e-4)),
    'float32, "8bit"': ("float32", adam_jax.adamw(1e-4, state_format="8bit")),
    "bfloat16": ("bfloat16", adam_jax.adamw(1e-4)),
    'bfloat16, "8bit"': ("bfloat16", adam_jax.adamw(1e-4, state_format="8bit")),
    'bfloat16, "8bit", 24 master bits': (
        "bfloat16",
        adam_jax.chain(adam_jax.adamw(1e-4), state_format="8bit", master_bits=24),
    ),
    "bfloat16, 32 master bits, offloaded": (
        "bfloat16",
        adam_jax.chain(adam_jax.adamw(1e-4), state_format="float32", master_bits=32, offload=True),
    ),
}


def shapes(tree: str, dtype: str):
    if tree == "one leaf":
        return jax.ShapeDtypeStruct((4096, 4096), dtype)
    if tree == "96 leaves":  # Eight transformer blocks.
        block = [*[(1024, 1024)] * 4, (1024, 4096), (4096, 1024), (4096,), *[(1024,)] * 5]
        return [jax.ShapeDtypeStruct(shape, dtype) for shape in block * 8]
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, dtype), workloads.shapes(tree))


def count(tree) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def report(tx, params) -> h100.Report:
    return h100.report(recipes.step_of(tx), *h100.arguments(tx, params), h100.placed(params))


def peak_bytes(tx, dtype: str) -> int:
    """Of a whole training step of the 7B transformer, on one sequence of 512 tokens."""
    model, (tokens,) = workloads.MODELS["7B"]

    def train(params, state, tokens):
        grads = jax.grad(lambda p: model.apply(p, tokens, method="loss"))(params)
        return recipes.step_of(tx)(params, state, grads)

    params, state = h100.arguments(tx, shapes("7B", dtype))
    tokens = h100.placed(jax.ShapeDtypeStruct(tokens.shape, "int32"))
    memory = h100.compile_step(train, params, state, tokens).memory_analysis()
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", default="", help='a regex on names like "96 leaves bfloat16 adamw 8bit"'
    )
    only = re.compile(parser.parse_args().only)
    print("Bytes and instructions are for each parameter.")
    print(
        "| Tree | Weights | Optimizer | State | Bytes moved | Instructions | Registers | Kernels",
        end="",
    )
    print(" | Temporary bytes | Compile, s |")
    for tree in ("one leaf", "96 leaves"):
        for dtype, recipe, name in CASES:
            if only.search(f"{tree} {dtype} {recipe} {name}"):
                params = shapes(tree, dtype)
                found, size = (
                    report(recipes.make(recipe, name, 1e-3), params),
                    count(params),
                )
                print(
                    f"| {tree} | {dtype} | {recipe} | {name} | {found.bytes_moved / size:.1f} "
                    f"| {found.instructions / size:.0f} | {found.registers} | {found.kernels} "
                    f"| {found.temporary_bytes / size:.1f} | {found.seconds:.1f} |",
                    flush=True,
                )
    print(f"\n| {count(shapes('7B', 'float32')):,} parameters | Peak, GB | Fits in 80 GB |")
    for label, (dtype, tx) in WHOLE_STEPS.items():
        if only.search(f"7B {label}"):
            peak = peak_bytes(tx, dtype)
            print(
                f"| {label} | {peak / 1e9:.0f} | {'yes' if peak < CARD_BYTES else 'no'} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
