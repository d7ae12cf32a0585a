"""Integer, frozen, scalar and NumPy leaves."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.helpers import OPTIMIZERS, step, types

pytestmark = pytest.mark.parametrize("name", OPTIMIZERS)


@pytest.mark.sweep(3)
def test_integers_and_bools_are_left_alone(name):
    params = {"w": jnp.ones(2), "n": jnp.int32([100, 2**24 + 1]), "flag": jnp.array(True)}
    tx = OPTIMIZERS[name](0.5)
    float0 = jax.grad(lambda p: (p["w"] * p["n"][0]).sum(), allow_int=True)(params)
    for grads in (float0, optax.tree.ones_like(params), {**float0, "n": jnp.ones(2)}):
        new, state = step(tx, params, tx.init(params), grads)
        assert (new["w"] < 1).all()
        chex.assert_trees_all_equal({**new, "w": params["w"]}, params, strict=True)
        assert types(state) == types(tx.init(params))


@pytest.mark.parametrize("frozen", [None, {"a": None, "b": None}])
@pytest.mark.sweep(3)
def test_none_freezes_weights_and_keeps_their_state(name, frozen):
    params = {"live": jnp.ones(2), "cold": {"a": jnp.ones(3), "b": jnp.ones(())}}
    tx = OPTIMIZERS[name](0.1)
    params, before = step(tx, params, tx.init(params), params)
    new, after = step(tx, params, before, {"live": jnp.ones(2), "cold": frozen})
    chex.assert_trees_all_equal(new["cold"], params["cold"])
    assert (new["live"] < params["live"]).all()
    kept = [[x for _, x in optax.tree.get_all_with_path(s, "cold")] for s in (before, after)]
    assert kept[0] or name == "sgd"
    chex.assert_trees_all_equal(*kept)


@pytest.mark.parametrize("weight", [1.0, jnp.asarray(1.0), np.float64(1), np.ones(2)])
@pytest.mark.sweep(2)
def test_state_types_never_change(name, weight):
    tx = OPTIMIZERS[name](0.1)
    state = tx.init(weight)
    assert types(tx.update(weight, state, weight)[1]) == types(state)
    assert not any(leaf.weak_type for leaf in jax.tree.leaves(state))


def test_params_may_hold_what_the_gradients_leave_out(name):
    params = {"w": jnp.ones(2), "activation": jax.nn.relu, "key": jax.random.key(0)}
    grads = {"w": jnp.ones(2), "activation": None, "key": None}
    tx = OPTIMIZERS[name](0.1)
    updates, _ = tx.update(grads, tx.init(grads), params)
    assert jax.tree.structure(updates) == jax.tree.structure(grads)
    assert (updates["w"] < 0).all()


def test_empty_trees_and_arrays(name):
    tx = OPTIMIZERS[name](0.1)
    for params in ({}, {"w": jnp.ones((0, 3), jnp.bfloat16)}):
        assert types(tx.update(params, tx.init(params), params)[0]) == types(params)


def test_abstract_init(name):
    tx, shape = OPTIMIZERS[name](0.1), jax.ShapeDtypeStruct((2, 3), jnp.bfloat16)
    chex.assert_trees_all_equal(
        tx.init(shape), tx.init(jnp.ones(shape.shape, shape.dtype)), strict=True
    )


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.complex64])
def test_strict_promotion(name, dtype):
    params = jnp.ones((2, 3), jnp.float32 if "bit" in name and dtype == jnp.complex64 else dtype)
    tx = OPTIMIZERS[name](0.1)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        updates, _ = jax.eval_shape(tx.update, params, jax.eval_shape(tx.init, params), params)
    assert updates.dtype == params.dtype


@pytest.mark.sweep(3)
def test_float32_leaves_stay_float32_under_x64(name, x64):
    params, tx = [jnp.ones(2, jnp.float32), jnp.ones(2, jnp.float64)], OPTIMIZERS[name](0.1)
    state = tx.init(params)
    assert types(tx.update(params, state, params)) == types((params, state))
