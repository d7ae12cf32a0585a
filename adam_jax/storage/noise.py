"""Rounding noise that needs no PRNG key: a function of the step, the leaf and the position."""

import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from adam_jax.storage.dtypes import bits_of
from adam_jax.storage.formats import CONVERT_HINT
from adam_jax.storage.rounding import scramble


def _stride(irrational: float) -> np.uint32:
    """A fraction of 2³² whose multiples spread evenly."""
    return np.uint32(int(irrational % 1 * 2**32) | 1)


# Slots that differed only by an offset would round in lockstep, and bias each other.
_SLOT_STRIDES = [_stride(x) for x in ((1 + math.sqrt(5)) / 2, *np.sqrt([2, 3, 7, 13, 11, 6]))]
_AXIS_STRIDE, _LEAF_STRIDE, *_HASH_FACTORS = map(_stride, np.sqrt([19, 53, 31, 43, 46]))


class Noise(NamedTuple):
    """Uniform uint32 values for one leaf at one step. The top bits are the best spread."""

    step: Array
    hashed_step: Array
    seed: np.ndarray | Array
    rows: Array | None = None  # The rows of the leaf that are being rounded, if not all.

    def position(self, shape: tuple[int, ...]) -> Array:
        # Starting from the seed, no two leaves have a term in common, for which XLA would merge
        # their kernels. One iota for each axis shards with no communication.
        position = jax.lax.dynamic_index_in_dim(self.seed, self.step >> 31, keepdims=False)
        for axis in range(len(shape)):
            if axis == 0 and self.rows is not None:
                index = jax.lax.broadcast_in_dim(self.rows.astype(jnp.uint32), shape, [0])
            else:
                index = jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
            position = (position + index) * _AXIS_STRIDE
        return position

    def even(self, slot: int, position: Array) -> Array:
        """Evenly spread over steps, which halves the error of an average that moves on each."""
        return (position + self.step) * _SLOT_STRIDES[slot % len(_SLOT_STRIDES)]

    def independent(self, position: Array) -> Array:
        """Unrelated between steps and places, so that no period or shape can resonate with it."""
        return scramble(position + self.hashed_step)


class NoiseSource:
    """Gives the noise for one array after another, at one step."""

    def __init__(self, counts: list[Array]) -> None:
        """It follows all the counts of a state, as any one may stand still or start again."""
        self.has_count, self.places = bool(counts), itertools.count()
        self.step, self.hashed_step = _sum_and_hash(counts)

    def next(self, rows: Array | None = None, needs_count: bool = True) -> Noise:
        if needs_count and not self.has_count:
            raise TypeError(
                "16-bit rounding needs a count for its noise, and the state has none. Is it a "
                f"checkpoint of Optax's? {CONVERT_HINT}"
            )
        # The seed is read from a table at run time, always at index 0. As a plain constant it
        # would go into the leaf's kernels, and no two leaves could share their code.
        seeds = (np.arange(2, dtype=np.uint32) + next(self.places)) * _LEAF_STRIDE
        return Noise(self.step, self.hashed_step, seeds, rows)


@jax.jit
def _sum_and_hash(counts: list[Array]) -> tuple[Array, Array]:
    total = hashed = jnp.uint32(0)
    for count in counts:
        total += count.astype(jnp.uint32)
        hashed += count.astype(jnp.uint32)
        for factor in _HASH_FACTORS:
            hashed = (hashed + 1) * factor
            hashed ^= hashed >> 15
    return total, hashed


def fingerprint(weight: Array, other: Array) -> Array:
    """Added to a position, this keeps the noise changing even if the count starts again.

    It takes only leading bits: later ones can differ between two compilations of a program.
    """
    return (bits_of(weight) >> 13) * _LEAF_STRIDE + (bits_of(other.real) >> 16)
