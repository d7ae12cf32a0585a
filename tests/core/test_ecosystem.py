"""Inside Optax's wrappers, and training real models in Linen, NNX and Equinox."""

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import adam_jax
from tests.helpers import OPTIMIZERS, noisy, run, types

WRAPPERS = {
    "inject_hyperparams": lambda make: optax.inject_hyperparams(make)(
        optax.linear_schedule(0.1, 0, 9)
    ),
    "MultiSteps": lambda make: optax.MultiSteps(make(0.1), 3),
    "masked": lambda make: optax.masked(make(0.1), {"a": True, "b": False}),
    "partition": lambda make: optax.partition(
        {"x": make(0.1), "y": make(0.01), "unused": make(1.0)}, {"a": "x", "b": "y"}
    ),
    "apply_if_finite": lambda make: optax.apply_if_finite(make(0.1), 5),
}


@pytest.mark.parametrize("name", ["adamw", "rmsprop", "sgd"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrappers_give_what_they_give_with_optax(wrapper, name):
    grads = {"a": noisy(9, 4), "b": noisy(9, 3, seed=1)}
    grads["a"][4, 0] = np.nan if wrapper == "apply_if_finite" else 1
    ours, theirs = (run(WRAPPERS[wrapper](getattr(lib, name)), grads) for lib in (adam_jax, optax))
    chex.assert_trees_all_close(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["adam", "momentum", "8bit"])
@pytest.mark.parametrize("wrapper", ["MultiSteps", "apply_if_finite", "partition"])
def test_wrappers_on_16_bit_weights(wrapper, name):
    params = {"a": jnp.ones(4, jnp.bfloat16), "b": jnp.ones(4, jnp.float16)}
    grads = jax.tree.map(lambda weight: jnp.stack([weight] * 6), params)
    _, new, _ = run(WRAPPERS[wrapper](OPTIMIZERS[name]), grads, params)
    assert types(new) == types(params)
    assert all((weight < 1).all() for weight in new.values())


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_map_params_reaches_the_moments_and_nothing_else(name, dtype):
    tx, params = OPTIMIZERS[name](0.1), {"w": jnp.ones(3, dtype)}
    state = tx.init(params)
    mapped = optax.tree.map_params(tx, lambda _, label: label, state, {"w": "moment"})
    assert mapped == jax.tree.map(lambda leaf: "moment" if leaf.ndim else leaf, state)


def test_get_and_set():
    tx = adam_jax.adam(1.0)
    state = optax.tree.set(tx.init(0.0), count=jnp.int32(10**6), nu=jnp.float32(4))
    update, state = tx.update(2.0, state, unknown_argument="ignored")
    np.testing.assert_allclose([update, optax.tree.get(state, "mu")], [-0.1, 0.2], rtol=1e-6)


INPUTS = np.random.default_rng(0).normal(size=(64, 4)).astype(np.float32)
TARGETS = np.tanh(INPUTS[:, :1] - INPUTS[:, 1:2])


def error(predictions):
    return ((predictions - TARGETS) ** 2).mean()


@pytest.mark.parametrize("state_format", ["auto", "8bit"])
class TestFrameworks:
    def test_linen(self, state_format):
        model = nn.Sequential([nn.Dense(16), nn.tanh, nn.Dense(1)])
        tx = adam_jax.adamw(0.02, state_format=state_format)
        state = TrainState.create(
            apply_fn=model.apply, params=model.init(jax.random.key(0), INPUTS), tx=tx
        )

        @jax.jit
        def step(state):
            return state.apply_gradients(
                grads=jax.grad(lambda p: error(model.apply(p, INPUTS)))(state.params)
            )

        for _ in range(100):
            state = step(state)
        assert error(model.apply(state.params, INPUTS)) < 0.01

    def test_nnx(self, state_format, nnx):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Linear(4, 16, rngs=rngs), nnx.tanh, nnx.Linear(16, 1, rngs=rngs))
        tx = adam_jax.adamw(
            0.02, state_format=state_format, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p)
        )
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer):
            optimizer.update(model, nnx.grad(lambda model: error(model(INPUTS)))(model))

        for _ in range(100):
            step(model, optimizer)
        assert error(model(INPUTS)) < 0.01

    def test_equinox(self, state_format):
        model = eqx.nn.MLP(4, 1, 16, 1, jnp.tanh, key=jax.random.key(0))
        weights = eqx.filter(model, eqx.is_array)
        tx = adam_jax.adamw(
            0.02, state_format=state_format, mask=jax.tree.map(lambda x: x.ndim > 1, weights)
        )
        state = tx.init(weights)

        @eqx.filter_jit
        def step(model, state):
            grads = eqx.filter_grad(lambda model: error(jax.vmap(model)(INPUTS)))(model)
            updates, state = tx.update(grads, state, model)
            return eqx.apply_updates(model, updates), state

        for _ in range(100):
            model, state = step(model, state)
        assert error(jax.vmap(model)(INPUTS)) < 0.01
