"""State that follows the weights stands still on a step that an earlier Optax part has skipped."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from jax import Array

from adam_jax.engine.kernel import Kernel, Leaf, Result, StageAtStep
from adam_jax.engine.stage_part import StagePart
from adam_jax.storage.writers import Writer

_CAN_SKIP = optax.MultiStepsState, optax.ApplyIfFiniteState, optax.ApplyEvery, optax.PartitionState


def took_step(parts: Sequence[StagePart], old: optax.OptState, new: optax.OptState) -> Array | None:
    """Whether the parts with these states took a step. None if none of `parts` has to wait."""
    return _all(_steps(old, new)) if any(part.stage.follows_weights for part in parts) else None


def _all(conditions: list[Array]) -> Array | None:
    return functools.reduce(jnp.logical_and, conditions) if conditions else None


def _steps(old: optax.OptState, new: optax.OptState) -> list[Array]:
    def wrappers(state: optax.OptState) -> list[optax.OptState]:
        nodes = jax.tree.leaves(state, lambda node: isinstance(node, _CAN_SKIP))
        return [node for node in nodes if isinstance(node, _CAN_SKIP)]

    steps = []
    for before, after in zip(wrappers(old), wrappers(new), strict=True):
        match after:
            case optax.MultiStepsState():
                steps.append(after.gradient_step != before.gradient_step)
                steps += _steps(before.inner_opt_state, after.inner_opt_state)
            case optax.ApplyIfFiniteState():
                steps += [after.last_finite, *_steps(before.inner_state, after.inner_state)]
            case optax.ApplyEvery():
                steps.append(after.count == 0)
            case optax.PartitionState(groups):
                found = (_all(_steps(before.inner_states[key], groups[key])) for key in groups)
                if by_group := [step for step in found if step is not None]:
                    steps.append(functools.reduce(jnp.logical_or, by_group))
    return steps


def waiting(kernel: Kernel, stepped: Array | None) -> Kernel:
    """Keeps the old arrays of stages that follow the weights, unless `stepped`."""

    def if_stepped(stages: Sequence[StageAtStep], writer: Writer, leaf: Leaf) -> Result:
        result = kernel(stages, writer, leaf)
        stored = (
            optax.tree.where(stepped, new, old) if bound.stage.follows_weights else new
            for bound, old, new in zip(stages, leaf.stored, result.stored, strict=True)
        )
        return result._replace(stored=tuple(stored))

    return kernel if stepped is None else if_stepped


def waiting_count(
    part: StagePart, old: optax.OptState, new: optax.OptState, stepped: Array | None
) -> optax.OptState:
    """The same for a part's count and scalars."""
    if stepped is None or not part.stage.follows_weights:
        return new
    return jax.tree.map(lambda x, was: x if x is was else jnp.where(stepped, x, was), new, old)
