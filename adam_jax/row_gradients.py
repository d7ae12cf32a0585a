"""Gradients of embedding tables by rows, from a model that knows nothing of them.

JAX differentiates the loss as usual. It makes a table's gradient by scattering rows into zeros,
so replaying that program without the scatters leaves the rows, with exactly JAX's meaning.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.core import ShapedArray
from jax.extend import core
from jax.sharding import NamedSharding, PartitionSpec

from adam_jax import replay
from adam_jax.features import row_inputs, rows
from adam_jax.features.masks import Mask, flags_of
from adam_jax.replay import type_of

_KEEP_VALUES = ("copy", "reshard", "sharding_constraint", "stop_gradient")


class _Leaf(NamedTuple):
    """Stands for a leaf of the params, or for a cast or copy of it."""

    place: int


def _uses_besides_lookups(traced: core.Jaxpr) -> dict[int, str]:
    """For each input that is used for more than looking up rows, the first such operation."""
    uses: dict[int, str] = {}

    def follow(equation: core.JaxprEqn, inputs: Sequence[object]) -> Sequence[object]:
        name = equation.primitive.name
        if leaves := [value for value in inputs if isinstance(value, _Leaf)]:
            if name == "jit":
                return replay.run(equation.params["jaxpr"], inputs, follow)
            if name in (*_KEEP_VALUES, "convert_element_type"):
                return leaves
            if name in ("gather", "dynamic_slice"):
                row = (1, *type_of(equation.invars[0]).shape[1:])
                if isinstance(inputs[0], _Leaf) and equation.params["slice_sizes"] == row:
                    leaves = leaves[1:]
            for leaf in leaves:
                uses.setdefault(leaf.place, name)
        return [None] * len(equation.outvars)

    inputs: list[object] = [_Leaf(place) for place in range(len(traced.in_avals))]
    replay.run(traced, inputs, follow)
    return uses


class _Rows(NamedTuple):
    values: Array
    indices: Array  # One for each row of `values`. They may repeat, or be padding.


@dataclass(frozen=True)
class _Sparse:
    """Stands for a sum of rows in an array of zeros, which is made only if something needs it."""

    terms: list[_Rows]
    # The last step makes the array. Taking them all in order keeps a long sum from recursing.
    steps: list[Callable[[], Array]]


def _dense(value: Array | _Sparse) -> Array:
    return [step() for step in value.steps][-1] if isinstance(value, _Sparse) else value


def _keep_sparse(
    shapes: set[tuple[int, ...]], equation: core.JaxprEqn, inputs: list[Array | _Sparse]
) -> Sequence[Array | _Sparse]:
    """A hook for the replay, which puts off making any sum of rows that has one of `shapes`."""

    def evaluated() -> list[Array]:
        return replay.bind(equation, list(map(_dense, inputs)))

    if any(getattr(var.aval, "shape", None) in shapes for var in equation.outvars):
        with equation.ctx.manager:
            if equation.primitive.name == "jit":
                hook = functools.partial(_keep_sparse, shapes)
                return replay.run(equation.params["jaxpr"], inputs, hook)
            if (terms := _terms(equation, inputs)) is not None:
                steps = [step for x in inputs if isinstance(x, _Sparse) for step in x.steps]
                return [_Sparse(terms, [*steps, functools.cache(lambda: evaluated()[0])])]
    return evaluated()


def _terms(equation: core.JaxprEqn, inputs: list[Array | _Sparse]) -> list[_Rows] | None:
    """The rows that add up to the equation's result, or None if it is not known to be sparse."""
    name, result = equation.primitive.name, type_of(equation.outvars[0])
    match name, inputs:
        case "broadcast_in_dim", _ if isinstance(equation.invars[0], core.Literal):
            return [] if equation.invars[0].val == 0 else None
        case "add_any", [_Sparse(terms), _Sparse(more)]:
            return terms + more
        case "scatter-add", [_Sparse(terms), starts, updates]:
            added = _scattered(equation, _whole(starts), _whole(updates))
            return None if added is None else [*terms, added]
        case "dynamic_update_slice", [_Sparse([]), update, start, *_]:
            if type_of(equation.invars[1]).shape == (1, *result.shape[1:]):
                index = _clipped(_whole(start).reshape(1), result.shape[0])
                return [_Rows(_whole(update), index)]
        case "convert_element_type", [_Sparse(terms)]:
            return _cast(terms, type_of(equation.invars[0]).dtype, result)
        case "reshard", [_Sparse(terms)]:
            # The rows must follow the table from one kind of mesh to another.
            return jax.reshard(terms, NamedSharding(result.sharding.mesh, PartitionSpec()))
        case _, [_Sparse(terms)] if name in (*_KEEP_VALUES, "pvary"):
            return terms
    return None


def _whole(value: Array | _Sparse) -> Array:
    return row_inputs.replicated(jnp.asarray(_dense(value)))


def _widened(indices: Array) -> Array:
    """The index of the table's last row may not fit a narrow type."""
    return indices if indices.dtype.itemsize >= 4 else indices.astype(jnp.int32)


def _clipped(indices: Array, size: int) -> Array:
    return jnp.clip(_widened(indices), 0, size - 1).astype(jnp.int32)


