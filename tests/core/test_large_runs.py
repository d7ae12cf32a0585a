"""Master weights, weight averages and state in host memory."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adam_jax
from tests import reference
from tests.helpers import mean, noisy, run, state_bytes, step

NARROW = [jnp.bfloat16, jnp.float16]
START = noisy(1, 2048, (1e-4, 1), seed=1)[0]


def started(tx, dtype, weights=START):
    params = jnp.zeros_like(weights, dtype)
    return adam_jax.load_master_weights(tx.init(params), params, weights)


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("rate", [1e-6, 1e-3, 0.5])  # The last two take weights across zero.
@pytest.mark.parametrize("library", [adam_jax, optax])
@pytest.mark.sweep(5)
def test_32_master_bits_follow_a_float32_run(library, rate, dtype):
    grads = jnp.asarray(noisy(30, 2048), dtype)
    inner = library.adamw(rate, weight_decay=0.1)
    tx = adam_jax.chain(inner, state_format="float32", master_bits=32)
    _, params, state = run(tx, grads, *started(tx, dtype))
    master, expected = (
        adam_jax.master_weights(state, params),
        run(inner, grads.astype("f"), START)[1],
    )
    assert params.dtype == dtype
    np.testing.assert_allclose(master, expected, rtol=1e-6, atol=rate * 1e-5 + 1e-10)
    np.testing.assert_allclose(
        np.float32(params), master, rtol=float(jnp.finfo(dtype).eps) / 2, atol=3e-8
    )


def test_a_float32_checkpoint_loses_no_bit():
    bits = np.random.default_rng(0).integers(1 << 24, 0x7F000000, 4096, np.uint32)
    bits[:3] = 0x3F808000, 0x3F818000, 0x3F7FFFFF  # Two ties, and the last below 1.
    weights = np.concatenate([bits.view("f"), -bits.view("f"), np.float32([0, np.inf, np.nan])])
    params, state = started(
        adam_jax.chain(adam_jax.sgd(0.1), master_bits=32), jnp.bfloat16, weights
    )
    np.testing.assert_array_equal(adam_jax.master_weights(state, params), weights)


@pytest.mark.parametrize("dtype", NARROW)
def test_24_master_bits_count_tiny_steps_on_average(dtype):
    tx, ones = adam_jax.chain(adam_jax.sgd(2.0**-22), master_bits=24), jnp.ones((500, 8192), dtype)
    _, params, state = run(tx, ones, ones[0])
    moved = 1 - np.float64(adam_jax.master_weights(state, params))
    np.testing.assert_allclose(moved.mean(), 500 * 2.0**-22, rtol=0.02)
    assert moved.std() < 5e-5


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("bits", [24, 32])
def test_weights_that_the_user_changes(bits, dtype):
    tx = adam_jax.chain(adam_jax.sgd(1.0), master_bits=bits)
    _, state = started(tx, dtype)
    changed = jnp.resize(jnp.array([0, -3, 1e-3, 256, 1], dtype), 2048)
    new, _ = step(tx, changed, state, jnp.zeros_like(changed))
    np.testing.assert_allclose(np.float32(new), np.float32(changed), rtol=2**-7, atol=6e-8)


@pytest.mark.parametrize(("bits", "size"), [(24, 3), (32, 4)])
def test_master_bits_are_added_dropped_and_sized(bits, size):
    plain = adam_jax.adam(1e-3, state_format="8bit")
    tx, full = (adam_jax.chain(plain, master_bits=n) for n in (bits, 32))
    assert state_bytes(tx, jnp.bfloat16(START)) == size * START.size
    _, params, state = run(plain, jnp.bfloat16(noisy(3, 2048)), jnp.bfloat16(START))
    with pytest.raises(TypeError, match="convert_state"):
        tx.update(params, (state,), params)
    added = adam_jax.convert_state(state, tx.init(params))
    np.testing.assert_array_equal(adam_jax.master_weights(added, params), np.float32(params))
    chex.assert_trees_all_equal(adam_jax.convert_state(added, plain.init(params)), state)
    params, state = started(full, jnp.bfloat16)
    master = adam_jax.master_weights(adam_jax.convert_state(state, tx.init(params)), params)
    np.testing.assert_allclose(master, START, rtol=2.0 ** (9 - bits))


def test_weights_that_have_become_float32_are_noticed():
    tx = adam_jax.chain(adam_jax.sgd(1.0), master_bits=32)
    params, state = started(tx, jnp.bfloat16)
    with pytest.raises(TypeError, match="optax.apply_updates"):
        tx.update(params, state, params.astype("f"))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    "compose",
    [
        lambda tx, average: adam_jax.chain(optax.MultiSteps(tx, 3), average),
        lambda tx, average: optax.MultiSteps(optax.chain(tx, average), 3),
    ],
)
@pytest.mark.parametrize("corrected", [False, True])
@pytest.mark.sweep(3)
def test_the_average_of_the_weights(corrected, compose, dtype):
    average = adam_jax.average_weights(0.999, bias_correction=corrected)
    tx, ones = (
        compose(adam_jax.sgd(2e-4), average),
        jnp.ones((3000, 512), dtype),
    )
    weights = 1 - 2e-4 * np.arange(1, 1001)
    expected = reference.average(weights, 0.999, start=float(not corrected))[-1]
    expected /= 1 - 0.999**1000 * corrected
    actual = optax.tree.get(run(tx, ones, ones[0])[2], "average")
    np.testing.assert_allclose(mean(actual), expected, rtol=4e-3)


def test_the_average_follows_a_schedule():
    tx = adam_jax.chain(adam_jax.sgd(1.0), adam_jax.average_weights(lambda t: t / (t + 1)))
    _, _, state = run(tx, np.float32([1, 1, 4]))
    np.testing.assert_allclose(optax.tree.get(state, "average"), (-1 - 2 - 6) / 3, rtol=1e-6)


def memory_kinds(tree):
    return {leaf.sharding.memory_kind for leaf in jax.tree.leaves(tree) if leaf.ndim}


@pytest.mark.parametrize("state_format", ["auto", "8bit"])
@pytest.mark.sweep(2)
def test_offloaded_state_stays_on_the_host_and_gives_the_same_bits(state_format):
    parts = optax.trace(0.5), adam_jax.adamw(0.01), adam_jax.average_weights(0.5)
    start, results = [jnp.bfloat16(START), jnp.asarray(START[:7])], []
    for offload, kind in [(False, "device"), (True, "pinned_host")]:
        tx = adam_jax.chain(*parts, state_format=state_format, master_bits=24, offload=offload)
        params, state, advance = start, tx.init(start), jax.jit(functools.partial(step, tx))
        for _ in range(3):
            assert memory_kinds(state) == {kind}
            params, state = advance(params, state, start)
        assert memory_kinds(adam_jax.convert_state(jax.device_get(state), state)) == {kind}
        results.append(jax.device_get((params, state, adam_jax.master_weights(state, params))))
    chex.assert_trees_all_equal(*results)


def test_weights_in_host_memory():
    tx, weights = adam_jax.adam(0.5), jax.device_put(jnp.ones(4), jax.memory.Space.Host)
    updates, state = tx.update(jnp.ones(4), tx.init(weights), weights)
    assert memory_kinds(state) == {"pinned_host"}
    np.testing.assert_allclose(updates, -0.5, rtol=1e-6)
