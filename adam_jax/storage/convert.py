"""Moves optimizer state from one format to another."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import keystr

from adam_jax.storage.dtypes import is_complex, is_inexact
from adam_jax.storage.formats import (
    PACKED_BY_STATE_TYPE,
    InfinityNorm8BitState,
    Moments8BitState,
    Packed,
    Separate,
)
from adam_jax.storage.rounding import HALF

_MOMENTS = ("mu", "nu")
_MOMENT_STATES = (optax.ScaleByAdamState, *PACKED_BY_STATE_TYPE)
_RATE_STATES = (optax.EmptyState, optax.ScaleByScheduleState)


def convert_state(state: optax.OptState, like: optax.OptState) -> optax.OptState:
    """Returns the values of `state` in the layout and dtypes of `like`.

    Works inside any chain or wrapper, between Optax's states and ours and between any two
    formats. It also adds or drops the count that `sgd` and `rmsprop` keep for 16-bit leaves.

    Args:
        state: The state to convert, such as a restored checkpoint.
        like: A state of the optimizer that will take over: `optimizer.init(params)`, or
            `jax.eval_shape(optimizer.init, params)` to allocate nothing.
    """

    def is_unit(node: Any) -> bool:
        return isinstance(node, _MOMENT_STATES + _RATE_STATES)

    try:
        return jax.tree.map_with_path(_convert_node, like, state, is_leaf=is_unit)
    except ValueError as error:
        raise ValueError(f"`state` and `like` must differ in format alone. {error}") from None


def _convert_node(path: Any, like: Any, old: Any) -> Any:
    if isinstance(like, _MOMENT_STATES) and isinstance(old, _MOMENT_STATES):
        return _convert_moments(path, like, old)
    if isinstance(like, _RATE_STATES) and isinstance(old, _RATE_STATES):
        if type(like) is type(old):
            return old
        return type(like)(*(jnp.zeros([], jnp.int32) for _ in like))
    if not jax.tree_util.all_leaves([like, old]):
        raise ValueError(
            f"state{keystr(path)} is a {type(old).__name__}, not a {type(like).__name__}."
        )
    _check_shape(path, like, old)
    if not (hasattr(like, "dtype") and is_inexact(like.dtype)):
        return old
    return Separate().store((jnp.asarray(old),), (like,), [HALF])[0]


def _check_shape(path: Any, like: Any, old: Any) -> None:
    if jnp.shape(like) != jnp.shape(old):
        raise ValueError(f"state{keystr(path)} has shape {jnp.shape(old)}, not {jnp.shape(like)}.")


def _convert_moments(path: Any, like: Any, old: Any) -> Any:
    source, target = (PACKED_BY_STATE_TYPE.get(type(state), Separate()) for state in (old, like))
    if {type(old), type(like)} == {Moments8BitState, InfinityNorm8BitState}:
        raise ValueError(f"At state{keystr(path)}, one is Adam's and the other Adamax's.")

    if type(old) is type(like) and isinstance(source, Packed):
        jax.tree.map_with_path(_check_shape, like, old)
        return old

    def convert_leaf(position: int, leaf_path: Any, new: Any, *arrays: Any) -> jax.Array:
        _check_shape((*path, *leaf_path), new, arrays[0])
        stored = tuple(map(jnp.asarray, arrays))
        if not is_inexact(source.likely_weight_dtype(stored)):
            return jnp.zeros_like(stored[0], new.dtype)
        mu, nu = source.load(stored)
        if isinstance(source, Packed):
            mu *= old.mu_scale
        if is_complex(mu.dtype) and not is_complex(new.dtype):
            raise ValueError(f"state{keystr((*path, *leaf_path))} is complex, not {new.dtype}.")
        if isinstance(target, Packed) and target.largest_gradient < math.inf:
            mu, nu = _shrink_to_fit(mu.astype(jnp.float32), nu.astype(jnp.float32), target)
        return target.store((mu, nu), (new, new), [HALF, HALF])[position]

    trees = [getattr(old, name) for name in source.fields(_MOMENTS)]
    fields = {
        name: jax.tree.map_with_path(
            functools.partial(convert_leaf, position), getattr(like, name), *trees
        )
        for position, name in enumerate(target.fields(_MOMENTS))
    }
    return target.blank(optax.ScaleByAdamState(old.count, None, None))._replace(**fields)


def _shrink_to_fit(mu: jax.Array, nu: jax.Array, target: Packed) -> tuple[jax.Array, jax.Array]:
    """Scales down moments that are beyond the format's range, and keeps their ratio."""
    largest = target.largest_gradient**target.power
    excess = jnp.maximum(nu / largest, 1) ** (1 / target.power)
    return mu / excess, jnp.minimum(nu, largest) + 0 * mu  # A NaN is marked in nu alone.
