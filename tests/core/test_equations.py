"""Every method against the float64 reference."""

import functools

import chex
import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import adam_jax
from tests import reference
from tests.helpers import (
    adam_bound,
    adam_chain,
    adamax_chain,
    noisy,
    relative_error,
    run,
    updates_of,
)


def lp_chain(rate, p):
    stages = adam_jax.scale_by_lp_norm(p), adam_jax.bias_correction(0.9, None)
    return optax.chain(*stages, optax.scale_by_learning_rate(rate))


CASES = [
    (adam_jax.adam, reference.adam, {}),
    (adam_jax.adam, reference.adam, {"eps_hat": True}),
    (adam_jax.adam, reference.adam, {"eps_hat": True, "eps_root": 1e-10}),
    (adam_jax.adam, reference.adam, {"eps": 0.0, "eps_root": 1e-8}),
    (adam_jax.adam, reference.adam, {"bias_correction": False}),
    (adam_jax.adam, reference.adam, {"bias_correction": False, "eps": 0.0, "eps_root": 1e-8}),
    (adam_jax.adam, reference.adam, {"bias_correction": False, "nesterov": True}),
    (adam_jax.adam, reference.adam, {"nesterov": True}),
    (adam_jax.adam, reference.adam, {"b1": 0.0, "b2": 0.0}),
    (adam_chain, reference.adam, {}),
    (adam_chain, reference.adam, {"nesterov": True, "eps_root": 1e-12}),
    (adam_chain, reference.adam, {"eps_hat": True}),
    (adam_jax.adamax, reference.adamax, {}),
    (adamax_chain, reference.adamax, {}),
    (adam_jax.lp_adam, reference.lp_adam, {"p": 1}),
    (adam_jax.lp_adam, reference.lp_adam, {"p": 7.5}),
    (lp_chain, reference.lp_adam, {"p": 3}),
    (adam_jax.amsgrad, reference.amsgrad, {}),
    (adam_jax.amsgrad, reference.amsgrad, {"raw_max": True, "b2": 0.9}),
    (adam_jax.amsgrad, reference.amsgrad, {"raw_max": True, "eps_hat": True}),
    (adam_jax.rmsprop, reference.rmsprop, {}),
    (adam_jax.rmsprop, reference.rmsprop, {"centered": True}),
    (adam_jax.sgd, reference.sgd, {"momentum": 0.9}),
]


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 3e-6), (np.float64, 1e-12)])
@pytest.mark.parametrize(("make", "expected", "options"), CASES)
@pytest.mark.sweep(3)
def test_matches_the_reference(make, expected, options, dtype, tolerance):
    grads = noisy(200, scales=(1e-7, 1e2), dtype=dtype)
    with jax.enable_x64(dtype == np.float64):
        actual = updates_of(make(1e-3, **options), grads)
    assert relative_error(actual, -1e-3 * expected(grads, **options)) < tolerance


@pytest.mark.parametrize("name", ["adam", "adamax"])
@given(b1=st.floats(0, 0.99), b2=st.floats(0.5, 0.99999), eps=st.floats(0, 1e-2))
def test_any_hyperparameters_match_the_reference(name, b1, b2, eps):
    grads, tx = noisy(20, scales=(1e-4, 1e2)), getattr(adam_jax, name)(1.0, b1, b2, eps)
    state = tx.init(grads[0])
    for g, expected in zip(grads, getattr(reference, name)(grads, b1, b2, eps), strict=True):
        update, state = tx.update(g, state)
        assert relative_error(update, -expected) < 3e-6


@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False, width=32), min_size=1, max_size=12)
)
def test_any_finite_gradients_give_bounded_steps(grads):
    for tx, bound in [
        (adam_jax.adam(1.0, eps=0.0), adam_bound()),
        (adam_jax.adamax(1.0, eps=0.0), 0.1 / (1 - 0.9 / 0.999)),
    ]:
        state = tx.init(0.0)
        for g in grads:
            update, state = tx.update(g, state)
            assert abs(update) <= bound


def test_p_of_2_is_adam_with_b2_squared():
    grads = noisy(200, scales=(1e-6, 1e2))
    adam = updates_of(adam_jax.adam(1.0, b2=0.999**2), grads)
    assert relative_error(updates_of(adam_jax.lp_adam(1.0, 2), grads), adam) < 3e-6


def test_large_p_approaches_adamax():
    grads = noisy(200, scales=(1e-4, 1e30))
    adamax = -reference.adamax(grads)
    errors = [
        relative_error(updates_of(adam_jax.lp_adam(1.0, p), grads), adamax) for p in (10, 1e3, 1e6)
    ]
    assert errors[0] > errors[1] > errors[2]
    assert errors[1] < 1e-3


def test_classical_momentum_keeps_the_learning_rate_inside_the_average():
    grads, schedule = noisy(30), optax.linear_schedule(0.1, 0.01, 30)
    rates = np.linspace(0.1, 0.01, 31)[:30, None]
    actual = updates_of(optax.chain(adam_jax.sgd(schedule), optax.trace(0.9)), grads)
    assert relative_error(actual, -reference.sgd(rates * grads, 0.9)) < 1e-6


def test_optax_stages_can_stand_between_ours():
    grads, (b1, b2) = noisy(20), (0.9, 0.999)
    tx = optax.chain(
        adam_jax.scale_by_moments(b1, b2), optax.scale(3.0), adam_jax.bias_correction(b1, b2)
    )
    updates, _, state = run(tx, grads)
    assert relative_error(updates, 3 * reference.adam(grads)) < 3e-6
    assert optax.tree.get(state, "count") == optax.tree.get(state, "step") == 20


class Variants(chex.TestCase):
    @chex.all_variants(with_pmap=False)
    def test_first_step_is_the_learning_rate(self):
        grads = {"w": np.float32([[2, -3]]), "rest": (np.float32(0.5), [])}
        expected = {"w": np.float32([[-0.1, 0.1]]), "rest": (np.float32(-0.1), [])}
        for make in (adam_jax.adam, adam_jax.adamax, adam_chain, functools.partial(lp_chain, p=3)):
            tx = make(0.1)
            updates, _ = self.variant(tx.update)(grads, self.variant(tx.init)(grads))
            chex.assert_trees_all_close(updates, expected, rtol=1e-6)
