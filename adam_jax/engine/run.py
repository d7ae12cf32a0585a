"""Consecutive stages of ours, over a whole pytree: decides how each leaf is treated."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import keystr

from adam_jax.engine import layouts, rows, trees
from adam_jax.engine.leaf import Leaf, Result, Running, Settings, update_leaf
from adam_jax.engine.pipeline import Pipeline, Stored, count_in, with_fields
from adam_jax.engine.trees import Names
from adam_jax.stages.base import at_step
from adam_jax.storage import placement
from adam_jax.storage.dtypes import is_complex, is_inexact, is_narrow, is_narrow_array, widened
from adam_jax.storage.formats import CONVERT_HINT, Arrays
from adam_jax.storage.noise import NoiseSource
from adam_jax.storage.writer import PASS_ON


class Shared(NamedTuple):
    """What every part of one step may need."""

    pipeline: Pipeline
    params: optax.Params
    grads: dict[Names, Array]  # As they were given.
    frozen: set[Names]  # Where they were None.
    tables: rows.Tables
    low_bits: dict[Names, Array]  # The last run replaces them.
    noise: NoiseSource
    narrow_weights: bool  # Whether the state shows that some weights are 16-bit.


class Run:
    """Each leaf goes through all of `parts`, and then through the writer if they come `last`."""

    def __init__(
        self,
        shared: Shared,
        parts: list[Stored],
        states: list[optax.OptState],
        earlier_states: list[optax.OptState],
        updates: optax.Updates,
        last: bool,
    ) -> None:
        self.shared, self.parts, self.states = shared, parts, states
        self.first, self.last = not earlier_states, last
        self.writer = shared.pipeline.writer if last else PASS_ON
        self.layout = trees.Layout(updates, shared.tables.shapes)
        self.masks = [None if p.flags is None else trees.Selection(p.flags) for p in parts]
        self.stream = placement.Stream(shared.pipeline.offload)
        self.stages_in = functools.cache(self._stages_in)

        self.counts: list[optax.OptState] = []
        self.stages: list[Running] = []
        for part, state in zip(parts, states, strict=True):
            counts, advances = jax.tree.map(optax.safe_increment, part.counts(state)), None
            if layouts.has_state(part.stage):
                t = count_in(counts, default=jnp.int32(1))
            if part.stage.waits_for_step:
                advances = layouts.took_step([*earlier_states, *self.counts], updates)
            if advances is not None:
                counts = optax.tree.where(advances, counts, part.counts(state))
            old = part.format.scalars(state)
            new = part.format.next_scalars(old, part.stage, t, updates)
            self.counts.append(counts)
            self.stages.append(Running(Stored(part.stage, part.format), t, old, new, advances))

    def _stages_in(self, real: np.dtype) -> list[Running]:
        def converted(running: Running) -> Running:
            part, t = running.part, running.t.astype(real)
            return running._replace(
                part=dataclasses.replace(part, stage=at_step(part.stage, t)), t=t
            )

        return list(map(converted, self.stages))

    def result(self) -> tuple[optax.Updates, list[optax.OptState]]:
        layout, params = self.layout, self.shared.params
        columns = [
            {name: layout.split(getattr(state, name), "the state") for name in part.format.fields}
            for part, state in zip(self.parts, self.states, strict=True)
        ]
        weights = [None] * len(layout.grads) if params is None else layout.split(params, "params")
        results = [
            self._update(place, [{name: c[name][place] for name in c} for c in columns], weight)
            for place, weight in enumerate(weights)
        ]
        rebuild, states = functools.partial(jax.tree.unflatten, layout.structure), []
        for index, running in enumerate(self.stages):
            arrays = {n: rebuild([r.stored[index][n] for r in results]) for n in columns[index]}
            states.append(with_fields(self.counts[index], arrays | running.new_scalars))
        return rebuild([result.update for result in results]), states

    def _update(self, place: int, stored: list[Arrays], weight: Array | None) -> Result:
        shared, name, g = self.shared, self.layout.names[place], self.layout.grads[place]
        if g is None or shared.frozen.intersection(trees.prefixes(name)):
            return Result(_frozen_update(stored, weight), self._carried_over(stored))
        dtype = self._likely_dtype(g, stored) if weight is None else weight.dtype
        if g.dtype == jax.dtypes.float0 or not (dtype is None or is_inexact(dtype)):
            zeros = jnp.zeros_like(g if weight is None else weight, dtype or jnp.int32)
            return Result(zeros, self._carried_over(stored))

        # A part such as `lookahead` gives updates for which there was no gradient.
        given = shared.grads.get(name, g if weight is None else weight)
        gradient = shared.tables.grads.get(name, given if name in shared.grads else g)
        leaf = Leaf(g, gradient, weight, stored, shared.low_bits.get(name))
        self._check(keystr(self.layout.paths[place]), leaf, dtype)
        update = functools.partial(self._whole, name, self.writer.dtype(given.dtype, dtype))
        result = (
            self._by_rows(name, update, leaf) if name in shared.tables.indices else update(leaf)
        )
        if self.last and result.low_bits is not None:
            shared.low_bits[name] = result.low_bits
        return result

    def _whole(self, name: Names, output: np.dtype, leaf: Leaf) -> Result:
        inputs = [x.dtype for x in jax.tree.leaves((leaf.update, leaf.weight))]
        held = [
            jnp.finfo(x.dtype).dtype for x in jax.tree.leaves(leaf.stored) if is_inexact(x.dtype)
        ]
        working = widened(*inputs, *held)
        selected = tuple(mask is None or name in mask for mask in self.masks)
        lossy = any(p.format.is_lossy(s) for p, s in zip(self.parts, leaf.stored, strict=True))
        noise = None
        if lossy or self.writer.is_lossy(output, leaf.weight):
            needs_count = lossy or is_narrow_array(leaf.weight)
            noise = self.shared.noise.next(self.shared.tables.indices.get(name), needs_count)

        stages = self.stages_in(jnp.finfo(working).dtype)
        if name in self.shared.tables.indices:  # Its rows have been carried over already.
            stages = [running._replace(old_scalars=running.new_scalars) for running in stages]
        home = leaf.stored, leaf.low_bits
        stored, low_bits = self.stream.fetch(home)
        result = update_leaf(
            Settings(self.writer, working, output, selected),
            stages,
            leaf._replace(stored=stored, low_bits=low_bits),
            noise,
        )
        return Result(result.update, *self.stream.put_back((result.stored, result.low_bits), home))

    def _by_rows(self, name: Names, update: functools.partial[Result], leaf: Leaf) -> Result:
        indices, shape = self.shared.tables.indices[name], self.shared.tables.shapes[name]
        rows.check_fit(self.parts, self.shared.pipeline, name, shape, indices)
        g, held = leaf.update, (self._carried_over(leaf.stored), leaf.low_bits)
        gather = functools.partial(rows.gather, indices=indices)
        # An optimizer inside an Optax wrapper has already given its update the table's shape.
        g = gather(g) if g.shape == shape and not self.first else g
        table: Array = leaf.weight  # type: ignore[assignment]
        found = jax.tree.map(gather, (table, *held))
        g, *changed = update(Leaf(g, leaf.gradient, *found))
        held = jax.tree.map(functools.partial(rows.scatter, indices=indices), held, tuple(changed))
        if self.writer.final:
            return Result(rows.spread(g, indices, table), *held)
        g = rows.without_padding(g, indices)
        return Result(g.reshape(self.shared.grads[name].shape) if self.last else g, *held)

    def _carried_over(self, stored: list[Arrays]) -> list[Arrays]:
        """State that takes no part in this step, with the same meaning after it."""

        def noise(array: Array) -> Array:
            noise = self.shared.noise.next()
            return noise.independent(noise.position(array.shape))

        return [
            stage.part.format.carried_over(arrays, stage.old_scalars, stage.new_scalars, noise)
            for stage, arrays in zip(self.stages, stored, strict=True)
        ]

    def _likely_dtype(self, g: Array, stored: list[Arrays]) -> np.dtype | None:
        """With no params: the weight's dtype, as far as the gradient and the state can tell."""

        def fits(dtype: np.dtype) -> bool:
            pairs = zip(self.parts, stored, strict=True)
            return all(p.format.dtype(f, dtype) == x.dtype for p, s in pairs for f, x in s.items())

        held = [x.dtype for x in jax.tree.leaves(stored)]
        own = [g.dtype] if is_inexact(g.dtype) else []
        return next(filter(fits, [*own, widened(*own), *held]), None) if held else None

    def _check(self, path: str, leaf: Leaf, weight_dtype: np.dtype | None) -> None:
        for part, arrays in zip(self.parts, leaf.stored, strict=True):
            for field, array in arrays.items():
                if is_complex(leaf.update.dtype) and not is_complex(array.dtype):
                    raise TypeError(
                        f"grads{path} is complex, which the state's {array.dtype} {field} cannot "
                        "hold. Use complex params, and the state's default format and dtype."
                    )
                if not part.format.accepts(field, array.dtype):
                    raise TypeError(
                        f"This optimizer cannot keep {field}{path} in {array.dtype}. {CONVERT_HINT}"
                    )
        if leaf.low_bits is not None and not is_narrow_array(leaf.weight):
            raise TypeError(
                f"params{path} must be the 16-bit weights that the master bits belong to. Pass "
                "params, and add updates with optax.apply_updates, which keeps their dtype."
            )
        narrow = self.shared.narrow_weights or is_narrow(weight_dtype or leaf.gradient.dtype)
        narrow |= is_narrow(leaf.gradient.dtype)
        if leaf.weight is None and self.writer.rounds and narrow:
            raise ValueError(
                "Small steps would be lost on 16-bit weights, as rounding needs to see them. Call "
                "update(grads, state, params), or use an optimizer with round_updates=False."
            )


def _frozen_update(stored: list[Arrays], weight: optax.Params) -> optax.Updates:
    """Zeros for a None gradient, or None again where `init` had no leaf either."""
    held = [array for arrays in stored for array in arrays.values()][-1:]
    if held and not jax.tree.leaves(held):
        return None
    return jax.tree.map(jnp.zeros_like, held[0] if held and weight is None else weight)
