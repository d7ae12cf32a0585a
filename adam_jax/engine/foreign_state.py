"""The first state of an Optax part: made from float32 weights, and narrowed where it may be."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import KeyPath

from adam_jax.engine.enclosure import Enclosure, enclosure, is_claimed
from adam_jax.engine.foreign import Foreign
from adam_jax.engine.survey import check_masks_ignore_dtypes, shapes_of
from adam_jax.storage import placement
from adam_jax.storage.dtypes import is_narrow, is_narrow_array, widen
from adam_jax.storage.formats import declared_kind, stores_bfloat16
from adam_jax.trees import at_leaves


def first_foreign_state(part: Foreign, params: optax.Params, offload: bool) -> optax.OptState:
    compact = stores_bfloat16(part.state_format, jnp.float32)
    narrows = compact or any(map(is_narrow_array, jax.tree.leaves(params)))
    dtypes = _narrow_dtypes(part, params, compact) if narrows else {}

    def first_state(params: optax.Params) -> optax.OptState:
        params = placement.fetched(params)
        with enclosure(Enclosure(part.state_format)):
            state = part.init_function(widen(params))
        weights = _weights_by_path(params, state)

        def stored(path: KeyPath, array: Array) -> Array:
            array = array.astype(dtypes[path]) if path in dtypes else array
            # Outside a trace, Optax's `zeros_like` has kept the sharding.
            traced = isinstance(weights.get(path), jax.core.Tracer)
            return placement.sharded_like(weights[path], array) if traced else array

        state = jax.tree.map_with_path(stored, state)
        return placement.arrays_to_host(state) if offload else state

    if narrows or offload:
        try:  # Uncompiled, it would hold the weights and the state whole in float32.
            return jax.jit(first_state)(params)
        except TypeError:  # It reads values, which a trace does not have.
            pass
    return first_state(params)


def _narrow_dtypes(part: Foreign, params: optax.Params, compact: bool) -> dict[KeyPath, np.dtype]:
    """The arrays that are kept in a narrow dtype, by their paths."""
    check_masks_ignore_dtypes(part.survey, params)
    # State may follow bfloat16 weights, but float16 and float8 lack the range for it.
    shown = shapes_of(params, keep=jnp.bfloat16)
    state, dtypes = part.survey(shown), {}
    like_weights = _weights_by_path(shown, state) if compact else {}
    for start, node in jax.tree.leaves_with_path(state, lambda x: is_claimed(x) or _is_centered(x)):
        for end, array in jax.tree.leaves_with_path(node, is_claimed):
            if is_claimed(array):
                dtypes[start + end] = array.array.dtype
            elif getattr(array, "ndim", 0) and not _is_centered(node):
                as_in_optax = array.dtype == jnp.bfloat16 and part.state_format != "float32"
                if as_in_optax or (array.dtype == jnp.float32 and start + end in like_weights):
                    dtypes[start + end] = np.dtype(jnp.bfloat16)
    return {path: dtype for path, dtype in dtypes.items() if is_narrow(dtype)}


def _is_centered(node: object) -> bool:
    """Whether this is centered RMSProp's state, whose variance bfloat16 would lose."""
    return declared_kind(node) == "ScaleByRStdDevState"


def _weights_by_path(params: optax.Params, state: optax.OptState) -> dict[KeyPath, Array]:
    """For each array of the state that has a weight's place and shape, that weight."""
    params = params.fast if isinstance(params, optax.LookaheadParams) else params
    weights = jax.tree.leaves(params)

    def pairs_in(node: optax.OptState) -> list[tuple[Array, Array]]:
        try:
            arrays = at_leaves(params, node)
        except ValueError:
            return []
        pairs = [(w, x) for w, x in zip(weights, arrays, strict=True) if x is not None]
        return pairs if all(hasattr(array, "shape") for _, array in pairs) else []

    found = {}
    for start, node in jax.tree.leaves_with_path(state, lambda node: bool(pairs_in(node))):
        for (end, _), (weight, array) in zip(
            jax.tree.leaves_with_path(node), pairs_in(node), strict=False
        ):
            if array.shape == weight.shape:
                found[start + end] = weight
    return found
