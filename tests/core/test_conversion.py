"""`convert_state` and `load_master_weights` restart nothing unasked, and refuse what is unclear."""

import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from jax.sharding import AxisType, NamedSharding

import adam_jax
from tests.helpers import noisy, run, step

RATE = optax.linear_schedule(0.1, 0.0, 200)
# These keys are field names of states too.
GRADS = {"count": noisy(110, 4, mean=1.0), "mu": {"value": noisy(110, 3)}}
EARLY, LATE = (jax.tree.map(lambda g, s=s: g[s], GRADS) for s in (slice(100), slice(100, None)))
ADAM = adam_jax.adam(RATE)


@pytest.fixture(params=["typed", "restored"])
def saved(request):
    def restored(state):
        state = dict(state) if isinstance(state, dict) else state  # Flax takes no OrderedDict.
        return serialization.msgpack_restore(serialization.to_bytes(state))

    return restored if request.param == "restored" else lambda state: state


def three_stages(rate):
    stages = adam_jax.scale_by_moments(), adam_jax.bias_correction()
    return adam_jax.chain(*stages, adam_jax.scale_by_learning_rate(rate))


def named(tx):
    return optax.named_chain(("mu", optax.identity()), ("count", tx))


def in_groups(tx):
    return optax.partition({"a": tx, "inner_state": tx}, {"count": "a", "mu": "inner_state"})


SAME_RUN = {
    "a constant decay becomes a schedule": (
        adam_jax.adamw(RATE, weight_decay=0.1),
        adam_jax.adamw(RATE, weight_decay=optax.constant_schedule(0.1)),
        {},
    ),
    "to the three stages": (optax.adam(RATE), three_stages(RATE), {}),
    "from the three stages": (three_stages(RATE), optax.adam(RATE), {}),
    "in a named chain": (named(optax.adam(RATE)), named(three_stages(RATE)), {}),
    "split into groups": (ADAM, in_groups(ADAM), {}),
    "groups merged": (in_groups(ADAM), ADAM, {}),
    "MultiSteps added": (ADAM, adam_jax.chain(optax.MultiSteps(ADAM, 1)), {"add": True}),
    "MultiSteps dropped": (optax.MultiSteps(ADAM, 1), ADAM, {"drop": True}),
    "apply_if_finite added": (ADAM, optax.apply_if_finite(ADAM, 3), {"add": True}),
    "groups wrapped": (in_groups(ADAM), optax.apply_if_finite(in_groups(ADAM), 3), {"add": True}),
    "injection added": (ADAM, optax.inject_hyperparams(adam_jax.adam)(RATE), {"add": True}),
}


@pytest.mark.parametrize("name", SAME_RUN)
@pytest.mark.sweep(5)
def test_a_converted_run_goes_on_as_if_unbroken(name, saved):
    old, new, asked = SAME_RUN[name]
    _, params, state = run(old, EARLY)
    for option in asked:
        with pytest.raises(ValueError, match=f"{option}=True") as error:
            adam_jax.convert_state(saved(state), new.init(params))
        assert str(error.value).count("=True") == 1
    state = adam_jax.convert_state(saved(state), new.init(params), **asked)
    assert len({x.unsafe_buffer_pointer() for x in jax.tree.leaves(state)}) == len(
        jax.tree.leaves(state)
    )
    resumed, unbroken = run(new, LATE, params, state)[1:], run(new, GRADS)[1:]
    chex.assert_trees_all_close(resumed, unbroken, rtol=1e-4, atol=1e-5)


def test_parts_are_matched_by_what_they_hold_and_not_by_their_order():
    parts = optax.scale_by_belief(), optax.trace(0.5), optax.scale_by_adam()
    _, params, state = run(optax.chain(*parts), EARLY)
    converted = adam_jax.convert_state(state, optax.chain(*parts[::-1]).init(params))
    chex.assert_trees_all_equal(converted, state[::-1])


@pytest.mark.parametrize("state_format", ["auto", "16bit"])
@pytest.mark.parametrize(
    "other",
    [
        adam_jax.adabelief,
        functools.partial(adam_jax.lp_adam, p=3),
        functools.partial(adam_jax.rmsprop, centered=True, bias_correction=True),
    ],
)
def test_the_state_of_another_optimizer_is_refused(other, state_format):
    pair = [make(0.1, state_format=state_format) for make in (adam_jax.adam, other)]
    for old, new in (pair, pair[::-1]):
        with pytest.raises(ValueError, match="different optimizers"):
            adam_jax.convert_state(old.init(1.0), new.init(1.0), add=True, drop=True)
    with pytest.raises(TypeError, match="optimizer"):
        pair[0].update(1.0, pair[1].init(1.0))


