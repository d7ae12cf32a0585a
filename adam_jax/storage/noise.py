"""Rounding noise that needs no PRNG key: a function of step, leaf and position."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# Fractions of 2³² whose multiples spread evenly. Streams that differed only by an offset
# would move in lockstep and bias each other's rounding, so each has strides of its own.
_STEP_STRIDES = [(1 + math.sqrt(5)) / 2, *map(math.sqrt, (2, 3, 7, 13, 11, 6))]
_INDEX_STRIDES = [*map(math.sqrt, (19, 21, 22, 29, 31, 43, 46))]
_LEAF_STRIDE = math.sqrt(53)

# The streams below these go to an optimizer's moments, in order.
OPTIMIZER_STREAM, FINAL_STREAM = 5, 6


def _fixed_point(stride: float, multiple: int = 1) -> np.uint32:
    return np.uint32((int(stride * 2**32) | 1) * multiple % 2**32)


def leaf_seed(place: int) -> np.ndarray:
    """The leaf's place, in a table that is read at run time, and always at index 0.

    As a plain constant it would go into the leaf's kernels, and no two could share their code.
    """
    return np.array([place, place + 1], np.uint32)


class Noise(NamedTuple):
    """The noise for one leaf at one step."""

    step: jax.Array
    leaf: Any  # From `leaf_seed`.
    first_stream: int = 0

    def draw(self, stream: int, shape: tuple[int, ...]) -> jax.Array:
        """Uniform uint32 values, of which the top bits are the best spread."""
        stream += self.first_stream
        step = self.step.astype(jnp.uint32)
        noise = step * _fixed_point(_STEP_STRIDES[stream])
        noise += jax.lax.dynamic_index_in_dim(self.leaf, step >> 31, keepdims=False) * _fixed_point(
            _LEAF_STRIDE, stream + 1
        )
        # One iota per axis shards with no communication, which a reshaped one would not.
        for axis in range(len(shape)):
            stride = _fixed_point(_INDEX_STRIDES[stream], math.prod(shape[axis + 1 :]))
            noise += jax.lax.broadcasted_iota(jnp.uint32, shape, axis) * stride
        return noise
