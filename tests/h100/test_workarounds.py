"""Each test here fails if a workaround for XLA's GPU back end or for CUDA is removed."""

import re

import jax
import optax
import pytest
from jax.experimental import topologies

import adam_jax
from benchmarks import h100, recipes


@pytest.mark.parametrize("tx", [adam_jax.adam(0.1), adam_jax.chain(optax.trace(0.9))])
def test_init_under_jit_shards_the_state_and_does_not_compute_the_weights(tx):
    cards = topologies.get_topology_desc(
        "h100", "cuda", target_config=h100._TARGET, topology="1x1x2"
    )
    by_rows = jax.NamedSharding(jax.sharding.Mesh(cards.devices, "x"), jax.P("x"))
    init = jax.jit(lambda x: [a for a in jax.tree.leaves(tx.init(jax.lax.sin(x))) if a.ndim])
    compiled = init.lower(jax.ShapeDtypeStruct((512, 512), "float32", sharding=by_rows)).compile()
    assert {getattr(found, "spec", None) for found in compiled.output_shardings} == {jax.P("x")}
    assert " sine(" not in compiled.as_text()


def test_master_bits_are_not_stored_straight_from_a_32_bit_register(tmp_path):
    """If that holds a float, CUDA 13.0's assembler stores its value and not its low bits."""
    tx = adam_jax.chain(adam_jax.sgd(0.1), master_bits=32)
    params, state = h100.arguments(tx, jax.ShapeDtypeStruct((256, 512), "bfloat16"))
    dump = {"xla_dump_emitter_re": "llvm|ptx", "xla_gpu_dump_llvmir": True}
    h100.compile_step(recipes.step_of(tx), params, state, params, xla_dump_to=str(tmp_path), **dump)
    code = "".join(path.read_text() for path in tmp_path.glob("*.ptx"))
    # The weight and its low bits, each from a 16-bit register.
    assert re.findall(r"st\.global\.b16\s+\[.*\], %([a-z]+)", code) == ["rs", "rs"]
