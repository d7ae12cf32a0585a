"""Random optimizers match Optax in float32 or are refused, and survive a checkpoint.

A failure prints its case. To run that alone, pass it to `check`, with the names of random_cases.py.
For a larger sample, set RANDOM_CASES and RANDOM_SEED:

    RANDOM_CASES=3000 RANDOM_SEED=7 pytest -m slow --numprocesses auto tests/core/test_random.py
"""

import os
import traceback
from pathlib import Path

import chex
import hypothesis
import jax
import numpy as np
import optax
import pytest
from flax import serialization

import adam_jax
from tests.core import random_reference as reference
from tests.core.random_cases import STEPS, VECTOR, Case, Leaf, Model, ours, theirs
from tests.core.random_optimizers import cases

CASES = int(os.environ.get("RANDOM_CASES", 160))
SEED = int(os.environ.get("RANDOM_SEED", 0))
BATCH = 120  # Each batch is a test of its own, so that one failure does not end a long run.
MOST_REFUSED = 0.15
CHECKPOINT = 5  # After the frozen steps, and in the middle of any accumulation.


class Run:
    """A case's optimizer, at work on the case's gradients."""

    def __init__(self, case):
        self.case, self.tx, self.batches = case, case.make(), list(case.batches())
        self.step = jax.jit(self._step) if case.jit else self._step

    def _step(self, params, state, grads, extra):
        updates, state = self.tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    def history(self, params, state, start):
        """The params and the state, as they are given and after each step from `start` on."""
        history = [(params, state)]
        for grads, rows in self.batches[start:]:
            grads, rows = jax.device_put((grads, rows))
            extra = {"rows": self.case.tree(rows)} if jax.tree.leaves(rows) else {}
            history.append(self.step(*history[-1], self.case.tree(grads), extra))
        return history

    def weights(self, params, state):
        if "master_bits" in self.case.optimizer.options:
            params = adam_jax.master_weights(state, params)
        return [np.float64(weight) for weight in jax.tree.leaves(params)]


def is_refusal(error):
    """Whether the library raised the error on purpose, and did not just pass it on."""
    origin = traceback.extract_tb(error.__traceback__)[-1]
    is_ours = Path(adam_jax.__file__).parent in Path(origin.filename).parents
    return is_ours and origin.line.startswith("raise ")


def check(case):
    """Returns the error if the case is refused."""
    params = case.tree(jax.device_put(case.weights()))
    try:
        run = Run(case)
        history = run.history(params, run.tx.init(params), start=0)
    except (TypeError, ValueError) as error:
        if is_refusal(error):
            return error
        raise
    expected = reference.expected_of(case)
    precisions = [reference.precision_of(case, place) for place in range(len(case.leaves))]
    check_history(run, history, expected, precisions)
    check_resuming(run, history)
    if case.convert_to:
        check_converting(case, history, expected, precisions)
    check_restoring_without_a_target(run, history)
    return None


def check_history(run, history, expected, precisions):
    chex.assert_trees_all_equal_shapes_and_dtypes(history[0], history[-1])
    state = history[-1][1]
    state_bytes = sum(array.nbytes for array in jax.tree.leaves(state) if array.ndim)
    assert state_bytes <= reference.most_state_bytes(run.case), "The state is not compact"

    weights, start = [run.weights(*entry) for entry in history], STEPS + 1 - len(history)
    for place, (leaf, precision) in enumerate(zip(run.case.leaves, precisions, strict=True)):
        exact, updates = expected.weights[place], expected.updates[place]
        for step, before, after in zip(range(start, STEPS), weights, weights[1:], strict=False):
            label = f"{leaf.path}, after step {step},"
            moved = after[place] != before[place]
            assert not np.any(moved & (updates[step] == 0)), f"{label} has moved with no update"
            so_far = updates[: step + 1]
            reference.assert_close(
                after[place], exact[step + 1], exact[0], so_far, precision, label
            )
        if expected.average:
            (average,) = (part.average for part in state if hasattr(part, "average"))
            pair = jax.tree.leaves(average)[place], expected.average[place]
            reference.assert_close(*pair, exact[0], updates, precision, f"{leaf.path}'s average")


