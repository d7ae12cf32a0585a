"""Row updates: a gradient that holds only some rows of a table."""

import dataclasses
import functools
import typing
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jax.tree_util import KeyPath, keystr

from adam_jax.engine.kernel import Bound, Kernel, Leaf, Result, carried_over
from adam_jax.storage import placement
from adam_jax.storage.dtypes import widened
from adam_jax.storage.writers import Writer
from adam_jax.trees import Shape, at_leaves, names, unboxed

PADDING = -1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """The rows that a gradient holds, each once."""

    indices: Array
    table_size: int = dataclasses.field(metadata={"static": True})


def checked_indices(
    rows: optax.Params, grads: optax.Updates, params: optax.Params
) -> list[Array | None]:
    """The user's `rows` for each leaf of `grads`."""
    if params is None:
        raise ValueError(
            "Row updates need the tables: call update(grads, state, params, rows=...)."
        )
    try:
        found = at_leaves(grads, rows)
    except ValueError as error:
        tables = {names(path) for path, _ in jax.tree.leaves_with_path(unboxed(params))}
        paths = [path for path, _ in jax.tree.leaves_with_path(unboxed(rows))]
        extra = [
            f"rows{keystr(p)} has no table in params. " for p in paths if names(p) not in tables
        ]
        raise ValueError(
            f"{''.join(extra[:1])}Give rows the params' structure, with None for a dense leaf."
        ) from error
    places = zip(jax.tree.leaves_with_path(grads), found, at_leaves(grads, params), strict=True)
    for (path, gradient), indices, table in places:
        if indices is not None:
            _check_indices(f"rows{keystr(path)}", indices, gradient, getattr(table, "shape", ()))
    return found


def _check_indices(label: str, indices: Array, gradient: Array, table: Shape) -> None:
    if not table:
        raise ValueError(f"{label} has no table in params. Give it None.")
    if not jnp.issubdtype(getattr(indices, "dtype", type(indices)), jnp.integer):
        raise TypeError(f"{label} must be an array of integers, or None for a dense leaf.")
    if np.shape(gradient) != (expected := (*np.shape(indices), *table[1:])):
        raise ValueError(
            f"{label} has shape {np.shape(indices)}, so its gradient must have one row for "
            f"each: shape {expected}, and not {np.shape(gradient)}."
        )
    if expected == table and isinstance(gradient, jax.core.Tracer):
        raise ValueError(
            f"{label} has as many rows as its table, so a wrapper such as optax.MultiSteps could "
            f"have mixed them up unnoticed. Add a row of zeros, with the index {PADDING}."
        )
    if not isinstance(indices, jax.core.Tracer):
        values = np.asarray(indices)
        if (outside := values[(values < PADDING) | (values >= table[0])]).size:
            raise IndexError(
                f"{label} holds {outside[0]}, but the table has {table[0]} rows. Mark padding "
                f"with {PADDING}."
            )


def replicated(array: Array) -> Array:
    """A batch that is split over an explicit mesh cannot be sorted, so each device gets it all."""
    mesh = jax.typeof(array).sharding.mesh
    explicit = AxisType.Explicit in mesh.axis_types
    return jax.reshard(array, NamedSharding(mesh, PartitionSpec())) if explicit else array


def merged(gradient: Array, indices: Array, size: int) -> tuple[Array, Array]:
    """Adds up the rows of equal indices, each in its first place. The other places are padding."""
    gradient, indices = replicated(gradient), replicated(indices)
    gradient = gradient.reshape(indices.size, *gradient.shape[indices.ndim :])
    indices = indices.ravel()
    if not indices.size:
        return gradient.astype(widened(gradient.dtype)), indices.astype(jnp.int32)
    indices = indices if indices.dtype.itemsize > 4 else indices.astype(jnp.int32)
    indices = jnp.where((indices >= 0) & (indices < size), indices.astype(jnp.int32), PADDING)
    places = jnp.arange(len(indices))
    # On a CPU, sorting bare integers is several times faster than `argsort` or `unique`.
    group = jnp.searchsorted(jnp.sort(indices), indices)
    first = jnp.full_like(places, len(places)).at[group].min(places)[group]
    wide = gradient.astype(widened(gradient.dtype))
    total = jax.ops.segment_sum(wide, jnp.where(indices == PADDING, -1, first), len(places))
    return total, jnp.where(first == places, indices, PADDING)


def _could_pass_for_table(indices: Array, size: int) -> bool:
    """Whether so many rows would broadcast against the table, and hide a mistake."""
    return len(indices) in (1, size)


def padded(gradient: Array, indices: Array, size: int) -> tuple[Array, Array]:
    """Adds padding until an Optax part that takes the rows for the table fails on their shape."""
    while _could_pass_for_table(indices, size) or not len(indices):
        zeros = jnp.zeros_like(gradient, shape=(1, *gradient.shape[1:]))
        gradient, indices = jnp.concatenate([gradient, zeros]), jnp.append(indices, PADDING)
    return gradient, indices


