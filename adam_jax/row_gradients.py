"""Gradients of embedding tables by rows, from a model that knows nothing of them."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.extend import core

from adam_jax.features import rows
from adam_jax.features.masks import Mask, flags_of


class _Table(NamedTuple):
    """Stands for a table while the loss is replayed."""

    place: int  # Among the leaves of the params.
    array: Array


class _Lookup(NamedTuple):
    place: int
    indices: Array
    values: Array  # With the shape of `indices`, and then that of a row.


class _Replay:
    """Runs a traced loss again, and adds a nudge to the result of each lookup in a table.

    The gradient by those nudges is the gradient of the rows, and the table needs none.
    """

    def __init__(self, nudges: Sequence[Array] | None = None) -> None:
        self.nudges = nudges
        self.lookups: list[_Lookup] = []
        self.other_uses: dict[int, str] = {}

    def run(self, traced: core.ClosedJaxpr, inputs: Sequence[Array | _Table]) -> list[Array]:
        jaxpr = traced.jaxpr
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *inputs], strict=True))

        def read(atom: core.Var | core.Literal) -> Array:
            return atom.val if isinstance(atom, core.Literal) else known[atom]

        for equation in jaxpr.eqns:
            outputs = self._apply(equation, list(map(read, equation.invars)))
            known.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def arrays(self, values: Sequence[Array | _Table], use: str) -> list[Array]:
        self.other_uses |= {value.place: use for value in values if isinstance(value, _Table)}
        return [value.array if isinstance(value, _Table) else value for value in values]

    def _apply(self, equation: core.JaxprEqn, inputs: list[Array | _Table]) -> list[Array | _Table]:
        def evaluated(*arrays: Array) -> list[Array]:
            primitive = equation.primitive
            with equation.ctx.manager:
                result = primitive.bind(*arrays, **primitive.get_bind_params(equation.params))
            return result if primitive.multiple_results else [result]

        name, first = equation.primitive.name, next(iter(inputs), None)
        if name == "jit" and any(isinstance(value, _Table) for value in inputs):
            return self.run(equation.params["jaxpr"], inputs)  # type: ignore[return-value]
        if isinstance(first, _Table):
            rest = self.arrays(inputs[1:], name)
            if name in ("convert_element_type", "sharding_constraint"):
                return [_Table(first.place, *evaluated(first.array))]
            if (found := _rows_read(equation, first.array, rest)) is not None:
                (result,) = evaluated(first.array, *rest)
                return [self._nudged(first, result, *found)]
        return evaluated(*self.arrays(inputs, name))  # type: ignore[return-value]

    def _nudged(
        self, table: _Table, result: Array, indices: Array, row_axes: Sequence[int]
    ) -> Array:
        last_axes = range(result.ndim - len(row_axes), result.ndim)
        moved = jnp.moveaxis(result, row_axes, last_axes)
        values = moved.reshape(*indices.shape, *table.array.shape[1:])
        if self.nudges is not None:
            values += self.nudges[len(self.lookups)]
        self.lookups.append(_Lookup(table.place, indices, values))
        return jnp.moveaxis(values.reshape(moved.shape), last_axes, row_axes)


def _rows_read(
    equation: core.JaxprEqn, table: Array, starts: list[Array]
) -> tuple[Array, Sequence[int]] | None:
    """If the equation reads whole rows: their indices, and the result's axes that are in a row."""
    settings, last = equation.params, len(table) - 1 if table.ndim else 0
    if table.ndim == 0 or tuple(settings.get("slice_sizes", ())) != (1, *table.shape[1:]):
        return None
    if equation.primitive.name == "dynamic_slice":
        return jnp.clip(starts[0], 0, last), range(table.ndim)
    axes = settings["dimension_numbers"]
    if 0 not in axes.start_index_map or axes.operand_batching_dims:
        return None
    indices = starts[0][..., axes.start_index_map.index(0)]
    clips = settings["mode"] == jax.lax.GatherScatterMode.CLIP
    return jnp.clip(indices, 0, last) if clips else indices, axes.offset_dims


