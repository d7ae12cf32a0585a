"""The moments of a weight in one integer. These layouts are in users' checkpoints."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from adam_jax.storage.dtypes import bits_of, from_bits
from adam_jax.storage.placement import apart_on_a_cpu
from adam_jax.storage.rounding import drop_bits, leading_bits, scramble

type Pair = tuple[jax.Array, jax.Array]


def encode_16bit(mu: jax.Array, nu: jax.Array, noise: Sequence[ArrayLike]) -> jax.Array:
    """mu as a bfloat16, above nu as a bfloat16 that trades its sign for a mantissa bit."""
    return leading_bits(mu, 16, noise[0]) << 16 | leading_bits(nu, 15, noise[1]) & 0xFFFF


def decode_16bit(word: jax.Array) -> Pair:
    return from_bits(word & np.uint32(0xFFFF0000)), from_bits((word & 0xFFFF) << 15)


def encode_variance(mu: jax.Array, nu: jax.Array, noise: Sequence[ArrayLike]) -> jax.Array:
    """Holds nu − mu² in place of nu, whose rounding error could be larger than that."""
    return encode_16bit(mu, jnp.maximum(nu - mu * mu, 0), noise)


def decode_variance(word: jax.Array) -> Pair:
    mu, variance = decode_16bit(word)
    return mu, variance + mu * mu


# Here `nu` is in units of the gradient to the given `power`: 2 for Adam's v, 1 for Adamax's u.
# The 8-bit word is [sign of mu: 1 | level: 10 | notch: 5]. `level` is nu as a small float,
# whose top six bits are the exponent of the gradient's scale. That exponent is also the
# unit of mu, which is enough because mu is never much larger than the scale. `notch` counts
# sixteenths of the unit up to 16, and then quarters of an octave.
LARGEST_8BIT_GRADIENT = 2.0**19
_LOWEST_SCALE = -44
_NAN_LEVEL = 1023


def _bits_of_two_to(exponent: int) -> int:
    return (127 + exponent) << 23


def _lowest_sixteenth(power: int) -> int:
    """The exponent of the first notch at level 0. A typical gradient is about u/4."""
    return _LOWEST_SCALE - 4 - (2 if power == 1 else 0)


def encode_8bit(mu: jax.Array, nu: jax.Array, noise: Sequence[ArrayLike], power: int) -> jax.Array:
    lowest = _bits_of_two_to(_LOWEST_SCALE * power)
    level = drop_bits(jnp.maximum(bits_of(nu), lowest) - lowest, 18 + power, noise[1])
    level = jnp.minimum(level, _NAN_LEVEL)  # As integers, NaNs are above all other floats.
    sixteenths = abs(mu) * from_bits(
        _bits_of_two_to(-_lowest_sixteenth(power)) - (level >> 4 << 23)
    )
    # Adding 16 puts the even notches in one octave, where a float's bits count evenly too.
    even = bits_of(sixteenths + 16) - _bits_of_two_to(4)
    by_octave = (bits_of(sixteenths) >> 2) + ((16 << 19) - (_bits_of_two_to(4) >> 2))
    # Evenly spread noise would cut short the tail of a fading mu, so it gets nu's, scrambled.
    scrambled = scramble(noise[1])
    notch = jnp.minimum(drop_bits(jnp.where(sixteenths < 16, even, by_octave), 19, scrambled), 31)
    high = level << 5 | bits_of(mu) >> 16 & 0x8000
    # If the halves were joined in 32 bits, a CPU would compute the word again for each reader.
    return high.astype(jnp.uint16) | notch.astype(jnp.uint16)


def decode_8bit(word: jax.Array, power: int) -> Pair:
    # Widening with the sign leaves it in bit 31, where a float has it, after the shift below.
    word = jax.lax.bitcast_convert_type(word, jnp.int16).astype(jnp.int32)
    notch, level = word & 31, word & (1023 << 5)
    sign_and_exponent = (word << 14) & (-(1 << 31) | 63 << 23)
    sixteenth = from_bits(sign_and_exponent + _bits_of_two_to(_lowest_sixteenth(power)))
    by_octave = from_bits((notch << 21) + _bits_of_two_to(0))
    mu = jnp.where(notch < 16, notch.astype(jnp.float32), by_octave) * sixteenth
    nu = (level << (13 + power)) + _bits_of_two_to(_LOWEST_SCALE * power)
    # As bits, because a NaN constant would trip jax_debug_nans.
    return mu, from_bits(jnp.where(level == _NAN_LEVEL << 5, 0x7FC00000, nu))


def fixed_point_limit(dtype: DTypeLike) -> float:
    """Adam's steady step is 1. The first gradient of a rare row takes m to 3.2 at the defaults."""
    return 1.0 if dtype == jnp.int4 else 4.0


def _unit(dtype: DTypeLike) -> float:
    """The integer ±k stands for ±k² of these, so levels are close near 0, where most values are."""
    return fixed_point_limit(dtype) / jnp.iinfo(dtype).max ** 2


def encode_fixed_point(x: jax.Array, dtype: DTypeLike, noise: ArrayLike) -> jax.Array:
    # Evenly spread noise would cut short the tail of a fading value.
    u = from_bits(scramble(noise) >> 9 | _bits_of_two_to(0)) - 1.5  # Uniform within ±½.
    # k rounds up past k² + (2k + 1)(u + ½), which is (k + ½ + u)² + ¼ − u². This solves for k.
    square = abs(x) * (1 / _unit(dtype)) + (u * u - 0.25)
    k = jnp.minimum(jnp.rint(jnp.sqrt(jnp.maximum(square, 0)) - u), float(jnp.iinfo(dtype).max))
    k = jnp.copysign(k, x)
    # A CPU cannot vectorize a loop that writes half-bytes, so they get a loop of their own.
    return (apart_on_a_cpu(k.astype(jnp.int8)) if dtype == jnp.int4 else k).astype(dtype)


def decode_fixed_point(code: jax.Array) -> jax.Array:
    k = code.astype(jnp.float32)
    return k * abs(k) * _unit(code.dtype)
