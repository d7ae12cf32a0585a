"""Derivatives through rounding, which has none of its own."""

from collections.abc import Callable
from typing import NoReturn

import jax
import jax.numpy as jnp
import optax
from jax import Array

from adam_jax.storage.dtypes import is_inexact


def with_derivative_of[Result](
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


def refuse(message: str, tree: optax.Params) -> Array:
    """Raises if `tree` is being differentiated, even by a transformation outside a jit.

    Add the zero that this returns to a result, as JAX may drop a call that is unused.
    """

    def rule(*_: object) -> NoReturn:
        raise TypeError(message)

    guard = jax.custom_jvp(lambda *leaves: jnp.zeros([]))
    guard.defjvp(rule)
    return guard(*(leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.core.Tracer)))


def guarded(old: Array, new: Array, sources: optax.Params) -> Array:
    """Turns a derivative across steps through packed state, which would be zero, into an error.

    JAX is made to see `new`, a float beside the integers, as depending on their `sources`.
    The next step gets it as `old`, and raises if it is being differentiated.
    """
    zero = refuse(
        "Cannot differentiate across steps through packed optimizer state, as integers carry "
        'no derivative. Use state_format="float32".',
        old,
    )
    return _depending_on(new + zero.astype(new.dtype), sources)
