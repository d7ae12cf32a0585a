"""Stages with one moment or none: gradient descent, momentum and Lion."""

from typing import Annotated

import jax.numpy as jnp
import optax
from jax import Array

from adam_jax.hyperparameters import Allowed, Decay
from adam_jax.slots import Slot
from adam_jax.stages.base import NO_STEPS, Context, Stage, Values


class NoMomentum(Stage):
    elementwise = True

    def blank_state(self) -> optax.OptState:
        return optax.EmptyState()

    def update(self, g: Array, old: Values, at: Context) -> Array:
        return g + 0 * g  # An infinite gradient gives NaN, as it does in a stage with slots.


class Momentum(Stage):
    """Heavy-ball momentum, which with `nesterov` looks one step further."""

    momentum: Annotated[Decay, Allowed("[0, 1]")]
    nesterov: bool

    slots = {"trace": Slot()}
    elementwise = True

    def blank_state(self) -> optax.OptState:
        return optax.TraceState(None)

    def update(self, g: Array, old: Values, at: Context) -> Array:
        new = at.keep(trace=self.momentum.fade(old.trace) + g)
        return self.momentum.fade(new.trace) + g if self.nesterov else new.trace


class Lion(Stage):
    b1: Decay
    b2: Decay

    slots = {"mu": Slot()}
    elementwise = True

    def blank_state(self) -> optax.OptState:
        return optax.ScaleByLionState(NO_STEPS, None)

    def update(self, g: Array, old: Values, at: Context) -> Array:
        at.keep(mu=self.b2.average(old.mu, g))
        return jnp.sign(self.b1.average(old.mu, g))
