"""RMSProp: the gradient over its root mean square, or over its standard deviation."""

from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from adam_jax.hyperparameters import Number
from adam_jax.stages.base import Decay, Leaf, Rule, Stage, static
from adam_jax.stages.moments import mean_square, over_root, squared
from adam_jax.storage.formats import Arrays


class RootMeanSquare(Stage):
    decay: Decay
    eps: Number
    initial_scale: Number
    eps_in_sqrt: bool = static()

    power = 2

    @property
    def moments(self) -> tuple[str, ...]:
        return ("nu",)

    def blank_state(self) -> Any:
        # Optax does not export the class that has a count.
        return optax.scale_by_rms(bias_correction=self.decay.corrected).init(None)

    def initial(self, moment: str) -> Number:
        return self.initial_scale if moment == "nu" else 0

    def rule(self, step: Array) -> Rule:
        unbias = 1 / self.decay.correction(step)
        eps, eps_root = (0.0, self.eps) if self.eps_in_sqrt else (self.eps, 0.0)
        divide = over_root(self.decay, step, eps, eps_root)
        return Rule(
            emit=lambda g, nu, leaf: divide(g, nu.real * unbias),
            accumulate=lambda g, nu: (mean_square(self.decay, nu, g),),
        )


class StandardDeviation(RootMeanSquare):
    @property
    def moments(self) -> tuple[str, ...]:
        return "mu", "nu"

    def blank_state(self) -> Any:
        return optax.scale_by_stddev(bias_correction=self.decay.corrected).init(None)

    def rule(self, step: Array) -> Rule:
        uncentered = super().rule(step)
        unbias = 1 / self.decay.correction(step)

        def accumulate(g: Array, mu: Array, nu: Array) -> Arrays:
            return self.decay.average(mu, g), *uncentered.accumulate(g, nu)

        def emit(g: Array, mu: Array, nu: Array, leaf: Leaf) -> Array:
            # A variance below the precision of nu is rounding error, and may be negative.
            variance = jnp.maximum(nu.real - squared(mu) * unbias, nu.real * leaf.resolution)
            return uncentered.emit(g, variance, leaf)

        return Rule(emit, accumulate)
