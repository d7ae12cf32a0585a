"""Stochastic rounding: up or down, with the odds that make the result right on average."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from adam_jax.storage.dtypes import bits_of, from_bits

HALF = np.uint32(1 << 31)  # As noise, this rounds to nearest.
_LARGEST_BFLOAT16 = float(jnp.finfo(jnp.bfloat16).max)


def drop_bits(bits: Array, count: int, noise: ArrayLike) -> Array:
    """`bits / 2**count`, rounded stochastically."""
    return (bits + (jnp.asarray(noise) >> (32 - count))) >> count


def scramble(noise: ArrayLike) -> Array:
    """Noise that is as uniform, but has lost its pattern. `HALF` stays as it is."""
    return jnp.square(noise) + noise


def leading_bits(x: Array, spare: int, noise: ArrayLike) -> Array:
    """The float32 pattern of `x`, rounded to lose its last `spare` bits."""
    # Noise must not carry into infinity, or out of a NaN.
    return drop_bits(bits_of(x), spare, jnp.where(abs(x) < _LARGEST_BFLOAT16, noise, np.uint32(0)))


def _as_bfloat16(bits: Array) -> Array:
    """For bits that are already rounded, which `astype` would spend time rounding again."""
    return jax.lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.bfloat16)


def subnormal_shift(x: Array, small: Array, dtype: DTypeLike) -> Array:
    """Moves `small` values to the first normal octave, which is spaced like the subnormals."""
    return jnp.where(small, jnp.copysign(np.float32(jnp.finfo(dtype).smallest_normal), x), 0)


def onto_grid(x: Array, dtype: DTypeLike, noise: ArrayLike) -> Array:
    """Rounds float32 values that are within the range of `dtype` to ones that it holds."""
    info = jnp.finfo(dtype)
    spare = 23 - info.nmant
    if dtype == jnp.bfloat16:
        return from_bits((bits_of(x) + (jnp.asarray(noise) >> 16)) & np.uint32(0xFFFF0000))
    shift = subnormal_shift(x, abs(x) < float(info.smallest_normal), dtype)
    return from_bits(leading_bits(x + shift, spare, noise) << spare) - shift


def round_to(x: Array, dtype: DTypeLike, noise: ArrayLike) -> Array:
    """`x` in the narrow `dtype`. NaN stays NaN, and noise makes no infinity."""
    x = x.astype(jnp.float32)
    in_range = abs(x) < float(jnp.finfo(dtype).max)
    if dtype != jnp.bfloat16:
        return jnp.where(in_range, onto_grid(x, dtype, noise), x).astype(dtype)
    rounded, cut = drop_bits(bits_of(x), 16, noise), bits_of(x) >> 16
    # Unless this ends in a select, a CPU computes it again for each reader, from the old state.
    return jnp.where(in_range, _as_bfloat16(rounded), _as_bfloat16(cut))


def round_moment(x: Array, dtype: DTypeLike, noise: ArrayLike) -> Array:
    """`round_to`, where values beyond the range of `dtype` saturate."""
    if dtype != jnp.bfloat16:
        info = jnp.finfo(dtype)
        # Rounded up, a value far below the smallest would make for a huge step.
        x = jnp.where(abs(x) < float(info.smallest_subnormal), 0, x)
        x = jnp.clip(x, -float(info.max), float(info.max))
    return round_to(x, dtype, noise)


def round_update(update: Array, weight: Array, dtype: DTypeLike, noise: ArrayLike) -> Array:
    """The update, in `dtype`, that lands a narrow weight on a rounding of `weight + update`."""
    start, exact = weight.astype(jnp.float32), update.astype(jnp.float32)
    in_range = abs(start + exact) < float(jnp.finfo(weight.dtype).max)
    step = onto_grid(start + exact, weight.dtype, noise) - start
    if dtype == jnp.bfloat16:  # This rounds to nearest, as `astype` does more slowly on a CPU.
        return _as_bfloat16(jnp.where(in_range, bits_of(step) + 0x8000, bits_of(exact)) >> 16)
    return jnp.where(in_range, step, exact).astype(dtype)
