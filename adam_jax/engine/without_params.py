"""Refuses a step without `params` where the weights may be 16-bit, as it could not round them."""

import jax
import optax

from adam_jax.engine import layouts
from adam_jax.engine.pipeline import Pipeline
from adam_jax.engine.state import fits_weights_like
from adam_jax.storage.dtypes import is_narrow_array


def check_weights_are_wide(pipeline: Pipeline, grads: optax.Updates, state: optax.OptState) -> None:
    narrow_gradients = any(map(is_narrow_array, jax.tree.leaves(grads)))
    if (
        narrow_gradients
        or layouts.is_marked(state)
        or not fits_weights_like(grads, pipeline, state)
    ):
        raise ValueError(
            "The weights may be 16-bit, and small steps are lost unless rounding sees them. Call "
            "update(grads, state, params), or use an optimizer with round_updates=False."
        )