def with_dicts(tree):
    """Flax cannot serialize modules or NNX states, so they become the dicts that Orbax saves."""

    def is_model(node):
        return isinstance(node, Model) or type(node).__module__.startswith("flax.nnx")

    def as_dict(node):
        if not is_model(node):
            return node
        children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
        return {jax.tree_util.keystr(key, simple=True): with_dicts(x) for key, x in children}

    return jax.tree.map(as_dict, tree, is_leaf=is_model)


def assert_same_bits(actual, expected):
    chex.assert_trees_all_equal(*jax.device_get((actual, expected)), strict=True)


def check_resuming(run, history):
    params, state = history[CHECKPOINT]
    saved, fresh = serialization.to_bytes(with_dicts(state)), run.case.make().init(params)
    arrays = jax.tree.leaves(serialization.from_bytes(with_dicts(fresh), saved))
    restored = jax.tree.unflatten(jax.tree.structure(fresh), arrays)
    if "offload" in run.case.optimizer.options:
        restored = adam_jax.convert_state(restored, like=fresh)
    assert_same_bits(run.history(params, restored, CHECKPOINT)[-1], history[-1])


def check_restoring_without_a_target(run, history):
    params, state = history[CHECKPOINT]
    nested = serialization.msgpack_restore(serialization.to_bytes(with_dicts(state)))
    assert_same_bits(adam_jax.convert_state(nested, like=run.tx.init(params)), state)


def check_converting(case, history, expected, precisions):
    run, (params, state) = Run(case.converted()), history[CHECKPOINT]
    state = adam_jax.convert_state(state, like=run.tx.init(params))
    coarser = []
    for place, before in enumerate(precisions):
        spacing, noise, bias = map(max, before, reference.precision_of(run.case, place))
        # Narrowing rounds to nearest, so equal moments all err in one direction.
        coarser.append(reference.Precision(spacing, noise, bias + noise / 4))
    check_history(run, run.history(params, state, CHECKPOINT), expected, coarser)


def check_sample(containers, size, seed):
    refusals = {}

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=size,
        phases=[hypothesis.Phase.generate],  # A simpler seed does not give a simpler case.
        report_multiple_bugs=False,
        suppress_health_check=[hypothesis.HealthCheck.too_slow],
    )
    @hypothesis.given(cases(containers))
    def check_each(case):
        hypothesis.note(repr(case))
        if error := check(case):
            refusals[repr(case)] = str(error)

    try:
        check_each()
    finally:
        jax.clear_caches()  # Thousands of compiled programs would exhaust the memory.
    report = "\n".join(f"{case}\n{error}" for case, error in refusals.items())
    assert len(refusals) <= MOST_REFUSED * size, f"Too many cases were refused:\n{report}"


def batches(total):
    """The size and the seed of each. The last is full too, as a small one has no steady share."""
    return [(min(BATCH, total), f"{SEED}.{start}") for start in range(0, total, BATCH)]


def test_dicts_and_equinox_modules():
    check_sample(["dict", "equinox"], size=20, seed=SEED)


@pytest.mark.slow
def test_nnx_states(nnx):
    check_sample(["nnx"], size=7, seed=SEED + 1)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "seed"), batches(CASES * 3 // 4))
def test_many_dicts_and_equinox_modules(size, seed):
    check_sample(["dict", "dict", "equinox"], size, seed)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "seed"), batches(CASES // 4))
def test_many_nnx_states(size, seed, nnx):
    check_sample(["nnx"], size, f"nnx {seed}")


@pytest.mark.parametrize(
    ("wrong", "gradient", "message"),
    [
        (theirs.adam(2e-3), "dense", "ahead by -"),
        (ours.adam(4e-3), "dense", r"ahead by \d|error of norm"),
        (ours.adam(2e-3), "frozen", "moved with no update"),
    ],
    ids=["stalled", "doubled", "frozen but moving"],
)
def test_the_loosest_bounds_catch_a_wrong_run(wrong, gradient, message):
    leaf = Leaf("w", "bfloat16", VECTOR)
    case = Case(ours.adam(2e-3, state_format="8bit"), (leaf._replace(gradient=gradient),))
    run, params = Run(Case(wrong, (leaf,))), case.tree(case.weights())
    history = run.history(params, run.tx.init(params), start=0)
    with pytest.raises(AssertionError, match=message):
        check_history(run, history, reference.expected_of(case), [reference.precision_of(case, 0)])
