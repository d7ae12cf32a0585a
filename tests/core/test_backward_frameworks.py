"""`step_in_backward` in each framework's loop, with dropout and statistics, against its own."""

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
from tests.core.backward_helpers import CLIPPED
from tests.core.stacked_models import normal

BATCH = normal(16, 8) + 2


def assert_same_run(ours, theirs):
    """Each is a final state and the dropout masks of its steps."""
    chex.assert_trees_all_close(*map(jax.tree.leaves, (ours, theirs)), rtol=2e-4, atol=2e-6)
    masks = ours[1]
    assert (masks[0] != masks[1]).any() and (masks[1] != masks[2]).any()


def nnx_model(nnx):
    class Model(nnx.Module):
        def __init__(self, rngs):
            make = nnx.vmap(lambda key: nnx.Linear(8, 8, rngs=nnx.Rngs(key)))
            self.layers = make(jax.random.split(rngs.params(), 4))
            self.norm, self.dropout = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, x, rngs=None):
            dropped = self.dropout(self.norm(x), rngs=rngs)
            block = nnx.remat(lambda x, layer: x + nnx.tanh(layer(x)))
            x = nnx.scan(block, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(dropped, self.layers)
            return (x**2).mean(), dropped == 0

    return Model(nnx.Rngs(0))


@pytest.mark.parametrize("way", ["its own keys", "keys as an argument", "only kernels"])
def test_nnx(way, nnx):
    def loss(model, batch, rngs):
        return model(batch, rngs)

    def usual(model, optimizer, *args):
        wrt = nnx.DiffState(0, optimizer.wrt)
        value, grads = nnx.value_and_grad(loss, argnums=wrt, has_aux=True)(model, *args)
        optimizer.update(model, grads)
        return model, optimizer, value

    def run(step):
        model, step = nnx_model(nnx), nnx.jit(step)
        wrt = nnx.PathContains("kernel") if way == "only kernels" else nnx.Param
        optimizer = nnx.Optimizer(model, CLIPPED, wrt=wrt)
        rngs = nnx.Rngs(1) if way == "keys as an argument" else None
        masks = [step(model, optimizer, BATCH, rngs)[2][1] for _ in range(3)]
        assert optimizer.step[...] == 3 and (model.norm.mean[...] > 0.05).all()
        return nnx.state((model, optimizer, rngs), nnx.Not(nnx.RngKey)), masks

    assert_same_run(run(adam_jax.step_in_backward(loss, CLIPPED, has_aux=True)), run(usual))


def test_nnx_plan_changes_nothing_and_mistakes_are_named(nnx):
    model = nnx_model(nnx)
    optimizer = nnx.Optimizer(model, CLIPPED, wrt=nnx.Param)
    step = adam_jax.step_in_backward(lambda model, batch: model(batch)[0], CLIPPED)
    assert step.plan(model, optimizer, BATCH).in_loop == ["params['layers']['kernel']"]
    assert optimizer.step[...] == 0 and not model.norm.mean[...].any()
    weights = nnx.state(model, nnx.Param)
    for params, state in (weights, optimizer.opt_state), (weights, optimizer), (model.norm, ()):
        with pytest.raises(TypeError, match="pass the model and its nnx.Optimizer"):
            step(params, state, BATCH)
    with pytest.raises(ValueError, match="another tx"):
        step(model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param), BATCH)


