"""What a transformation is made of: our stages, Optax's parts, and a writer that comes last."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Self, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import KeyPath
from jax.typing import DTypeLike

from adam_jax.engine.foreign import Foreign
from adam_jax.engine.layouts import RoundingCount
from adam_jax.features.masks import Flags, Mask, flags_of
from adam_jax.stages.base import Stage, on_schedule, scheduled
from adam_jax.storage.formats import (
    CONVERT_HINT,
    Format,
    StateFormat,
    choose_format,
    declared_kind,
    nearest_format,
)
from adam_jax.storage.writers import Unfinished, Writer

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stored:
    """A stage, the format of its slots, and the leaves that it applies to."""

    stage: Stage
    format: Format = dataclasses.field(metadata=_STATIC)
    correction: Stage | None = None  # It follows the stage and shares its count, as in Optax.
    mask: Mask = None
    flags: Flags | None = dataclasses.field(default=None, metadata=_STATIC)  # The mask's result.

    @classmethod
    def of(
        cls,
        stage: Stage,
        state_format: StateFormat = "auto",
        mean_dtype: DTypeLike | None = None,
        *,
        correction: Stage | None = None,
        mask: Mask = None,
    ) -> Self:
        return cls(stage, choose_format(stage, state_format, mean_dtype), correction, mask)

    def in_format(self, name: StateFormat, or_nearest: bool = False) -> Self:
        """The part in the chain's format, unless it has one of its own."""
        if self.format != choose_format(self.stage, "auto"):
            return self
        name = nearest_format(self.stage, name) if or_nearest else name
        return dataclasses.replace(self, format=choose_format(self.stage, name))

    def blank_state(self) -> optax.OptState:
        """The first state, with None for each tree of arrays."""
        state = self.format.blank(self.stage.blank_state())
        return state if self.mask is None else optax.MaskedState(state)

    def arrays(self, state: optax.OptState) -> dict[str, optax.Params]:
        """The fields of the state that hold an array for each weight."""
        fields = self.format.fields
        if not all(hasattr(state, name) for name in fields):
            raise TypeError(
                f"This optimizer needs a state with the fields {fields}, but got a "
                f"{type(state).__name__}. Is it of another state_format? {CONVERT_HINT}"
            )
        return {name: getattr(state, name) for name in fields}

    def count(self, state: optax.OptState) -> Array | None:
        (count,) = jax.tree.leaves(self._without_arrays(state)) or [None]
        return count

    def advanced(self, state: optax.OptState, updates: optax.Updates) -> optax.OptState:
        """The state with the next step's count and scalars, and the arrays still as they are."""
        if not self.format.fields:
            return jax.tree.map(optax.safe_increment, state)
        counted = jax.tree.map(optax.safe_increment, self._without_arrays(state))
        found, expected = declared_kind(state), declared_kind(self.blank_state())
        if found not in (expected, None):
            raise TypeError(f"This optimizer keeps a {expected}, but got another's {found}.")
        old, t = self.format.scalars(state), next(iter(jax.tree.leaves(counted)), jnp.int32(1))
        scalars = self.format.next_scalars(old, self.stage, t, updates)
        return counted._replace(**self.arrays(state), **scalars)

    def _without_arrays(self, state: optax.OptState) -> optax.OptState:
        fields = [*self.arrays(state), *self.format.scalars(state)]
        return state._replace(**dict.fromkeys(fields)) if fields else state

    def applies_to(self, path: KeyPath) -> bool:
        return self.flags is None or self.flags.selects(path)

    def prepared(self, state: optax.OptState, params: optax.Params) -> Self:
        """Calls the user's schedules and mask, which may be plain Python, outside our jit."""
        stage = self.stage
        if scheduled(stage):
            count = self.count(state)
            if count is None:
                raise TypeError(f"The state has no count for a schedule to follow. {CONVERT_HINT}")
            stage = on_schedule(stage, count)
        flags = None if self.mask is None or params is None else flags_of(self.mask, params)
        return dataclasses.replace(self, stage=stage, mask=None, flags=flags)


Part: TypeAlias = Stored | Foreign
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

    def mapped(self, change: Callable[[Part], Part]) -> Self:
        return self.with_parts(map(change, self.flat))

    def split(self, state: optax.OptState) -> tuple[list[optax.OptState], optax.OptState]:
        """Each part's state, and the writer's. A count that was appended is left out."""
        length = len(self.parts) if isinstance(self.parts, tuple) else 1
        entries, writer_state = state if type(state) in (tuple, list) else [], None
        if len(entries) > length and isinstance(entries[-1], RoundingCount):
            state = entries = entries[:-1] if isinstance(self.parts, tuple) else entries[0]
        if self.writer.state_type:
            if not entries or not isinstance(entries[-1], self.writer.state_type):
                raise TypeError(f"The state lacks this chain's master bits. {CONVERT_HINT}")
            *state, writer_state = entries
        return _split(self.parts, state), writer_state

    def joined(self, states: list[optax.OptState], writer_state: optax.OptState) -> optax.OptState:
        state = self._nested(states)
        return state if writer_state is None else (*state, writer_state)

    def steady_count(self, states: list[optax.OptState]) -> Array | None:
        """A count that is known to advance on every step. One in an Optax part may not."""
        counts = (
            part.count(state)
            for part, state in zip(self.flat, states, strict=True)
            if isinstance(part, Stored) and not part.stage.follows_weights
        )
        return next((count for count in counts if count is not None), None)

    def as_inner(self) -> Self:
        """The pipeline inside a chain, to which it leaves the weights."""
        if self.offload:
            raise ValueError("offload belongs on the outermost chain. Move it there.")
        self.writer.check_can_be_inner()
        return dataclasses.replace(self, writer=Unfinished())
