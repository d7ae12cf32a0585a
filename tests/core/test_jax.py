"""The optimizers under JAX's transformations, and what XLA makes of them."""

import pickle
import pydoc
import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adam_jax
from tests import reference
from tests.helpers import (
    FORMATS,
    OPTIMIZERS,
    adam_chain,
    noisy,
    relative_error,
    run,
    step,
    temporary_bytes,
)

CHAINS = {
    "optax.chain": adam_chain,
    "chain": lambda rate: adam_jax.chain(
        adam_jax.scale_by_moments(),
        adam_jax.bias_correction(),
        adam_jax.add_decayed_weights(0.1),
        optax.scale_by_learning_rate(rate),
    ),
}


def test_vmap_over_hyperparameters():
    grads, settings = noisy(20), np.float32([[1e-3, 0.9, 0.99, 1e-8], [0.5, 0.0, 0.5, 1e-2]])
    for make in (adam_jax.adam, lambda rate, b1, b2, eps: adam_chain(rate, b1, b2, eps=eps)):
        swept = jax.vmap(lambda row, make=make: run(make(*row), grads)[0])(settings)
        for actual, (rate, *rest) in zip(swept, settings.astype(float), strict=True):
            assert relative_error(actual, -rate * reference.adam(grads, *rest)) < 3e-6


@pytest.mark.parametrize("state_format", FORMATS)
@pytest.mark.sweep(3)
def test_vmap_gives_each_run_the_bits_it_has_alone(state_format):
    grads = jnp.asarray(noisy(6, 2048), jnp.bfloat16).reshape(2, 3, -1)
    tx = adam_jax.adam(0.5, state_format=state_format)
    together = jax.vmap(lambda grads: run(tx, grads))(grads)
    chex.assert_trees_all_equal(jax.tree.map(lambda x: x[1], together), run(tx, grads[1]))


@pytest.mark.parametrize("point", [(0.1, 0.9, 0.99, 1e-3), (0.1, 0.0, 0.5, 1e-3)])
def test_derivatives_by_hyperparameters(point, x64):
    grads, point = noisy(5, 4, dtype=np.float64), np.array(point)

    def expected(point):
        return -point[0] * reference.adam(grads, *point[1:]).sum()

    actual = jax.grad(lambda point: run(adam_jax.adam(*point), grads)[1].sum())(point)
    slopes = [(expected(point + h) - expected(point - h)) / 2e-6 for h in 1e-6 * np.eye(4)]
    np.testing.assert_allclose(actual, slopes, rtol=1e-5)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.sweep(3)
def test_lowers_for_every_platform(name):
    tx = OPTIMIZERS[name](0.1)
    params = [jnp.ones((8, 128), dtype) for dtype in (jnp.float32, jnp.bfloat16, jnp.float16)]
    arguments = params, tx.init(params), params
    exported = jax.export.export(jax.jit(tx.update), platforms=["cpu", "cuda", "tpu"])(*arguments)
    chex.assert_trees_all_equal(exported.call(*arguments), jax.jit(tx.update)(*arguments))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("name", [*OPTIMIZERS, *CHAINS])
@pytest.mark.sweep(5)
def test_a_donated_step_has_no_temporary_as_large_as_a_weight(name, dtype):
    params = jax.ShapeDtypeStruct((256, 512), dtype)
    assert temporary_bytes({**OPTIMIZERS, **CHAINS}[name](0.1), params) < params.size // 8


@pytest.mark.xfail(
    jax.__version_info__ == (0, 12, 1),
    reason="This release's CPU compiler keeps one more float32 array. 0.11.2 and 0.12.2 do not.",
    strict=True,
)
def test_accumulating_around_8_bits_needs_no_more_scratch_than_optax():
    params = jax.ShapeDtypeStruct((256, 512), jnp.bfloat16)
    ours = adam_jax.chain(optax.MultiSteps(adam_jax.adamw(0.1, state_format="8bit"), 4))
    theirs = optax.MultiSteps(optax.adamw(0.1), 4)
    assert temporary_bytes(ours, params) < temporary_bytes(theirs, params) + params.size // 8


@pytest.mark.parametrize("name", ["adam", "8bit", "momentum"])
def test_export_with_symbolic_shapes(name):
    tx, weights = OPTIMIZERS[name](0.01), jnp.bfloat16(noisy(6, 5))
    abstract = jax.ShapeDtypeStruct(jax.export.symbolic_shape("a, b"), jnp.bfloat16)
    update = jax.jit(lambda w: tx.update(w, tx.init(w), w)[0])
    chex.assert_trees_all_equal(jax.export.export(update)(abstract).call(weights), update(weights))


