"""What a transformation is made of: our stages, Optax's parts, and a writer that comes last."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Self, TypeAlias

import jax
import optax
from jax import Array
from jax.tree_util import KeyPath
from jax.typing import DTypeLike

from adam_jax.engine import layouts, trees
from adam_jax.engine.foreign import Foreign
from adam_jax.stages.base import Stage, on_schedule, scheduled
from adam_jax.storage.formats import CONVERT_HINT, Format, StateFormat, choose_format
from adam_jax.storage.writer import Writer

Mask: TypeAlias = optax.Params | Callable[[optax.Params], optax.Params] | None
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stored:
    """A stage, the format of its slots, and the leaves that it applies to."""

    stage: Stage
    format: Format = dataclasses.field(metadata=_STATIC)
    mask: Mask = None
    flags: tuple[tuple[KeyPath, bool], ...] | None = dataclasses.field(
        default=None, metadata=_STATIC
    )

    @classmethod
    def of(
        cls,
        stage: Stage,
        state_format: StateFormat = "auto",
        mean_dtype: DTypeLike | None = None,
        mask: Mask = None,
    ) -> Self:
        return cls(stage, choose_format(stage, state_format, mean_dtype), mask)

    def counts(self, state: optax.OptState) -> optax.OptState:
        """The state without its arrays, which leaves a count or nothing."""
        fields = self.format.fields
        if not all(hasattr(state, name) for name in fields):
            raise TypeError(
                f"This optimizer needs a state with the fields {fields}, but got a "
                f"{type(state).__name__}. Is it of another state_format? {CONVERT_HINT}"
            )
        return with_fields(state, dict.fromkeys([*fields, *self.format.scalars(state)]))

    def prepared(self, state: optax.OptState, params: optax.Params) -> Self:
        """Calls the user's schedules and mask, which may be plain Python, outside our jit."""
        stage = self.stage
        if scheduled(stage):
            count = count_in(self.counts(state))
            if count is None:
                raise TypeError(f"The state has no count for a schedule to follow. {CONVERT_HINT}")
            stage = on_schedule(stage, count)
        masks = self.mask is not None and params is not None
        return type(self)(
            stage, self.format, None, trees.flags_of(self.mask, params) if masks else None
        )


def count_in(counts: optax.OptState, default: Array | None = None) -> Array:
    (count,) = jax.tree.leaves(counts) or [default]
    return count


def with_fields(state: optax.OptState, fields: dict[str, optax.Params]) -> optax.OptState:
    return state._replace(**fields) if fields else state


Part: TypeAlias = Stored | Foreign
Parts: TypeAlias = Part | tuple["Parts", ...]  # Nested as their states are.


def flat(parts: Parts) -> list[Part]:
    return [p for inner in parts for p in flat(inner)] if isinstance(parts, tuple) else [parts]


def rebuilt(parts: Parts, new: Iterator[Part]) -> Parts:
    return tuple(rebuilt(inner, new) for inner in parts) if isinstance(parts, tuple) else next(new)


def _has_state(parts: Parts) -> bool:
    return not isinstance(parts, Stored) or layouts.has_state(parts.stage)


def _split(parts: Parts, state: optax.OptState) -> list[optax.OptState]:
    if not isinstance(parts, tuple):
        return [state]
    count = sum(map(_has_state, parts))
    # Stages that share one state, as in scale_by_adam, have no tuple around it.
    entries = [state] if count == 1 < len(parts) else state
    if hasattr(entries, "_fields") or not isinstance(entries, Sequence) or len(entries) != count:
        raise TypeError(
            f"This is not a state of this optimizer: expected {count} part(s), as `init` returns, "
            f"but got {jax.tree.structure(state)}. Is it a checkpoint of another? {CONVERT_HINT}"
        )
    remaining = iter(entries)
    return [s for p in parts for s in (_split(p, next(remaining)) if _has_state(p) else [None])]


def _joined(parts: Parts, states: Iterator[optax.OptState]) -> optax.OptState:
    if not isinstance(parts, tuple):
        return next(states)
    entries = [
        entry
        for inner in parts
        if (entry := _joined(inner, states)) is not None or _has_state(inner)
    ]
    return entries[0] if len(entries) == 1 < len(parts) else tuple(entries)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pipeline:
    parts: Parts
    writer: Writer = dataclasses.field(metadata=_STATIC)
    offload: bool = dataclasses.field(default=False, metadata=_STATIC)

    def split(self, state: optax.OptState) -> tuple[list[optax.OptState], list[optax.OptState]]:
        """Each part's state, or None where it has none, and the writer's states after those."""
        own: list[optax.OptState] = []
        while type(state) in (tuple, list) and len(state) > self._length:
            if not isinstance(state[-1], (*self.writer.state_types, layouts.RoundingCount)):
                break
            state, own = state[:-1], [state[-1], *own]
        return _split(self.parts, state), own

    def joined(self, states: list[optax.OptState], own: list[optax.OptState]) -> optax.OptState:
        state = _joined(self.parts, iter(states))
        return (*state, *own) if own else state

    @property
    def _length(self) -> int:
        return sum(map(_has_state, self.parts)) if isinstance(self.parts, tuple) else 0
