"""Refuses a step without `params` where the weights may be 16-bit, as it could not round them."""

import functools

import jax
import optax

from adam_jax.engine import layouts
from adam_jax.engine.pipeline import Pipeline
from adam_jax.engine.state import initial_state
from adam_jax.engine.survey import abstract_state
from adam_jax.storage.dtypes import is_narrow_array


def check_weights_are_wide(pipeline: Pipeline, grads: optax.Updates, state: optax.OptState) -> None:
    narrow_gradients = any(map(is_narrow_array, jax.tree.leaves(grads)))
    if (
        narrow_gradients
        or layouts.is_marked(state)
        or not _fits_weights_like(grads, pipeline, state)
    ):
        raise ValueError(
            "The weights may be 16-bit, and small steps are lost unless rounding sees them. Call "
            "update(grads, state, params), or use an optimizer with round_updates=False."
        )


def _fits_weights_like(grads: optax.Updates, pipeline: Pipeline, state: optax.OptState) -> bool:
    """Whether `init` would round as much of the state for weights of the gradients' dtype."""
    narrow = {path for path, x in jax.tree.leaves_with_path(state) if is_narrow_array(x)}
    has_count = layouts.rounding_count(state) is not None
    if not narrow and not has_count:
        return True
    expected = abstract_state(functools.partial(initial_state, pipeline, inner=False), grads)
    wide = {path for path, x in jax.tree.leaves_with_path(expected) if not is_narrow_array(x)}
    return narrow.isdisjoint(wide) and (
        layouts.rounding_count(expected) is not None or not has_count
    )
