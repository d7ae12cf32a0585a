"""All that the library knows of Optax's state layouts, which its own checkpoints follow."""

from collections.abc import Callable, Sequence, Sized
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from adam_jax.engine.trees import names
from adam_jax.stages import (
    adam,
    averaging,
    correction,
    final_rounding,
    momentum,
    norms,
    rms,
    scaling,
)
from adam_jax.stages.base import Stage, scheduled
from adam_jax.storage.dtypes import is_narrow_array


def _zero() -> Array:
    return jnp.zeros([], jnp.int32)


def has_state(stage: Stage) -> bool:
    """If not, the stage shares the count of the one before it, as inside Optax's Adam."""
    return type(stage) is not correction.Correction


def blank_state(stage: Stage, masked: bool) -> optax.OptState:
    """A stage's initial state, with None for its slots."""
    if masked:
        return optax.MaskedState(blank_state(stage, masked=False))
    match stage:
        case adam.MaxMoments():
            return optax.ScaleByAmsgradState(_zero(), None, None, None)
        case adam.Belief():
            return optax.ScaleByBeliefState(_zero(), None, None)
        case adam.Moments() | norms.InfinityNorm() | norms.LpNorm():
            return optax.ScaleByAdamState(_zero(), None, None)
        case momentum.Lion():
            return optax.ScaleByLionState(_zero(), None)
        case momentum.Momentum():
            return optax.TraceState(None)
        # Optax does not export the classes of the next three that have a count.
        case rms.StandardDeviation():
            return optax.scale_by_stddev(bias_correction=stage.decay.corrected).init(None)
        case rms.RootMeanSquare():
            return optax.scale_by_rms(bias_correction=stage.decay.corrected).init(None)
        case scaling.WeightDecay():
            return optax.add_decayed_weights(stage.weight_decay).init(None)
        case scaling.LearningRate() if scheduled(stage):
            return optax.ScaleByScheduleState(_zero())
        case (
            scaling.LearningRate()
            | scaling.Identity()
            | scaling.TrustRatio()
            | momentum.NoMomentum()
        ):
            return optax.EmptyState()
        case correction.LoneCorrection():
            return correction.BiasCorrectionState(_zero())
        case final_rounding.FinalRounding():
            return final_rounding.RoundingState(_zero())
        case averaging.WeightAverage():
            return averaging.AverageState(_zero(), None)
    return type(stage).State(_zero(), *[None] * len(stage.slots))


def needs_float32(node: object) -> bool:
    """Whether this is a state whose arrays bfloat16 is too coarse for."""
    return isinstance(node, averaging.AverageState) or "StdDev" in type(node).__name__


class RoundingCount(NamedTuple):
    """Stands in for an `EmptyState`, where rounding needs a count and the state has none."""

    rounding_count: Array


_COUNTS = {"count", "step", "rounding_step", *RoundingCount._fields}


def _is_a(*kinds: type) -> Callable[[object], bool]:
    return lambda node: isinstance(node, kinds)


is_empty_or_count = _is_a(optax.EmptyState, RoundingCount)


def is_placeholder(params: optax.Params) -> bool:
    """Whether this is the childless node on which `optax.tree.map_params` calls `init`."""
    childless = jax.tree.structure(params).children() == []  # type: ignore[attr-defined]
    return childless and not jax.tree.leaves(params) and not isinstance(params, Sized | None)


def with_rounding_count(state: optax.OptState, rounded: optax.Params) -> optax.OptState:
    """Adds a count only if it is needed, so that layouts stay Optax's wherever they can."""
    # The `count` of reduce_on_plateau starts again every few steps.
    found = jax.tree.leaves_with_path(state, _is_a(optax.contrib.ReduceLROnPlateauState))
    paths = [names(path) for path, leaf in found if _is_count(leaf)]
    if any(path and path[-1] in _COUNTS for path in paths):
        return state
    nodes, structure = jax.tree.flatten(state, is_leaf=_is_a(optax.EmptyState))
    place = next((i for i, node in enumerate(nodes) if isinstance(node, optax.EmptyState)), None)
    if any(map(is_narrow_array, jax.tree.leaves((state, rounded)))):
        if place is None:
            return (*state, RoundingCount(_zero()))
        nodes[place] = RoundingCount(_zero())
    elif place is not None and is_placeholder(rounded):
        nodes[place] = _zero()  # A leaf matches the state with or without the count.
    return jax.tree.unflatten(structure, nodes)


def counts_for_weights(state: optax.OptState) -> bool:
    """Whether the state has a count for rounding, and nothing of its own to round."""
    nodes = jax.tree.leaves(state, is_empty_or_count)
    return any(map(_is_a(RoundingCount), nodes)) and not any(map(is_narrow_array, nodes))


def _is_count(leaf: Array) -> bool:
    return getattr(leaf, "shape", None) == () and leaf.dtype == jnp.int32


def counts_in(state: optax.OptState) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(state) if _is_count(leaf)]


def took_step(earlier: Sequence[optax.OptState], updates: optax.Updates) -> Array | None:
    """False between the steps of `MultiSteps`, or None where that is not among `earlier`."""
    if not earlier:  # Alone in an optax.chain, a stage sees only the zeros of such a step.
        return jnp.array([jnp.any(update != 0) for update in jax.tree.leaves(updates)]).any()
    accumulates = _is_a(optax.MultiStepsState)
    found = list(filter(accumulates, jax.tree.leaves(earlier, is_leaf=accumulates)))
    return jnp.array([state.mini_step == 0 for state in found]).any() if found else None
