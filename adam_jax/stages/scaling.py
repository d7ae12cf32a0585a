"""Stages without slots: the learning rate, weight decay and LAMB's trust ratio."""

from typing import Annotated

import jax.numpy as jnp
import optax
from jax import Array

from adam_jax.hyperparameters import Allowed
from adam_jax.stages.base import Context, Stage, Values, abs2


class Identity(Stage):
    elementwise = True

    def blank_state(self) -> optax.OptState:
        return optax.EmptyState()

    def update(self, g: Array, old: Values, at: Context) -> Array:
        return g


class LearningRate(Stage):
    learning_rate: Annotated[Array, Allowed("(-inf, inf)", schedule=True)]
    flip_sign: bool = True

    elementwise = True

    def blank_state(self) -> optax.OptState:
        return optax.scale_by_learning_rate(self.learning_rate).init(None)

    def update(self, g: Array, old: Values, at: Context) -> Array:
        return g * (-self.learning_rate if self.flip_sign else self.learning_rate)


def learning_rate_stage(rate: optax.ScalarOrSchedule | None, flip_sign: bool = True) -> Stage:
    """With no rate, Optax leaves both the size and the sign alone."""
    return Identity() if rate is None else LearningRate(rate, flip_sign)


class WeightDecay(Stage):
    weight_decay: Annotated[Array, Allowed("[0, inf)", schedule=True)]

    elementwise = True
    _reads_weights = True

    def blank_state(self) -> optax.OptState:
        return optax.add_decayed_weights(self.weight_decay).init(None)

    def update(self, g: Array, old: Values, at: Context) -> Array:
        return g + self.weight_decay * at.weight


class TrustRatio(Stage):
    """Gives a leaf's update the norm of its weights, unless either is zero."""

    def blank_state(self) -> optax.OptState:
        return optax.EmptyState()

    def update(self, g: Array, old: Values, at: Context) -> Array:
        weight_square, update_square = abs2(at.weight).sum(), abs2(g).sum()
        either_zero = (weight_square == 0) | (update_square == 0)
        norms = [jnp.sqrt(jnp.where(either_zero, 1, x)) for x in (weight_square, update_square)]
        return g * (norms[0] / norms[1])