def merge(
    grads: optax.Updates, params: optax.Params, indices: list[Array | None] | None, pad: bool
) -> tuple[optax.Updates, optax.Updates, list[Rows | None]]:
    """`merged` over a tree: the sums, the same in the gradients' dtypes, and their rows."""
    given, structure = jax.tree.flatten(grads)
    if indices is None:
        return grads, grads, [None] * len(given)

    def merge_leaf(
        g: Array, indices: Array | None, table: Array | None
    ) -> tuple[Array, Rows | None]:
        if indices is None or table is None:
            return g, None
        g, unique = merged(g, jnp.asarray(indices), len(table))
        g, unique = padded(g, unique, len(table)) if pad else (g, unique)
        return g, Rows(unique, len(table))

    found = list(map(merge_leaf, given, indices, at_leaves(grads, params)))
    sums = jax.tree.unflatten(structure, [g for g, _ in found])
    narrowed = jax.tree.map(lambda g, was: g if g is was else g.astype(was.dtype), sums, grads)
    return sums, narrowed, [rows for _, rows in found]


def as_argument(grads: optax.Updates, by_rows: list[Rows | None]) -> optax.Params:
    """The `rows` that an Optax wrapper passes on to our optimizers inside it."""
    return jax.tree.unflatten(jax.tree.structure(grads), [r and r.indices for r in by_rows])


def shaped_as_given(
    updates: optax.Updates, grads: optax.Updates, by_rows: list[Rows | None]
) -> optax.Updates:
    """For the next stage of an `optax.chain`, which gets the user's `rows` too."""
    flat, structure = jax.tree.flatten(updates)
    if not any(by_rows):
        return updates
    triples = zip(flat, jax.tree.leaves(grads), by_rows, strict=True)
    return jax.tree.unflatten(structure, [u.reshape(g.shape) if r else u for u, g, r in triples])


def weight_shape(update: Array, rows: Rows | None) -> Shape:
    return (rows.table_size, *update.shape[1:]) if rows else update.shape


def by_rows(kernel: Kernel, rows: Rows | None, path: KeyPath) -> Kernel:
    """Steps only these rows of the table and of its state."""
    if rows is None:
        return kernel
    take = functools.partial(gather, indices=rows.indices)
    put = functools.partial(scatter, indices=rows.indices)

    def some_rows(stages: Sequence[Bound], writer: Writer, leaf: Leaf) -> Result:
        _check_fit(stages, writer, leaf, rows, "/".join(names(path)) or "the table")
        # The other rows keep their meaning too, so the whole table moves to the new scalars.
        stored = carried_over(stages, leaf)
        stages = [dataclasses.replace(bound, old_scalars=bound.new_scalars) for bound in stages]
        table = typing.cast(Array, leaf.weight)
        weight, some, written = jax.tree.map(take, (table, stored, leaf.written))
        noise = leaf.noise and leaf.noise._replace(rows=rows.indices)
        found = leaf._replace(weight=weight, stored=some, written=written, noise=noise)
        update, new, written = kernel(stages, writer, found)
        if writer.final:
            update = spread(update, rows.indices, table)
        else:
            update = _without_padding(update, rows.indices)
        written = written and jax.tree.map(put, leaf.written, written)
        return Result(update, jax.tree.map(put, stored, new), written)

    return some_rows


def _check_fit(stages: Sequence[Bound], writer: Writer, leaf: Leaf, rows: Rows, name: str) -> None:
    for bound in stages:
        if not bound.stage.elementwise:
            raise ValueError(
                f"{type(bound.stage).__name__} cannot update {name} by rows, as it does not "
                "declare elementwise = True. Pass a dense gradient, or use optax.partition."
            )
    if any(map(placement.on_host, jax.tree.leaves((leaf.stored, leaf.written)))):
        raise ValueError("State in host memory cannot be updated by rows. Drop offload=True.")
    if len(leaf.update) != len(rows.indices):
        raise ValueError(
            f"An Optax part of this chain cannot work by rows, as it changed the shape of {name}'s "
            "gradient. Keep it from the tables with optax.partition."
        )
    if not writer.final and _could_pass_for_table(rows.indices, rows.table_size):
        raise ValueError(
            f"In an optax.chain, {len(rows.indices)} row(s) of {name} could be taken for the whole "
            f"table. Use adam_jax.chain, or pad the rows with {PADDING}."
        )


def _without_padding(values: Array, indices: Array) -> Array:
    return jnp.where((indices != PADDING).reshape(-1, *[1] * (values.ndim - 1)), values, 0)


def _explicit_sharding(table: Array, of_rows: bool = False) -> NamedSharding | None:
    sharding = jax.typeof(table).sharding
    if not any(sharding.spec):
        return None
    return sharding.update(spec=PartitionSpec(None, *sharding.spec[1:])) if of_rows else sharding


def gather(table: Array, indices: Array) -> Array:
    sharding = _explicit_sharding(table, of_rows=True)
    return (
        jnp.asarray(table)
        .at[indices]
        .get(mode="clip", wrap_negative_indices=False, out_sharding=sharding)
    )


def scatter(table: Array, values: Array, indices: Array) -> Array:
    sharding = _explicit_sharding(table)
    return (
        jnp.asarray(table)
        .at[indices]
        .set(values, mode="drop", wrap_negative_indices=False, out_sharding=sharding)
    )


def spread(values: Array, indices: Array, table: Array) -> Array:
    """An update of the table's shape. XLA folds adding it to the table into one scatter."""
    zeros, sharding = jnp.zeros_like(table, values.dtype), _explicit_sharding(table)
    return zeros.at[indices].add(
        values, mode="drop", wrap_negative_indices=False, out_sharding=sharding
    )
