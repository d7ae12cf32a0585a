"""The learning rate and weight decay: numbers that may follow a schedule."""

import dataclasses
from typing import Any, Self

import jax
import optax

from adam_jax.hyperparameters import Number, checked
from adam_jax.stages.base import Rule, Stage, scaled, static
from adam_jax.storage.formats import CONVERT_HINT


class _Scheduled(Stage):
    value: Number  # Or a schedule, until `prepare` calls it.

    def prepare(self, state: Any, params: Any) -> Self:
        if not callable(self.value):
            return self
        counts = jax.tree.leaves(state)
        if not counts:
            raise TypeError(f"The state has no count for a schedule to follow. {CONVERT_HINT}")
        return dataclasses.replace(self, value=self.value(counts[0]))


class LearningRate(_Scheduled):
    """Multiplies by −α."""

    @classmethod
    def of(cls, rate: optax.ScalarOrSchedule | None) -> Self:
        if rate is None:  # Optax then leaves both the size and the sign alone.
            return cls(-1.0)
        return cls(rate if callable(rate) else checked("learning_rate", rate, "(-inf, inf)"))

    def blank_state(self) -> Any:
        return optax.scale_by_learning_rate(self.value).init(None)

    def rule(self, step: jax.Array) -> Rule:
        factor = -self.value
        return Rule(lambda g, leaf: scaled(g, factor))


class WeightDecay(_Scheduled):
    """Adds λ·θ, where the mask is true."""

    mask: Any = None
    flat_mask: Any = static(default=None)  # What `prepare` makes of `mask`: hashable.

    @classmethod
    def of(cls, rate: optax.ScalarOrSchedule, mask: Any) -> Self:
        return cls(rate if callable(rate) else checked("weight_decay", rate), mask)

    def blank_state(self) -> Any:
        state = optax.add_decayed_weights(self.value).init(None)
        return state if self.mask is None else optax.MaskedState(state)

    def prepare(self, state: Any, params: Any) -> Self:
        if params is None:
            raise ValueError("Weight decay needs the weights: call update(grads, state, params).")
        stage = super().prepare(state, params)
        if self.mask is None:
            return stage
        # A model with bools for weights is a mask, although it can be called.
        is_function = callable(self.mask) and any(map(callable, jax.tree.leaves(self.mask)))
        flags, structure = jax.tree.flatten(self.mask(params) if is_function else self.mask)
        return dataclasses.replace(stage, mask=None, flat_mask=(structure, *map(bool, flags)))

    def selection(self, params: Any) -> Any:
        if self.flat_mask is None:
            return None
        structure, *flags = self.flat_mask
        mask = structure.unflatten(flags)
        try:
            return jax.tree.map(
                lambda flag, part: jax.tree.map(lambda _: bool(flag), part),
                mask,
                params,
                is_leaf=lambda flag: flag is None,
            )
        except ValueError as error:
            raise ValueError(f"mask must be a prefix of params. {error}") from None

    def rule(self, step: jax.Array) -> Rule:
        return Rule(lambda g, leaf: g + scaled(leaf.weight, self.value))
