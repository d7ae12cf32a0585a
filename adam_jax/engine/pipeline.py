"""What a transformation is made of: our stages, Optax's parts, and a writer that comes last."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self, TypeAlias

import jax
import optax
from jax import Array

from adam_jax.engine import layouts
from adam_jax.engine.foreign import Foreign
from adam_jax.engine.stage_part import StagePart
from adam_jax.storage.dtypes import is_narrow_array
from adam_jax.storage.formats import (
    CONVERT_HINT,
    StateFormat,
    nearest_format,
)
from adam_jax.storage.writers import Unfinished, Writer

_STATIC = {"static": True}


Part: TypeAlias = StagePart | Foreign
Parts: TypeAlias = Part | tuple["Parts", ...]  # Nested as their states are.


def _is_part(node: object) -> bool:
    return isinstance(node, Part)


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
    rounding_count: Array | None  # None, unless it is needed and no stage has a steady count.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pipeline:
    parts: Parts
    writer: Writer = dataclasses.field(metadata=_STATIC)
    offload: bool = dataclasses.field(default=False, metadata=_STATIC)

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
        parts, writer_state = self._split_top(state)
        return States(layouts.without_count(parts), writer_state, layouts.rounding_count(state))

    def _split_top(self, state: optax.OptState) -> tuple[list[optax.OptState], optax.OptState]:
        length = len(self.parts) if isinstance(self.parts, tuple) else 1
        entries, writer_state = state if type(state) in (tuple, list) else [], None
        if len(entries) > length and isinstance(entries[-1], layouts.RoundingCount):
            state = entries = entries[:-1] if isinstance(self.parts, tuple) else entries[0]
        if self.writer.state_type:
            if not entries or not isinstance(entries[-1], self.writer.state_type):
                raise TypeError(f"The state lacks this chain's master bits. {CONVERT_HINT}")
            *state, writer_state = entries
        return _split(self.parts, state), writer_state

    def joined(self, states: States) -> optax.OptState:
        state = self._nested(states.parts)
        state = state if states.writer is None else (*state, states.writer)
        count = states.rounding_count
        return state if count is None else layouts.with_count(state, count)

    def prepared(self, state: optax.OptState, params: optax.Params) -> Self:
        """The pipeline with the values of its schedules and masks at this step."""
        pairs = zip(self.flat, self._split_top(state)[0], strict=True)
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

    def as_inner(self) -> Self:
        """The pipeline inside a chain, to which it leaves the weights."""
        if self.offload:
            raise ValueError("offload belongs on the outermost chain. Move it there.")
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
