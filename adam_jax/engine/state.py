"""Initial state."""

import functools

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import KeyPath, keystr

from adam_jax.engine import layouts, trees
from adam_jax.engine.pipeline import Part, Pipeline, Stored, flat, with_fields
from adam_jax.storage import placement
from adam_jax.storage.dtypes import is_inexact, is_narrow_array
from adam_jax.storage.formats import Arrays, Format
from adam_jax.storage.master import MASTER_STATES


def _placed(weight: Array, value: Array, offload: bool) -> Array:
    array = placement.sharded_like(placement.fetched(weight), value)
    return placement.to_host(array) if offload or placement.on_host(weight) else array


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _first_array(
    storage: Format, field: str, offload: bool, weight: Array, values: Arrays, scalars: Arrays
) -> Array:
    values = {name: jnp.asarray(value) for name, value in placement.fetched(values).items()}
    like = {name: jnp.zeros([], storage.dtype(name, weight.dtype)) for name in storage.fields}
    if is_inexact(weight.dtype):
        values = storage.store(values, like, scalars, None)
    return _placed(weight, values.get(field, like[field]).astype(like[field].dtype), offload)


def _first_state(part: Part, params: optax.Params, offload: bool) -> optax.OptState:
    if not isinstance(part, Stored):
        return part.init(params, offload)
    if not layouts.has_state(part.stage):
        return None
    state = part.format.blank(layouts.blank_state(part.stage, part.mask is not None))
    scalars = part.format.scalars(state)

    def first_array(field: str, path: KeyPath, weight: Array) -> Array:
        values = {slot: part.stage.start(slot, weight) for slot in part.stage.slots}
        try:
            return _first_array(part.format, field, offload, weight, values, scalars)
        except TypeError as error:
            raise TypeError(f"params{keystr(path)}: {error}") from None

    fields = part.format.fields
    arrays = [jax.tree.map_with_path(functools.partial(first_array, f), params) for f in fields]
    return with_fields(state, dict(zip(fields, arrays, strict=True)))


def _master_state(bits: int, params: optax.Params, offload: bool) -> optax.OptState:
    state_type, dtype = MASTER_STATES[bits]
    zeros = jax.jit(lambda weight: _placed(weight, jnp.zeros([], dtype), offload))
    return state_type(
        jax.tree.map(lambda w: zeros(w) if is_narrow_array(w) else optax.MaskedNode(), params)
    )


def initial_state(pipeline: Pipeline, params: optax.Params) -> optax.OptState:
    trees.check_leaves(params, "params")
    params, writer = jax.tree.map(trees.as_array, params), pipeline.writer
    states = [_first_state(part, params, pipeline.offload) for part in flat(pipeline.parts)]
    own = (
        [_master_state(writer.master_bits, params, pipeline.offload)] if writer.master_bits else []
    )
    rounded = params if writer.rounds or layouts.is_placeholder(params) else None
    return layouts.with_rounding_count(pipeline.joined(states, own), rounded)