def test_what_is_ambiguous_is_refused():
    once, twice = optax.trace(0.5), optax.chain(optax.trace(0.5), optax.trace(0.9))
    with pytest.raises(ValueError, match="could continue any of 0/trace, 1/trace"):
        adam_jax.convert_state(twice.init(1.0), once.init(1.0), drop=True)

    accumulated = optax.MultiSteps(ADAM, 4)
    _, params, state = run(accumulated, EARLY)
    like = optax.chain(accumulated, optax.scale_by_schedule(RATE)).init(params)
    with pytest.raises(ValueError, match="1/count could continue any of.*reset"):
        adam_jax.convert_state(state, like)
    like = like[0], like[1]._replace(count=jnp.int32(100))
    converted = adam_jax.convert_state(state, like, reset=lambda path: path == "1/count")
    chex.assert_trees_all_equal(converted, (state, like[1]))


def test_a_schedule_does_not_start_at_zero_unasked():
    state, like = optax.sgd(0.1).init(1.0), optax.sgd(RATE).init(1.0)
    with pytest.raises(ValueError, match="no 1/count. Pass add=True"):
        adam_jax.convert_state(state, like)


def test_new_moments_get_a_correction_from_the_start():
    _, params, state = run(optax.sgd(RATE), EARLY)
    state = adam_jax.convert_state(state, three_stages(RATE).init(params), add=True)
    assert (state[0].count, state[1].step, state[2].count) == (0, 0, 100)


def test_a_renamed_layer_is_not_advised_away():
    with pytest.raises(ValueError, match="no 0/mu/new.*no 0/mu/old.*rename"):
        adam_jax.convert_state(ADAM.init({"old": 1.0}), ADAM.init({"new": 1.0}))


def test_boxes_may_come_and_go(saved):
    params = {"value": jnp.ones(2), "head": {"value": jnp.ones(3)}}
    boxed = jax.tree.map(lambda x: nn.Partitioned(x, (None,)), params)
    states = [ADAM.update(tree, ADAM.init(tree))[1] for tree in (params, boxed)]
    for source in states:
        for tree, expected in zip((params, boxed), states, strict=True):
            chex.assert_trees_all_equal(
                adam_jax.convert_state(saved(source), ADAM.init(tree)), expected
            )


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("state_format", ["auto", "8bit"])
@pytest.mark.sweep(3)
def test_new_master_bits_are_sharded_like_the_moments(state_format, kind):
    mesh = jax.make_mesh((8,), ("x",), (kind,), devices=jax.devices("cpu"))
    params = jax.device_put({"w": jnp.ones((8, 4), jnp.bfloat16)}, NamedSharding(mesh, jax.P("x")))
    old = adam_jax.adam(0.1, state_format=state_format)
    like = jax.eval_shape(adam_jax.chain(old, master_bits=24).init, params)
    (low_bits,) = adam_jax.convert_state(old.init(params), like)[-1]
    assert low_bits["w"].sharding.is_equivalent_to(params["w"].sharding, 2)
    assert not low_bits["w"].any()


class Anchored(adam_jax.Stage):
    slots = {"anchor": adam_jax.Slot(precise=True)}

    def start(self, slot, weight):
        return weight

    def update(self, g, old, at):
        return g + at.keep(anchor=old.anchor).anchor - at.weight


@pytest.mark.parametrize(
    ("part", "field", "known"),
    [
        (adam_jax.average_weights(0.9), "average", True),
        (optax.MultiSteps(adam_jax.average_weights(0.9), 2), "average", True),
        (optax.contrib.schedule_free(optax.sgd(0.1), 0.1), "z", False),
        (Anchored(), "anchor", False),
    ],
)
@pytest.mark.sweep(3)
def test_every_copy_of_the_weights_starts_from_the_loaded_ones(part, field, known):
    tx = adam_jax.chain(optax.trace(0.5), part, state_format="float32", master_bits=32)
    params, weights = {"w": jnp.zeros(8, jnp.bfloat16)}, {"w": noisy(1, 8)[0]}
    _, state = tx.update(optax.tree.ones_like(params), tx.init(params), params)
    if not known:
        with pytest.raises(ValueError, match="copy of the old weights.*tx=optimizer"):
            adam_jax.load_master_weights(state, params, weights)
    params, state = adam_jax.load_master_weights(state, params, weights, tx=None if known else tx)
    chex.assert_trees_all_equal(optax.tree.get(state, field), weights)
    chex.assert_trees_all_equal(adam_jax.master_weights(state, params), weights)
    assert (state[0].trace["w"] == 1).all()


