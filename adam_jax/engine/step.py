"""One step of a pipeline: Optax's parts one by one, and each run of our stages in one pass."""

import functools
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import optax
from jax import Array

from adam_jax import trees
from adam_jax.engine import layouts
from adam_jax.engine.compiling import compiled
from adam_jax.engine.foreign import Foreign
from adam_jax.engine.pipeline import Pipeline, Stored
from adam_jax.engine.state import initial_state, rounds_anything
from adam_jax.engine.survey import described
from adam_jax.engine.tree import Run, Shared, update_tree
from adam_jax.features import rows, waiting
from adam_jax.storage import placement
from adam_jax.storage.dtypes import is_narrow_array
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
    old, writer_state = pipeline.split(state)
    old, count = layouts.without_count(old), layouts.rounding_count(state)
    if params is None and pipeline.writer.rounds:
        _check_weights_are_wide(pipeline, grads, state)

    updates, merged, by_rows = rows.merge(grads, params, indices, pad=pipeline.has_foreign)
    shared = Shared(merged, params, by_rows, _clock(pipeline, old, params, count))
    # With no Optax part, the caller has compiled this whole function.
    update_run = _compiled_update_tree if pipeline.has_foreign else update_tree

    new: list[optax.OptState] = []
    for run in _runs(pipeline):
        done = len(new)
        if isinstance(run, Foreign):
            weights = pipeline.writer.read_tree(params, writer_state)
            updates, own = _update_foreign(
                run, updates, old[done], weights, extra_args, shared, done
            )
            new.append(own)
        else:
            stepped = waiting.stepped(run.parts, old[:done], new)
            states = old[done : done + len(run.parts)]
            updates, states, writer_state = update_run(
                run, updates, states, writer_state, shared, stepped
            )
            new += states

    if not pipeline.writer.final:
        updates = rows.shaped_as_given(updates, grads, by_rows)
    state = pipeline.joined(new, writer_state)
    return updates, state if count is None else layouts.with_count(
        state, optax.safe_increment(count)
    )


def _runs(pipeline: Pipeline) -> Iterator[Run | Foreign]:
    """The parts in order. The last is always a run, as the writer must follow Optax's parts too."""
    parts, start = pipeline.flat, 0
    while True:
        stages = tuple(itertools.takewhile(lambda part: isinstance(part, Stored), parts[start:]))
        end = start + len(stages)
        if end == len(parts):
            yield Run(stages, pipeline.writer, start)  # type: ignore[arg-type]
            return
        if stages:
            yield Run(stages, Unfinished(writer=pipeline.writer), start)  # type: ignore[arg-type]
        yield parts[end]  # type: ignore[misc]
        start = end + 1


def _update_foreign(
    part: Foreign,
    updates: optax.Updates,
    state: optax.OptState,
    weights: optax.Params,
    extra_args: dict[str, object],
    shared: Shared,
    place: int,
) -> tuple[optax.Updates, optax.OptState]:
    """Calls an Optax part. If it fails on what Optax does not offer, this names the cause."""
    failure = None
    if any(shared.rows):
        extra_args = {**extra_args, "rows": rows.as_argument(shared.grads, shared.rows)}
        failure = "work by rows. Use adam_jax's stage in its place, or keep it from the tables"
    elif len(jax.tree.leaves(shared.grads)) < len(jax.tree.leaves(weights)):
        failure = "take None as a gradient. Pass zeros, or keep it from the frozen weights"
    try:
        noise = functools.partial(shared.clock.noise, place)
        return part.update(updates, state, weights, extra_args, noise)
    except (TypeError, ValueError) as error:
        if failure is None or isinstance(error, jax.errors.JAXTypeError):
            raise
        raise ValueError(
            f"An Optax part of this chain cannot {failure} with optax.partition. It said: {error}"
        ) from error


def _clock(
    pipeline: Pipeline, states: list[optax.OptState], params: optax.Params, count: Array | None
) -> Clock:
    count = pipeline.steady_count(states) if count is None else count
    if count is None and rounds_anything(pipeline, states, params):
        raise TypeError(
            "16-bit rounding needs a count for its noise, and the state has none. Is it a "
            f"checkpoint of Optax's, or of an earlier release? {CONVERT_HINT}"
        )
    return Clock.at(jnp.int32(0) if count is None else count)


def _check_weights_are_wide(
    pipeline: Pipeline, grads: optax.Updates, state: optax.OptState
) -> None:
    """Without params, the weights are taken to have the gradients' dtype, if the state agrees."""
    narrow = any(map(is_narrow_array, jax.tree.leaves(grads)))
    has_count = layouts.rounding_count(state) is not None
    if not narrow and (has_count or any(map(is_narrow_array, jax.tree.leaves(state)))):
        for_wide = described(lambda grads: initial_state(pipeline, grads, inner=False), grads)
        expected = dict(jax.tree.leaves_with_path(for_wide))
        narrow = (has_count and layouts.rounding_count(for_wide) is None) or any(
            is_narrow_array(array) and not is_narrow_array(expected.get(path, array))
            for path, array in jax.tree.leaves_with_path(state)
        )
    if narrow:
        raise ValueError(
            "Small steps would be lost on 16-bit weights, as rounding needs to see them. Call "
            "update(grads, state, params), or use an optimizer with round_updates=False."
        )
