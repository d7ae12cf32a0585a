"""Rounding noise that needs no PRNG key: a function of the step, the leaf and the position."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from adam_jax.storage.dtypes import bits_of
from adam_jax.storage.rounding import scramble

SALT = "salt of the rounding noise"  # Its name in a traced program.


def _stride(irrational: float) -> np.uint32:
    """A fraction of 2³² whose multiples spread evenly."""
    return np.uint32(int(irrational % 1 * 2**32) | 1)


# Slots that differed only by an offset would round in lockstep, and bias each other.
_SLOT_STRIDES = [_stride(x) for x in ((1 + math.sqrt(5)) / 2, *np.sqrt([2, 3, 7, 13, 11, 6]))]
_AXIS_STRIDE, _LEAF_STRIDE, *_HASH_FACTORS = map(_stride, np.sqrt([19, 53, 31, 43, 46]))


class Clock(NamedTuple):
    """The step, as the noise needs it."""

    step: Array
    hashed_step: Array

    @classmethod
    def at(cls, count: Array) -> Self:
        return cls(*_plain_and_hashed(count))

    def noise(self, part: int, place: int) -> "Noise":
        """The noise for one array of one part of a chain."""
        # The seed is read from a table at run time. As a plain constant it would go into the
        # leaf's kernels, and XLA would compile them for each leaf, several times more slowly.
        return Noise(self, (np.arange(2, dtype=np.uint32) + (part << 20) + place) * _LEAF_STRIDE)


@jax.jit  # An eager step would otherwise dispatch each of these operations by itself.
def _plain_and_hashed(count: Array) -> tuple[Array, Array]:
    step = hashed = count.astype(jnp.uint32)
    for factor in _HASH_FACTORS:
        hashed = (hashed + 1) * factor
        hashed ^= hashed >> 15
    return step, hashed


class Noise(NamedTuple):
    """The noise for one leaf at one step."""

    clock: Clock
    seed: np.ndarray | Array
    rows: Array | None = None  # The rows of the leaf that are being rounded, if not all.

    def draws(self, shape: tuple[int, ...]) -> "Draws":
        # The index is always 0, as a count is never negative, but XLA cannot tell.
        # If the seed were added last, leaves of one shape would share the terms before it, and a
        # GPU would merge their kernels into one that needs six times the registers.
        position = jax.lax.dynamic_index_in_dim(self.seed, self.clock.step >> 31, keepdims=False)
        for axis in range(len(shape)):
            if axis == 0 and self.rows is not None:
                index = jax.lax.broadcast_in_dim(self.rows.astype(jnp.uint32), shape, [0])
            else:
                index = jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
            position = (position + index) * _AXIS_STRIDE
        return Draws(self.clock, position)


class Draws(NamedTuple):
    """Uniform uint32 values, one for each element. The top bits are the best spread."""

    clock: Clock
    position: Array

    def even(self, slot: int) -> Array:
        """Evenly spread over steps, which halves the error of an average that moves on each."""
        lap, index = divmod(slot, len(_SLOT_STRIDES))
        stride = np.uint32(int(_SLOT_STRIDES[index]) * pow(int(_AXIS_STRIDE), lap, 2**32) % 2**32)
        return (self.position + self.clock.step) * stride

    def independent(self, salt: ArrayLike | None = None) -> Array:
        """Unrelated between steps and places, so that no period or shape can resonate with it."""
        position = self.position if salt is None else self.position + salt
        return scramble(position + self.clock.hashed_step)


def fingerprint(weight: Array, other: Array) -> Array:
    """As a salt, this keeps the noise changing even if the count starts again.

    It takes only leading bits: later ones can differ between two compilations of a program.
    """
    salt = checkpoint_name(other.real, SALT)
    return (bits_of(weight) >> 13) * _LEAF_STRIDE + (bits_of(salt) >> 16)
