"""An exponential average of the weights."""

from typing import Annotated, NamedTuple

import optax
from jax import Array

from adam_jax.hyperparameters import Allowed, Decay, Number
from adam_jax.slots import Slot
from adam_jax.stages.base import NO_STEPS, Context, Stage, Values


class AverageState(NamedTuple):
    average_count: Array
    average: optax.Params


class WeightAverage(Stage):
    decay: Annotated[Decay, Allowed("[0, 1)", schedule=True)]
    bias_correction: bool

    # Rounding noise in 16 bits would be as large as the noise that the average is to remove.
    slots = {"average": Slot(precise=True)}
    _follows_weights = _reads_weights = True

    def blank_state(self) -> optax.OptState:
        return AverageState(NO_STEPS, None)

    def start(self, slot: str, weight: Array) -> Number:
        return weight

    def update(self, g: Array, old: Values, at: Context) -> Array:
        # The corrected average follows the same rule as the raw one, at a higher rate.
        decay = (
            Decay(self.decay.rate / self.decay.correction) if self.bias_correction else self.decay
        )
        at.keep(average=decay.average(old.average, at.weight + g))
        return g
