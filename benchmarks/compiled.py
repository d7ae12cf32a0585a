"""Reports what XLA makes of each optimizer for an H100. It needs no GPU: see `make compiled`."""

import argparse
import functools
import re

import jax
import optax

import adam_jax
from benchmarks import h100, recipes, workloads
from benchmarks.llama import LLAMA_7B, Llama
from benchmarks.whole_step import usual_step

# bfloat16 or float32 weights, the recipe, and Optax or a state format.
CASES = [
    *(("float32", "adamw", name) for name in ("optax", "auto", "16bit", "8bit")),
    *(("bfloat16", "adamw", name) for name in ("optax", "auto", "16bit", "8bit")),
    *(("bfloat16", "factored", name) for name in ("8bit", "4bit")),
    *(("bfloat16", recipe, "auto") for recipe in (*recipes.OPTIMIZERS[1:], *recipes.CHAINS)),
    *(("bfloat16", recipe, "optax") for recipe in ("clipped", "accumulated", "finite")),
    *(
        ("bfloat16", recipe, "8bit")
        for recipe in ("stages", "clipped", "accumulated", "finite", "master")
    ),
]
ADAMW, CLIP = adam_jax.adamw(1e-4), optax.clip_by_global_norm(1.0)
IN_8_BITS = adam_jax.adamw(1e-4, state_format="8bit")
FACTORED = adam_jax.factored_adamw(1e-4, state_format="4bit")
ACCUMULATED = adam_jax.chain(optax.MultiSteps(IN_8_BITS, 4), state_format="16bit")
UNCLIPPED = adam_jax.step_in_backward
CLIPPED = functools.partial(adam_jax.step_in_backward, max_norm=1.0)


def over_microbatches(loss, tx):
    """The loop of docs/recipes.md, on four of them."""

    def step(params, state, tokens):
        def add(total, shift):
            grads = optax.tree.cast(jax.grad(loss)(params, tokens + shift), "float32")
            return optax.tree.add_scale(total, 1 / 4, grads), None

        grads, _ = jax.lax.scan(add, optax.tree.zeros_like(params, "float32"), jax.numpy.arange(4))
        return recipes.step_of(tx)(params, state, grads)

    return step


# The weights' dtype, what makes the step, and the optimizer.
WHOLE_STEPS = {
    "Optax, float32, clipped": ("float32", usual_step, optax.chain(CLIP, optax.adamw(1e-4))),
    "Optax, clipped": ("bfloat16", usual_step, optax.chain(CLIP, optax.adamw(1e-4))),
    "auto, clipped and skipping": (
        "bfloat16",
        usual_step,
        adam_jax.chain(CLIP, ADAMW, skip_nonfinite=True),
    ),
    "8bit": ("bfloat16", usual_step, IN_8_BITS),
    "8bit, clipped and skipping": (
        "bfloat16",
        usual_step,
        adam_jax.chain(CLIP, IN_8_BITS, skip_nonfinite=True),
    ),
    "8bit, a loop over microbatches": ("bfloat16", over_microbatches, IN_8_BITS),
    "8bit, accumulated": ("bfloat16", usual_step, ACCUMULATED),
    "in backward, 8bit": ("bfloat16", UNCLIPPED, IN_8_BITS),
    "in backward, 8bit, max_norm": ("bfloat16", CLIPPED, IN_8_BITS),
    "in backward, 8bit, 24 master bits, max_norm": (
        "bfloat16",
        CLIPPED,
        adam_jax.chain(IN_8_BITS, master_bits=24),
    ),
    "in backward, factored 4bit, max_norm": ("bfloat16", CLIPPED, FACTORED),
    **{
        f"in backward, {name}, clipped{layout}": (
            "bfloat16",
            UNCLIPPED,
            adam_jax.chain(CLIP, optimizer),
        )
        for name, optimizer in (("auto", ADAMW), ("8bit", IN_8_BITS), ("factored 4bit", FACTORED))
        for layout in ("", ", unrolled")
    },
    "in backward, 8bit, accumulated": ("bfloat16", UNCLIPPED, ACCUMULATED),
    "in backward, 8bit, offloaded, max_norm": (
        "bfloat16",
        CLIPPED,
        adam_jax.chain(IN_8_BITS, offload=True),
    ),
    **{
        f"{name}float32 state, 32 master bits, offloaded": (
            "bfloat16",
            make_step,
            adam_jax.chain(ADAMW, state_format="float32", master_bits=32, offload=True),
        )
        for name, make_step in (("", usual_step), ("in backward, max_norm, ", CLIPPED))
    },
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


def model_of(label: str) -> Llama:
    return LLAMA_7B._replace(stacked="unrolled" not in label)


def peak_bytes(label: str) -> int:
    """On the card, in a whole training step of the 7B Llama on one sequence of 1,024 tokens."""
    (dtype, make_step, tx), model = WHOLE_STEPS[label], model_of(label)
    arguments = h100.arguments(tx, model.shapes(dtype))
    tokens = h100.placed(jax.ShapeDtypeStruct((1, 1025), "int32"))
    return peak_of(h100.compile_step(make_step(model.loss, tx), *arguments, tokens))


def peak_of(compiled) -> int:
    memory = compiled.memory_analysis()
    new_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes + new_outputs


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
    print(f"\n| A whole step on {LLAMA_7B.size:,} parameters | Peak, GB |")
    for label in WHOLE_STEPS:
        if only.search(f"7B {label}"):
            print(f"| {label} | {peak_bytes(label) / 1e9:.1f} |", flush=True)


if __name__ == "__main__":
    main()
