"""Consecutive stages of ours over a whole tree: lines the leaves up, and gives each a kernel."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import KeyPath, keystr

from adam_jax.engine.kernel import (
    Leaf,
    Result,
    StageAtStep,
    update_dtype,
    update_leaf,
    working_dtype,
)
from adam_jax.engine.stage_part import StagePart
from adam_jax.features import frozen, masks, offload, rows
from adam_jax.stages.base import at_step
from adam_jax.storage import placement
from adam_jax.storage.dtypes import is_complex
from adam_jax.storage.formats import CONVERT_HINT
from adam_jax.storage.noise import Clock
from adam_jax.storage.writers import Writer
from adam_jax.trees import Lineup, with_fields


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Run:
    """Stages that each leaf goes through in one pass, and the writer that follows them."""

    parts: tuple[StagePart, ...]
    writer: Writer = jax.tree.static()
    start: int = jax.tree.static()  # How many parts come before.


class Shared(NamedTuple):
    """What is the same for every part of one step."""

    grads: optax.Updates  # As they entered the chain.
    params: optax.Params
    rows: list[rows.Rows | None]  # For each leaf of `grads`.
    clock: Clock
    proceed: Array | None  # False if this step is to change nothing.


def update_tree(
    run: Run,
    updates: optax.Updates,
    states: list[optax.OptState],
    writer_state: optax.OptState,
    shared: Shared,
) -> tuple[optax.Updates, list[optax.OptState], optax.OptState]:
    advanced = [part.advanced(s, updates) for part, s in zip(run.parts, states, strict=True)]
    advanced = placement.chosen(shared.proceed, advanced, states)
    stages_in = functools.cache(functools.partial(_at_this_step, run, states, advanced))
    lineup, leaves, leaf_rows = _lined_up(run, updates, states, writer_state, shared)

    results: list[Result] = []
    on_host: list[Array] = []  # The state of the last leaf that went back to the host.
    for place, (path, leaf) in enumerate(zip(lineup.paths, leaves, strict=True)):
        stages = stages_in(jnp.finfo(working_dtype(leaf)).dtype)
        at_rest = frozen.is_frozen(stages, leaf)
        if not at_rest:
            _check(run, leaf, path)
        if at_rest or _rounds(run, leaf):
            leaf = leaf._replace(noise=shared.clock.noise(run.start, place))

        if at_rest:
            kernel = frozen.at_rest(update_leaf)
        else:
            kernel = masks.masked(update_leaf, [part.applies_to(path) for part in run.parts])
        kernel = offload.streamed(kernel, after=on_host)
        kernel = rows.by_rows(kernel, leaf_rows[place], path)
        results.append(kernel(stages, run.writer, leaf))
        on_host = offload.host_arrays(results[-1]) or on_host

    new_states = [
        part.with_leaves(state, [result.stored[i] for result in results], lineup)
        for i, (part, state) in enumerate(zip(run.parts, advanced, strict=True))
    ]
    if run.writer.final and results:
        own = [result.writer_state for result in results]
        fields = {field: lineup.tree(arrays[field] for arrays in own) for field in own[0]}
        writer_state = with_fields(writer_state, fields)
    return lineup.updates(result.update for result in results), new_states, writer_state


def _at_this_step(
    run: Run, old: list[optax.OptState], new: list[optax.OptState], real: np.dtype
) -> Sequence[StageAtStep]:
    """The stages with their numbers in the dtype `real`, which are worked out once for all."""
    stages = []
    for part, *states in zip(run.parts, old, new, strict=True):
        count = part.count(states[1])
        t = jnp.ones([], real) if count is None else count.astype(real)
        stage, correction = at_step((part.stage, part.correction), t)
        old_scalars, new_scalars = map(part.format.scalars, states)
        stages.append(
            StageAtStep(
                stage, correction, t, old_scalars, new_scalars, part.format, part.sees_gradient
            )
        )
    return stages


def _lined_up(
    run: Run,
    updates: optax.Updates,
    states: list[optax.OptState],
    writer_state: optax.OptState,
    shared: Shared,
) -> tuple[Lineup, list[Leaf], list[rows.Rows | None]]:
    trees = [part.arrays(state) for part, state in zip(run.parts, states, strict=True)]
    like = next((tree for fields in trees for tree in fields.values()), shared.params)

    # A part such as `lookahead` or `dpsgd` gives updates that are not laid out like the gradients.
    flat, structure = jax.tree.flatten(updates)
    alike = structure == jax.tree.structure(shared.grads)  # type: ignore[operator]
    grads = jax.tree.leaves(shared.grads) if alike else [None] * len(flat)
    pairs = zip(grads, flat, strict=True)
    grads = [g if g is not None and g.shape == update.shape else None for g, update in pairs]
    leaf_rows = shared.rows if alike else [None] * len(flat)

    lineup = Lineup(updates, list(map(rows.weight_shape, flat, leaf_rows)), like)
    stored = [part.by_leaf(state, lineup) for part, state in zip(run.parts, states, strict=True)]
    of_writer = run.writer.columns(writer_state, lineup)
    params = shared.params
    weights = [None] * len(lineup.grads) if params is None else lineup.column(params, "params")

    inputs = zip(lineup.grads, lineup.beside_gradients(grads), weights, strict=True)
    leaves = [
        Leaf(
            update,
            gradient,
            weight,
            tuple(arrays[i] for arrays in stored),
            {field: column[i] for field, column in of_writer.items()},
            proceed=shared.proceed,
        )
        for i, (update, gradient, weight) in enumerate(inputs)
    ]
    return lineup, leaves, lineup.beside_gradients(leaf_rows)


def _rounds(run: Run, leaf: Leaf) -> bool:
    pairs = zip(run.parts, leaf.stored, strict=True)
    lossy_state = any(part.format.is_lossy(arrays) for part, arrays in pairs)
    return lossy_state or run.writer.is_lossy(update_dtype(run.writer, leaf), leaf.weight)


def _check(run: Run, leaf: Leaf, path: KeyPath) -> None:
    for part, arrays in zip(run.parts, leaf.stored, strict=True):
        for field, array in arrays.items():
            if is_complex(leaf.update.dtype) and not is_complex(array.dtype):
                raise TypeError(
                    f"grads{keystr(path)} is complex, which the state's {array.dtype} {field} "
                    "cannot hold. Use complex params, and the state's default format and dtype."
                )
            if not part.format.accepts(field, array.dtype):
                raise TypeError(
                    f"This optimizer cannot keep {field}{keystr(path)} in {array.dtype}. "
                    + CONVERT_HINT
                )
