"""Turns a derivative across steps through packed state, which would be zero, into an error.

Integers carry no derivative, nor any sign that they should have. So JAX is made to see the one
float in packed state, `mu_scale`, as depending on whatever the moments depend on.
"""

from typing import Any

import jax

from adam_jax.storage.dtypes import is_inexact


@jax.custom_jvp
def _depending_on(guard: jax.Array, sources: Any) -> jax.Array:
    return guard


@_depending_on.defjvp
def _depending_on_jvp(primals: Any, tangents: Any) -> Any:
    moving = [t for t in jax.tree.leaves(tangents) if is_inexact(t.dtype)]
    return _depending_on(*primals), sum(0 * t.real.sum().astype(primals[0].dtype) for t in moving)


@jax.custom_jvp
def _refusing(guard: jax.Array) -> jax.Array:
    return guard


@_refusing.defjvp
def _refusing_jvp(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "Cannot differentiate across steps through packed optimizer state, as integers carry "
        'no derivative. Use state_format="auto" or "float32".'
    )


def passed_on(old: jax.Array, new: jax.Array, sources: Any) -> jax.Array:
    """`new`, marked for the next step. Raises if the step that made `old` is differentiated."""
    _refusing(old)
    return _depending_on(new, sources)
