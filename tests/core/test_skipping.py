"""`chain(..., skip_nonfinite=True)`."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adam_jax
from tests.helpers import FORMATS, noisy, run, step, temporary_bytes

RATE = optax.linear_schedule(0.1, 0.0, 20)
CHAINS = {
    "adamw": lambda: [adam_jax.adamw(RATE)],
    "no count": lambda: [optax.trace(0.5), adam_jax.sgd(0.1)],
    "wrapped": lambda: [optax.clip_by_global_norm(1.0), optax.MultiSteps(adam_jax.adam(RATE), 2)],
    "averaged": lambda: [adam_jax.adamax(0.1), optax.scale(0.5), adam_jax.average_weights(0.5)],
}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"state_format": "16bit", "master_bits": 32},
        {"state_format": "8bit", "master_bits": 24, "offload": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.sweep(5)
def test_a_bad_step_changes_nothing_but_the_count(name, options, either_arithmetic):
    tx = adam_jax.chain(*CHAINS[name](), **options, skip_nonfinite=True)
    advance, series = jax.jit(functools.partial(step, tx)), noisy(4, 256)
    grads = [{"a": jnp.bfloat16(g), "b": jnp.float16(g), "c": jnp.asarray(g)} for g in series]
    params, state = grads[0], tx.init(grads[0])
    for count, (leaf, bad) in enumerate(zip("abc", (np.nan, np.inf, -np.inf), strict=True), 1):
        spoilt = {**grads[count], leaf: grads[count][leaf].at[7].set(bad)}
        expected = params, optax.tree.set(state, skipped_steps=jnp.int32(count))
        params, state = advance(params, state, spoilt)
        chex.assert_trees_all_equal(*jax.device_get(((params, state), expected)), strict=True)
        params, state = advance(params, state, grads[count])
    assert optax.tree.get(state, "skipped_steps") == 3
    assert all((params[key] != grads[0][key]).any() for key in params)


def test_the_other_steps_are_those_of_optax():
    grads = noisy(12, 8)
    grads[[0, 5, 6], 2] = np.nan
    ours = adam_jax.chain(optax.clip(1.0), adam_jax.adamw(RATE), skip_nonfinite=True)
    theirs = optax.apply_if_finite(optax.chain(optax.clip(1.0), optax.adamw(RATE)), 9)
    np.testing.assert_allclose(run(ours, grads)[0], run(theirs, grads)[0], rtol=1e-4)


def test_rows_and_frozen_leaves_keep_their_meaning_when_the_scale_would_have_changed():
    tx = adam_jax.chain(adam_jax.adam(0.1), state_format="8bit", skip_nonfinite=True)
    params = {"table": jnp.ones((4, 8)), "cold": jnp.ones(8)}
    _, state = tx.update(params, tx.init(params), params)
    state = optax.tree.set(state, count=jnp.int32(10_000))
    grads, rows = {"table": jnp.full((2, 8), np.nan), "cold": None}, np.int32([0, 2])
    updates, new = tx.update(grads, state, params, rows={"table": rows, "cold": None})
    chex.assert_trees_all_equal((updates, new[0]), (optax.tree.zeros_like(params), state[0]))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("state_format", FORMATS)
def test_it_needs_no_copy_of_the_state(state_format, dtype):
    """A CPU keeps one flag for each element of the leaf that it is checking."""
    tx = adam_jax.chain(adam_jax.adamw(0.1), state_format=state_format, skip_nonfinite=True)
    params = jax.ShapeDtypeStruct((256, 512), dtype)
    assert temporary_bytes(tx, params) < 1.1 * params.size


def test_a_run_can_take_it_up_and_an_inner_chain_cannot():
    plain = adam_jax.adam(RATE)
    tx, (_, params, state) = adam_jax.chain(plain, skip_nonfinite=True), run(plain, noisy(3))
    with pytest.raises(TypeError, match="SkipState.*convert_state"):
        tx.update(params, (state,), params)
    converted = adam_jax.convert_state(state, tx.init(params), add=True)
    chex.assert_trees_all_equal(jax.tree.leaves(converted), [*jax.tree.leaves(state), 0])
    with pytest.raises(ValueError, match="skip_nonfinite belongs on the outermost"):
        adam_jax.chain(tx)