def value_and_row_grad(
    loss: Callable[..., Array], *, tables: Mask = None, has_aux: bool = False
) -> Callable[..., tuple[Array, optax.Updates, optax.Params]]:
    """Like `jax.value_and_grad`, but gives a table's gradient only for the rows that were read.

    The result is a function of `loss`'s arguments that returns `(value, grads, rows)`, for
    `update(grads, state, params, rows=rows)`. Repeated rows are already added up, so `grads`
    has the norm of the dense gradient.

    Args:
        loss: A function that can be jitted, whose first argument is the params.
        tables: Which leaves get row gradients, in the form of `adamw`'s mask. By default, all
            that `loss` uses only to look up rows. An embedding that is tied to the output
            layer, or is read inside `scan` or `checkpoint`, is not one of those.
        has_aux: `loss` returns a pair, of which only the first is differentiated.
    """

    @functools.wraps(loss)
    def differentiated(
        params: optax.Params, *args: object, **kwargs: object
    ) -> tuple[Array, optax.Updates, optax.Params]:
        found, structure = jax.tree.flatten_with_path(params)
        leaves = [leaf for _, leaf in found]
        trace = jax.make_jaxpr(lambda params: loss(params, *args, **kwargs), return_shape=True)
        traced, result = trace(params)

        def replayed(
            places: Sequence[int], dense: list[Array | None], nudges: list[Array] | None = None
        ) -> tuple[_Replay, Array]:
            replay = _Replay(nudges)
            inputs = [_Table(i, leaves[i]) if i in places else x for i, x in enumerate(dense)]
            outputs = replay.arrays(replay.run(traced, inputs), "its result")  # type: ignore[arg-type]
            return replay, jax.tree.unflatten(jax.tree.structure(result), outputs)

        def survey(places: Sequence[int]) -> _Replay:
            replays = []
            jax.eval_shape(lambda: replays.append(replayed(places, leaves)[0]))
            return replays[0]

        surveyed = survey(range(len(leaves)))
        places = sorted({x.place for x in surveyed.lookups} - surveyed.other_uses.keys())
        if tables is not None:
            chosen = flags_of(tables, params)
            wanted = [i for i, (path, _) in enumerate(found) if chosen.selects(path)]
            for place in set(wanted) - set(places):
                raise ValueError(
                    f"params{jax.tree_util.keystr(found[place][0])} has no row gradient, as the "
                    f"loss uses it in {surveyed.other_uses.get(place, 'no lookup')}. Leave it out "
                    "of `tables`."
                )
            places = wanted

        def nudged(dense: list[Array | None], nudges: list[Array]) -> tuple[Array, tuple]:
            replay, value = replayed(places, dense, nudges)
            return value[0] if has_aux else value, (value, [x.indices for x in replay.lookups])

        lookups = [lookup for lookup in surveyed.lookups if lookup.place in places]
        nudges = [jnp.zeros(lookup.values.shape, lookup.values.dtype) for lookup in lookups]
        dense = [None if place in places else leaf for place, leaf in enumerate(leaves)]
        (grads, by_lookup), (value, indices) = jax.grad(nudged, (0, 1), has_aux=True)(dense, nudges)
        by_row: list[Array | None] = [None] * len(leaves)
        for place in places:
            table, own = leaves[place], [i for i, x in enumerate(lookups) if x.place == place]
            read = jnp.concatenate([indices[i].ravel() for i in own])
            gradient = jnp.concatenate([by_lookup[i].reshape(-1, *table.shape[1:]) for i in own])
            gradient, by_row[place] = rows.merged(gradient, read, len(table))
            grads[place] = gradient.astype(table.dtype)
        return value, jax.tree.unflatten(structure, grads), jax.tree.unflatten(structure, by_row)

    return differentiated
