"""`update(grads, state)` is Optax's on float32 weights, and is refused on 16-bit ones."""

import pickle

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
    "centered": adam_jax.rmsprop(RATE, decay=0.0, eps=1.0, centered=True),
    "sgd": adam_jax.sgd(0.1),
    "scheduled sgd": adam_jax.sgd(RATE),
    "stages": optax.chain(adam_jax.scale_by_adam(), adam_jax.scale_by_learning_rate(RATE)),
    "rate alone": optax.chain(optax.scale(1.0), adam_jax.scale_by_learning_rate(RATE)),
    "Optax's adam": adam_jax.chain(optax.adam(0.1)),
    "wrapped rate": adam_jax.chain(
        adam_jax.scale_by_adam(), optax.apply_if_finite(optax.scale_by_learning_rate(RATE), 1)
    ),
    "Optax's moments": adam_jax.chain(optax.scale_by_adam(), adam_jax.scale_by_learning_rate(RATE)),
    "in a wrapper": optax.MultiSteps(adam_jax.adam(RATE), 1),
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


def test_a_bfloat16_m_is_not_taken_for_a_sign_of_the_weights():
    tx = adam_jax.adam(0.1, mu_dtype=jnp.bfloat16)
    np.testing.assert_allclose(tx.update(GRADS, tx.init(GRADS))[0].mean(), -0.1, rtol=0.02)
    with refused():
        tx.update(GRADS, tx.init(jnp.bfloat16(GRADS)))


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("state_format", FORMATS)
@pytest.mark.parametrize("first", [optax.clip(1.0), adam_jax.scale_by_learning_rate(-1.0)])
def test_16_bit_gradients_are_refused_whatever_comes_first(first, state_format, dtype):
    tx = adam_jax.chain(first, adam_jax.adam(0.1), state_format=state_format)
    with refused():
        tx.update(GRADS.astype(dtype), tx.init(GRADS))


@pytest.mark.parametrize(
    ("tx", "size"),
    [(adam_jax.adam(0.1, round_updates=False), -0.1), (adam_jax.scale_by_adam(), 1)],
)
def test_what_does_not_round_needs_no_params(tx, size):
    weights = jnp.bfloat16(GRADS)
    np.testing.assert_allclose(np.float32(tx.update(weights, tx.init(weights))[0]), size, rtol=0.01)


@pytest.mark.parametrize("name", ["adam", "scheduled adam"])
def test_the_mark_is_in_no_checkpoint_and_comes_back_with_each(name, tmp_path):
    tx = STEPS[name]
    marked, unmarked = tx.init(jnp.float16(GRADS)), tx.init(GRADS)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", unmarked)
        checkpointer.wait_until_finished()
        by_orbax = checkpointer.restore(tmp_path / "run", marked)
    by_flax = serialization.from_bytes(marked, serialization.to_bytes(unmarked))
    converted = adam_jax.convert_state(unmarked, like=marked)
    for restored in by_orbax, by_flax, converted, pickle.loads(pickle.dumps(marked)):
        with refused():
            tx.update(GRADS, restored)
    assert serialization.to_bytes(marked) == serialization.to_bytes(unmarked)
    counts = (optax.tree.get_all_with_path(state, "count") for state in (marked, unmarked))
    assert next(counts) == next(counts)


def test_a_checkpoint_with_no_place_for_the_mark_is_converted():
    tx, saved = STEPS["own stage"], {"0": {"count": np.int32(7)}}  # As 0.2.0 wrote it.
    state = adam_jax.convert_state(saved, like=tx.init(jnp.bfloat16(GRADS)))
    assert state[0].count == optax.tree.get(state, "rounding_count") == 7
    with refused():
        tx.update(GRADS, state)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", [name for name in STEPS if name != "own stage"])
def test_map_params_gives_a_prefix_of_a_marked_state(name, dtype):
    state = jax.eval_shape(STEPS[name].init, GRADS.astype(dtype))
    ranks = optax.tree.map_params(STEPS[name], jnp.ndim, state, transform_non_params=lambda _: 0)
    assert jax.tree.broadcast(ranks, state) == jax.tree.map(jnp.ndim, state)


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("adam", "float32", {}),
        ("adam", "bfloat16", {}),
        ("adamw", "float16", {}),
        ("adam", "float16", {"state_format": "float32"}),
    ],
)
def test_the_usual_states_have_no_mark(name, dtype, options):
    def structures(tx):
        state = tx.init(GRADS.astype(dtype))
        mapped = optax.tree.map_params(tx, jnp.ndim, state, transform_non_params=jnp.ndim)
        return jax.tree.structure((state, mapped))

    ours, theirs = getattr(adam_jax, name)(RATE, **options), getattr(optax, name)(RATE)
    assert structures(ours) == structures(theirs)


def test_bfloat16_moments_of_optax_need_no_mark():
    tx = STEPS["Optax's moments"]
    ours, theirs = (x.init(jnp.bfloat16(GRADS)) for x in (tx, optax.adam(RATE)))
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
