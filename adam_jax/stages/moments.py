"""Adam's two moments, and the AMSGrad variant."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from adam_jax.hyperparameters import Number
from adam_jax.stages.base import Decay, Leaf, Rule, Stage, scaled, static, zero_count
from adam_jax.storage.formats import Arrays


def squared(x: Array) -> Array:
    return x.real * x.real + x.imag * x.imag if jnp.iscomplexobj(x) else x * x


def mean_square(decay: Decay, nu: Array, g: Array) -> Array:
    # A checkpoint of Optax's may hold an overflowed nu, which must stay inf and not turn NaN.
    return decay.average(nu.real, squared(g), keep_inf=True)


def over_root(b2: Decay, step: Array, eps: Number, eps_root: Number) -> Callable[..., Array]:
    """The function (x, nu) ↦ x / (√(nu + eps_root) + eps)."""
    # Adding the most that nu can have lost to underflow keeps the step bounded when eps is
    # 0, and gives the root a finite derivative at 0.
    eps_root += b2.correction(step) / b2.rate * (4 * float(jnp.finfo(step.dtype).tiny))
    return lambda x, nu: x / (jnp.sqrt(nu.real + eps_root) + eps).astype(x.dtype)


class TwoMoments(Stage):
    """Adam's state: a count, the mean gradient, and a measure of its size."""

    b1: Decay
    b2: Decay
    eps: Number

    @property
    def moments(self) -> tuple[str, ...]:
        return "mu", "nu"

    def blank_state(self) -> Any:
        return optax.ScaleByAdamState(zero_count(), None, None)


class Moments(TwoMoments):
    """Emits m / (√v + ε·√c2), which `Correction` turns into Algorithm 1's step."""

    eps_root: Number
    eps_hat: bool = static(default=False)
    nesterov: bool = static(default=False)

    power = 2

    def typical_mu(self, step: Array) -> Number:
        # Three deviations of m/√v under pure noise, unless a steady gradient or a lone one
        # would then be out of range.
        noise = 3 * jnp.sqrt(self.b1.rate / (2 - self.b1.rate))
        lone = self.b1.rate / jnp.sqrt(self.b2.rate) / 7
        c2 = Decay(self.b2.rate).correction(step)
        return jnp.max(jnp.maximum(jnp.maximum(noise, 1 / 7) / jnp.sqrt(c2), lone))

    def rule(self, step: Array) -> Rule:
        c2 = 1.0 if self.eps_hat else self.b2.correction(step)
        divide = over_root(self.b2, step, self.eps * c2**0.5, self.eps_root * c2)
        ahead = self.b1.correction(step) / self.b1.correction(step + 1) if self.nesterov else None

        def accumulate(g: Array, mu: Array, nu: Array) -> Arrays:
            return self.b1.average(mu, g), mean_square(self.b2, nu, g)

        def emit(g: Array, mu: Array, nu: Array, leaf: Leaf) -> Array:
            return divide(self.b1.average(scaled(mu, ahead), g) if self.nesterov else mu, nu)

        return Rule(emit, accumulate)


class MaxMoments(Moments):
    """AMSGrad: divides by the largest corrected v so far, or the largest raw v."""

    raw_max: bool = static(default=False)

    @property
    def moments(self) -> tuple[str, ...]:
        return "mu", "nu", "nu_max"

    def blank_state(self) -> Any:
        return optax.ScaleByAmsgradState(zero_count(), None, None, None)

    def rule(self, step: Array) -> Rule:
        adam = super().rule(step)
        c2 = 1.0 if self.raw_max else self.b2.correction(step)

        def accumulate(g: Array, mu: Array, nu: Array, nu_max: Array) -> Arrays:
            mu, nu = adam.accumulate(g, mu, nu)
            return mu, nu, jnp.maximum(nu_max.real, nu * (1 / c2))

        def emit(g: Array, mu: Array, nu: Array, nu_max: Array, leaf: Leaf) -> Array:
            return adam.emit(g, mu, nu_max.real * c2, leaf)

        return Rule(emit, accumulate)