def test_nnx_weights_that_the_forward_pass_changes_are_refused_and_moved_ones_are_not(nnx):
    def plan(model, loss):
        step = adam_jax.step_in_backward(loss, CLIPPED)
        return step.plan(model, nnx.Optimizer(model, CLIPPED, wrt=nnx.Param))

    normed = nnx.WeightNorm(nnx.Linear(8, 8, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"forward pass changes params.*\['kernel'\]"):
        plan(normed, nnx.remat(lambda model: model(BATCH).sum()))

    make = nnx.vmap(lambda key: nnx.Linear(8, 8, rngs=nnx.Rngs(key)), out_axes=1)
    block = nnx.jit(nnx.remat(lambda x, layer: layer(x)))
    forward = nnx.scan(block, in_axes=(nnx.Carry, 1), out_axes=nnx.Carry)
    stack = make(jax.random.split(jax.random.key(0), 4))
    assert plan(stack, lambda stack: forward(BATCH, stack).sum()).in_loop == ["params['kernel']"]


def test_linen():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            dropped = nn.Dropout(0.5, deterministic=False)(nn.BatchNorm(False)(x))
            return x + nn.tanh(nn.Dense(8)(dropped)), dropped == 0

    axes = {"variable_axes": {"params": 0, "batch_stats": 0}, "length": 4}
    model = nn.scan(nn.remat(Block), split_rngs={"params": True, "dropout": True}, **axes)()

    def loss(params, stats, key):
        variables = {"params": params, "batch_stats": stats}
        (x, mask), new = model.apply(variables, BATCH, None, rngs=key, mutable="batch_stats")
        return (x**2).mean(), (new["batch_stats"], mask)

    def ours(state, *args):
        step = adam_jax.step_in_backward(loss, state.tx, has_aux=True)
        params, opt_state, value, _ = step(state.params, state.opt_state, *args)
        return state.replace(params=params, opt_state=opt_state, step=state.step + 1), value

    def usual(state, *args):
        value, grads = jax.value_and_grad(loss, has_aux=True)(state.params, *args)
        return state.apply_gradients(grads=grads), value

    def run(step):
        variables, masks, step = (
            jax.jit(model.init)(jax.random.key(0), BATCH, None),
            [],
            jax.jit(step),
        )
        state = TrainState.create(apply_fn=model.apply, params=variables["params"], tx=CLIPPED)
        stats = variables["batch_stats"]
        for _ in range(3):
            key = {"dropout": jax.random.fold_in(jax.random.key(1), state.step)}
            state, (_, (stats, mask)) = step(state, stats, key)
            masks.append(mask)
        return (state, stats), masks

    assert_same_run(run(ours), run(usual))


class Layers(eqx.Module):
    stack: eqx.nn.MLP
    dropout: eqx.nn.Dropout
    order: jax.Array
    gain: float

    def __call__(self, x, key):
        weights, rest = eqx.partition(self.stack, eqx.is_array)
        dropped = self.dropout(x[:, self.order], key=key)
        block = jax.checkpoint(lambda x, w: (x + jax.vmap(eqx.combine(w, rest))(x), None))
        return self.gain * (jax.lax.scan(block, dropped, weights)[0] ** 2).mean(), dropped == 0


@pytest.mark.parametrize("tx", [CLIPPED, optax.lamb(0.01, eps=1e-3)], ids=["ours", "optax"])
def test_equinox(tx):
    def usual(model, state, *args):
        value, grads = eqx.filter_value_and_grad(Layers.__call__, has_aux=True)(model, *args)
        updates, state = tx.update(grads, state, eqx.filter(model, eqx.is_inexact_array))
        return eqx.apply_updates(model, updates), state, value

    def run(step):
        make = eqx.filter_vmap(lambda key: eqx.nn.MLP(8, 8, 8, 1, jnp.tanh, key=key))
        stack = make(jax.random.split(jax.random.key(0), 4))
        model, masks = Layers(stack, eqx.nn.Dropout(0.5), jnp.arange(8)[::-1], 0.5), []
        state = tx.init(eqx.filter(model, eqx.is_inexact_array))
        for key in jax.random.split(jax.random.key(1), 3):
            model, state, (_, mask), *_ = eqx.filter_jit(step)(model, state, BATCH, key)
            masks.append(mask)
        assert model.stack.activation is jnp.tanh and type(model.gain) is float
        np.testing.assert_array_equal(model.order, np.arange(8)[::-1])
        return eqx.filter((model, state), eqx.is_array), masks

    assert_same_run(run(adam_jax.step_in_backward(Layers.__call__, tx, has_aux=True)), run(usual))
