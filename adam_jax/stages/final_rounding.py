"""The stage behind `round_stochastically`. It changes nothing, as its writer does the rounding."""

from typing import NamedTuple

import optax
from jax import Array

from adam_jax.stages.base import NO_STEPS, Context, Stage, Values


class RoundingState(NamedTuple):
    rounding_step: Array


class FinalRounding(Stage):
    elementwise = True
    _reads_weights = True

    def blank_state(self) -> optax.OptState:
        return RoundingState(NO_STEPS)

    def update(self, g: Array, old: Values, at: Context) -> Array:
        return g.astype(at.weight.dtype)  # Asks for the weights, whatever their dtype.
