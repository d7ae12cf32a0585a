"""Bias correction: undoes the pull of the moments towards their starting value of zero."""

from typing import Any, NamedTuple

from jax import Array

from adam_jax.stages.base import Decay, Rule, Stage, scaled, static, zero_count


class BiasCorrectionState(NamedTuple):
    step: Array  # A second `count` would make optax.tree.get(state, "count") ambiguous.


class Correction(Stage):
    """Multiplies by √c2 / c1, or by 1 / c1 with no `b2`."""

    b1: Decay
    b2: Decay | None
    own_count: bool = static(default=False)

    @property
    def has_state(self) -> bool:
        return self.own_count

    def blank_state(self) -> Any:
        return BiasCorrectionState(zero_count())

    def rule(self, step: Array) -> Rule:
        c2 = 1.0 if self.b2 is None else self.b2.correction(step)
        factor = c2**0.5 / self.b1.correction(step)
        return Rule(lambda g, leaf: scaled(g, factor))
