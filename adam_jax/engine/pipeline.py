"""What a transformation is made of: our stages, Optax's parts, and a writer that comes last."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import jax
import numpy as np
import optax
from jax import Array

from adam_jax.engine import layouts
from adam_jax.engine.foreign import Foreign
from adam_jax.engine.stage_part import StagePart
from adam_jax.features.skipping import SkipState
from adam_jax.storage.dtypes import is_narrow, is_narrow_array
from adam_jax.storage.formats import (
    CONVERT_HINT,
    StateFormat,
    nearest_format,
)
from adam_jax.storage.writers import Unfinished, Writer

type Part = StagePart | Foreign
type Parts = Part | tuple[Parts, ...]  # Nested as their states are.


def _is_part(node: object) -> bool:
    return isinstance(node, StagePart | Foreign)


def _split(parts: Parts, state: optax.OptState) -> list[optax.OptState]:
    if not isinstance(parts, tuple):
        return [state]
    if hasattr(state, "_fields") or not isinstance(state, Sequence) or len(state) != len(parts):
        raise TypeError(
            f"This is not a state of this optimizer: expected {len(parts)} part(s), as `init` "
            f"returns, but got {jax.tree.structure(state)}. Is it a checkpoint of another? "
            + CONVERT_HINT
        )
    return [found for pair in zip(parts, state, strict=True) for found in _split(*pair)]


class States(NamedTuple):
    """A pipeline's state, taken apart."""

    parts: list[optax.OptState]
    writer: optax.OptState  # None, unless the writer has a state.
    skips: SkipState | None
    rounding_count: Array | None = None  # Only if it is needed and no stage has a steady count.
    marked: bool = False  # As made for 16-bit weights.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pipeline:
    parts: Parts
    writer: Writer = jax.tree.static()
    offload: bool = jax.tree.static(default=False)
    skip_nonfinite: bool = jax.tree.static(default=False)

    @property
    def flat(self) -> list[Part]:
        return jax.tree.leaves(self.parts, _is_part)

    @property
    def has_foreign(self) -> bool:
        return any(isinstance(part, Foreign) for part in self.flat)

    def with_parts(self, parts: Iterable[Part]) -> Self:
        return dataclasses.replace(self, parts=self._nested(parts))

    def _nested(self, items: Iterable[object]) -> optax.OptState:
        return jax.tree.unflatten(jax.tree.structure(self.parts, _is_part), items)

    def split(self, state: optax.OptState) -> States:
        found = self._split_top(state)
        return found._replace(
            parts=layouts.plain(found.parts),
            rounding_count=layouts.rounding_count(state),
            marked=layouts.is_marked(state),
        )

    def _split_top(self, state: optax.OptState) -> States:
        """The parts' states may be followed by the writer's, the skips and a count for rounding."""
        length = len(self.parts) if isinstance(self.parts, tuple) else 1
        entries = list(state) if type(state) in (tuple, list) else []
        if len(entries) > length and isinstance(entries[-1], layouts.RoundingCount):
            entries.pop()
            state = entries if isinstance(self.parts, tuple) else entries[0]

        def last(kind: type | None) -> optax.OptState:
            if kind and not (entries and isinstance(entries[-1], kind)):
                raise TypeError(f"The state lacks this chain's {kind.__name__}. {CONVERT_HINT}")
            return entries.pop() if kind else None

        skips, writer_state = (
            last(SkipState if self.skip_nonfinite else None),
            last(self.writer.state_type),
        )
        parts = _split(self.parts, entries if skips or writer_state else state)
        return States(parts, writer_state, skips)

    def joined(self, states: States) -> optax.OptState:
        state = self._nested(states.parts)
        if own := [entry for entry in (states.writer, states.skips) if entry is not None]:
            state = (*state, *own)
        if states.rounding_count is not None:
            state = layouts.with_count(state, states.rounding_count)
        return layouts.with_mark(state) if states.marked else state

    def prepared(self, state: optax.OptState, params: optax.Params) -> Self:
        """The pipeline with the values of its schedules and masks at this step."""
        pairs = zip(self.flat, self._split_top(state).parts, strict=True)
        return self.with_parts(
            part.prepared(own, params) if isinstance(part, StagePart) else part
            for part, own in pairs
        )

    def steady_count(self, states: list[optax.OptState]) -> Array | None:
        """A count that is known to advance on every step. One in an Optax part may not."""
        counts = (
            part.count(state)
            for part, state in zip(self.flat, states, strict=True)
            if isinstance(part, StagePart) and not part.stage._follows_weights
        )
        return next((count for count in counts if count is not None), None)

    def rounds_anything(self, states: list[optax.OptState], params: optax.Params) -> bool:
        rounded = states, params if self.writer.rounds else None
        return any(map(is_narrow_array, jax.tree.leaves(rounded)))

    def may_need_mark(self, weights: Iterable[np.dtype]) -> bool:
        """Whether some weights are 16-bit, and our stages would not stop a step without `params`.

        A mark changes the type of the pytree, which other tools may notice. So a state whose format
        the user has chosen goes without.
        """
        narrow = list(filter(is_narrow, weights))
        stages = [part for part in self.flat if isinstance(part, StagePart)]
        if not (narrow and self.writer.rounds and all(part.has_default_format for part in stages)):
            return False
        needs_params = self.writer.state_type or any(part.stage._reads_weights for part in stages)
        moments_show_it = any(part.follows(dtype) for part in stages for dtype in narrow)
        return not (needs_params or moments_show_it)

    def as_inner(self) -> Self:
        """The pipeline inside a chain, to which it leaves the weights."""
        if self.offload or self.skip_nonfinite:
            option = "offload" if self.offload else "skip_nonfinite"
            raise ValueError(f"{option} belongs on the outermost chain. Move it there.")
        self.writer.check_can_be_inner()
        return dataclasses.replace(self, writer=Unfinished())

    def enclosed(self, name: StateFormat) -> Self:
        """The same, where an Optax wrapper stands between it and a chain with this format."""
        parts: list[Part] = []
        for part in self.flat:
            if isinstance(part, Foreign):
                parts.append(part.in_format(name))
                continue
            # The optimizer may stand before the wrapper, unless one of our stages is in here too.
            follows = any(isinstance(earlier, StagePart) for earlier in parts)
            part = dataclasses.replace(part, sees_gradient=part.sees_gradient and follows)
            parts.append(part.in_format(nearest_format(part.stage, name)))
        return self.as_inner().with_parts(parts)
