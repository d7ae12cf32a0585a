"""Saving, restoring and converting state."""

from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import adam_jax
from tests import reference
from tests.helpers import (
    FORMATS,
    OPTAX_NAMES,
    OPTIMIZERS,
    PACKED,
    adam_chain,
    noisy,
    relative_error,
    run,
    step,
    types,
)

GRADS = {"w": noisy(20, 256, (1e-4, 10))}


def halves(dtype=jnp.float32):
    return [{"w": jnp.asarray(half, dtype)} for half in np.split(GRADS["w"], 2)]


def large_run(rate):
    parts = optax.MultiSteps(adam_jax.adamw(rate), 3), adam_jax.average_weights(0.9)
    return adam_jax.chain(*parts, state_format="16bit", master_bits=24)


@pytest.fixture(params=["orbax", "flax"])
def reload(request, tmp_path_factory):
    def through_orbax(state, target):
        path = tmp_path_factory.mktemp("orbax") / "checkpoint"
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(path, {"state": state, "step": 0})
            checkpointer.wait_until_finished()
            return checkpointer.restore(path, {"state": target, "step": 0})["state"]

    def through_flax(state, target):
        return serialization.from_bytes(target, serialization.to_bytes(state))

    return {"orbax": through_orbax, "flax": through_flax}[request.param]


@pytest.mark.parametrize(
    "name",
    [
        name
        if name in ("adamw", "amsgrad", "rmsprop", "lion")
        else pytest.param(name, marks=pytest.mark.slow)
        for name in OPTAX_NAMES
    ],
)
@pytest.mark.sweep(3)
def test_a_run_moves_between_optax_and_us(name, reload):
    options = {"momentum": 0.9} if name in ("sgd", "rmsprop") else {}
    pair = [
        getattr(lib, name)(optax.linear_schedule(0.1, 0, 20), **options)
        for lib in (optax, adam_jax)
    ]
    (early, late), expected = halves(), run(pair[0], GRADS)[1]
    for first, second in (pair, pair[::-1]):
        _, params, state = run(first, early)
        resumed = run(second, late, params, reload(state, second.init(params)))[1]
        assert relative_error(resumed["w"], expected["w"]) < 1e-4


def test_bfloat16_adam_moves_both_ways(reload):
    pair = optax.adam(0.1), adam_jax.adam(0.1)
    for first, second in (pair, pair[::-1]):
        _, params, state = run(first, halves(jnp.bfloat16)[0])
        restored = reload(state, second.init(params))
        chex.assert_trees_all_equal(restored, state, strict=True)
        updates, _, _ = run(second, halves(jnp.bfloat16)[1], params, restored)
        assert relative_error(updates["w"], -0.1 * reference.adam(GRADS["w"])[10:]) < 0.05


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("adam", jnp.float32),
        ("adam", jnp.bfloat16),
        ("sgd", jnp.float16),
        ("centered", jnp.bfloat16),
        ("16bit", jnp.float32),
        ("8bit", jnp.bfloat16),
        ("large run", jnp.bfloat16),
    ],
)
@pytest.mark.sweep(3)
def test_a_resumed_run_has_the_same_bits(name, dtype, reload):
    make = {**OPTIMIZERS, "large run": large_run}[name]
    tx, (early, late) = make(0.01), halves(dtype)
    _, params, state = run(tx, early)
    fresh = make(0.01)
    resumed = run(fresh, late, params, reload(state, fresh.init(params)))
    chex.assert_trees_all_equal(resumed[1:], run(tx, optax.tree.cast(GRADS, dtype))[1:])


def test_restoring_into_another_format_raises(reload):
    optimizers = [adam_jax.adam(0.1, state_format=name) for name in ("auto", *PACKED)]
    optimizers.append(adam_jax.adamax(0.1, state_format="8bit"))
    states = [tx.init(halves()[0]) for tx in optimizers]
    for saved in states:
        for target in (state for state in states if state is not saved):
            with pytest.raises(ValueError, match="match"):
                reload(saved, target)


@pytest.mark.parametrize("state_format", FORMATS)
@pytest.mark.parametrize("name", ["adamw", "adamaxw"])
@pytest.mark.sweep(3)
def test_from_optax_to_any_format_and_back(name, state_format):
    def wrapped(make, **options):
        inner = optax.inject_hyperparams(make)(optax.linear_schedule(0.1, 0, 40), **options)
        return optax.chain(optax.clip(5.0), optax.apply_if_finite(inner, 3))

    theirs, ours = (
        wrapped(getattr(optax, name)),
        wrapped(getattr(adam_jax, name), state_format=state_format),
    )
    (early, late), tolerance = halves(), {"16bit": 0.01, "8bit": 0.15}.get(state_format, 1e-4)
    _, params, state = run(theirs, early)
    converted = adam_jax.convert_state(state, jax.eval_shape(ours.init, params))
    back = adam_jax.convert_state(run(ours, late, params, converted)[2], theirs.init(params))
    expected = run(theirs, late, params, state)[2]
    assert types(back) == types(expected)
    assert back[1].inner_state.count == 20
    for moment in ("mu", "nu"):
        actual, exact = (optax.tree.get(tree, moment)["w"] for tree in (back, expected))
        assert relative_error(actual, exact) < 2 * tolerance


