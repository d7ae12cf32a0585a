"""RMSProp: the gradient over its root mean square, or over its standard deviation."""

from typing import ClassVar

import jax.numpy as jnp
import optax
from jax import Array

from adam_jax.hyperparameters import Decay, Number, Scalar
from adam_jax.slots import Mean, MeanSquare, Slot
from adam_jax.stages.base import Context, Stage, Values, abs2


class RootMeanSquare(Stage):
    decay: Decay
    eps: Scalar
    initial_scale: Scalar
    eps_in_sqrt: bool

    slots: ClassVar[dict[str, Slot]] = {"nu": MeanSquare("decay")}
    elementwise = True

    def blank_state(self) -> optax.OptState:
        # Optax does not export the type that has a count.
        return optax.scale_by_rms(bias_correction=self.decay.corrected).init(None)

    def start(self, slot: str, weight: Array) -> Number:
        return self.initial_scale if slot == "nu" else 0.0

    def update(self, g: Array, old: Values, at: Context) -> Array:
        return g / self.divisor(at.keep(nu=self.decay.average(old.nu, abs2(g))).nu)

    def divisor(self, v: Array) -> Array:
        v *= 1 / self.decay.correction
        return self.decay.root(v, self.eps) if self.eps_in_sqrt else self.decay.root(v) + self.eps


class StandardDeviation(RootMeanSquare):
    # The variance is a small difference of the two.
    slots = {
        "mu": Mean("decay", precise=True),
        "nu": MeanSquare("decay", centre="mu", precise=True),
    }

    def blank_state(self) -> optax.OptState:
        return optax.scale_by_stddev(bias_correction=self.decay.corrected).init(None)

    def update(self, g: Array, old: Values, at: Context) -> Array:
        new = at.keep(mu=self.decay.average(old.mu, g), nu=self.decay.average(old.nu, abs2(g)))
        variance = new.nu - abs2(new.mu) * (1 / self.decay.correction)
        # Below the precision of nu it is rounding error, and may be negative.
        return g / self.divisor(jnp.maximum(variance, new.nu * float(jnp.finfo(g.dtype).eps)))
