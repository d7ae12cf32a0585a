"""One of our stages as a part of a pipeline: with its format, its mask and its state."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import KeyPath
from jax.typing import DTypeLike

from adam_jax.features.masks import Flags, Mask, flags_of
from adam_jax.slots import Pooled
from adam_jax.stages.base import Stage, on_schedule, scheduled
from adam_jax.storage.dtypes import Arrays
from adam_jax.storage.formats import CONVERT_HINT, Format, StateFormat, choose_format, declared_kind
from adam_jax.trees import Lineup, with_fields


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StagePart:
    """A stage, the format of its slots, and the leaves that it applies to."""

    stage: Stage
    format: Format = jax.tree.static()
    correction: Stage | None = None  # It follows the stage and shares its count, as in Optax.
    mask: Mask = None
    flags: Flags | None = jax.tree.static(default=None)  # The mask's result.
    # Whether the pipeline's input is known to be a gradient, and not some optimizer's output.
    sees_gradient: bool = jax.tree.static(default=False)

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

    @property
    def has_default_format(self) -> bool:
        return self.format == choose_format(self.stage, "auto")

    def follows(self, weight: np.dtype) -> bool:
        """Whether some array of the state takes the dtype of such a weight."""
        return any(self.format.dtype(field, weight) == weight for field in self.format.fields)

    def in_format(self, name: StateFormat) -> Self:
        """The part in the chain's format, unless it has one of its own."""
        if not self.has_default_format:
            return self
        return dataclasses.replace(self, format=choose_format(self.stage, name))

    def blank_state(self) -> optax.OptState:
        """The first state, with None for each tree of arrays."""
        state = self.format.blank(self.stage)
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

    def is_pooled(self, field: str) -> bool:
        return isinstance(self.stage.slots.get(field), Pooled)

    def by_leaf(self, state: optax.OptState, lineup: Lineup) -> list[Arrays]:
        """The arrays that the state holds for each place."""
        leaves: list[Arrays] = [{} for _ in lineup.paths]
        for field, tree in self.arrays(state).items():
            pooled = self.is_pooled(field)
            column = lineup.where_present(tree) if pooled else lineup.column(tree, "the state")
            for arrays, array in zip(leaves, column, strict=True):
                if array is not None or not pooled:
                    arrays[field] = array
        return leaves

    def with_leaves(
        self, state: optax.OptState, leaves: list[Arrays], lineup: Lineup
    ) -> optax.OptState:
        """The inverse of `by_leaf`."""

        def filled(field: str, old: optax.Params) -> optax.Params:
            structure = jax.tree.structure(old) if self.is_pooled(field) else lineup.structure
            return jax.tree.unflatten(structure, [x[field] for x in leaves if field in x])

        return with_fields(state, {f: filled(f, old) for f, old in self.arrays(state).items()})

    def count(self, state: optax.OptState) -> Array | None:
        """Besides its slots and its format's scalars, a state holds a count or nothing."""
        return next(iter(jax.tree.leaves(self._without_arrays(state))), None)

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
        return with_fields(state, dict.fromkeys([*self.arrays(state), *self.format.scalars(state)]))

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
