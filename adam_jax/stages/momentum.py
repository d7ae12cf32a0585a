"""Heavy-ball and Nesterov momentum."""

from typing import Any

import optax
from jax import Array

from adam_jax.hyperparameters import Number
from adam_jax.stages.base import Leaf, Rule, Stage, nan_unless_finite, scaled, static
from adam_jax.storage.formats import Arrays


class NoMomentum(Stage):
    """Plain gradient descent, in which an infinite gradient gives NaN as it does elsewhere."""

    def rule(self, step: Array) -> Rule:
        return Rule(lambda g, leaf: g + nan_unless_finite(g))


class Momentum(Stage):
    """w = γ·w + g. Emits w, or with `nesterov` looks one step further."""

    momentum: Number
    nesterov: bool = static()

    @property
    def moments(self) -> tuple[str, ...]:
        return ("trace",)

    def blank_state(self) -> Any:
        return optax.TraceState(None)

    def rule(self, step: Array) -> Rule:
        def accumulate(g: Array, trace: Array) -> Arrays:
            return (scaled(trace, self.momentum) + g,)

        def emit(g: Array, trace: Array, leaf: Leaf) -> Array:
            return accumulate(g, trace)[0] if self.nesterov else trace

        return Rule(emit, accumulate)
