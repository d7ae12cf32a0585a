"""Stochastic rounding: up or down, with the odds that make the result right on average."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adam_jax.storage.dtypes import bits_of, from_bits

HALF = np.array(1 << 31, np.uint32)  # As noise, this rounds to nearest.


@jax.custom_jvp
def straight_through(exact: jax.Array, rounded: jax.Array) -> jax.Array:
    """The value of `rounded` with the derivative of `exact`."""
    return rounded


@straight_through.defjvp
def _straight_through_jvp(primals: Any, tangents: Any) -> Any:
    return straight_through(*primals), tangents[0].astype(primals[1].dtype)


def drop_bits(bits: jax.Array, count: int, noise: Any) -> jax.Array:
    """`bits / 2**count`, rounded stochastically."""
    return (bits + (noise >> (32 - count))) >> count


def leading_bits(x: jax.Array, spare: int, noise: Any) -> jax.Array:
    """The float32 pattern of `x`, rounded to lose its last `spare` bits."""
    # Noise must not carry into infinity, or out of a NaN.
    safe = abs(x) < float(jnp.finfo(jnp.bfloat16).max)
    return drop_bits(bits_of(x), spare, jnp.where(safe, noise, np.uint32(0)))


def _as_bfloat16(bits: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.bfloat16)


def _onto_grid(x: jax.Array, dtype: Any, noise: Any) -> jax.Array:
    """Rounds float32 values that are within the range of `dtype` to ones that it holds."""
    info = jnp.finfo(dtype)
    spare = 23 - info.nmant
    if dtype == jnp.bfloat16:
        return from_bits(drop_bits(bits_of(x), spare, noise) << spare)
    # Subnormals are spaced like the first normal octave, so they are rounded there.
    normal = np.float32(info.smallest_normal)
    shift = jnp.where(abs(x) < normal, jnp.copysign(normal, x), 0)
    return from_bits(leading_bits(x + shift, spare, noise) << spare) - shift


def round_moment(x: jax.Array, dtype: Any, noise: Any) -> jax.Array:
    """`x` in the narrow `dtype`. Values beyond its range saturate, and NaN stays NaN."""
    x, largest = x.astype(jnp.float32), float(jnp.finfo(dtype).max)
    if dtype == jnp.bfloat16:
        return straight_through(x, _as_bfloat16(leading_bits(x, 16, noise)))
    # Rounded up, a value far below the smallest would make for a huge step.
    held = jnp.where(abs(x) < float(jnp.finfo(dtype).smallest_subnormal), 0, x)
    rounded = _onto_grid(jnp.clip(held, -largest, largest), dtype, noise)
    return straight_through(x, rounded.astype(dtype))


def round_update(update: jax.Array, weight: jax.Array, dtype: Any, noise: Any) -> jax.Array:
    """The update, in `dtype`, that lands a narrow weight on a rounding of `weight + update`."""
    start, exact = weight.astype(jnp.float32), update.astype(jnp.float32)
    in_range = abs(start + exact) < float(jnp.finfo(weight.dtype).max)
    step = _onto_grid(start + exact, weight.dtype, noise) - start
    if dtype == jnp.bfloat16:  # The same as `astype`, which on a CPU is several times slower.
        bits = jnp.where(in_range, drop_bits(bits_of(step), 16, HALF), bits_of(exact) >> 16)
        return straight_through(update, _as_bfloat16(bits))
    return straight_through(update, jnp.where(in_range, step, exact).astype(dtype))
