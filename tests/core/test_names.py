"""No key's name is special, and Flax's boxes may come and go."""

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adam_jax
from tests.helpers import step

ONES = jnp.ones(2)


class Heads(eqx.Module):
    policy: object
    value: object


TREES = pytest.mark.parametrize("tree", [dict, Heads])


@TREES
def test_a_frozen_leaf_called_value_freezes_no_other(tree):
    tx, params = adam_jax.adam(0.1), tree(policy=ONES, value=ONES)
    new, _ = step(tx, params, tx.init(params), tree(policy=ONES, value=None))
    chex.assert_trees_all_close(new, tree(policy=0.9 * ONES, value=ONES))


@TREES
def test_a_mask_for_a_leaf_called_value_covers_no_other(tree):
    params = tree(policy=ONES, value=ONES)
    tx = adam_jax.add_decayed_weights(1.0, mask={"value": True})
    with pytest.raises(ValueError, match="nothing for policy"):
        tx.update(params, tx.init(params), params)


@pytest.mark.parametrize("boxed", ["mask", "params"])
def test_a_mask_and_the_params_may_differ_in_their_boxes(boxed):
    trees = {"mask": {"policy": False, "value": True}, "params": {"policy": ONES, "value": ONES}}
    trees[boxed] = jax.tree.map(lambda x: nn.Partitioned(x, (None,)), trees[boxed])
    tx, params = adam_jax.add_decayed_weights(0.5, trees["mask"]), trees["params"]
    updates, _ = tx.update(optax.tree.zeros_like(params), tx.init(params), params)
    np.testing.assert_array_equal(jax.tree.leaves(updates), [[0, 0], [0.5, 0.5]])
