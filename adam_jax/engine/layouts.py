"""Where the count for rounding stands in a state that has no steady count of its own.

Optax's layouts have no place for it, so it stands in for the first `EmptyState`, or else comes
last. A step takes it out before any part sees the state, and puts it back afterwards.
"""

from collections.abc import Sized
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array


class RoundingCount(NamedTuple):
    rounding_count: Array


def _is_count(node: object) -> bool:
    return isinstance(node, RoundingCount)


def _is_empty(node: object) -> bool:
    return isinstance(node, optax.EmptyState)


def rounding_count(state: optax.OptState) -> Array | None:
    found = filter(_is_count, jax.tree.leaves(state, _is_count))
    return next((node.rounding_count for node in found), None)


def without_count(state: optax.OptState) -> optax.OptState:
    return jax.tree.map(
        lambda node: optax.EmptyState() if _is_count(node) else node, state, is_leaf=_is_count
    )


def _for_first_empty(state: optax.OptState, node: optax.OptState) -> optax.OptState | None:
    nodes, structure = jax.tree.flatten(state, _is_empty)
    for place in (place for place, found in enumerate(nodes) if _is_empty(found)):
        return jax.tree.unflatten(structure, [*nodes[:place], node, *nodes[place + 1 :]])
    return None


def with_count(state: optax.OptState, count: Array) -> optax.OptState:
    parts = state if type(state) is tuple else (state,)
    return _for_first_empty(state, RoundingCount(count)) or (*parts, RoundingCount(count))


def is_placeholder(params: optax.Params) -> bool:
    """Whether this is the childless node on which `optax.tree.map_params` calls `init`."""
    childless = jax.tree.structure(params).children() == []  # type: ignore[attr-defined]
    return childless and not jax.tree.leaves(params) and not isinstance(params, Sized | None)


def for_placeholder(state: optax.OptState) -> optax.OptState:
    """Puts a leaf where the count would stand.

    A placeholder has no dtype, so the real state may have a count there or an `EmptyState`.
    `map_params` accepts either in the place of a leaf.
    """
    opened = _for_first_empty(state, jnp.zeros([], jnp.int32))
    return state if opened is None else opened
