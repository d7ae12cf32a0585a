"""`chain(..., skip_nonfinite=True)`: whether a step goes ahead, and a count of the others."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from adam_jax.storage.dtypes import is_inexact


class SkipState(NamedTuple):
    skipped_steps: Array


def checked(grads: optax.Updates, state: SkipState) -> tuple[Array, SkipState]:
    """Whether all of `grads` are finite, and the state that has counted the step if not."""
    flags = [jnp.isfinite(g).all() for g in jax.tree.leaves(grads) if is_inexact(g.dtype)]
    finite, (count,) = jnp.array(flags, bool).all(), state
    return finite, SkipState(jnp.where(finite, count, optax.safe_increment(count)))
