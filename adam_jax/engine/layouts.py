"""Two things that 16-bit training may add to a state, for which Optax's layouts have no place.

The count for rounding stands in for the first `EmptyState`, or else comes last. The mark of 16-bit
weights is a subclass that stands in for a small state. A step takes both out before any part sees
the state, and puts them back afterwards.
"""

from collections.abc import Callable, Container, Sized
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array


class RoundingCount(NamedTuple):
    rounding_count: Array


class For16BitWeights:
    """The marks. Checkpoints and `optax.tree.get` go by names and fields, so these keep them."""

    class EmptyState(optax.EmptyState):
        __slots__ = ()

    class ScaleByScheduleState(optax.ScaleByScheduleState):
        __slots__ = ()


_MARKS: dict[type, type] = {
    optax.EmptyState: For16BitWeights.EmptyState,
    optax.ScaleByScheduleState: For16BitWeights.ScaleByScheduleState,
}
_UNMARKED = {mark: kind for kind, mark in _MARKS.items()}


def _is_count(node: object) -> bool:
    return isinstance(node, RoundingCount)


def _is_mark(node: object) -> bool:
    return type(node) in _UNMARKED


def _for_first(
    state: optax.OptState, kinds: Container[type], replace: Callable[[tuple], optax.OptState]
) -> optax.OptState | None:
    """The state with its first node of these kinds replaced, or None if it has no such node."""
    nodes, structure = jax.tree.flatten(state, lambda node: type(node) in kinds)
    for place, node in enumerate(nodes):
        if type(node) in kinds:
            nodes[place] = replace(node)
            return jax.tree.unflatten(structure, nodes)
    return None


def rounding_count(state: optax.OptState) -> Array | None:
    found = filter(_is_count, jax.tree.leaves(state, _is_count))
    return next((node.rounding_count for node in found), None)


def is_marked(state: optax.OptState) -> bool:
    return any(map(_is_mark, jax.tree.leaves(state, _is_mark)))


def plain(state: optax.OptState) -> optax.OptState:
    """The state without its count for rounding and its mark."""

    def restored(node: optax.OptState) -> optax.OptState:
        if _is_count(node):
            return optax.EmptyState()
        return _UNMARKED[type(node)](*node) if _is_mark(node) else node

    return jax.tree.map(restored, state, is_leaf=lambda node: _is_count(node) or _is_mark(node))


def with_count(state: optax.OptState, count: Array) -> optax.OptState:
    parts, node = state if type(state) is tuple else (state,), RoundingCount(count)
    counted = _for_first(state, [optax.EmptyState], lambda _: node)
    return (*parts, node) if counted is None else counted


def with_mark(state: optax.OptState) -> optax.OptState:
    """In a state with no place for a mark, a count for rounding says the same."""
    marked = _for_first(state, _MARKS, lambda node: _MARKS[type(node)](*node))
    return with_count(state, jnp.zeros([], jnp.int32)) if marked is None else marked


def is_placeholder(params: optax.Params) -> bool:
    """Whether this is the childless node on which `optax.tree.map_params` calls `init`."""
    childless = jax.tree.structure(params).children() == []  # type: ignore[attr-defined]
    return childless and not jax.tree.leaves(params) and not isinstance(params, Sized | None)


def for_placeholder(state: optax.OptState, may_count: bool) -> optax.OptState:
    """Puts a leaf where the count would stand, or else the mark.

    A placeholder has no dtype, so the real state may or may not have that. `map_params` accepts
    anything in the place of a leaf.
    """
    kinds = [optax.EmptyState] if may_count else _MARKS
    opened = _for_first(state, kinds, lambda _: jnp.zeros([], jnp.int32))
    return state if opened is None else opened
