"""Inside Optax's wrappers, and training real models in Linen, NNX and Equinox."""

import functools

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
from tests.helpers import OPTIMIZERS, mean, noisy, run, types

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
CHAINS = {
    "chain": lambda rate: adam_jax.chain(optax.clip(1.0), adam_jax.adam(rate)),
    "chain with no count": lambda rate: adam_jax.chain(optax.MultiSteps(optax.sgd(rate, 0.9), 2)),
}


@pytest.mark.parametrize("name", ["adamw", "rmsprop", "sgd"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.sweep(2)
def test_wrappers_give_what_they_give_with_optax(wrapper, name):
    grads = {"a": noisy(9, 4), "b": noisy(9, 3, seed=1)}
    grads["a"][4, 0] = np.nan if wrapper == "apply_if_finite" else 1
    ours, theirs = (run(WRAPPERS[wrapper](getattr(lib, name)), grads) for lib in (adam_jax, optax))
    chex.assert_trees_all_close(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["adam", "momentum", "8bit"])
@pytest.mark.parametrize("wrapper", ["MultiSteps", "apply_if_finite", "partition"])
@pytest.mark.sweep(2)
def test_wrappers_on_16_bit_weights(wrapper, name):
    def final_weights(*dtypes):
        params = {key: jnp.ones(16384, dtype) for key, dtype in zip("ab", dtypes, strict=True)}
        grads = jax.tree.map(lambda weight: jnp.stack([weight] * 60), params)
        tx = WRAPPERS[wrapper](lambda rate: OPTIMIZERS[name](rate / 1000))
        _, new, _ = run(tx, grads, params)
        assert types(new) == types(params)
        return [1 - mean(weight) for weight in new.values()]

    actual = final_weights(jnp.bfloat16, jnp.float16)
    np.testing.assert_allclose(actual, final_weights("f", "f"), rtol=0.04)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: optax.apply_if_finite(tx, 3),
        lambda tx: optax.conditionally_mask(tx, lambda step: step >= 0),
        lambda tx: optax.conditionally_transform(tx, lambda step: step >= 0),
    ],
)
def test_conditional_sgd_with_16_bit_gradients_and_float32_weights(wrap, dtype):
    grads = jnp.asarray(noisy(3, 16384, mean=4.0) * 2**-18, dtype)  # Steps below float16's range.
    start = noisy(1, 16384, seed=1)[0] * 1e-6
    _, weights, _ = run(wrap(adam_jax.sgd(1e-3)), grads, start)
    np.testing.assert_allclose(mean(weights - start), -3e-3 * mean(grads), rtol=0.03)


def test_the_count_for_rounding_does_not_hide_another():
    weights = jnp.ones(3, jnp.bfloat16)
    for tx in (
        optax.inject_hyperparams(adam_jax.sgd)(0.1),
        optax.chain(optax.scale_by_schedule(lambda count: 1.0), adam_jax.sgd(0.1)),
    ):
        assert optax.tree.get(tx.update(weights, tx.init(weights), weights)[1], "count") == 1


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("name", [*OPTIMIZERS, *CHAINS])
def test_map_params_reaches_the_moments_and_nothing_else(name, dtype):
    tx, params = {**OPTIMIZERS, **CHAINS}[name](0.1), {"w": jnp.ones(3, dtype)}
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


def large_run(**options):
    parts = optax.clip(1.0), adam_jax.adamw(0.02, **options), adam_jax.average_weights(0.9)
    return adam_jax.chain(*parts, state_format="8bit", master_bits=24, offload=True)


@pytest.mark.parametrize(
    ("make", "dtype"),
    [(functools.partial(adam_jax.adamw, 0.02), jnp.float32), (large_run, jnp.bfloat16)],
    ids=["adamw", "large run"],
)
class TestFrameworks:
    def test_linen(self, make, dtype):
        model = nn.Sequential([nn.Dense(16), nn.tanh, nn.Dense(1)])
        params = optax.tree.cast(model.init(jax.random.key(0), INPUTS), dtype)
        state = TrainState.create(apply_fn=model.apply, params=params, tx=make())

        @jax.jit
        def step(state):
            return state.apply_gradients(
                grads=jax.grad(lambda p: error(model.apply(p, INPUTS)))(state.params)
            )

        for _ in range(100):
            state = step(state)
        assert error(model.apply(state.params, INPUTS)) < 0.01

    def test_nnx(self, make, dtype, nnx):
        linear = functools.partial(nnx.Linear, rngs=nnx.Rngs(0), param_dtype=dtype)
        model = nnx.Sequential(linear(4, 16), nnx.tanh, linear(16, 1))
        mask = jax.tree.map(lambda x: x.ndim > 1, nnx.state(model, nnx.Param))
        optimizer = nnx.Optimizer(model, make(mask=mask), wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer):
            optimizer.update(model, nnx.grad(lambda model: error(model(INPUTS)))(model))

        for _ in range(100):
            step(model, optimizer)
        assert error(model(INPUTS)) < 0.01

    @pytest.mark.sweep(2)
    def test_equinox(self, make, dtype):
        model = eqx.nn.MLP(4, 1, 16, 1, jnp.tanh, dtype=dtype, key=jax.random.key(0))
        weights, rest = eqx.partition(model, eqx.is_array)
        tx = make(mask=jax.tree.map(lambda x: x.ndim > 1, weights))
        state = tx.init(weights)

        @eqx.filter_jit
        def step(model, state):
            grads = eqx.filter_grad(lambda model: error(jax.vmap(model)(INPUTS)))(model)
            updates, state = tx.update(grads, state, model)
            weights = optax.apply_updates(eqx.filter(model, eqx.is_array), updates)
            return eqx.combine(weights, rest), state

        for _ in range(100):
            model, state = step(model, state)
        assert error(jax.vmap(model)(INPUTS)) < 0.01


def test_an_nnx_mask_decays_what_it_selects(nnx):
    model = nnx.Linear(
        2, 2, kernel_init=nn.initializers.ones, bias_init=nn.initializers.ones, rngs=nnx.Rngs(0)
    )
    params = nnx.state(model, nnx.Param)
    tx = adam_jax.adamw(1.0, weight_decay=0.5, mask=jax.tree.map(lambda x: x.ndim > 1, params))
    nnx.Optimizer(model, tx, wrt=nnx.Param).update(model, optax.tree.zeros_like(params))
    assert (model.kernel[0, 0], model.bias[0]) == (0.5, 1.0)