def _scattered(equation: core.JaxprEqn, starts: Array, updates: Array) -> _Rows | None:
    """The rows that a scatter adds, or None if it does not add whole rows."""
    axes, (size, *row) = equation.params["dimension_numbers"], type_of(equation.outvars[0]).shape
    if 0 not in axes.scatter_dims_to_operand_dims or axes.operand_batching_dims:
        return None
    window = [updates.shape[axis] for axis in axes.update_window_dims]
    last_axes = range(-len(window), 0)
    for axis in axes.inserted_window_dims:
        window.insert(axis, 1)
    if window != [1, *row]:
        return None
    starts = _widened(starts).reshape(-1, starts.shape[-1])
    indices = _clipped(starts[:, axes.scatter_dims_to_operand_dims.index(0)], size)
    if equation.params["mode"] != jax.lax.GatherScatterMode.CLIP:
        # A row that sticks out of the table, along any axis, is dropped.
        last_starts = [size - 1 if axis == 0 else 0 for axis in axes.scatter_dims_to_operand_dims]
        inside = (starts >= 0) & (starts <= jnp.array(last_starts, starts.dtype))
        indices = jnp.where(inside.all(1), indices, rows.PADDING)
    values = jnp.moveaxis(updates, axes.update_window_dims, last_axes)
    return _Rows(values.reshape(len(indices), *row), indices)


def _cast(terms: list[_Rows], old: jnp.dtype, result: ShapedArray) -> list[_Rows] | None:
    if not all(jnp.issubdtype(dtype, jnp.floating) for dtype in (old, result.dtype)):
        return None
    if terms and result.dtype != old and result.dtype.itemsize <= old.itemsize:
        # It is each row's sum that is rounded, and not its terms.
        terms = [_summed(terms, result.shape[0])]
    return [_Rows(values.astype(result.dtype), indices) for values, indices in terms]


def _summed(terms: list[_Rows], size: int) -> _Rows:
    values, indices = (jnp.concatenate(parts) for parts in zip(*terms, strict=True))
    return _Rows(*row_inputs.merged(values, indices, size))


def _row_gradient(terms: list[_Rows], table: ShapedArray) -> _Rows:
    size, *row = table.shape
    nothing = _Rows(jnp.zeros((0, *row), table.dtype), jnp.zeros(0, jnp.int32))
    values, indices = row_inputs.padded(*_summed(terms or [nothing], size), size)
    values = values.astype(table.dtype)
    read = (values != 0).any(range(1, values.ndim))
    return _Rows(values, jnp.where(read, indices, rows.PADDING))


def value_and_row_grad(
    loss: Callable[..., Array], *, tables: Mask = None, has_aux: bool = False
) -> Callable[..., tuple[Array, optax.Updates, optax.Params]]:
    """Like `jax.value_and_grad`, but gives a table's gradient only for the rows that were read.

    The result is a function of `loss`'s arguments that returns `(value, grads, rows)`, for
    `update(grads, state, params, rows=rows)`. Repeated rows are already added up, so `grads`
    has the norm of the dense gradient. A row whose gradient is all zeros counts as not read.

    Args:
        loss: A function that can be jitted, whose first argument is the params.
        tables: Which leaves get row gradients, in the form of `adamw`'s mask. By default, all
            that `loss` uses for nothing but looking up rows. An embedding that is tied to the
            output layer, or is read inside `scan` or `checkpoint`, is not one of those. A leaf
            that is not used at all is one, with no rows read, as after an empty batch.
        has_aux: `loss` returns a pair, of which only the first is differentiated.
    """

    @functools.wraps(loss)
    def differentiated(
        params: optax.Params, /, *args: object, **kwargs: object
    ) -> tuple[Array, optax.Updates, optax.Params]:
        found, structure = jax.tree.flatten_with_path(params)
        traced, rebuilt = replay.trace(
            jax.value_and_grad(lambda p: loss(p, *args, **kwargs), has_aux=has_aux), params
        )
        types, uses = traced.in_avals, _uses_besides_lookups(traced)
        if tables is None:
            places = [i for i in range(len(found)) if i not in uses]
        else:
            chosen = flags_of(tables, params)
            places = [i for i, (path, _) in enumerate(found) if chosen.selects(path)]

        shapes = {types[i].shape for i in places if types[i].ndim and types[i].size}
        hook = functools.partial(_keep_sparse, shapes)
        outputs = replay.run(traced, [leaf for _, leaf in found], hook)
        first_gradient = len(outputs) - len(found)
        by_row: list[Array | None] = [None] * len(found)
        for place in places:
            gradient, table = outputs[first_gradient + place], types[place]
            if isinstance(gradient, _Sparse):
                # An unused leaf of one row stays dense, as any rows would broadcast against it.
                if gradient.terms or table.shape[0] > 1 or tables is not None:
                    outputs[first_gradient + place], by_row[place] = _row_gradient(
                        gradient.terms, table
                    )
            elif tables is not None:
                raise ValueError(
                    f"params{jax.tree_util.keystr(found[place][0])} has no row gradient, as the "
                    f"loss uses it in {uses.get(place, 'no plain lookup of whole rows')}. Leave "
                    "it out of `tables`."
                )
        value, grads = rebuilt([jnp.asarray(_dense(output)) for output in outputs])
        return value, grads, jax.tree.unflatten(structure, by_row)

    return differentiated
