"""Checkpoints of earlier releases, and of models that have changed."""

import pickle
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
from tests.core import released
from tests.helpers import FORMATS, noisy, relative_error, run, step

CHECKPOINTS = Path(__file__).parent / "checkpoints"
SAVED = {
    **serialization.msgpack_restore((CHECKPOINTS / "format-1.msgpack").read_bytes()),
    **serialization.msgpack_restore((CHECKPOINTS / "format-2.msgpack").read_bytes()),
}
RUNS = released.FORMAT_1 | released.FORMAT_2
MIGRATED = {"sgd", "momentum", "rmsprop", "centered"}  # On 16-bit weights. See CHANGELOG.md.


@pytest.mark.parametrize("dtype", released.DTYPES)
@pytest.mark.parametrize("name", RUNS)
def test_saved_checkpoints_restore_whole(name, dtype):
    tx, saved = RUNS[name](), SAVED[f"{name} {dtype}"]
    like = tx.init(released.params(dtype))
    if name in MIGRATED and dtype != "float32":
        state = adam_jax.convert_state(saved["state"], like)
    else:
        state = serialization.from_state_dict(like, saved["state"])
        chex.assert_trees_all_equal_shapes_and_dtypes(state, like)
    ours, theirs = (
        sorted(np.float64(leaf).ravel().tolist() for leaf in jax.tree.leaves(tree))
        for tree in (state, saved["state"])
    )
    assert ours == theirs
    if dtype != "bfloat16":
        return
    params, unbroken = saved["params"], (released.params(dtype), like)
    for t, grads in enumerate(released.gradients(dtype)):
        unbroken = step(tx, *unbroken, grads)
        params, state = step(tx, params, state, grads) if t >= 5 else (params, state)
    error = relative_error(np.float64(params["w"]), np.float64(unbroken[0]["w"]))
    assert error < (0.15 if name.endswith(("8bit", "24")) else 0.04)


@pytest.mark.parametrize("dtype", released.DTYPES)
@pytest.mark.parametrize("name", released.FORMAT_2_WRAPPED)
def test_saved_checkpoints_of_wrapped_optimizers_are_migrated(name, dtype):
    """The file also holds where that release had taken the weights, five steps later."""
    contents = (CHECKPOINTS / "format-2-wrapped.msgpack").read_bytes()
    saved = serialization.msgpack_restore(contents)[f"{name} {dtype}"]
    tx, params = released.FORMAT_2_WRAPPED[name](), saved["params"]
    state = adam_jax.convert_state(saved["state"], tx.init(params))
    advance = jax.jit(lambda *arguments: step(tx, *arguments))
    for grads in released.gradients(dtype)[5:]:
        params, state = advance(params, state, grads)
    start, actual, expected = (np.float64(x["w"]) for x in (saved["params"], params, saved["end"]))
    assert relative_error(actual - start, expected - start) < (0.15 if name == "groups" else 0.03)


def test_pickled_states_of_the_last_release_load():
    states = pickle.loads((CHECKPOINTS / "format-2.pickle").read_bytes())
    params = released.params("bfloat16")
    for name, state in states.items():
        tx = RUNS[name]()
        expected = serialization.from_state_dict(
            tx.init(params), SAVED[f"{name} bfloat16"]["state"]
        )
        steps = (jax.tree.leaves(step(tx, params, s, params)) for s in (state, expected))
        chex.assert_trees_all_equal(*steps)
    assert len(states) == 7


def test_a_released_recipe_moves_to_chain_through_orbax(tmp_path):
    parts = adam_jax.scale_by_moments(), adam_jax.bias_correction(), optax.scale(-0.01)
    params, saved = released.params("bfloat16"), SAVED["stages bfloat16"]["state"]
    old = serialization.from_state_dict(RUNS["stages"]().init(params), saved)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", old)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run")
    state = adam_jax.convert_state(restored, adam_jax.chain(*parts).init(params))
    chex.assert_trees_all_equal(state, old[:3])


