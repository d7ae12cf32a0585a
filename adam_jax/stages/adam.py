"""Adam's two moments, and the variants that change one line of them.

Each emits its step without bias correction, which `Correction` then applies.
"""

import jax.numpy as jnp
import optax
from jax import Array

from adam_jax.hyperparameters import Decay, Scalar
from adam_jax.slots import Mean, MeanSquare
from adam_jax.stages.base import NO_STEPS, Context, Stage, Values, abs2


class Moments(Stage):
    """Adam."""

    b1: Decay
    b2: Decay
    eps: Scalar
    eps_root: Scalar
    nesterov: bool = False
    eps_hat: bool = False

    slots = {"mu": Mean("b1"), "nu": MeanSquare("b2", bounds="mu")}
    elementwise = True

    def blank_state(self) -> optax.OptState:
        return optax.ScaleByAdamState(NO_STEPS, None, None)

    def update(self, g: Array, old: Values, at: Context) -> Array:
        new = at.keep(**self.averages(g, old))
        return self.direction(new.mu, g, at.t) / self.divisor(new.nu)

    def averages(self, g: Array, old: Values) -> dict[str, Array]:
        return {"mu": self.b1.average(old.mu, g), "nu": self.b2.average(old.nu, abs2(g))}

    def direction(self, m: Array, g: Array, t: Array) -> Array:
        """m, or with `nesterov` what it would be after one more step with this gradient."""
        if not self.nesterov:
            return m
        return self.b1.average(m * (self.b1.correction / self.b1.at(t + 1).correction), g)

    def divisor(self, v: Array) -> Array:
        """√v + ε, with ε shrunk to match a v that is not yet corrected."""
        c2 = 1.0 if self.eps_hat else self.b2.correction
        return self.b2.root(v, self.eps_root * c2) + self.eps * jnp.sqrt(c2)


class MaxMoments(Moments):
    """AMSGrad: divides by the largest corrected v so far, or the largest raw v."""

    raw_max: bool = False

    slots = {"mu": Mean("b1"), "nu": MeanSquare("b2"), "nu_max": MeanSquare("b2")}

    def blank_state(self) -> optax.OptState:
        return optax.ScaleByAmsgradState(NO_STEPS, None, None, None)

    def update(self, g: Array, old: Values, at: Context) -> Array:
        c2 = 1.0 if self.raw_max else self.b2.correction
        v = at.keep(**self.averages(g, old)).nu
        new = at.keep(nu_max=jnp.maximum(old.nu_max, v * (1 / c2)))
        return new.mu / self.divisor(new.nu_max * c2)


class Belief(Moments):
    """AdaBelief: v averages how far the gradient is from its mean, so it does not bound m."""

    slots = {"mu": Mean("b1"), "nu": MeanSquare("b2")}

    def blank_state(self) -> optax.OptState:
        return optax.ScaleByBeliefState(NO_STEPS, None, None)

    def averages(self, g: Array, old: Values) -> dict[str, Array]:
        m = self.b1.average(old.mu, g)
        return {"mu": m, "nu": self.b2.average(old.nu, abs2(g - m)) + self.eps_root}

    def divisor(self, v: Array) -> Array:
        return self.b2.root(v) + self.eps * jnp.sqrt(self.b2.correction)


class Rectified(Moments):
    """RAdam: shortens Adam's step while v rests on few samples, and at first leaves v out."""

    threshold: float = 5.0

    def update(self, g: Array, old: Values, at: Context) -> Array:
        new = at.keep(**self.averages(g, old))
        ready, r = self.rectifier(at.t)
        # An infinite gradient makes v NaN, which must show even while v is left out.
        warm_up = jnp.where(jnp.isnan(new.nu), new.nu, jnp.sqrt(self.b2.correction))
        divisor = jnp.where(ready, self.divisor(new.nu) * (1 / r), warm_up)
        return self.direction(new.mu, g, at.t) / divisor

    def rectifier(self, t: Array) -> tuple[Array, Array]:
        """Whether ρ has reached the threshold, and if so r."""
        c2 = self.b2.correction
        rho_inf = 2 / self.b2.rate - 1
        rho = rho_inf - 2 * t * (1 - c2) / c2
        # Early on those two terms cancel, and float32 keeps too little of ρ to compare it. It then
        # falls short of t by t·L(tλ/2) − L(λ/2), where λ = −ln b2 and L(x) = coth x − 1/x.
        early = t * self.b2.rate < 0.25
        half_lambda = -jnp.log1p(-jnp.where(early, self.b2.rate, 0)) / 2
        shortfall = t * _langevin(t * half_lambda) - _langevin(half_lambda)
        ready = jnp.where(early, t - self.threshold >= shortfall, rho >= self.threshold)
        rho = jnp.where(early, t - shortfall, rho)
        variance_ratio = (rho - 4) * (rho - 2) * rho_inf / ((rho_inf - 4) * (rho_inf - 2) * rho)
        return ready, jnp.sqrt(jnp.where(ready, variance_ratio, 1))


def _langevin(x: Array) -> Array:
    """coth x − 1/x, by its series, for x below 0.15."""
    return x * jnp.polyval(
        jnp.array([2 / 93555, -1 / 4725, 2 / 945, -1 / 45, 1 / 3], x.dtype), x * x
    )
