"""Row updates: a gradient that holds only some rows of a table."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from adam_jax.engine.pipeline import Pipeline, Stored
from adam_jax.engine.trees import Names, by_name, names, places_of, prefixes
from adam_jax.storage.dtypes import widened

PADDING = -1


def indices_by_name(
    rows: optax.Params, grads: optax.Updates, params: optax.Params
) -> dict[Names, Array]:
    """Checks `rows`, and keeps those of the leaves that are not frozen or masked out."""
    if params is None:
        raise ValueError(
            "Row updates need the tables: call update(grads, state, params, rows=...)."
        )
    gradients, tables, found = by_name(grads), by_name(params), {}
    left_out = places_of(grads, lambda g: g is None or isinstance(g, optax.MaskedNode))
    for path, indices in jax.tree.leaves_with_path(rows):
        name, label = names(path), f"rows{jax.tree_util.keystr(path)}"
        if left_out.intersection(prefixes(name)):
            continue
        if name not in gradients or not np.ndim(tables.get(name, 0)):
            raise ValueError(f"{label} has no table in params. Give rows the params' structure.")
        if not jnp.issubdtype(jax.dtypes.result_type(indices), jnp.integer):
            raise TypeError(f"{label} must be an array of integers, or None for a dense leaf.")
        size, *row_shape = tables[name].shape
        if np.shape(gradients[name]) != (expected := (*np.shape(indices), *row_shape)):
            raise ValueError(
                f"{label} has shape {np.shape(indices)}, so its gradient must have one row for "
                f"each: shape {expected}, and not {np.shape(gradients[name])}."
            )
        if not isinstance(indices, jax.core.Tracer):
            values = np.asarray(indices)
            if (outside := values[(values < PADDING) | (values >= size)]).size:
                raise IndexError(
                    f"{label} holds {outside[0]}, but the table has {size} rows. Mark padding "
                    f"with {PADDING}."
                )
        found[name] = indices
    return found


def merged(gradient: Array, indices: Array, size: int) -> tuple[Array, Array]:
    """Adds up the rows of equal indices, each in its first place. The other places are padding."""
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


def _could_pass_for(table: tuple[int, ...], indices: Array) -> bool:
    """Whether so many rows would broadcast against the table, and hide a mistake."""
    return len(indices) in (1, table[0])


class Tables:
    """The leaves that a step updates by rows, with each index once."""

    def __init__(
        self, indices: dict[Names, Array], grads: optax.Updates, params: optax.Params, pad: bool
    ) -> None:
        gradients, weights = map(by_name, (grads, params) if indices else (None, None))
        self.shapes = {name: weights[name].shape for name in indices}
        self.grads, self.indices = {}, {}
        for name, shape in self.shapes.items():
            g, unique = merged(gradients[name], jnp.asarray(indices[name]), shape[0])
            while pad and _could_pass_for(shape, unique):
                g = jnp.concatenate([g, jnp.zeros_like(g, shape=(1, *shape[1:]))])
                unique = jnp.append(unique, PADDING)
            self.grads[name], self.indices[name] = g, unique


def check_fit(
    parts: list[Stored], pipeline: Pipeline, name: Names, table: tuple[int, ...], indices: Array
) -> None:
    label = "/".join(name) or "the table"
    for part in parts:
        if not part.stage.elementwise:
            raise ValueError(
                f"{type(part.stage).__name__} cannot update {label} by rows, as it does not "
                "declare elementwise = True. Pass a dense gradient, or use optax.partition."
            )
    if pipeline.offload:
        raise ValueError("State in host memory cannot be updated by rows. Drop offload=True.")
    if not pipeline.writer.final and _could_pass_for(table, indices):
        raise ValueError(
            f"In an optax.chain, {len(indices)} row(s) of {label} could be taken for the whole "
            f"table. Use adam_jax.chain, or pad the rows with {PADDING}."
        )


def without_padding(values: Array, indices: Array) -> Array:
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
