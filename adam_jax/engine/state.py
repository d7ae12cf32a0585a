"""Initial state."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import KeyPath, keystr

from adam_jax import trees
from adam_jax.engine import layouts
from adam_jax.engine.foreign_state import first_foreign_state
from adam_jax.engine.pipeline import Pipeline, States
from adam_jax.engine.stage_part import StagePart
from adam_jax.engine.survey import abstract_state, shapes_of
from adam_jax.features.masks import flags_of
from adam_jax.features.skipping import SkipState
from adam_jax.storage import placement
from adam_jax.storage.dtypes import Arrays, is_inexact, is_narrow_array
from adam_jax.storage.formats import Format
from adam_jax.storage.pooling import mean_to


def initial_state(pipeline: Pipeline, params: optax.Params, inner: bool) -> optax.OptState:
    """An `inner` pipeline needs no count for rounding and no mark, as the chain has them."""
    trees.check_leaves(params, "params")
    params = jax.tree.map(trees.as_array, params)
    states = [
        _first_state(part, params, pipeline.offload)
        if isinstance(part, StagePart)
        else first_foreign_state(part, params, pipeline.offload)
        for part in pipeline.flat
    ]
    skips = SkipState(jnp.zeros([], jnp.int32)) if pipeline.skip_nonfinite else None
    first = States(states, pipeline.writer.init(params, pipeline.offload), skips)
    if inner:
        return pipeline.joined(first)
    may_count = pipeline.steady_count(states) is None
    if layouts.is_placeholder(params) and (
        may_count or pipeline.may_need_mark([jnp.dtype("bfloat16")])
    ):
        return layouts.for_placeholder(pipeline.joined(first), may_count)
    if may_count and pipeline.rounds_anything(states, params):
        return pipeline.joined(first._replace(rounding_count=jnp.zeros([], jnp.int32)))
    state, dtypes = pipeline.joined(first), {weight.dtype for weight in jax.tree.leaves(params)}
    if pipeline.may_need_mark(dtypes) and fits_weights_like(shapes_of(params), pipeline, state):
        return layouts.with_mark(state)
    return state


def fits_weights_like(like: optax.Params, pipeline: Pipeline, state: optax.OptState) -> bool:
    """Whether `init` would round as much of the state for weights of those dtypes."""
    narrow = {path for path, x in jax.tree.leaves_with_path(state) if is_narrow_array(x)}
    has_count = layouts.rounding_count(state) is not None
    if not narrow and not has_count:
        return True
    expected = abstract_state(functools.partial(initial_state, pipeline, inner=False), like)
    wide = {path for path, x in jax.tree.leaves_with_path(expected) if not is_narrow_array(x)}
    return narrow.isdisjoint(wide) and (
        layouts.rounding_count(expected) is not None or not has_count
    )


def _first_state(part: StagePart, params: optax.Params, offload: bool) -> optax.OptState:
    state = jax.tree.map(jnp.asarray, part.blank_state())
    scalars = part.format.scalars(state)
    if part.mask is not None and jax.tree.leaves(params):
        # As in Optax, a mask runs in `init` too. A chain around us sees whether it reads dtypes.
        flags_of(part.mask, params)

    def first_array(field: str, path: KeyPath, weight: Array) -> Array:
        values = {slot: part.stage.start(slot, weight) for slot in part.stage.slots}
        try:
            return _first_array(part.format, field, offload, weight, values, scalars)
        except TypeError as error:
            raise TypeError(f"params{keystr(path)}: {error}") from None

    def first_tree(field: str) -> optax.Params:
        if not part.is_pooled(field):
            return jax.tree.map_with_path(functools.partial(first_array, field), params)
        if layouts.is_placeholder(params):  # `map_params` must not take these for parameters.
            return jnp.zeros([])
        pooled = functools.partial(_first_pooled, part, field, offload)
        return jax.tree.map(pooled, params, is_leaf=trees.is_box)

    fields = {field: first_tree(field) for field in part.format.fields}
    return trees.with_fields(state, fields)


# Without jit, each operation would make a whole array.
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _first_array(
    storage: Format, field: str, offload: bool, weight: Array, values: Arrays, scalars: Arrays
) -> Array:
    values = {name: jnp.asarray(value) for name, value in placement.fetched(values).items()}
    like = {name: jnp.zeros([], storage.dtype(name, weight.dtype)) for name in storage.fields}
    if is_inexact(weight.dtype):
        values = storage.store(values, like, scalars, None)
    value = values.get(field, like[field]).astype(like[field].dtype)
    return placement.state_for(weight, value, offload)


def _first_pooled(part: StagePart, field: str, offload: bool, node: optax.Params) -> optax.Params:
    """Only an array of the weight's shape stays in Flax's box, whose names are for that shape."""
    weight = next(iter(jax.tree.leaves(node)), None)
    if weight is None or not is_inexact(weight.dtype):
        return optax.MaskedNode()
    shape = part.stage._pooled_shapes(weight.shape).get(field)
    if shape is None:
        return optax.MaskedNode()
    zeros = _pooled_zeros(weight, shape, part.format.dtype(field, weight.dtype), offload)
    return jax.tree.map(lambda _: zeros, node) if shape == weight.shape else zeros


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _pooled_zeros(weight: Array, shape: trees.Shape, dtype: np.dtype, offload: bool) -> Array:
    pooled = mean_to(shape, placement.fetched(weight))  # Only its sharding is used.
    on_host = offload or placement.is_on_host(weight)
    return placement.state_for(pooled, jnp.zeros([], dtype), on_host)
