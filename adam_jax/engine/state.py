"""Initial state, in Optax's layout."""

import functools
from collections.abc import Sized
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import keystr

from adam_jax.engine.trees import check_leaves
from adam_jax.stages.base import Stage, zero_count
from adam_jax.stages.scheduled import LearningRate
from adam_jax.storage.dtypes import is_inexact, is_narrow


@functools.partial(jax.jit, static_argnames="dtype")
def _filled_like(weight: jax.Array, value: Any, dtype: Any) -> jax.Array:
    # `full_like` would not depend on the weight, and under jit would lose its sharding.
    never = weight.real < weight.real
    return jnp.where(never, jnp.ones([], dtype), jnp.asarray(value).astype(dtype))


def _initial_array(stage: Stage, position: int, path: Any, weight: Any) -> jax.Array:
    try:
        dtype = stage.format.dtype(position, jax.dtypes.result_type(weight))
    except TypeError as error:
        raise TypeError(f"params{keystr(path)}: {error}") from None
    value = stage.initial(stage.moments[position]) if is_inexact(dtype) else 0
    if isinstance(weight, jax.ShapeDtypeStruct):
        return jnp.full_like(weight, value, dtype)
    return _filled_like(weight, value, dtype)


def _initial_state(stage: Stage, params: Any) -> Any:
    state = stage.format.blank(stage.blank_state())
    for position, name in enumerate(stage.fields):
        arrays = jax.tree.map_with_path(functools.partial(_initial_array, stage, position), params)
        state = state._replace(**{name: arrays})
    return state


def _is_placeholder(params: Any) -> bool:
    """Whether this is the childless node on which `optax.tree.map_params` calls `init`."""
    structure: Any = jax.tree.structure(params)
    childless = structure.num_nodes == 1 and structure.num_leaves == 0
    return childless and not isinstance(params, Sized | None)


def initial_states(stages: list[Stage], params: Any, rounds_weights: bool) -> list[Any]:
    check_leaves(params, "params")
    states = [_initial_state(stage, params) for stage in stages]
    if jax.tree.leaves([stage.blank_state() for stage in stages]):
        return states
    # Rounding noise needs a count. If there is none, the learning rate keeps one, as it
    # does under a schedule; but only where needed, so that float32 layouts stay Optax's.
    place = [type(stage) for stage in stages].index(LearningRate)
    rounded = jax.tree.leaves((states, params if rounds_weights else None))
    if any(is_narrow(jax.dtypes.result_type(leaf)) for leaf in rounded):
        states[place] = optax.ScaleByScheduleState(zero_count())
    elif _is_placeholder(params):
        states[place] = zero_count()  # A leaf matches the state with or without the count.
    return states
