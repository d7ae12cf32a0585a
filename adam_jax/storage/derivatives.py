"""Derivatives through rounding, which has none of its own."""

from collections.abc import Callable
from typing import TypeVar

import jax
import optax
from jax import Array

from adam_jax.storage.dtypes import is_inexact

Result = TypeVar("Result")


def with_derivative_of(
    exact: Callable[..., Result], rounded: Callable[..., Result]
) -> Callable[..., Result]:
    """`rounded`, differentiated as `exact`, which is traced only when that is asked for."""
    function = jax.custom_jvp(rounded)
    function.defjvp(lambda at, along: (function(*at), jax.jvp(exact, at, along)[1]))
    return function


@jax.custom_jvp
def _depending_on(guard: Array, sources: optax.Params) -> Array:
    return guard


@_depending_on.defjvp
def _depending_on_jvp(primals: tuple[Array, optax.Params], tangents: tuple) -> tuple[Array, Array]:
    moving = [t for t in jax.tree.leaves(tangents) if is_inexact(t.dtype)]
    zeros = [0 * t.real.sum().astype(primals[0].dtype) for t in moving]
    return _depending_on(*primals), sum(zeros[1:], zeros[0])


@jax.custom_jvp
def _refusing(guard: Array) -> Array:
    return guard


@_refusing.defjvp
def _refusing_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    raise TypeError(
        "Cannot differentiate across steps through packed optimizer state, as integers carry "
        'no derivative. Use state_format="auto" or "float32".'
    )


def guarded(old: Array, new: Array, sources: optax.Params) -> Array:
    """Turns a derivative across steps through packed state, which would be zero, into an error.

    JAX is made to see `new`, a float beside the integers, as depending on their `sources`.
    The next step gets it as `old`, and raises if it is being differentiated.
    """
    _refusing(old)  # Only its derivative rule matters, which JAX runs though the result is unused.
    return _depending_on(new, sources)
