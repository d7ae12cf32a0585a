"""Master weights, held as a 16-bit weight and the bits below it.

The low bits are the master's distance from the weight, as a signed fraction of the weight's
spacing. So a weight that the user overwrites has a master within half a spacing of it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from adam_jax.storage.dtypes import bits_of, from_bits
from adam_jax.storage.rounding import HALF, drop_bits, subnormal_shift


class Master24State(NamedTuple):
    low_bits_24: optax.Params


class Master32State(NamedTuple):
    low_bits_32: optax.Params


MASTER_STATES: dict[int, tuple[type, type]] = {
    24: (Master24State, np.int8),
    32: (Master32State, np.int16),
}


def _spare_bits(dtype: DTypeLike, low: DTypeLike) -> tuple[int, int]:
    """How many bits of a float32 the weight lacks, and how many the low bits leave out too."""
    spare = 23 - jnp.finfo(dtype).nmant
    return spare, spare - jnp.iinfo(low).bits


def _shifted(x: Array, places: int) -> Array:
    return x << places if places > 0 else x >> -places


def join(weight: Array, low: Array) -> Array:
    """The float32 master."""
    start = weight.astype(jnp.float32)
    offset = _shifted(low.astype(jnp.int32), _spare_bits(weight.dtype, low.dtype)[1])

    def moved(x: Array) -> Array:
        return from_bits(jax.lax.bitcast_convert_type(x, jnp.int32) + offset)

    if weight.dtype == jnp.bfloat16:
        return jnp.where(jnp.isfinite(start) & (start != 0), moved(start), start)
    normal = float(jnp.finfo(weight.dtype).smallest_normal)
    small = jnp.where(offset < 0, abs(start) <= normal, abs(start) < normal)
    shift = subnormal_shift(start, small, weight.dtype)
    master = jnp.where(start == 0, offset * (normal / 2**23), moved(start + shift) - shift)
    return jnp.where(jnp.isfinite(start), master, start)


def split(
    master: Array, dtype: DTypeLike, low_dtype: DTypeLike, noise: ArrayLike = HALF
) -> tuple[Array, Array]:
    """The nearest weight, still in float32, and the low bits, rounded stochastically."""
    spare, lost = _spare_bits(dtype, low_dtype)
    small = abs(master) < float(jnp.finfo(dtype).smallest_normal)
    shift = 0.0 if dtype == jnp.bfloat16 else subnormal_shift(master, small, dtype)
    bits = bits_of(master + shift)
    if lost > 0:
        bits = drop_bits(bits, lost, noise) << lost
    nearest = drop_bits(bits, spare, HALF) << spare
    weight, offset = from_bits(nearest) - shift, (bits - nearest).astype(jnp.int32)
    if dtype != jnp.bfloat16:  # A weight of zero does not keep its sign, so the offset has it.
        offset = jnp.where((weight == 0) & (master < 0), -offset, offset)
    # Without this select, CUDA 13.0's assembler stores a float's value in place of its low bits.
    finite = jnp.isfinite(master)
    low = _shifted(jnp.where(finite, offset, 0), -lost).astype(low_dtype)
    return jnp.where(finite, weight, master), low
