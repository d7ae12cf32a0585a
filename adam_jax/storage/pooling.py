"""Means over some of a leaf's axes, for state that its elements share."""

import math

import jax.numpy as jnp
from jax import Array

from adam_jax.storage.dtypes import Arrays, widen
from adam_jax.storage.placement import apart_on_a_cpu
from adam_jax.trees import Shape


def mean_to(shape: Shape, x: Array) -> Array:
    """The mean of `x` over the axes along which `shape` has length 1."""
    axes = [axis for axis, length in enumerate(shape) if length != x.shape[axis]]
    # Divided last, the sum could overflow.
    return (x * (1 / math.prod(x.shape[axis] for axis in axes))).sum(axes, keepdims=True)


def mean_squares_to(shapes: dict[str, Shape], g: Array) -> Arrays:
    """`mean_to` of g², for each shape."""
    # If the means shared a term, a CPU would store it in float32 for them.
    copies = widen(apart_on_a_cpu(dict.fromkeys(shapes, g)))
    # x − x is NaN for an infinite gradient, which then differs from a square that has overflowed.
    return {name: capped(mean_to(shapes[name], x * x + (x - x))) for name, x in copies.items()}


def capped(mean_square: Array) -> Array:
    """At most the square of 2⁶³, to which the kernel limits gradients."""
    return jnp.minimum(mean_square, 2.0**126)
