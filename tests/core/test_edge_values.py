"""Extreme gradients and hyperparameters, on which Optax is silently wrong."""

import fractions
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adam_jax
from tests import reference
from tests.helpers import (
    ADAPTIVE,
    OPTIMIZERS,
    adam_bound,
    adam_chain,
    adamax_chain,
    run,
    updates_of,
)

ALL_ADAPTIVE = {**ADAPTIVE, "chain": adam_chain, "adamax chain": adamax_chain}
LARGEST = np.finfo(np.float32).max


@pytest.mark.parametrize("beta", [1 - 1e-7, 1 - 1e-8])
@pytest.mark.parametrize(
    "make",
    [
        lambda beta: adam_jax.adam(1.0, b2=beta),
        lambda beta: adam_jax.adamax(1.0, b1=beta),
        lambda beta: adam_jax.amsgrad(1.0, b2=beta),
        lambda beta: adam_jax.lp_adam(1.0, 3, b2=beta),
        lambda beta: adam_jax.rmsprop(1.0, beta, bias_correction=True),
        lambda beta: adam_chain(1.0, b2=beta),
    ],
)
@pytest.mark.sweep(2)
def test_decay_near_one(make, beta):
    np.testing.assert_allclose(updates_of(make(beta), np.float32([1])), -1, atol=1e-6)


@pytest.mark.parametrize("make", [adam_jax.adam, adam_chain])
def test_a_huge_gradient_gives_the_exact_steps(make):
    grads = np.float32([1e21, 1, 1])
    np.testing.assert_allclose(updates_of(make(1e-3), grads), -1e-3 * reference.adam(grads), 1e-5)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.complex64])
@pytest.mark.parametrize("name", ADAPTIVE)
@pytest.mark.sweep(5)
def test_huge_gradients_move_weights_as_ordinary_ones_do(name, dtype):
    signs = np.array([1, 1, -1, 1])[:, None] * (1 + 1j if dtype == jnp.complex64 else 1)
    tx = ADAPTIVE[name](1.0, round_updates=False)
    updates = updates_of(tx, jnp.asarray(signs * np.array([1.0, 1e21, 3e38]), dtype))
    np.testing.assert_allclose(updates[:, 1:], updates[:, [0, 0]], rtol=0.02, atol=0.02)


def test_recovery_from_a_huge_gradient_takes_79_000_steps():
    steps = -updates_of(adam_jax.adam(1.0), np.float32([1e21] + [1] * 90_000))
    assert steps[1000:70_000].max() < 0.02
    assert 79_000 < 1000 + np.argmax(steps[1000:] > 0.5) < 80_000


@pytest.mark.parametrize("make", [adam_jax.adamax, functools.partial(adam_jax.lp_adam, p=3)])
def test_moments_that_are_too_small_to_fade_move_no_weight(make):
    """Where they stick depends on the hardware: on subnormals, or a little above them."""
    tx = make(1.0, eps=0.0)
    mu, nu = np.float32([7e-45, 1e-37]), np.float32([7e-43, 1e-35])
    update, _ = tx.update(
        jnp.zeros(2), optax.tree.set(tx.init(mu), mu=mu, nu=nu, count=jnp.int32(10**6))
    )
    np.testing.assert_array_equal(update, 0)


def test_a_traced_decay_of_one():
    grads = np.float32([2, -3])
    steps = jax.jit(lambda decay: run(adam_jax.rmsprop(0.1, decay, initial_scale=1.0), grads)[0])
    np.testing.assert_allclose(steps(1.0), -0.1 * grads, rtol=1e-6)


def test_sgd_is_never_limited():
    grads = np.float32([LARGEST / 4, 0])
    np.testing.assert_array_equal(
        updates_of(adam_jax.sgd(1.0, 0.5), grads), [-grads[0], -grads[0] / 2]
    )


@pytest.mark.parametrize("name", ALL_ADAPTIVE)
def test_eps_of_zero(name):
    updates = updates_of(ALL_ADAPTIVE[name](1.0, eps=0.0), np.float32([[0, 1e-20, 1e-37]] * 5))
    assert (updates[:, 0] == 0).all()
    assert (abs(updates) <= adam_bound()).all()


