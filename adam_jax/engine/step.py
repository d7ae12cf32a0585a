"""One step of a pipeline: Optax's parts one by one, and each run of our stages in one pass."""

import itertools

import jax
import optax
from jax import Array
from jax.tree_util import KeyPath

from adam_jax.engine import layouts, trees
from adam_jax.engine.foreign import Foreign, widen
from adam_jax.engine.pipeline import Pipeline, Stored, flat
from adam_jax.engine.rows import Tables
from adam_jax.engine.run import Run, Shared
from adam_jax.engine.trees import Names, by_name, names
from adam_jax.storage import master, placement
from adam_jax.storage.formats import CONVERT_HINT
from adam_jax.storage.noise import NoiseSource


def step(
    pipeline: Pipeline,
    grads: optax.Updates,
    state: optax.OptState,
    params: optax.Params,
    indices: dict[Names, Array],
    extra_args: dict[str, object],
) -> tuple[optax.Updates, optax.OptState]:
    trees.check_leaves(grads, "grads")
    grads, params = placement.fetched(trees.arrays_only((grads, params)))
    parts, (old, writer_states) = flat(pipeline.parts), pipeline.split(state)
    masters = [own for own in writer_states if not isinstance(own, layouts.RoundingCount)]
    if pipeline.writer.master_bits and not masters:
        raise TypeError(f"The state has no master bits. {CONVERT_HINT}")

    tables = Tables(indices, grads, params, pad=Foreign in map(type, parts))
    updates = jax.tree.map_with_path(lambda path, g: tables.grads.get(names(path), g), grads)
    shared = Shared(
        pipeline=pipeline,
        params=params,
        grads=by_name(grads),
        frozen=trees.places_of(grads, lambda g: g is None),
        tables=tables,
        low_bits={name: low for (lows,) in masters for name, low in by_name(lows).items()},
        noise=NoiseSource(layouts.counts_in(state)),
        narrow_weights=layouts.counts_for_weights(state),
    )

    new: list[optax.OptState] = []
    while True:
        ours = list(itertools.takewhile(lambda part: isinstance(part, Stored), parts[len(new) :]))
        last = len(new) + len(ours) == len(parts)
        if ours or last:
            states = old[len(new) : len(new) + len(ours)]
            updates, states = Run(shared, ours, states, new, updates, last).result()  # type: ignore[arg-type]
            new += states
        if last:
            return updates, pipeline.joined(new, [_advanced(s, shared) for s in writer_states])
        updates, state = _run_foreign(parts[len(new)], updates, old[len(new)], shared, extra_args)  # type: ignore[arg-type]
        new.append(state)


def _run_foreign(
    part: Foreign,
    updates: optax.Updates,
    state: optax.OptState,
    shared: Shared,
    extra_args: dict[str, object],
) -> tuple[optax.Updates, optax.OptState]:
    def wide(path: KeyPath, weight: Array) -> Array:
        low = placement.fetched(shared.low_bits.get(names(path)))
        return widen(weight) if low is None else master.join(weight, low)

    params, indices = jax.tree.map_with_path(wide, shared.params), shared.tables.indices
    if indices:
        rows = jax.tree.map_with_path(lambda path, _: indices.get(names(path)), updates)
        extra_args = {**extra_args, "rows": rows}
    try:
        updates, new = part.update(updates, state, params, extra_args, shared.noise)
    except (TypeError, ValueError) as error:
        if not indices or isinstance(error, jax.errors.JAXTypeError):
            raise
        raise ValueError(
            f"An Optax part of this chain cannot work by rows ({error}). Use adam_jax's stage "
            "in its place, or keep it from the tables with optax.partition."
        ) from error
    return updates, placement.returned(new, state, shared.pipeline.offload)


def _advanced(state: optax.OptState, shared: Shared) -> optax.OptState:
    """A state of the writer's, after the step."""
    if isinstance(state, layouts.RoundingCount):
        return jax.tree.map(optax.safe_increment, state)
    (low_bits,) = state
    return type(state)(jax.tree.map_with_path(lambda p, _: shared.low_bits[names(p)], low_bits))