def test_a_count_gets_the_dtype_of_like():
    like = adam_jax.adam(0.1).init(1.0)
    state = adam_jax.convert_state(optax.tree.set(like, count=jnp.float32(7)), like)
    chex.assert_trees_all_equal(state[0].count, jnp.int32(7), strict=True)


@pytest.mark.parametrize("state_format", FORMATS)
class TestEveryFormat:
    GRADS = {"embed": noisy(5, 24).reshape(5, 6, 4), "old": noisy(5, 3)}

    @pytest.fixture
    def trained(self, state_format):
        parts = adam_jax.adam(0.1, state_format=state_format), adam_jax.average_weights(0.5)
        tx = adam_jax.chain(*parts, master_bits=32)
        return tx, *run(tx, optax.tree.cast(self.GRADS, jnp.bfloat16))[1:]

    def test_reading_the_moments(self, trained, state_format):
        g, tolerance = self.GRADS["embed"], 0.2 if state_format == "8bit" else 0.01
        m, v = adam_jax.read_moments(trained[2])
        assert relative_error(m["embed"], reference.average(g, 0.9)[-1]) < tolerance
        assert relative_error(v["embed"], reference.average(g**2, 0.999)[-1]) < tolerance

    @pytest.mark.sweep(3)
    def test_a_changed_model(self, trained):
        tx, params, state = trained
        like = tx.init({"embed": jnp.ones((9, 4), jnp.bfloat16), "new": jnp.ones(2, jnp.bfloat16)})
        allowed = {"add": True, "drop": True, "resize": True}
        for option in allowed:
            with pytest.raises(ValueError, match=f"{option}=True"):
                adam_jax.convert_state(state, like, **{**allowed, option: False})
        new = adam_jax.convert_state(state, like, **allowed)
        assert optax.tree.get(new, "count") == 5

        def arrays(state):
            return *adam_jax.read_moments(state), state[1].average, state[2].low_bits_32

        for actual, old, fresh in zip(arrays(new), arrays(state), arrays(like), strict=True):
            grown = np.concatenate([old["embed"], fresh["embed"][6:]])
            chex.assert_trees_all_equal(actual, {"embed": grown, "new": fresh["new"]})

    @pytest.mark.sweep(3)
    def test_resetting_some_rows(self, trained):
        tx, params, state = trained
        rows = np.arange(6)[:, None] < 2
        new = adam_jax.convert_state(
            state, tx.init(params), reset=lambda p: "mu/embed" in p and rows
        )
        (m, v), (old_m, old_v) = adam_jax.read_moments(new), adam_jax.read_moments(state)
        chex.assert_trees_all_equal((m, v), ({**old_m, "embed": old_m["embed"] * ~rows}, old_v))
        with pytest.raises(ValueError, match=r"optimizer.init\(params\)"):
            adam_jax.convert_state(state, jax.eval_shape(tx.init, params), reset=lambda p: True)


def test_a_schedule_keeps_its_count_when_it_moves_to_another_place():
    sgd = optax.sgd(optax.constant_schedule(0.1))
    _, params, state = run(optax.apply_if_finite(sgd, 3), noisy(3))
    like = optax.apply_if_finite(adam_jax.chain(sgd), 3).init(params)
    assert optax.tree.get(adam_jax.convert_state(state, like), "count") == 3


def test_optax_state_with_a_key_and_16_bit_scalars_moves_into_a_chain():
    parts = optax.add_noise(0.1, 0.5, key=0), optax.inject_hyperparams(optax.sgd)(0.5, 0.5)
    _, params, state = run(optax.chain(*parts), jnp.bfloat16(noisy(3)))
    tx = adam_jax.chain(*parts)
    state = adam_jax.convert_state(state, tx.init(params))
    assert tx.update(params, state, params)[1][1].count == 4