def test_bounded_where_only_some_squares_underflow():
    grads = np.float32([1.3] + [1] * 400)[:, None] * np.geomspace(1e-20, 1e-16, 200, dtype="f")
    assert abs(updates_of(adam_jax.adam(1.0, eps=0.0), grads)).max() <= adam_bound()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("name", [*OPTIMIZERS, "radam", "adabelief", "lion"])
@pytest.mark.sweep(5)
def test_nan_and_inf_show_in_their_own_element_only(name, dtype):
    grads = jnp.array([[1, np.nan, np.inf, -np.inf, 0], [1, 1, 1, 1, 0]], dtype)
    updates = updates_of((OPTIMIZERS.get(name) or getattr(adam_jax, name))(1e-3), grads)
    np.testing.assert_array_equal(np.isnan(updates[0]), [False, True, True, True, False])
    assert np.isfinite(updates[:, [0, 4]]).all()
    assert name == "sgd" or np.isnan(updates[1, 1:4]).all()


@pytest.mark.parametrize("make", [adam_jax.adam, adam_jax.adamax, adam_jax.amsgrad, adam_chain])
def test_derivative_at_zero(make):
    tx = make(1e-3)
    derivative = jax.grad(lambda g: tx.update(g, tx.init(0.0))[0])(0.0)
    np.testing.assert_allclose(derivative, -1e5, rtol=1e-5)


@pytest.mark.parametrize("eps", [1e-8, 0.0])
@pytest.mark.parametrize("name", ADAPTIVE)
@pytest.mark.sweep(3)
def test_derivatives_are_finite(name, eps):
    tx = ADAPTIVE[name](1e-3, eps=eps)

    def second_update(g):
        return tx.update(g, tx.update(g, tx.init(g), g)[1], g)[0].sum()

    grads = jnp.float32([0, 1e-30, 1e-20, 1e-10, 1, 1e18, 1e30])
    assert np.isfinite(jax.jit(jax.grad(second_update))(grads)).all()


def test_second_derivative_at_zero_is_finite():
    tx = adam_jax.adam(1e-3)
    assert np.isfinite(jax.hessian(lambda g: tx.update(g, tx.init(0.0))[0])(0.0))


@pytest.mark.parametrize("eps_in_sqrt", [True, False])
def test_centered_rmsprop_on_a_constant_gradient(eps_in_sqrt):
    grads = np.full(400, 5.1, np.float32)
    updates = updates_of(adam_jax.rmsprop(1e-3, centered=True, eps_in_sqrt=eps_in_sqrt), grads)
    assert np.isfinite(updates).all() and (updates < 0).all()
    np.testing.assert_allclose(
        updates[:40], -1e-3 * reference.rmsprop(grads, centered=True)[:40], 1e-4
    )


def test_count_saturates():
    tx, most = adam_jax.adam(1.0), np.iinfo(np.int32).max
    state = tx.init(0.0)
    update, state = tx.update(1.0, (state[0]._replace(count=jnp.int32(most)), state[1]))
    assert state[0].count == most
    np.testing.assert_allclose(update, -0.1 / np.sqrt(0.001), rtol=1e-5)


@pytest.mark.parametrize("b2", [0.0, 0.5, 0.9, 0.95, 0.999, 0.9999, 1 - 1e-8])
@pytest.mark.sweep(3)
def test_radam_warms_up_as_in_float64(b2):
    def expected(t):  # In exact fractions, as float64 too loses ρ when b2 is this near 1.
        beta = fractions.Fraction(b2)
        rho_inf = 2 / (1 - beta) - 1
        rho = rho_inf - 2 * t * beta**t / (1 - beta**t)
        if rho < 5:
            return 1.0
        return float((rho - 4) * (rho - 2) * rho_inf / ((rho_inf - 4) * (rho_inf - 2) * rho)) ** 0.5

    actual = updates_of(adam_jax.radam(1.0, b2=b2), np.ones(300, np.float32))
    np.testing.assert_allclose(-actual, [expected(t) for t in range(1, 301)], rtol=2e-5)
