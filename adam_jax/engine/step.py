"""One step of a pipeline: Optax's parts one by one, and each run of our stages in one pass."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import optax
from jax import Array

from adam_jax import trees
from adam_jax.engine.compiling import compiled
from adam_jax.engine.foreign import Foreign
from adam_jax.engine.pipeline import Pipeline, States
from adam_jax.engine.stage_part import StagePart
from adam_jax.engine.tree import Run, Shared, update_tree
from adam_jax.engine.without_params import check_weights_are_wide
from adam_jax.features import row_inputs, skipping, waiting
from adam_jax.storage import placement
from adam_jax.storage.formats import CONVERT_HINT
from adam_jax.storage.noise import Clock
from adam_jax.storage.writers import Unfinished

_compiled_update_tree = compiled(update_tree)


def step(
    pipeline: Pipeline,
    grads: optax.Updates,
    state: optax.OptState,
    params: optax.Params,
    indices: list[Array | None] | None,
    extra_args: dict[str, object],
) -> tuple[optax.Updates, optax.OptState]:
    trees.check_leaves(grads, "grads")
    grads, params = placement.fetched(trees.arrays_only((grads, params)))
    old = pipeline.split(state)
    if params is None and pipeline.writer.rounds:
        check_weights_are_wide(pipeline, grads, state)
    updates, summed, rows = row_inputs.merge_tree(grads, params, indices, pad=pipeline.has_foreign)
    skips, proceed = old.skips, None
    if skips is not None:
        proceed = skipping.all_finite(updates)
        skips = skipping.counted(proceed, skips)
    shared = Shared(summed, params, rows, _clock(pipeline, old, params), proceed)
    # With no Optax part, the caller has compiled this whole function.
    update_run = _compiled_update_tree if pipeline.has_foreign else update_tree

    new: list[optax.OptState] = []
    writer_state = old.writer
    for run in _runs(pipeline):
        states = old.parts[len(new) :]
        if isinstance(run, Foreign):
            weights = pipeline.writer.read_tree(params, writer_state)
            updates, *states = _update_foreign(
                run, len(new), shared, updates, states[0], weights, extra_args
            )
        else:
            states = states[: len(run.parts)]
            updates, states, writer_state = update_run(run, updates, states, writer_state, shared)
        new += states

    if pipeline.has_foreign:
        new = waiting.waited(old.parts, new)
    if not pipeline.writer.final:
        updates = row_inputs.shaped_as_given(updates, grads, rows)
    count = jax.tree.map(optax.safe_increment, old.rounding_count)
    count = placement.chosen(proceed, count, old.rounding_count)
    return updates, pipeline.joined(States(new, writer_state, skips, count, old.marked))


def _runs(pipeline: Pipeline) -> Iterator[Run | Foreign]:
    """The parts in order. The last is always a run, as the writer must follow Optax's parts too."""
    stages: list[StagePart] = []
    for place, part in enumerate(pipeline.flat):
        if isinstance(part, StagePart):
            stages.append(part)
            continue
        if stages:
            yield Run(tuple(stages), Unfinished(writer=pipeline.writer), place - len(stages))
        yield part
        stages = []
    yield Run(tuple(stages), pipeline.writer, len(pipeline.flat) - len(stages))


def _update_foreign(
    part: Foreign,
    place: int,
    shared: Shared,
    updates: optax.Updates,
    state: optax.OptState,
    weights: optax.Params,
    extra_args: dict[str, object],
) -> tuple[optax.Updates, optax.OptState]:
    """Calls an Optax part. If it fails on rows or on None, this adds the remedy."""
    rows = row_inputs.as_argument(shared.grads, shared.rows)
    noise = functools.partial(shared.clock.noise, place)
    try:
        updates, new = part.update(updates, state, weights, extra_args, noise, rows)
    except (TypeError, ValueError) as error:
        if rows is not None:
            cause = "work by rows, use adam_jax's stage in its place, or keep it from the tables"
        elif len(jax.tree.leaves(shared.grads)) < len(jax.tree.leaves(weights)):
            cause = "take None as a gradient, pass zeros, or keep it from the frozen weights"
        else:
            raise
        raise ValueError(
            f"An Optax part of this chain failed: {error}\n"
            f"If it cannot {cause} with optax.partition."
        ) from error
    return updates, placement.chosen(shared.proceed, new, state)


def _clock(pipeline: Pipeline, states: States, params: optax.Params) -> Clock:
    for count in states.rounding_count, pipeline.steady_count(states.parts):
        if count is not None:
            return Clock.at(count)
    if pipeline.rounds_anything(states.parts, params):
        raise TypeError(
            "16-bit rounding needs a count for its noise, and the state has none. Is it a "
            f"checkpoint of Optax's, or of an earlier release? {CONVERT_HINT}"
        )
    return Clock.at(jnp.int32(0))