def test_init_under_jit_does_not_compute_the_weights():
    tx = adam_jax.chain(optax.trace(0.9), adam_jax.adam(0.1), master_bits=32)
    init = jax.jit(lambda key: tx.init(jax.random.normal(key, (512, 512), jnp.bfloat16)))
    compiled = init.lower(jax.random.key(0)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1024
    assert "xor" not in compiled.as_text()


def test_very_many_leaves_are_not_compiled_as_one_program(caplog):
    tx, params = adam_jax.adam(0.1), [jnp.ones(2, jnp.bfloat16)] * 1100
    with jax.log_compiles():
        updates, _ = tx.update(params, tx.init(params), params)
    assert "Compiling jit(update_leaf)" in caplog.text and "_compiled_step" not in caplog.text
    np.testing.assert_allclose(np.float64(updates).mean(), -0.1, rtol=0.01)


def test_8_bits_make_no_nan_on_the_way():
    tx, weights = adam_jax.adam(0.5, state_format="8bit"), jnp.ones(3)
    with jax.disable_jit(), jax.debug_nans():
        assert (tx.update(weights, tx.init(weights), weights)[0] < 0).all()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_traces_once_though_rebuilt_or_pickled(name):
    chex.clear_trace_counter()
    once = jax.jit(chex.assert_max_traces(step, n=1), static_argnums=0)
    tx, params = OPTIMIZERS[name](0.1), jnp.ones(3)
    state = tx.init(params)
    for same in (tx, OPTIMIZERS[name](0.1), pickle.loads(pickle.dumps(tx))):
        params, state = once(same, params, state, params)
    assert (params < 0.8).all()


def test_eager_calls_do_not_compile_again_for_new_numbers(caplog):
    params, injected = (
        jnp.ones(7),
        optax.inject_hyperparams(adam_jax.adamw)(lambda t: 0.1 / (t + 1)),
    )
    state = injected.init(params)
    for attempt in range(3):
        with jax.log_compiles(attempt > 0):
            _, state = injected.update(params, state, params)
            adam_jax.adamw(0.1 * attempt, 0.3 * attempt).update(params, state.inner_state, params)
    assert "Compiling" not in caplog.text
    with jax.log_compiles():
        adam_jax.adamw(0.1, nesterov=True).update(params, state.inner_state, params)
    assert "Compiling" in caplog.text


def test_equality_follows_the_arguments():
    schedule = optax.constant_schedule(0.1)

    def distinct():
        return [
            adam_jax.adam(0.1),
            adam_jax.adam(0.2),
            adam_jax.adam(schedule),
            adam_jax.nadam(0.1),
            adam_jax.adamax(0.1),
            adam_jax.adam(0.1, round_updates=False),
            adam_jax.adam(0.1, state_format="8bit"),
            adam_jax.adam(0.1, mu_dtype=jnp.bfloat16),
            adam_jax.adam(np.array([0.1, 0.2])),
            adam_jax.adamw(0.1, mask={"a": True}),
            adam_jax.adamw(0.1, mask={"a": False}),
            adam_jax.bias_correction(0.9, None),
        ]

    equal = [[a == b for a in distinct()] for b in distinct()]
    np.testing.assert_array_equal(equal, np.eye(len(equal)))
    assert list(map(hash, distinct())) == list(map(hash, distinct()))


def test_schedules_and_masks_may_be_plain_python():
    tx = adam_jax.adamw(
        lambda count: 1.0 if count < 1 else 0.0,
        weight_decay=0.5,
        mask=lambda params: [float(weight) > 0 for weight in params],
    )
    params, state = [1.0, -1.0], tx.init([1.0, -1.0])
    for _ in range(2):
        params, state = step(tx, params, state, [0.0, 0.0])
    assert params == [0.5, -1.0]


def test_names_and_reprs():
    assert repr(adam_jax.chain(adam_jax.nadam(0.1, b1=0.8), master_bits=24)) == (
        "adam_jax.chain(adam_jax.nadam(0.1, b1=0.8), master_bits=24)"
    )
    text = pydoc.render_doc(adam_jax.nadamw, renderer=pydoc.plaintext)
    assert "function nadamw" in text and "nesterov: bool = True" in text
    assert f"## {adam_jax.__version__}\n" in (Path(__file__).parents[2] / "CHANGELOG.md").read_text(
        "utf-8"
    )


def test_importing_touches_no_device_and_no_flax():
    program = (
        "import sys, jax; jax.config.update('jax_platforms', 'no_such_platform');"
        "import adam_jax; adam_jax.adamw(1e-3); assert 'flax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_checkpoint_does_not_hide_a_derivative_through_packed_state(each_next_default):
    def trained(rate):
        tx, start = adam_jax.adam(rate, state_format="16bit"), jnp.ones(4)
        advance = jax.checkpoint(lambda params, state: step(tx, params, state, params**2))
        return advance(*advance(*advance(start, tx.init(start))))[0].sum()

    with pytest.raises(TypeError, match="across steps through packed"):
        jax.eval_shape(jax.grad(trained), 0.1)
