"""Which dtypes are too narrow to compute in, and what to compute in instead."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import DTypeLike

type Arrays = dict[str, Array]


def is_inexact(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def is_complex(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.complexfloating)


def is_narrow(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits < 32


def is_narrow_array(leaf: object) -> bool:
    return hasattr(leaf, "dtype") and is_narrow(leaf.dtype)


def widened(*dtypes: DTypeLike) -> np.dtype:
    """The smallest dtype, float32 or wider, that holds each of the inexact `dtypes`."""
    wide = [dtype for dtype in dtypes if is_inexact(dtype) and not is_narrow(dtype)]
    return np.result_type(np.float32, *wide)


def widen(tree: optax.Params, keep: DTypeLike | None = None) -> optax.Params:
    """`tree` with its narrow arrays in float32, but for those of the dtype `keep`."""

    def wide(x: Array) -> Array:
        return x.astype(jnp.float32) if is_narrow_array(x) and x.dtype != keep else x

    return jax.tree.map(wide, tree)


def cast(x: Array, dtype: DTypeLike) -> Array:
    """`astype`, for complex values that are known to be real."""
    return (x if is_complex(dtype) else x.real).astype(dtype)


def bits_of(x: Array) -> Array:
    return jax.lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32)


def from_bits(bits: Array) -> Array:
    return jax.lax.bitcast_convert_type(bits, jnp.float32)
