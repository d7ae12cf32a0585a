"""The average of the weights stands still on a step that an earlier Optax wrapper has skipped."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from adam_jax.stages.averaging import AverageState
from adam_jax.storage import placement

_KNOWN = (
    *(optax.MultiStepsState, optax.ApplyIfFiniteState, optax.ApplyEvery),
    *(optax.PartitionState, optax.MaskedState, AverageState),
)


class _Steps(NamedTuple):
    """What the parts so far have done with this step."""

    taken: tuple[Array, ...] = ()  # It is skipped if any of these is False.
    differs: bool = False  # Some weights skip steps that others take.

    def also(self, taken: Array) -> "_Steps":
        return self._replace(taken=(*self.taken, taken))

    def all_taken(self) -> Array:
        return functools.reduce(jnp.logical_and, self.taken)


def waited(old: optax.OptState, new: optax.OptState) -> optax.OptState:
    """The new state of a chain, with the old averages if the step was skipped before them."""
    nodes = jax.tree.leaves(new, lambda node: isinstance(node, AverageState))
    has_average = any(isinstance(node, AverageState) for node in nodes)
    return _in_order(old, new, _Steps())[0] if has_average else new


def _in_order(
    old: optax.OptState, new: optax.OptState, steps: _Steps
) -> tuple[optax.OptState, _Steps]:
    nodes, structure = jax.tree.flatten(new, lambda node: isinstance(node, _KNOWN))
    results = []
    for before, after in zip(structure.flatten_up_to(old), nodes, strict=True):  # type: ignore[attr-defined]
        after, steps = _one_part(before, after, steps)
        results.append(after)
    return jax.tree.unflatten(structure, results), steps


def _one_part(
    old: optax.OptState, new: optax.OptState, steps: _Steps
) -> tuple[optax.OptState, _Steps]:
    match new:
        case AverageState() if steps.differs:
            raise ValueError(
                "average_weights cannot follow a wrapper that skips steps for only some weights. "
                "Put the average in the same group as that wrapper, or the wrapper around all."
            )
        case AverageState():
            return placement.chosen(steps.all_taken(), new, old) if steps.taken else new, steps
        case optax.MultiStepsState():
            inner, steps = _in_order(old.inner_opt_state, new.inner_opt_state, _Steps())
            emitted = new.gradient_step != old.gradient_step
            return new._replace(inner_opt_state=inner), steps.also(emitted)
        case optax.ApplyIfFiniteState():
            inner, steps = _in_order(old.inner_state, new.inner_state, steps)
            return new._replace(inner_state=inner), steps.also(new.last_finite)
        case optax.ApplyEvery():
            return new, _Steps((new.count == 0,))
        case optax.MaskedState():
            inner, within = _in_order(old.inner_state, new.inner_state, steps)
            return optax.MaskedState(inner), _side_by_side([within, steps], steps)
        case optax.PartitionState(groups):
            found = {
                label: _in_order(old.inner_states[label].inner_state, group.inner_state, steps)
                for label, group in groups.items()
            }
            groups = {label: optax.MaskedState(inner) for label, (inner, _) in found.items()}
            return optax.PartitionState(groups), _side_by_side(
                [s for _, s in found.values()], steps
            )
    # With momentum or the like after the wrapper, the weights move on every step.
    return new, _Steps() if jnp.ndim(new) else steps


def _side_by_side(groups: list[_Steps], before: _Steps) -> _Steps:
    if all(group is before for group in groups):
        return before
    if all(group.taken and not group.differs for group in groups):
        return _Steps((functools.reduce(jnp.logical_or, map(_Steps.all_taken, groups)),))
    return _Steps(differs=any(group.taken or group.differs for group in groups))
