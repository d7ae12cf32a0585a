"""bfloat16 and float16, with default settings."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adam_jax
from adam_jax.storage.rounding import round_moment
from tests import reference
from tests.helpers import (
    FORMATS,
    OPTIMIZERS,
    adam_bound,
    adam_chain,
    mean,
    movement,
    noisy,
    relative_error,
    run,
    types,
    updates_of,
)

NARROW = [jnp.bfloat16, jnp.float16]


def ones(*shape, dtype=jnp.bfloat16):
    return jnp.ones((*shape, 1024), dtype)


@pytest.mark.parametrize("make", [adam_jax.adam, adam_jax.adamax, adam_jax.amsgrad, adam_chain])
def test_float16_gradients(make):
    updates = updates_of(make(1e-3), jnp.float16([[1e-3, 4e-3, 300]]), jnp.ones(3))
    np.testing.assert_allclose(updates, -1e-3, rtol=1e-4)


def test_float16_weights():
    weights = jnp.ones((3, 32768), jnp.float16)
    grads = jnp.float16([0, 1e-3, 300])[:, None] * weights[None]
    updates, _, state = run(adam_jax.adam(1e-3), grads, weights)
    np.testing.assert_allclose([mean(row) for row in updates[0]], [0, -1e-3, -1e-3], rtol=3e-3)
    assert state[0].mu.dtype == state[0].nu.dtype == jnp.float32


@pytest.mark.parametrize("name", ["adam", "adamax"])
def test_bfloat16_moments_do_not_stick(name):
    series = np.repeat([1, 2.0**-7], [1000, 5000])
    tx = getattr(adam_jax, name)(1e-3, round_updates=False)
    updates, _, state = run(tx, ones(6000, dtype="f") * series[:, None], ones())
    np.testing.assert_allclose(
        mean(updates[-1]), -1e-3 * getattr(reference, name)(series)[-1], 0.03
    )
    assert state[0].mu.dtype == state[0].nu.dtype == jnp.bfloat16


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name != "centered"])
@pytest.mark.sweep(3)
def test_small_steps_add_up(name, dtype):
    tx = OPTIMIZERS[name](1e-4 if name == "momentum" or dtype == jnp.float16 else 1e-3)
    expected = mean(run(tx, ones(100, dtype="f"), ones(dtype="f"))[1])
    actual = mean(run(tx, ones(100, dtype=dtype), ones(dtype=dtype))[1])
    assert abs(actual - expected) < 0.02 * (1 - expected)


def test_weight_decay_is_kept():
    _, weights, _ = run(adam_jax.adamw(1e-3, weight_decay=0.1), 0 * ones(1000), ones())
    np.testing.assert_allclose(mean(weights), (1 - 1e-4) ** 1000, rtol=1e-3)


def test_rounding_can_be_turned_off():
    assert mean(run(adam_jax.adam(1e-3, round_updates=False), ones(100), ones())[1]) == 1


@pytest.mark.parametrize(
    "tx",
    [
        adam_jax.adam(1e-3),
        optax.chain(adam_chain(1e-3), adam_jax.round_stochastically()),
        optax.chain(adam_jax.scale_by_adam(), adam_jax.scale_by_learning_rate(1e-3)),
        adam_jax.chain(adam_jax.sgd(2e-3), optax.scale(0.5)),
    ],
)
@pytest.mark.sweep(3)
def test_rounding_at_the_end_of_a_chain(tx):
    updates, _ = tx.update(ones(), tx.init(ones()), ones())
    assert updates.dtype == jnp.bfloat16
    np.testing.assert_allclose(mean(run(tx, ones(100), ones())[1]), 0.9, rtol=3e-3)


def test_updates_that_are_rounded_already_are_refused():
    tx = optax.chain(adam_jax.adam(1e-4), optax.clip(2e-4), adam_jax.round_stochastically())
    with pytest.raises(ValueError, match=r"rounded already.*adam_jax\.chain"):
        tx.update(ones(), tx.init(ones()), ones())


@pytest.mark.parametrize(
    "stage",
    [
        adam_jax.scale_by_moments(),
        adam_jax.scale_by_infinity_norm(state_format="8bit"),
        adam_jax.scale_by_lp_norm(3),
        adam_jax.scale_by_adamax(),
        adam_jax.bias_correction(0.9, 0.999),
        adam_jax.add_decayed_weights(0.1),
    ],
)
def test_stages_emit_float32(stage):
    assert stage.update(ones(), stage.init(ones()), ones())[0].dtype == jnp.float32


def test_optax_weight_decay_between_our_stages_is_kept():
    def shrinkage(decay, dtype):
        parts = optax.add_decayed_weights(decay), optax.scale_by_learning_rate(1e-3)
        tx = optax.chain(adam_jax.scale_by_adam(), *parts, adam_jax.round_stochastically())
        grads = noisy(100, 32768)
        grads = jnp.bfloat16(np.hstack([grads, -grads])).astype(dtype)  # Their steps cancel.
        return -mean(run(tx, grads, jnp.full(65536, 0.02, dtype))[0])

    np.testing.assert_allclose(shrinkage(0.01, jnp.bfloat16), 2e-7, rtol=0.15)


@pytest.mark.parametrize(
    ("make", "expected", "options"),
    [
        (adam_jax.adam, reference.adam, {}),
        (adam_jax.adamax, reference.adamax, {}),
        (adam_jax.amsgrad, reference.amsgrad, {}),
        (adam_jax.lp_adam, reference.lp_adam, {"p": 3}),
        (adam_jax.rmsprop, reference.rmsprop, {"centered": True}),
        (adam_jax.sgd, reference.sgd, {"momentum": 0.9}),
    ],
)
@pytest.mark.sweep(2)
def test_bfloat16_state_against_the_reference(make, expected, options):
    grads = jnp.bfloat16(noisy(1000, 256))
    actual = updates_of(make(1.0, round_updates=False, **options), grads)
    assert relative_error(actual, -expected(np.float64(grads), **options)) < 0.025


@pytest.mark.parametrize(
    "tx",
    [
        adam_jax.rmsprop(1e-5, centered=True),
        adam_jax.rmsprop(1e-5, centered=True, state_format="16bit"),
        adam_jax.chain(optax.rmsprop(1e-5, centered=True)),
    ],
)
def test_centered_rmsprop_sees_a_small_variance(tx):
    expected = movement(optax.rmsprop(1e-5, centered=True), "f", 300, spread=0.03)
    np.testing.assert_allclose(movement(tx, jnp.bfloat16, 300, spread=0.03), expected, rtol=0.05)


@pytest.mark.parametrize("dtype", NARROW)
def test_a_narrow_mu_does_not_stick(dtype):
    _, _, state = run(adam_jax.adam(1e-3, b1=0.9999, mu_dtype=dtype), ones(5000, dtype="f"))
    assert state[0].mu.dtype == dtype
    np.testing.assert_allclose(mean(state[0].mu), 1 - 0.9999**5000, rtol=3e-3)


def test_steps_stay_bounded_beyond_the_range_of_a_float16_mu():
    grads = np.float32([1e-9, 1e-7, 1e6, 1e21])[:, None] * np.ones((200, 4, 256), np.float32)
    updates = updates_of(adam_jax.adam(1.0, eps=0.0, mu_dtype=jnp.float16), grads)
    np.testing.assert_allclose(updates[0], -1, rtol=1e-5)
    assert ((updates > -adam_bound()) & (updates < 0)).all()


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.sweep(3)
def test_float32_gradients_leave_the_types_alone(name):
    tx, grads = OPTIMIZERS[name](0.1), ones(dtype="f")
    state = tx.init(ones())
    assert types(tx.update(grads, state, ones())) == types((grads, state))


def test_inject_hyperparams_in_16_bits():
    with pytest.raises(ValueError, match=r"hyperparam_dtype=jnp\.float32"):
        optax.inject_hyperparams(adam_jax.adam)(1e-3).init(ones())
    tx = optax.inject_hyperparams(adam_jax.adam, hyperparam_dtype=jnp.float32)(1e-3)
    np.testing.assert_allclose(mean(run(tx, ones(100), ones())[1]), 0.9, rtol=3e-3)


@pytest.mark.parametrize("dtype", [*NARROW, jnp.float8_e4m3fn])
def test_rounding_picks_a_neighbour_without_bias(dtype):
    info = jnp.finfo(dtype)
    values = np.float32([0, 1, 1.0001, -3.14159, float(info.max) * 0.999])
    if dtype != jnp.bfloat16:
        values = np.append(values, np.float32([1.3, -2.7]) * float(info.smallest_subnormal))
    noise = np.arange(0, 2**32, 2**20, dtype=np.uint32)[:, None]
    rounded = np.float64(round_moment(jnp.tile(values, (len(noise), 1)), dtype, noise))
    spacing = np.maximum(abs(values) * float(info.eps), float(info.smallest_subnormal))
    assert (abs(rounded - values) <= spacing).all()
    assert (abs(rounded.mean(0) - values) <= spacing / 1000).all()


@pytest.mark.parametrize("dtype", NARROW)
def test_rounding_makes_no_infinity_and_hides_no_nan(dtype):
    largest, tx = float(jnp.finfo(dtype).max), adam_jax.round_stochastically()
    full_nan = np.uint32(0x7FFFFFFF).view(np.float32)
    stored = round_moment(jnp.float32([largest * 1.003, full_nan]), dtype, np.uint32(2**32 - 1))
    np.testing.assert_array_equal(np.float32(stored), [largest, np.nan])
    weights = jnp.array([[largest], [-np.inf]], dtype) * ones(dtype=dtype)
    _, new, _ = run(tx, ones(1, 2, dtype="f") * (largest / 2**13), weights)
    chex.assert_trees_all_equal(new, weights)


@pytest.mark.parametrize("state_format", FORMATS)
def test_derivatives_match_float32(state_format):
    def derivatives(state_format, dtype):
        def total(g, rate):
            tx, weights = (
                adam_jax.adamw(rate, eps=0.5, state_format=state_format),
                jnp.ones_like(g, dtype),
            )
            return tx.update(g, tx.init(weights), weights)[0].sum()

        return jax.jit(jax.grad(total, (0, 1)))(noisy(1, 16384, mean=1.0)[0], 1e-3)

    actual, expected = derivatives(state_format, jnp.bfloat16), derivatives("auto", jnp.float32)
    np.testing.assert_allclose(actual[0], expected[0], rtol=1e-4)
    np.testing.assert_allclose(actual[1], expected[1], rtol=0.01)


def test_derivatives_pass_across_steps_through_bfloat16_state():
    def derivative(dtype):
        tx, rest = adam_jax.adam(1e-3, eps=0.5), ones(2, dtype="f")
        return jax.grad(lambda g: run(tx, jnp.vstack([g, rest]), ones(dtype=dtype))[0][-1].sum())(
            rest[0] / 8
        )

    np.testing.assert_allclose(derivative(jnp.bfloat16), derivative(jnp.float32), rtol=0.03)


def test_steady_weights_move_only_if_the_state_is_kept_between_steps():
    def mean_after_100_steps(keep_state):
        tx, weights = adam_jax.sgd(1e-3), jnp.ones(4096, jnp.bfloat16)
        state = tx.init(weights)
        for _ in range(100):
            grads = weights  # The loss is half the sum of squares.
            updates, state = tx.update(grads, state if keep_state else tx.init(weights), weights)
            weights = optax.apply_updates(weights, updates)
        return float(weights.astype("float32").mean())

    assert abs(mean_after_100_steps(keep_state=True) - 0.999**100) < 0.005
    assert mean_after_100_steps(keep_state=False) > 0.99
