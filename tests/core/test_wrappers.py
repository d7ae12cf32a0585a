"""Optax's wrappers and odd parts inside `adam_jax.chain`, on 16-bit weights."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adam_jax
from tests.core.test_chain import Cautious
from tests.helpers import mean, movement, noisy, run, state_bytes, step, temporary_bytes, types

ONES = jnp.ones(1024, jnp.bfloat16)


class Cycle(NamedTuple):
    count: jax.Array


def cycling(state):
    """Changes nothing, and has a count that never gets past 1."""
    return optax.GradientTransformation(
        lambda _: state, lambda g, s, _: (g, s._replace(count=1 - s.count))
    )


@pytest.mark.parametrize(
    "parts",
    [
        (adam_jax.sgd(1e-6), optax.apply_every(2)),
        (optax.apply_every(2), adam_jax.rmsprop(1e-4, decay=0.999)),
        (optax.sgd(1e-5), cycling(Cycle(jnp.int32(0)))),
        (optax.sgd(1e-5), cycling(optax.ScaleByScheduleState(jnp.int32(0)))),
    ],
)
@pytest.mark.sweep(3)
def test_noise_does_not_repeat_because_a_count_does(parts):
    expected = movement(optax.chain(*parts), jnp.float32, spread=0)
    actual = movement(adam_jax.chain(*parts), jnp.bfloat16, spread=0)
    np.testing.assert_allclose(actual, expected, rtol=0.04)


WRAPPERS = {
    "partition": lambda make: optax.partition({"all": make(1e-3)}, "all"),
    "masked": lambda make: optax.masked(make(1e-3), True),
    "inject_hyperparams": lambda make: optax.inject_hyperparams(lambda rate: make(rate))(1e-3),
    "apply_if_finite": lambda make: optax.apply_if_finite(make(1e-3), 3),
    "optax.chain": lambda make: optax.chain(optax.masked(adam_jax.chain(make(1e-3)), True)),
    "jit": lambda make: optax.GradientTransformation(*map(jax.jit, make(1e-3))),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(
    ("own", "of_chain", "size"),
    [("auto", "8bit", 2), ("float32", "8bit", 8), ("8bit", "float32", 2), ("auto", "auto", 4)],
)
@pytest.mark.sweep(5)
def test_a_format_reaches_into_any_wrapper_unless_the_part_has_its_own(
    wrapper, own, of_chain, size
):
    inner = WRAPPERS[wrapper](lambda rate: adam_jax.adam(rate, state_format=own))
    tx = adam_jax.chain(inner, state_format=of_chain)
    assert state_bytes(tx, ONES) == size * ONES.size
    _, weights, state = run(tx, jnp.stack([ONES] * 100), ONES)
    assert types(state) == types(tx.init(ONES))
    np.testing.assert_allclose(mean(weights), 0.9, rtol=0.005)


def test_each_group_of_a_partition_has_its_format():
    groups = {
        "embed": adam_jax.adamw(1e-3, state_format="float32"),
        "rest": adam_jax.adamw(1e-3),
        "no 8 bits": adam_jax.lion(1e-3),
        "optax": optax.adam(1e-3),
    }
    tx = adam_jax.chain(optax.partition(groups, {key: key for key in groups}), state_format="8bit")
    (state,) = tx.init(dict.fromkeys(groups, ONES))
    sizes = {
        key: sum(x.itemsize for x in jax.tree.leaves(own) if x.ndim)
        for key, own in state.inner_states.items()
    }
    assert sizes == {"embed": 8, "rest": 2, "no 8 bits": 2, "optax": 4}


def test_a_jitted_optimizer_is_not_confused_by_its_use_in_a_chain():
    tx = WRAPPERS["jit"](adam_jax.adam)
    assert state_bytes(adam_jax.chain(tx, state_format="8bit"), ONES.astype("f")) == 2 * ONES.size
    assert state_bytes(tx, ONES.astype("f")) == 8 * ONES.size


def test_lookahead_can_reset_packed_state():
    params = optax.LookaheadParams.init_synced(ONES)

    def moved(compose, make, params):
        tx = compose(optax.lookahead(make(1e-3), 4, 0.5, reset_state=True))
        return jax.lax.fori_loop(
            0, 200, lambda _, c: step(tx, *c, params.fast), (params, tx.init(params))
        )[0]

    actual = moved(lambda tx: adam_jax.chain(tx, state_format="8bit"), adam_jax.adam, params)
    expected = moved(optax.chain, optax.adam, optax.tree.cast(params, "f"))
    np.testing.assert_allclose(mean(actual.slow), mean(expected.slow), rtol=0.005)


@pytest.mark.parametrize("wrap", [lambda tx: tx, lambda tx: optax.MultiSteps(tx, 2)])
@pytest.mark.parametrize(
    ("inner", "message"),
    [
        (adam_jax.chain(adam_jax.adam(1e-4), master_bits=32), "master_bits belongs on the outer"),
        (adam_jax.chain(adam_jax.adam(1e-4), offload=True), "offload belongs on the outer"),
        (adam_jax.round_stochastically(), r"remove round_stochastically\(\).*convert_state"),
    ],
)
def test_what_an_inner_part_cannot_do_is_refused(inner, message, wrap):
    with pytest.raises(ValueError, match=message):
        adam_jax.chain(wrap(inner)).init(ONES)


def by_dtype(dtype, yes, no):
    return lambda tree: jax.tree.map(lambda x: yes if x.dtype == dtype else no, tree)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn])
@pytest.mark.parametrize(
    "make",
    [
        lambda pick: optax.partition({0: optax.set_to_zero(), 1: adam_jax.adam(0.1)}, pick(0, 1)),
        lambda pick: optax.partition({"a": optax.sgd(0.1), "b": optax.sgd(1.0)}, pick("a", "b")),
        lambda pick: optax.masked(optax.set_to_zero(), pick(True, False)),
        lambda pick: optax.MultiSteps(adam_jax.adamw(0.1, mask=pick(False, True)), 2),
    ],
)
def test_picking_weights_by_their_dtype_is_refused(make, dtype):
    params = {"base": jnp.ones(4, dtype), "adapter": jnp.ones(4)}
    with pytest.raises(ValueError, match="by their dtype.*pass the tree"):
        adam_jax.chain(make(lambda *labels: by_dtype(dtype, *labels))).init(params)
    adam_jax.chain(make(lambda *labels: by_dtype(dtype, *labels)(params))).init(params)


def test_labels_by_dtype_from_a_comprehension_are_refused():
    def labels(tree):
        return {key: int(weight.dtype == jnp.bfloat16) for key, weight in tree.items()}

    tx = adam_jax.chain(optax.partition({0: optax.sgd(0.1), 1: optax.set_to_zero()}, labels))
    with pytest.raises(ValueError, match="by their dtype"):
        tx.init({"base": ONES, "adapter": jnp.ones(4)})


@pytest.mark.parametrize(
    "mask",
    [
        lambda tree: jax.tree.map(lambda x: jnp.issubdtype(x.dtype, jnp.floating), tree),
        lambda tree: {"w": tree["w"].ndim > 0},
    ],
)
def test_a_mask_that_widening_does_not_change_is_accepted(mask):
    tx, params = adam_jax.chain(optax.masked(optax.scale(-0.5), mask)), {"w": ONES}
    assert mean(step(tx, params, tx.init(params), params)[0]["w"]) == 0.5


@pytest.mark.parametrize("base", [jnp.bfloat16, jnp.float8_e4m3fn])
def test_frozen_weights_beside_master_bits_have_no_state(base):
    params = {"base": {"w": jnp.ones(4096, base)}, "lora": ONES}
    trained = adam_jax.chain(adam_jax.sgd(2.0**-20), master_bits=32)
    groups = {"train": trained, "freeze": optax.set_to_zero()}
    tx = optax.partition(groups, {"base": "freeze", "lora": "train"})
    assert state_bytes(tx, params) == 2 * ONES.size

    loaded = {"base": {"w": jnp.ones(4096)}, "lora": jnp.full(1024, 1.001)}
    params, state = adam_jax.load_master_weights(tx.init(params), params, loaded)
    params, state = step(tx, params, state, optax.tree.ones_like(params))
    expected = {"base": {"w": jnp.ones(4096, base)}, "lora": loaded["lora"] - 2.0**-20}
    chex.assert_trees_all_equal(adam_jax.master_weights(state, params), expected, strict=True)


def test_a_float8_base_inside_a_chain_with_master_bits():
    params = {"base": jnp.ones(8, jnp.float8_e4m3fn), "lora": ONES}
    groups = {"lora": adam_jax.sgd(0.5), "base": optax.set_to_zero()}
    tx = adam_jax.chain(optax.partition(groups, {key: key for key in groups}), master_bits=32)
    assert state_bytes(tx, params) == 2 * ONES.size
    new, _ = step(tx, params, tx.init(params), params)
    chex.assert_trees_all_equal(new, {"base": params["base"], "lora": ONES / 2}, strict=True)


@pytest.mark.parametrize("state_format", ["auto", "8bit"])
@pytest.mark.parametrize("wrapper", ["partition", "inject_hyperparams", "optax.chain"])
@pytest.mark.sweep(2)
def test_a_wrapper_adds_no_scratch_to_a_row_update(wrapper, state_format):
    table, rows = jax.ShapeDtypeStruct((2**20, 32), "f"), jax.ShapeDtypeStruct((64,), "i")
    tx = adam_jax.chain(WRAPPERS[wrapper](adam_jax.adamw), state_format=state_format)
    assert temporary_bytes(tx, table, jnp.ones((64, 32)), rows=rows) < table.size // 8


def test_gradients_for_each_example():
    private = optax.contrib.dpsgd(0.25, l2_norm_clip=100.0, noise_multiplier=0.0, key=0)
    tx, weights = adam_jax.chain(private), jnp.ones(3, jnp.bfloat16)
    new, _ = step(tx, weights, tx.init(weights), jnp.ones((4, 3), jnp.bfloat16))
    chex.assert_trees_all_equal(new, 0.75 * weights, strict=True)


@pytest.mark.parametrize("compose", [adam_jax.chain, optax.chain])
@pytest.mark.parametrize("make", [adam_jax.transformation, adam_jax.chain])
@pytest.mark.parametrize("wrap", [lambda tx: optax.masked(tx, True), optax.chain])
def test_a_stage_that_cannot_see_the_gradient_refuses(wrap, make, compose):
    tx = compose(adam_jax.adam(1e-3), wrap(make(Cautious())))
    with pytest.raises(ValueError, match="at.gradient, which is not known here"):
        tx.update(ONES, tx.init(ONES), ONES)


def test_a_wrapped_chain_does_not_take_an_optimizer_s_output_for_the_gradient():
    inner = adam_jax.chain(optax.clip(1.0), Cautious())
    tx = adam_jax.chain(adam_jax.adam(1e-3), optax.masked(inner, True))
    with pytest.raises(ValueError, match="at.gradient, which is not known here"):
        tx.update(ONES, tx.init(ONES), ONES)


def test_a_stage_sees_the_gradient_of_its_own_chain_inside_a_wrapper():
    tx = adam_jax.chain(optax.masked(adam_jax.chain(adam_jax.sgd(1.0, 0.5), Cautious()), True))
    np.testing.assert_array_equal(run(tx, np.float32([4, -1, 1]))[0], [-4, 0, -1.5])


def test_an_eager_step_calls_optax_parts_anew():
    config = {}
    tx = adam_jax.chain(optax.sgd(lambda _: config["rate"]))
    state = tx.init(ONES)
    for rate in (0.5, 0.25, 0.125, 0.0):
        config["rate"] = rate
        updates, state = tx.update(ONES, state, ONES)
        assert mean(updates) == -rate


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_an_init_may_read_the_weights_with_numpy(dtype):
    def init(params):
        return optax.TraceState(jnp.zeros_like(params) + float(np.asarray(params).max()))

    tx = adam_jax.chain(optax.GradientTransformation(init, optax.trace(0.5).update))
    weights = jnp.asarray(noisy(1, 8)[0], dtype).clip(max=0.5)
    state = tx.init(weights)
    for update in (tx.update, jax.jit(tx.update)):
        updates, new = update(0 * weights, state, 0 * weights)
        chex.assert_trees_all_equal(updates, jnp.full(8, 0.25, dtype), strict=True)
        assert new[0].trace.dtype == dtype


def test_only_arrays_at_a_weight_s_place_are_narrowed():
    tx = adam_jax.chain(optax.scale_by_factored_rms(min_dim_size_to_factor=2), state_format="16bit")
    state, _ = tx.init({"w": jnp.ones((4, 8)), "b": jnp.ones(4)})
    assert (state.v_row["w"].dtype, state.v["b"].dtype) == (jnp.float32, jnp.bfloat16)


def test_an_optimizer_that_a_part_runs_on_weights_of_its_own_still_rounds():
    def inner_loop(updates, _):
        tx = adam_jax.sgd(1e-3)
        return updates * step(tx, ONES, tx.init(ONES), ONES)[0].astype("f").mean()

    tx = adam_jax.chain(optax.stateless(inner_loop))
    np.testing.assert_allclose(tx.update(1.0, tx.init(1.0), 1.0)[0], 0.999, atol=2e-4)