def test_converting_between_packed_formats_in_a_chain_with_an_integer_leaf():
    grads = {"w": GRADS["w"], "n": np.ones(20, np.int32)}
    txs = [adam_chain(0.1, state_format=name) for name in ("auto", "8bit", "16bit", "auto")]
    _, params, state = start = run(txs[0], grads)
    for tx in txs[1:]:
        state = adam_jax.convert_state(state, tx.init(params))
        assert types(state) == types(tx.init(params))
    np.testing.assert_allclose(state[0].nu["w"], start[2][0].nu["w"], rtol=1 / 16)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("name", ["sgd", "rmsprop"])
def test_migrating_optax_16_bit_state(name, dtype):
    options = {"momentum": 0.9, **({"eps": 1e-3} if name == "rmsprop" else {})}
    theirs, ours = (getattr(lib, name)(0.01, **options) for lib in (optax, adam_jax))
    early, late = halves(dtype)
    _, params, state = run(theirs, early)
    with pytest.raises(TypeError, match="convert_state"):
        run(ours, late, params, state)
    converted = adam_jax.convert_state(state, ours.init(params))
    assert optax.tree.get(run(ours, late, params, converted)[2], "rounding_count") == 10
    chex.assert_trees_all_equal(adam_jax.convert_state(converted, state), state, strict=True)


@pytest.mark.parametrize("name", ["adam", "amsgrad", "rmsprop", "16bit", "8bit"])
@pytest.mark.sweep(3)
def test_a_checkpoint_whose_nu_has_overflowed_gives_no_nan(name):
    ours = OPTIMIZERS[name](1.0)
    theirs = optax.adamw(1.0) if name in PACKED else getattr(optax, name)(1.0)
    _, _, state = run(theirs, np.float32([[1e21]]))
    assert np.isinf(optax.tree.get(state, "nu"))
    state = adam_jax.convert_state(state, ours.init(jnp.zeros(1)))
    assert abs(run(ours, np.ones((3, 1), np.float32), state=state)[0]).max() < 1e-3


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (adam_jax.adam(0.1).init(jnp.ones(4)), r"shape \(3,\), not \(4,\)"),
        (adam_jax.amsgrad(0.1).init(jnp.ones(3)), "differ in format alone"),
        (adam_jax.sgd(0.1).init(jnp.ones(3)), "differ in format alone"),
        (adam_jax.adamax(0.1, state_format="8bit").init(jnp.ones(3)), "Adamax's"),
    ],
)
def test_converting_to_another_optimizer_raises(like, message):
    with pytest.raises(ValueError, match=message):
        adam_jax.convert_state(adam_jax.adam(0.1, state_format="8bit").init(jnp.ones(3)), like)


def _decode_as_documented(name, word):
    """docs/state.md's layouts, in plain arithmetic."""
    word = word.astype(np.int64)
    if name.endswith("16bit"):
        mu = (
            (-1.0) ** (word >> 31)
            * 2.0 ** ((word >> 23 & 255) - 127)
            * (1 + (word >> 16 & 127) / 128)
        )
        return mu, 2.0 ** ((word >> 8 & 255) - 127) * (1 + (word & 255) / 256)
    level, notch = word >> 5 & 1023, word & 31
    size = np.where(notch < 16, notch / 16, 2.0 ** (notch // 4 - 4) * (1 + notch % 4 / 4))
    mu = (-1.0) ** (word >> 15) * size * 2.0 ** (level // 16 - 44)
    if name == "adamax-8bit":
        return mu / 4, 2.0 ** (level // 16 - 44) * (1 + level % 16 / 16)
    return mu, 2.0 ** (level // 8 - 88) * (1 + level % 8 / 8)


@pytest.mark.parametrize("name", ["adam-16bit", "adamax-16bit", "adam-8bit", "adamax-8bit"])
def test_saved_checkpoints_keep_their_meaning(name):
    """Each file holds a packed state, and Optax's float32 state after the same steps."""
    optimizer, state_format = name.split("-")
    tx, params = getattr(adam_jax, optimizer)(0.1, state_format=state_format), {"w": jnp.ones(64)}
    target = {"packed": tx.init(params), "optax": optax.adam(0.1).init(params)}
    contents = (Path(__file__).parent / "checkpoints" / f"{name}.msgpack").read_bytes()
    saved = serialization.from_bytes(target, contents)
    count, mu, nu = adam_jax.convert_state(saved["packed"], target["optax"])[0]
    assert count == 10
    _, words, mu_scale = saved["packed"][0]
    unscaled_mu, exact_nu = _decode_as_documented(name, words["w"])
    np.testing.assert_array_equal(
        [mu["w"], nu["w"]], np.float32([unscaled_mu * mu_scale, exact_nu])
    )
    for actual, exact in zip((mu, nu), saved["optax"][0][1:], strict=True):
        assert (
            np.median(abs(actual["w"] / exact["w"] - 1))
            < {"16bit": 0.01, "8bit": 0.2}[state_format]
        )


def test_an_eager_run_has_the_same_bits_from_a_state_of_numpy_arrays():
    inner = adam_jax.lamb(optax.linear_schedule(0.1, 0.01, 15), state_format="16bit")
    tx = adam_jax.chain(optax.conditionally_mask(inner, lambda step: step > 0))
    _, params, state = run(tx, halves()[0])

    def resumed(params, state):
        for g in GRADS["w"][10:12]:
            params, state = step(tx, params, state, {"w": g})
        return params, state

    chex.assert_trees_all_equal(resumed(params, jax.device_get(state)), resumed(params, state))
