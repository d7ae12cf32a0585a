"""`update(grads, state)` is Optax's on float32 weights, and is refused on 16-bit ones."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import adam_jax
from tests.helpers import FORMATS, run

NARROW = ["bfloat16", "float16"]
GRADS = jnp.ones(1024)
RATE = optax.constant_schedule(0.1)


class Descent(adam_jax.Stage):
    """With its own rate, it leaves no small state in a chain."""

    def update(self, g, old, at):
        return -0.1 * g


# From GRADS, each takes a first step of -0.1.
STEPS = {
    "adam": adam_jax.adam(0.1),
    "scheduled adam": adam_jax.adam(RATE),
    "bfloat16 m": adam_jax.adam(0.1, mu_dtype=jnp.bfloat16),
    **{name: adam_jax.adam(RATE, state_format=name) for name in FORMATS[1:]},
    "centered": adam_jax.rmsprop(RATE, decay=0.0, eps=1.0, centered=True),
    "sgd": adam_jax.sgd(0.1),
    "scheduled sgd": adam_jax.sgd(RATE),
    "16-bit momentum": adam_jax.sgd(0.1, 0.9, state_format="16bit"),
    "stages": optax.chain(adam_jax.scale_by_adam(), adam_jax.scale_by_learning_rate(RATE)),
    "rate alone": optax.chain(optax.scale(1.0), adam_jax.scale_by_learning_rate(RATE)),
    "Optax's adam": adam_jax.chain(optax.adam(0.1)),
    "Optax's 16-bit adam": adam_jax.chain(optax.adam(0.1), state_format="16bit"),
    "Optax's rate": adam_jax.chain(
        adam_jax.scale_by_adam(state_format="8bit"), optax.scale_by_learning_rate(RATE)
    ),
    "wrapped rate": adam_jax.chain(
        adam_jax.scale_by_adam(), optax.apply_if_finite(optax.scale_by_learning_rate(RATE), 1)
    ),
    "in a wrapper": optax.MultiSteps(adam_jax.adam(RATE, state_format="8bit"), 1),
    "master bits": adam_jax.chain(adam_jax.adam(0.1), state_format="8bit", master_bits=24),
    "own stage": adam_jax.chain(Descent()),
}


def refused():
    return pytest.raises(ValueError, match=r"update\(grads, state, params\)")


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.sweep(3)
def test_float32_weights_need_no_params(name):
    updates, _ = STEPS[name].update(GRADS, STEPS[name].init(GRADS))
    np.testing.assert_allclose(updates.mean(), -0.1, rtol=0.02)


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("name", STEPS)
def test_16_bit_weights_are_refused_even_if_the_gradients_were_widened(name, dtype):
    tx, weights = STEPS[name], GRADS.astype(dtype)
    state = jax.eval_shape(lambda: run(tx, GRADS[None], weights)[2])
    for grads in weights, GRADS:
        with refused():
            jax.eval_shape(tx.update, grads, state)


@pytest.mark.parametrize("first", [optax.clip(1.0), adam_jax.scale_by_learning_rate(-1.0)])
def test_16_bit_gradients_are_refused_whatever_comes_first(first):
    tx = adam_jax.chain(first, adam_jax.adam(0.1))
    with refused():
        tx.update(jnp.bfloat16(GRADS), tx.init(GRADS))


@pytest.mark.parametrize(
    ("tx", "size"),
    [(adam_jax.adam(0.1, round_updates=False), -0.1), (adam_jax.scale_by_adam(), 1)],
)
def test_what_does_not_round_needs_no_params(tx, size):
    weights = jnp.bfloat16(GRADS)
    np.testing.assert_allclose(np.float32(tx.update(weights, tx.init(weights))[0]), size, rtol=0.01)


@pytest.mark.parametrize("name", ["sgd", "scheduled sgd", "8bit"])
def test_the_mark_changes_no_checkpoint_and_survives_each_kind(name, tmp_path):
    tx, weights = STEPS[name], jnp.bfloat16(GRADS)
    state = tx.init(weights)
    fields = serialization.to_state_dict(state)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", state)
        checkpointer.wait_until_finished()
        by_orbax = checkpointer.restore(tmp_path / "run", state)
    by_flax, converted = (
        restore(state, fields)
        for restore in (serialization.from_state_dict, lambda a, b: adam_jax.convert_state(b, a))
    )
    for restored in by_orbax, by_flax, converted, pickle.loads(pickle.dumps(state)):
        with refused():
            tx.update(GRADS, restored)
    if name != "sgd":  # Which has a count only on 16-bit weights.
        chex.assert_trees_all_equal(fields, serialization.to_state_dict(tx.init(GRADS)))
        ((path, _),) = optax.tree.get_all_with_path(state[1], "count")
        assert path[-1].tuple_name == "ScaleByScheduleState"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", [name for name in STEPS if name != "own stage"])
def test_map_params_gives_a_prefix_of_a_marked_state(name, dtype):
    state = jax.eval_shape(STEPS[name].init, GRADS.astype(dtype))
    ranks = optax.tree.map_params(STEPS[name], jnp.ndim, state, transform_non_params=lambda _: 0)
    assert jax.tree.broadcast(ranks, state) == jax.tree.map(jnp.ndim, state)


@pytest.mark.parametrize(
    ("name", "dtype"), [("adam", "float32"), ("adam", "bfloat16"), ("adamw", "float16")]
)
def test_the_usual_states_have_no_mark(name, dtype):
    def structures(library):
        tx = getattr(library, name)(RATE)
        state = tx.init(GRADS.astype(dtype))
        mapped = optax.tree.map_params(tx, jnp.ndim, state, transform_non_params=jnp.ndim)
        return jax.tree.structure((state, mapped))

    assert structures(adam_jax) == structures(optax)
