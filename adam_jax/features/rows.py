"""Row updates: a gradient that holds only some rows of a table."""

import dataclasses
import functools
import typing
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import KeyPath

from adam_jax.engine.kernel import Kernel, Leaf, Result, StageAtStep, carried_over
from adam_jax.storage import placement
from adam_jax.storage.writers import Writer
from adam_jax.trees import Shape, names

PADDING = -1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """The rows that a gradient holds, each once."""

    indices: Array
    table_size: int = jax.tree.static()


def could_pass_for_table(indices: Array, size: int) -> bool:
    """Whether so many rows would broadcast against the table, and hide a mistake."""
    return len(indices) in (1, size)


def weight_shape(update: Array, rows: Rows | None) -> Shape:
    return (rows.table_size, *update.shape[1:]) if rows else update.shape


def by_rows(kernel: Kernel, rows: Rows | None, path: KeyPath) -> Kernel:
    """Steps only these rows of the table and of its state."""
    if rows is None:
        return kernel
    take = functools.partial(gather, indices=rows.indices)
    put = functools.partial(scatter, indices=rows.indices)

    def some_rows(stages: Sequence[StageAtStep], writer: Writer, leaf: Leaf) -> Result:
        _check_fit(stages, writer, leaf, rows, "/".join(names(path)) or "the table")
        # The other rows keep their meaning too, so the whole table moves to the new scalars.
        stored = carried_over(stages, leaf)
        stages = [dataclasses.replace(bound, old_scalars=bound.new_scalars) for bound in stages]
        table = typing.cast(Array, leaf.weight)
        weight, some, writer_state = jax.tree.map(take, (table, stored, leaf.writer_state))
        noise = leaf.noise and leaf.noise._replace(rows=rows.indices)
        found = leaf._replace(weight=weight, stored=some, writer_state=writer_state, noise=noise)
        update, new, writer_state = kernel(stages, writer, found)
        if writer.final:
            update = spread(update, rows.indices, table)
        else:
            update = _without_padding(update, rows.indices)
        writer_state = writer_state and jax.tree.map(put, leaf.writer_state, writer_state)
        return Result(update, jax.tree.map(put, stored, new), writer_state)

    return some_rows


def _check_fit(
    stages: Sequence[StageAtStep], writer: Writer, leaf: Leaf, rows: Rows, name: str
) -> None:
    for bound in stages:
        if not bound.stage.elementwise:
            raise ValueError(
                f"{type(bound.stage).__name__} cannot update {name} by rows, as it does not "
                "declare elementwise = True. Pass a dense gradient, or use optax.partition."
            )
    if any(map(placement.is_on_host, jax.tree.leaves((leaf.stored, leaf.writer_state)))):
        raise ValueError("State in host memory cannot be updated by rows. Drop offload=True.")
    if len(leaf.update) != len(rows.indices):
        raise ValueError(
            f"An Optax part of this chain cannot work by rows, as it changed the shape of {name}'s "
            "gradient. Keep it from the tables with optax.partition."
        )
    if not writer.final and could_pass_for_table(rows.indices, rows.table_size):
        raise ValueError(
            f"In an optax.chain, {len(rows.indices)} row(s) of {name} could be taken for the whole "
            f"table. Use adam_jax.chain, or pad the rows with {PADDING}."
        )


def _without_padding(values: Array, indices: Array) -> Array:
    return jnp.where((indices != PADDING).reshape(-1, *[1] * (values.ndim - 1)), values, 0)


def _explicit_sharding(table: Array, of_rows: bool = False) -> NamedSharding | None:
    """On an explicit mesh, JAX refuses a gather or a scatter whose result's sharding is unsaid."""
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
    """An update of the table's shape.

    With `set` for `add`, XLA would build this whole array, and not scatter into the table.
    """
    zeros, sharding = jnp.zeros_like(table, values.dtype), _explicit_sharding(table)
    return zeros.at[indices].add(
        values, mode="drop", wrap_negative_indices=False, out_sharding=sharding
    )
