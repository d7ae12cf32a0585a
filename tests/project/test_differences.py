"""The Optax column of the table in docs/migrating.md. Ours is tested in tests/core."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding

from tests.helpers import run, step, types, updates_of

ADAM = optax.adam(1.0)


def first_step(tx, grads, params=None):
    params = grads if params is None else params
    return tx.update(grads, tx.init(params), params)


def test_b2_near_one():
    steps = [-first_step(optax.adam(1.0, b2=1 - gap), jnp.ones(()))[0] for gap in (1e-7, 1e-8)]
    np.testing.assert_allclose(steps, [1.09, 0], atol=0.005)


def test_huge_and_infinite_gradients():
    updates, _, state = run(ADAM, np.float32([1e21, 1, 1]))
    assert np.isinf(state[0].nu) and not updates.any()
    assert np.isinf(first_step(optax.sgd(1.0), jnp.inf)[0]) and np.isnan(
        first_step(ADAM, jnp.inf)[0]
    )


def test_zero_gradients():
    assert np.isnan(jax.grad(lambda g: first_step(ADAM, g)[0])(0.0))
    assert np.isnan(first_step(optax.adam(1.0, eps=0.0), jnp.zeros(()))[0])


def test_centered_rmsprop_on_a_constant_gradient():
    grads = np.tile(np.linspace(1, 9, 64, dtype="f"), (400, 1))  # Rounding decides which give NaN.
    assert not np.isfinite(updates_of(optax.rmsprop(1.0, centered=True), grads)).all()


def test_16_bit_weights():
    ones = jnp.ones((100, 4), jnp.bfloat16)
    assert (run(optax.adam(1e-3), ones, ones[0])[1] == 1).all()
    with pytest.raises(ValueError, match="eps"):
        first_step(ADAM, jnp.ones(4, jnp.float16))
    injected = optax.inject_hyperparams(optax.adam)(1.0)
    assert injected.init(ones).hyperparams["b2"] == 1
    assert injected.init(ones.astype(jnp.float16)).hyperparams["b2"] < 1


def test_odd_leaves():
    tx, hundred = optax.adamw(1.0, weight_decay=0.5), jnp.int32(100)
    assert step(tx, hundred, tx.init(hundred), jnp.zeros(()))[0] == 50
    with pytest.raises(ValueError):
        first_step(ADAM, {"w": None}, {"w": jnp.ones(2)})
    assert types(first_step(ADAM, jnp.ones(()), 1.0)[1]) != types(ADAM.init(1.0))
    assert first_step(ADAM, jnp.ones(3), jnp.ones((2, 3)))[0].shape == (2, 3)
    with pytest.raises(TypeError):
        ADAM.init({"activation": jax.nn.relu})


def test_hyperparameters_are_unchecked_and_optimizers_unequal():
    assert np.isfinite(first_step(optax.adam(1.0, b1=-1.0), 1.0)[0])
    assert optax.adam(1.0) != ADAM


def test_jitted_init_loses_the_sharding():
    mesh = jax.make_mesh((8,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu"))
    weights = jax.device_put(jnp.ones(8), NamedSharding(mesh, jax.P("x")))
    assert jax.jit(ADAM.init)(weights)[0].mu.is_fully_replicated
