"""Rounding noise under the periods, shapes and lost states that could make it repeat."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adam_jax
from adam_jax.storage.noise import Clock
from tests.helpers import OPTIMIZERS, mean, noisy, run

SPACING = 2.0**-8  # Of bfloat16, just below 1.


@pytest.mark.parametrize("name", ["sgd", "momentum", "adam", "rmsprop", "16bit", "lion"])
@pytest.mark.sweep(2)
def test_the_state_may_be_made_anew_on_every_step(name):
    tx = {**OPTIMIZERS, "lion": adam_jax.lion}[name](5e-4)
    fresh = optax.stateless(lambda grads, params: tx.update(grads, tx.init(params), params)[0])
    grads = jnp.bfloat16(noisy(200, 4096, mean=1.0))
    expected, actual = (
        1 - np.float64(run(fresh, grads.astype(dtype), jnp.ones(4096, dtype))[1])
        for dtype in (jnp.float32, jnp.bfloat16)
    )
    np.testing.assert_allclose(actual.mean(), expected.mean(), rtol=0.05)
    assert actual.max() < expected.max() + 6 * np.sqrt(expected.max() * SPACING)


def test_no_weight_runs_away_even_if_the_gradient_never_varies():
    tx = adam_jax.sgd(1e-4)
    fresh = optax.stateless(lambda grads, params: tx.update(grads, tx.init(params), params)[0])
    grads = jnp.ones((200, 4096), jnp.bfloat16)
    assert run(fresh, grads, grads[0])[1].min() > 1 - 6 * SPACING


def test_no_period_of_the_gradients_resonates():
    tx, start = adam_jax.sgd(1e-4), jnp.ones(512, jnp.bfloat16)

    def error(period):
        def body(event, weights):
            state = optax.tree.set(tx.init(start), rounding_count=event * period)
            return weights + tx.update(start, state, weights)[0]

        return jnp.sqrt(jnp.mean((jax.lax.fori_loop(0, 200, body, start).astype("f") - 0.98) ** 2))

    periods = np.int32([*range(1, 1300), *(2 ** np.arange(11, 23))])
    independent = np.sqrt(200 * 1e-4 * (SPACING - 1e-4))
    assert jax.vmap(error)(periods).max() < 2 * independent


@pytest.mark.parametrize("shape", [(256, 4544), (256, 1024), (610, 987), (64, 16, 256)])
def test_no_row_or_column_stands_out(shape):
    tx, weights = adam_jax.sgd(SPACING / 2), jnp.ones(shape, jnp.bfloat16)
    moved = np.asarray(tx.update(weights, tx.init(weights), weights)[0] != 0)
    for axis, length in enumerate(shape):
        if length >= 64:
            assert abs(moved.mean(axis) - 0.5).max() < 6 * 0.5 / np.sqrt(length)


def test_weights_that_move_alike_do_not_fall_into_lockstep():
    grads = jnp.ones((2000, 4096), jnp.bfloat16)
    _, weights, _ = run(adam_jax.sgd(1e-4), grads, grads[0])
    deviation = np.sqrt(0.2 * SPACING)
    np.testing.assert_allclose(np.float64(weights).std(), deviation, rtol=0.1)
    assert abs(mean(weights) - 0.8) < 4 * deviation / 64


def test_leaves_and_slots_get_different_noise():
    ones = jnp.ones((1, 1024), jnp.bfloat16)
    first, second = run(adam_jax.sgd(SPACING / 2), [ones, ones], [ones[0], ones[0]])[1]
    assert 0.4 < mean(first != second) < 0.6

    def two_slots(step):
        draws = Clock.at(step).noise(0, 0).draws(())
        return [draws.even(slot) for slot in (0, 1)]

    draws = np.float64(jax.vmap(two_slots)(jnp.arange(1000, dtype=jnp.uint32)))
    assert np.histogram2d(*draws, bins=4)[0].min() > 0.8 * 1000 / 16


@pytest.mark.parametrize("between", [[], [optax.identity()], [optax.trace(0.0)]])
@pytest.mark.parametrize("count", [2, 9])
@pytest.mark.sweep(2)
def test_stages_get_different_noise(count, between):
    class Copy(adam_jax.Stage):
        slots = {"copy": adam_jax.Slot()}

        def update(self, g, old, at):
            at.keep(copy=g)
            return g

    tx = adam_jax.chain(Copy(), *between, *[Copy()] * (count - 1), state_format="16bit")
    halfway = jnp.full(4096, 1 - SPACING / 2)
    copies = [x for x in jax.tree.leaves(tx.update(halfway, tx.init(halfway))[1]) if x.ndim]
    for first, second in itertools.combinations(copies, 2):
        assert 0.4 < mean(first != second) < 0.6
