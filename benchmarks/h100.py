"""Compiles for an H100 on a machine that has none, and reads what the compiler made."""

import functools
import json
import math
import re
import subprocess
import tempfile
import time
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import jax
from jax.experimental import topologies

# A program from the cache would take no time to compile, and would dump nothing to read.
jax.config.update("jax_enable_compilation_cache", False)

# The card's published figures, as XLA's text proto.
_TARGET = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84942979072
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 } driver_version: "13.0.0" runtime_version: "13.0.0"
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""
# Any other type has four.
_BYTES = {"s4": 0.5, "pred": 1, "s8": 1, "u8": 1, "bf16": 2, "f16": 2, "s16": 2, "u16": 2}


class Report(NamedTuple):
    bytes_moved: float
    instructions: int  # Each kernel's length, times its threads. A loop counts once.
    registers: int  # Of the kernel that needs most.
    kernels: int
    temporary_bytes: int
    seconds: float  # To trace and compile.


@functools.cache
def _device():
    topology = topologies.get_topology_desc("h100", "cuda", target_config=_TARGET, topology="1x1x1")
    return topology.devices[0]


def placed(tree):
    """The arrays' shapes, on the H100 or in its host's memory."""

    mesh = jax.sharding.Mesh([_device()], "x")
    on_card = jax.NamedSharding(mesh, jax.P())
    # A device that only compiles has no memories, so a sharding on it would forget the kind.
    on_host = jax.NamedSharding(mesh.abstract_mesh, jax.P(), memory_kind="pinned_host")

    def place(leaf):
        offloaded = getattr(leaf, "memory_space", None) == jax.memory.Space.Host
        return jax.ShapeDtypeStruct(
            leaf.shape, leaf.dtype, sharding=on_host if offloaded else on_card
        )

    return jax.tree.map(place, tree)


def arguments(tx, params):
    """The params and the state of `tx`, placed."""
    traced, state = jax.make_jaxpr(tx.init, return_shape=True)(params)
    return placed(params), placed(jax.tree.unflatten(jax.tree.structure(state), traced.out_avals))


def compile_step(step, *arguments, **options):
    """`step(params, state, ...)`, with the first two donated."""
    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(*arguments)
    return lowered.compile({"xla_gpu_autotune_level": 0, **options})


def _size(shapes: str) -> float:
    arrays = re.findall(r"(\w+)\[([\d,]+)\]", shapes)
    return sum(_BYTES.get(kind, 4) * math.prod(map(int, dims.split(","))) for kind, dims in arrays)


def _bytes_moved(hlo: str) -> float:
    """Each kernel reads its operands and writes its results."""
    signatures = dict(re.findall(r"^%(\S+) (\(.*) \{$", hlo, re.MULTILINE))
    return sum(_size(signatures[body]) for body in re.findall(r" fusion\(.*calls=%([\w.-]+)", hlo))


def _tool(name: str, *arguments) -> str:
    folder = metadata.distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13/bin")
    result = subprocess.run(
        [f"{folder}/{name}", *arguments], capture_output=True, text=True, check=True
    )
    return result.stdout + result.stderr


def report(step, *arguments) -> Report:
    jax.clear_caches()
    start = time.perf_counter()
    compiled = compile_step(step, *arguments)
    seconds = time.perf_counter() - start

    with tempfile.TemporaryDirectory() as folder:
        dump = {"xla_dump_emitter_re": "llvm|ptx", "xla_gpu_dump_llvmir": True}
        compile_step(step, *arguments, xla_dump_to=folder, **dump)
        schedule = next(Path(folder).glob("*.thunk_sequence.txt")).read_text()
        log = code = ""
        for ptx in Path(folder).glob("*.ptx"):
            log += _tool("ptxas", "-v", "-arch=sm_90a", ptx, "-o", f"{ptx}.cubin")
            code += _tool("cuobjdump", "-sass", f"{ptx}.cubin")
    lengths = {
        kernel.split()[0]: len(re.findall(r"/\*[0-9a-f]{4,}\*/ +(?!NOP)\S", kernel))
        for kernel in code.split("Function : ")[1:]
    }
    threads = launches(schedule)
    instructions = sum(lengths[name] * count for name, count in threads)
    bytes_moved = _bytes_moved(compiled.as_text())
    if not (instructions and bytes_moved):
        raise RuntimeError(
            f"Counted {instructions} instructions and {bytes_moved} bytes in {len(threads)} "
            "launches. XLA's dumps have probably changed, so update the patterns in this file."
        )
    return Report(
        bytes_moved,
        instructions,
        max(map(int, re.findall(r"Used (\d+) registers", log))),
        len(threads),
        compiled.memory_analysis().temp_size_in_bytes,
        seconds,
    )


def launches(schedule: str) -> list[tuple[str, int]]:
    """Each launch's kernel, and its number of threads."""
    found = re.findall(r"kernel=(\w+),.*?blocks: \{(.*?)\}, threads/block: \{(.*?)\}", schedule)
    return [(name, math.prod(json.loads(f"[{grid},{block}]"))) for name, grid, block in found]
