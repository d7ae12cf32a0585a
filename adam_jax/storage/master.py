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

from adam_jax.storage.dtypes import bits_of, from_bits, is_narrow_array
from adam_jax.storage.placement import fetched, placed_like
from adam_jax.storage.rounding import HALF, drop_bits, subnormal_shift


class Master24State(NamedTuple):
    low_bits_24: optax.Params


class Master32State(NamedTuple):
    low_bits_32: optax.Params


MASTER_STATES = {24: (Master24State, np.int8), 32: (Master32State, np.int16)}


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
    # The select also keeps CUDA 13.0's assembler from taking the cast for one from a float.
    finite = jnp.isfinite(master)
    low = _shifted(jnp.where(finite, offset, 0), -lost).astype(low_dtype)
    return jnp.where(finite, weight, master), low


def _is_master(node: object) -> bool:
    return isinstance(node, Master24State | Master32State)


def _low_bits(state: optax.OptState, params: optax.Params) -> list[Array | None]:
    """The low bits of each leaf of `params`, in order, or None where it has none."""
    found = list(filter(_is_master, jax.tree.leaves(state, is_leaf=_is_master)))
    if len(found) != 1:
        raise ValueError(
            f"The state holds {len(found)} sets of master bits, and not one. Make the optimizer "
            "with adam_jax.chain(..., master_bits=32), as its outermost part."
        )
    lows = jax.tree.leaves(fetched(found))
    leaves = jax.tree.leaves(params)
    if [low.shape for low in lows] != [leaf.shape for leaf in leaves if is_narrow_array(leaf)]:
        raise ValueError("The master bits do not match params. Pass those that `init` was given.")
    remaining = iter(lows)
    return [next(remaining) if is_narrow_array(leaf) else None for leaf in leaves]


def master_weights(state: optax.OptState, params: optax.Params) -> optax.Params:
    """Returns the float32 weights of a run with `chain(..., master_bits=...)`.

    Leaves that are not 16-bit are returned as they are.
    """
    weights, structure = jax.tree.flatten(params)
    pairs = zip(weights, _low_bits(state, params), strict=True)
    return jax.tree.unflatten(structure, [w if low is None else join(w, low) for w, low in pairs])


def load_master_weights(
    state: optax.OptState, params: optax.Params, weights: optax.Params
) -> tuple[optax.Params, optax.OptState]:
    """Starts a run from float32 `weights`. With 32 master bits and bfloat16, no bit is lost.

    Args:
        state: A state of `chain(..., master_bits=...)`.
        params: The run's 16-bit weights, which give the dtypes.
        weights: The float32 weights, with the same structure.

    Returns:
        The params and the state to train with.
    """
    old, structure = jax.tree.flatten(params)
    new, lows = [], []
    for like, master, low in zip(
        old, jax.tree.leaves(weights), _low_bits(state, params), strict=True
    ):
        if jnp.shape(master) != jnp.shape(like):
            raise ValueError(f"weights has shape {master.shape} where params has {like.shape}.")
        if low is not None:
            master, low = split(jnp.asarray(master, jnp.float32), like.dtype, low.dtype)
            lows.append(low)
        new.append(placed_like(jnp.asarray(master, like.dtype), like))

    def replaced(node: optax.OptState) -> optax.OptState:
        if not _is_master(node):
            return node
        return jax.tree.map(placed_like, jax.tree.unflatten(jax.tree.structure(node), lows), node)

    return jax.tree.unflatten(structure, new), jax.tree.map(replaced, state, is_leaf=_is_master)
