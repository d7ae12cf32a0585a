"""`chain(..., skip_nonfinite=True)`: whether a step goes ahead, and a count of the others."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from adam_jax.storage.dtypes import is_inexact


class SkipState(NamedTuple):
    skipped_steps: Array


def all_finite(grads: optax.Updates) -> Array:
    flags = [jnp.isfinite(g).all() for g in jax.tree.leaves(grads) if is_inexact(g.dtype)]
    return jnp.array(flags, bool).all()


def counted(proceed: Array, state: SkipState) -> SkipState:
    count = state.skipped_steps
    return SkipState(jnp.where(proceed, count, optax.safe_increment(count)))
