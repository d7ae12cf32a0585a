"""The "16bit" and "8bit" state formats."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adam_jax
from tests import reference
from tests.helpers import (
    PACKED,
    adam_bound,
    noisy,
    relative_error,
    run,
    updates_of,
)

pytestmark = pytest.mark.parametrize("state_format", PACKED)
TOLERANCE = {"16bit": 0.025, "8bit": 0.22}
NAMES = ["adam", "adamax"]


def both(name, state_format, grads, **options):
    tx = getattr(adam_jax, name)(1.0, state_format=state_format, **options)
    return updates_of(tx, np.float32(grads)), -getattr(reference, name)(
        np.float32(grads), **options
    )


@pytest.mark.parametrize("mean", [0.0, 1.0])
@pytest.mark.parametrize("b2", [0.9, 0.999, 0.9999])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sweep(5)
def test_error_is_small_and_is_not_a_bias(state_format, name, b2, mean):
    actual, expected = both(name, state_format, noisy(3000, 1024, (1e-6, 10), mean), b2=b2)
    assert relative_error(actual[-10:], expected[-10:]) < TOLERANCE[state_format]
    gain = (actual * expected)[-1000:].sum() / (expected**2)[-1000:].sum()
    assert abs(gain - 1) < TOLERANCE[state_format] / 8


def patterns(steps=2000, size=256):
    t, grads = np.arange(steps)[:, None], noisy(steps, size, (1e-3, 1e1), mean=1.0)
    chance = np.random.default_rng(1).random(grads.shape)
    scale = np.geomspace(1e-3, 1e1, size)
    return {
        "sparse": grads * (chance < 0.01),
        "constant": scale + 0 * t,
        "period 2": scale * np.where(t % 2, 1.5, -1),
        "period 55": scale * (t % 55 == 0),
        "vanishing": grads * 0.995**t,
        "outliers": grads * np.where(chance < 1e-3, 1e4, 1),
    }


@pytest.mark.parametrize("b2", [0.9, 0.999, 0.9999])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sweep(5)
def test_awkward_gradients_move_weights_as_far_as_they_should(state_format, name, b2):
    series = patterns()
    actual, expected = both(name, state_format, np.stack(list(series.values()), 1), b2=b2)
    for index, pattern in enumerate(series):
        ours, exact = actual[:, index], expected[:, index]
        assert abs(ours.sum() / exact.sum() - 1) < TOLERANCE[state_format] / 4, pattern
        longest = abs(exact).max() * (1 + 5 * TOLERANCE[state_format])
        if (name, b2, state_format) == ("adamax", 0.9, "8bit"):
            longest = 3.5  # With b1 = b2 nothing pulls m/u back, so only the top notch bounds it.
        assert abs(ours).max() <= longest, pattern


@pytest.mark.parametrize("eps", [1e-8, 0.0])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sweep(3)
def test_steps_are_bounded_at_every_scale(state_format, name, eps):
    grads = noisy(300, 760, (1e-38, 1e37), mean=1.0) * (np.arange(300) % 100 < 50)[:, None]
    updates = updates_of(getattr(adam_jax, name)(1.0, eps=eps, state_format=state_format), grads)
    assert abs(updates).max() < adam_bound()
    assert (updates[:50, 400:].mean(0) < -0.1).all()


@pytest.mark.parametrize("b2", [0.9, 0.9999])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sweep(3)
def test_a_weight_comes_to_rest(state_format, name, b2):
    grads = noisy(1500, 256, (1e-12, 1e6)) * (np.arange(1500) < 100)[:, None]
    updates = updates_of(getattr(adam_jax, name)(1.0, b2=b2, state_format=state_format), grads)
    assert abs(updates[-100:]).max() < 1e-20


@pytest.mark.parametrize(("b1", "b2"), [(0.9, 0.999), (0.9, 0.9999), (0.0, 0.9999), (0.99, 0.999)])
@pytest.mark.sweep(3)
def test_early_steps_and_lone_gradients_have_their_full_size(state_format, b1, b2):
    late = np.arange(20_001)[:, None] == 20_000
    for grads in (np.ones((30, 1)), late):
        actual, expected = both("adam", state_format, grads * np.geomspace(1, 4, 256), b1=b1, b2=b2)
        np.testing.assert_allclose(
            actual[-30:].mean(1), expected[-30:].mean(1), TOLERANCE[state_format] / 4
        )


def test_a_frozen_leaf_keeps_its_moments(state_format):
    tx, params = adam_jax.adam(0.1, state_format=state_format), [jnp.ones(1024)] * 2
    _, state = tx.update(params, tx.init(params))
    (_, before), _ = adam_jax.read_moments(state)
    state = jax.lax.fori_loop(0, 500, lambda _, s: tx.update([params[0], None], s)[1], state)
    (_, after), _ = adam_jax.read_moments(state)
    np.testing.assert_allclose(after, before, rtol=1 / 8)
    np.testing.assert_allclose(after.mean(), 0.1, rtol=0.05)


def test_each_moment_beyond_the_8_bit_range_keeps_its_ratio(state_format):
    _, params, state = run(optax.adam(1.0), np.full((50, 1024), 1e12, np.float32))
    tx = adam_jax.adam(1.0, state_format=state_format)
    update, _ = tx.update(jnp.zeros(1024), adam_jax.convert_state(state, tx.init(params)))
    np.testing.assert_allclose(update, -0.9, rtol=0.25)


def test_float64_weights(state_format, x64):
    grads = np.float64([[1], [1e300]]) * np.ones((1, 2, 256))
    updates = updates_of(adam_jax.adam(1.0, state_format=state_format), grads)
    np.testing.assert_allclose(updates.mean(-1), -1, rtol=TOLERANCE[state_format] / 4)


def _in_a_loop(tx, g):
    return tx.update(jnp.ones(3), tx.update(g, tx.init(g))[1])[0].sum()


def _in_a_scan(tx, g):
    return run(tx, jnp.stack([g, jnp.ones(3)]), jnp.ones(3))[0][-1].sum()


def _in_checkpointed_steps(tx, g):
    return _in_a_loop(optax.GradientTransformation(tx.init, jax.checkpoint(jax.jit(tx.update))), g)


@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd, lambda f: jax.grad(jax.jit(f))])
@pytest.mark.parametrize("two_steps", [_in_a_loop, _in_a_scan, _in_checkpointed_steps])
@pytest.mark.sweep(5)
def test_differentiating_across_steps_raises(state_format, two_steps, derivative):
    tx = adam_jax.adam(0.1, state_format=state_format)
    with pytest.raises(TypeError, match="across steps through packed"):
        derivative(lambda g: two_steps(tx, g))(jnp.ones(3))