@pytest.mark.parametrize("restore", [jax.device_get, lambda x: jax.device_put(jax.device_get(x))])
def test_offloaded_state_that_was_restored_to_another_memory(restore):
    tx, params = adam_jax.chain(optax.trace(0.5), ADAM, offload=True), jnp.ones(8)
    state, advance = (
        restore(tx.init(params)),
        jax.jit(functools.partial(step, tx), donate_argnums=(0, 1)),
    )
    with pytest.raises(ValueError, match=r"host memory.*convert_state"):
        advance(params, state, params + 0)
    eager = step(tx, params, state, params)
    donated = advance(params + 0, adam_jax.convert_state(state, tx.init(params)), params)
    for _, new in eager, donated:
        assert {x.sharding.memory_kind for x in jax.tree.leaves(new) if x.ndim} == {"pinned_host"}
    chex.assert_trees_all_close(*jax.device_get((eager, donated)))


@pytest.mark.parametrize("first", [Anchored(), optax.scale_by_factored_rms(), optax.ema(0.5)])
def test_a_new_schedule_takes_the_step_from_any_part_that_counts_steps(first, saved):
    _, params, state = run(adam_jax.chain(first, optax.sgd(0.1)), EARLY)
    like = adam_jax.chain(first, optax.sgd(RATE)).init(params)
    assert adam_jax.convert_state(saved(state), like)[1][1].count == 100


def test_a_count_of_unknown_meaning_is_not_passed_over():
    old, new = (optax.chain(optax.apply_every(3), optax.sgd(rate)) for rate in (0.1, RATE))
    with pytest.raises(ValueError, match="could continue any of 0/count"):
        adam_jax.convert_state(old.init(1.0), new.init(1.0), add=True)


def test_reset_may_return_a_numpy_bool():
    like = ADAM.init(jnp.ones(3))
    chex.assert_trees_all_equal(
        adam_jax.convert_state(ADAM.init(1.0), like, reset=lambda _: np.True_), like
    )


def test_offloaded_state_that_orbax_restored_to_the_host(tmp_path):
    tx, params = adam_jax.chain(ADAM, offload=True), jnp.ones(8)
    _, state = step(tx, params, tx.init(params), params)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run", tx.init(params))
    restored = adam_jax.convert_state(restored, like=tx.init(params))
    advance = jax.jit(functools.partial(step, tx), donate_argnums=(0, 1))
    resumed, unbroken = (advance(params + 0, s, params) for s in (restored, state))
    chex.assert_trees_all_equal(*jax.device_get((resumed, unbroken)))


@pytest.mark.parametrize("wrap", [optax.flatten, lambda tx: tx])
def test_a_copy_of_any_shape_is_noticed(wrap):
    tx = adam_jax.chain(wrap(optax.contrib.schedule_free_sgd(0.1)), master_bits=32)
    params = {"a": jnp.zeros([], jnp.bfloat16), "b": jnp.zeros([], jnp.bfloat16)}
    with pytest.raises(ValueError, match="copy of the old weights"):
        adam_jax.load_master_weights(tx.init(params), params, {"a": 1.0, "b": 2.0})


def test_a_format_changes_under_jit():
    old, new = (adam_jax.rmsprop(RATE, centered=True, state_format=x) for x in ("auto", "16bit"))
    _, params, state = run(old, EARLY)
    assert jax.jit(lambda s: adam_jax.convert_state(s, new.init(params)))(state)[0].count == 100


def test_labels_may_spell_a_state_s_fields_and_a_group_may_be_empty(saved):
    groups = {"mu": adam_jax.lion(0.1), "count": adam_jax.adam(0.1, state_format="8bit")}
    tx, params = optax.partition(groups, "mu"), {"0": nn.Partitioned(jnp.ones(2), (None,))}
    _, state = tx.update(params, tx.init(params), params)
    chex.assert_trees_all_equal(adam_jax.convert_state(saved(state), tx.init(params)), state)
