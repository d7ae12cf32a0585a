"""Checks the `rows` that a user passes, and adds up the gradients of repeated rows."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jax.tree_util import keystr

from adam_jax.features.rows import PADDING, Rows, could_pass_for_table
from adam_jax.storage.dtypes import widened
from adam_jax.trees import Shape, at_leaves, names, unboxed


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
    # `MultiSteps` calls its optimizer in a branch, so a gradient that is not traced is not from it.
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


def padded(gradient: Array, indices: Array, size: int) -> tuple[Array, Array]:
    """Adds padding until an Optax part that takes the rows for the table fails on their shape."""
    while could_pass_for_table(indices, size) or not len(indices):
        zeros = jnp.zeros_like(gradient, shape=(1, *gradient.shape[1:]))
        gradient, indices = jnp.concatenate([gradient, zeros]), jnp.append(indices, PADDING)
    return gradient, indices


def merge_tree(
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


def as_argument(grads: optax.Updates, leaf_rows: list[Rows | None]) -> optax.Params:
    """The `rows` that an Optax wrapper passes on to our optimizers inside it."""
    indices = [r and r.indices for r in leaf_rows]
    return jax.tree.unflatten(jax.tree.structure(grads), indices) if any(leaf_rows) else None


def shaped_as_given(
    updates: optax.Updates, grads: optax.Updates, leaf_rows: list[Rows | None]
) -> optax.Updates:
    """For the next stage of an `optax.chain`, which gets the user's `rows` too."""
    if not any(leaf_rows):
        return updates
    flat, structure = jax.tree.flatten(updates)
    triples = zip(flat, jax.tree.leaves(grads), leaf_rows, strict=True)
    return jax.tree.unflatten(structure, [u.reshape(g.shape) if r else u for u, g, r in triples])
