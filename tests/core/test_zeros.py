"""A zero is a number, None freezes a leaf, and a skipped step is known from the part that skips."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adam_jax
from tests import reference
from tests.helpers import run, step


def average_of(tx, grads):
    return optax.tree.get(run(tx, np.float32(grads)[:, None])[2], "average")


@pytest.mark.parametrize("compose", [adam_jax.chain, optax.chain])
def test_a_zero_update_is_a_step(compose):
    rate = optax.linear_schedule(1.0, 0.0, 10)
    weights = -np.cumsum(np.maximum(1 - np.arange(100) / 10, 0))
    actual = average_of(compose(adam_jax.sgd(rate), adam_jax.average_weights(0.9)), np.ones(100))
    np.testing.assert_allclose(actual, reference.average(weights, 0.9)[-1], rtol=1e-5)


SGD, NAN = adam_jax.sgd(1.0), np.nan


def unless_bad(tx):
    return optax.apply_if_finite(tx, 9)


def in_pairs(tx):
    return optax.MultiSteps(tx, 2)


@pytest.mark.parametrize("corrected", [False, True])
@pytest.mark.parametrize(
    ("parts", "grads", "weights"),
    [
        ([unless_bad(SGD)], [NAN, 1, NAN, 0, 2], [-1, -1, -3]),
        ([unless_bad(SGD), optax.scale(2.0)], [1, NAN, 2], [-2, -6]),
        ([SGD, optax.apply_every(2)], [1, 1, 0, 0, 2, 2, 9], [-2, -2, -6]),
        ([unless_bad(in_pairs(SGD))], [1, 1, NAN, NAN, 2, NAN, 2], [-1, -3]),
        ([in_pairs(unless_bad(SGD))], [1, 1, 2, 2, 5, NAN], [-1, -3]),
        ([optax.partition({0: in_pairs(SGD), 1: in_pairs(SGD)}, 0)], [1, 1, 2, 2, 9], [-1, -3]),
        ([optax.apply_every(2), adam_jax.sgd(1.0, 0.5)], [1, 1, 1], [0, -2, -3]),
        ([optax.MultiSteps(SGD, 1, should_skip_update_fn=optax.skip_not_finite)], [1, NAN], [-1]),
    ],
)
@pytest.mark.sweep(3)
def test_the_average_waits_on_a_skipped_step(parts, grads, weights, corrected):
    tx = adam_jax.chain(*parts, adam_jax.average_weights(0.5, bias_correction=corrected))
    expected = reference.average(np.float64(weights), 0.5)[-1]
    expected /= 1 - corrected * 0.5 ** len(weights)
    np.testing.assert_allclose(average_of(tx, grads), expected, rtol=1e-6)


@pytest.mark.parametrize(
    "compose",
    [
        lambda tx, average: adam_jax.chain(tx, optax.masked(average, True)),
        lambda tx, average: adam_jax.chain(optax.chain(tx, average)),
        lambda tx, average: adam_jax.chain(optax.masked(optax.chain(tx, average), True)),
    ],
)
def test_an_average_inside_a_wrapper_waits_too(compose):
    tx = compose(in_pairs(SGD).gradient_transformation(), adam_jax.average_weights(0.5))
    assert average_of(tx, [1, 1, 2, 2, 9]) == -1.75


@pytest.mark.parametrize(
    "for_some",
    [
        optax.partition({0: in_pairs(SGD), 1: SGD}, [0, 1]),
        optax.masked(optax.apply_every(2), [True, False]),
    ],
)
def test_an_average_of_weights_that_skip_different_steps_is_refused(for_some):
    with pytest.raises(ValueError, match="skips steps for only some weights"):
        run(adam_jax.chain(for_some, adam_jax.average_weights(0.5)), [np.ones(1, "f")] * 2)


def test_none_for_an_integer_leaf_gives_an_array():
    params = {"w": jnp.ones(2), "n": jnp.int32([3, 4])}
    tx = optax.chain(adam_jax.scale_by_adam(), optax.scale(-0.5))
    updates, _ = tx.update({"w": jnp.ones(2), "n": None}, tx.init(params), params)
    np.testing.assert_array_equal(eqx.apply_updates(params, updates)["n"], [3, 4])


PARAMS = {"live": jnp.ones(2), "cold": {"a": jnp.ones(3), "b": jnp.ones(2, jnp.bfloat16)}}
FROZEN = {"live": jnp.ones(2), "cold": None}
DECAY, ADAM = adam_jax.add_decayed_weights(0.1), adam_jax.adam(0.1)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(DECAY, ADAM),
        optax.chain(DECAY, optax.clip(5.0), ADAM),
        optax.chain(adam_jax.scale_by_adam(), DECAY, adam_jax.scale_by_learning_rate(0.1)),
        optax.chain(adam_jax.scale_by_adam(), optax.scale(-0.1)),
        adam_jax.chain(DECAY, optax.clip(5.0), ADAM, master_bits=32),
        adam_jax.chain(DECAY, optax.trace(0.5), ADAM),
        adam_jax.chain(optax.apply_if_finite(optax.chain(DECAY, ADAM), 3)),
    ],
)
@pytest.mark.sweep(3)
def test_none_freezes_a_leaf_through_every_stage(tx, transform):
    advance = transform(lambda *arguments: step(tx, *arguments))
    params, before = advance(PARAMS, tx.init(PARAMS), PARAMS)
    new, after = advance(params, before, FROZEN)
    chex.assert_trees_all_equal(new["cold"], params["cold"], strict=True)
    assert (new["live"] < params["live"]).all()
    kept = [[x for _, x in optax.tree.get_all_with_path(s, "cold")] for s in (before, after)]
    assert kept[0]
    chex.assert_trees_all_equal(*kept)


def test_an_optax_part_that_cannot_take_none_is_refused():
    tx = adam_jax.chain(in_pairs(ADAM))
    with pytest.raises(ValueError, match="cannot take None as a gradient"):
        tx.update(FROZEN, tx.init(PARAMS), PARAMS)


def test_the_average_of_a_frozen_leaf_goes_on():
    tx = adam_jax.chain(SGD, adam_jax.average_weights(0.5))
    params, state = step(tx, PARAMS, tx.init(PARAMS), PARAMS)
    _, state = step(tx, params, state, FROZEN)
    average = optax.tree.get(state, "average")["cold"]
    np.testing.assert_array_equal(np.concatenate(jax.tree.leaves(average)), 0.25)
