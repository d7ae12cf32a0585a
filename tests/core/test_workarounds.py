"""Each test here fails if a workaround for JAX or XLA is removed. None of them reads a clock."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adam_jax
from adam_jax.storage.noise import Clock, fingerprint
from tests.helpers import noisy, step

WIDE, NARROW = (jax.ShapeDtypeStruct((256, 512), dtype) for dtype in ("float32", "bfloat16"))


def lowered(tx, params):
    advance = jax.jit(functools.partial(step, tx), donate_argnums=(0, 1))
    return advance.lower(params, jax.eval_shape(tx.init, params), params)


def whole_array_operations(tx):
    return re.findall(r"= \w+\[256,512\]\S* ([\w-]+)\(", lowered(tx, WIDE).compile().as_text())


def compiled_arguments(caplog, function, *arguments):
    """The types that go into the programs which an eager call compiles."""
    with jax.log_compiles():
        function(*arguments)
    lines = [line for line in caplog.messages if line.startswith("Compiling")]
    return re.findall(r"\w+\[[\d,]*\]", " ".join(lines))


@pytest.mark.parametrize(("state_format", "arrays_of_state"), [("auto", 2), ("8bit", 1)])
def test_a_cpu_computes_each_moment_once_and_reads_it_back(state_format, arrays_of_state):
    # A pass over an array of state reads it and the gradient, and writes it. The pass over the
    # weights reads them and the new state, but not the gradient, and writes them.
    arrays_moved = 3 * arrays_of_state + (arrays_of_state + 2)
    cost = lowered(adam_jax.adamw(0.1, state_format=state_format), NARROW).compile().cost_analysis()
    assert cost["bytes accessed"] / (2 * NARROW.size) == pytest.approx(arrays_moved, abs=0.1)


@pytest.mark.parametrize("either_arithmetic", ["default"], indirect=True)
@pytest.mark.parametrize("state_format", ["16bit", "8bit"])
def test_a_gpu_steps_by_the_new_moments_and_does_not_decode_them(state_format, either_arithmetic):
    tx, grads = adam_jax.adam(1.0, eps=0.0, state_format=state_format), noisy(4, 64)
    np.testing.assert_allclose(tx.update(grads, tx.init(grads), grads)[0], -np.sign(grads), 1e-5)


def test_rounded_values_are_not_rounded_again_by_a_cast():
    tx = adam_jax.adam(0.1)
    text = jax.jit(tx.update).lower(NARROW, jax.eval_shape(tx.init, NARROW), NARROW).as_text()
    assert not re.search(r"stablehlo.convert .*xf32>\) -> tensor<256x512xbf16>", text)


@pytest.mark.parametrize(
    ("tx", "divisions"),
    [
        (adam_jax.adam(0.1), 1),
        (adam_jax.adam(0.1, state_format="8bit"), 1),
        (adam_jax.amsgrad(0.1), 1),
        (adam_jax.radam(0.1), 1),
        (adam_jax.rmsprop(0.1, centered=True, bias_correction=True, eps_in_sqrt=False), 1),
        (optax.inject_hyperparams(adam_jax.lp_adam)(0.1, p=3.0), 2),
    ],
    ids=["adam", "8bit", "amsgrad", "radam", "centered", "lp_adam"],
)
def test_no_array_is_divided_by_a_scalar_or_raised_to_a_power(tx, divisions):
    operations = whole_array_operations(tx)
    assert (operations.count("divide"), operations.count("power")) == (divisions, 0)


def test_row_indices_are_sorted_alone():
    tx, rows = adam_jax.sgd(0.1), jax.ShapeDtypeStruct((8,), "int32")
    grads = jax.ShapeDtypeStruct((8, 512), "float32")
    update = jax.jit(tx.update).lower(grads, jax.eval_shape(tx.init, WIDE), WIDE, rows=rows)
    sorts = re.findall(r" sort\((.*?)\)", update.compile().as_text())
    assert [len(operands.split(",")) for operands in sorts] == [1]


def test_a_stage_is_traced_once_for_leaves_that_are_alike():
    traces = []

    class Counted(adam_jax.Stage):
        slots = {"copy": adam_jax.Slot()}

        def update(self, g, old, at):
            traces.append(g.shape)
            return at.keep(copy=g).copy

    lowered(adam_jax.chain(Counted()), [NARROW] * 3)
    assert traces == [NARROW.shape]


def test_the_state_of_an_optax_part_is_rounded_by_one_function():
    tx = adam_jax.chain(optax.trace(0.9))
    one, three = (lowered(tx, [NARROW] * n).as_text().count("stablehlo.iota") for n in (1, 3))
    assert 0 < one == three


def test_no_leaf_has_its_seed_in_its_kernels():
    def constants(leaves):
        text = lowered(adam_jax.sgd(0.1), [NARROW] * leaves).compile().as_text()
        return set(re.findall(r"u32\[\] constant\((\d+)\)", text))

    assert set() < constants(2) == constants(3)


def test_the_noise_ignores_bits_that_two_compilations_may_not_agree_on():
    x = np.float32(jnp.bfloat16(noisy(1, 64)))
    nudged = np.nextafter(x, 2 * x)
    np.testing.assert_array_equal(fingerprint(nudged, nudged), fingerprint(x, x))


def test_an_eager_step_hashes_its_count_in_one_call():
    assert len(jax.make_jaxpr(Clock.at)(np.int32(0)).eqns) == 1


def test_an_eager_step_sends_its_hyperparameters_in_one_array(caplog):
    tx, params = adam_jax.adamw(0.1), jnp.ones((3, 17))
    types = compiled_arguments(caplog, tx.update, params, tx.init(params), params)
    assert "float32[3,17]" in types and "float32[]" not in types


@pytest.mark.parametrize(
    ("tx", "rows"),
    [
        (adam_jax.adam(0.1, state_format="8bit"), 3),
        (adam_jax.chain(adam_jax.sgd(0.1), master_bits=32), 5),
        (adam_jax.chain(optax.trace(0.9)), 7),
    ],
    ids=["stage", "master bits", "optax"],
)
def test_an_eager_init_passes_no_whole_array_between_programs(tx, rows, caplog):
    params = jnp.ones((rows, 19), jnp.bfloat16)  # A new shape, for which nothing is compiled yet.
    types = compiled_arguments(caplog, tx.init, params)
    assert {name for name in types if name.endswith(",19]")} == {f"bfloat16[{rows},19]"}


def test_the_offloaded_state_of_a_frozen_leaf_stays_where_it_is():
    tx, params = adam_jax.chain(adam_jax.adam(0.1), offload=True), [jnp.ones(3), jnp.ones(5)]
    traced = str(jax.make_jaxpr(tx.update)([params[0], None], tx.init(params), params))
    sent_to_host = re.findall(r"<host>\[(\d)\] = device_put", traced)
    assert sent_to_host == ["3", "3"]


def test_a_cpu_stores_no_float32_array_for_a_factored_step():
    compiled = lowered(adam_jax.factored_adamw(0.1), NARROW).compile()
    assert compiled.memory_analysis().temp_size_in_bytes / NARROW.size < 1.1


def test_a_cpu_writes_half_bytes_in_a_loop_of_their_own():
    text = lowered(adam_jax.factored_adamw(0.1, state_format="4bit"), NARROW).compile().as_text()
    assert re.search(r"= s8\[256,512\]\S* fusion", text)
