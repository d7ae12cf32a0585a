"""Adam with the L2 norm of past gradients replaced by their L∞ or Lp norm."""

import jax
import jax.numpy as jnp
from jax import Array

from adam_jax.hyperparameters import Number
from adam_jax.stages.base import Leaf, Rule, scaled
from adam_jax.stages.moments import TwoMoments
from adam_jax.storage.formats import Arrays


def _divisor(norm: Array, like: Array) -> Array:
    return jnp.where(norm == 0, 1, norm).astype(like.dtype)


@jax.custom_jvp
def _over(x: Array, norm: Array) -> Array:
    """x / norm, where a zero norm means that x is zero too."""
    return x / _divisor(norm, x)


@_over.defjvp
def _over_jvp(primals: Arrays, tangents: Arrays) -> tuple[Array, Array]:
    # JAX's own rule squares the norm, which can underflow.
    ratio = _over(*primals)
    return ratio, (tangents[0] - scaled(ratio, tangents[1])) / _divisor(primals[1], ratio)


class InfinityNorm(TwoMoments):
    """Adamax: u = max(β2·u, |g| + ε). Emits m / u."""

    power = 1

    def rule(self, step: Array) -> Rule:
        def accumulate(g: Array, mu: Array, norm: Array) -> Arrays:
            return self.b1.average(mu, g), jnp.maximum(self.b2.fade(norm.real), abs(g) + self.eps)

        return Rule(lambda g, mu, norm, leaf: _over(mu, norm.real), accumulate)


class LpNorm(TwoMoments):
    """Holds the norm v^(1/p), as v itself would overflow. Emits m / (corrected norm + ε)."""

    p: Number

    power = 1

    def rule(self, step: Array) -> Rule:
        root = 1 / self.p
        weight = self.b2.correction(self.p) ** root
        unbias = self.b2.correction(self.p * step) ** -root

        def accumulate(g: Array, mu: Array, norm: Array) -> Arrays:
            terms = self.b2.fade(norm.real), abs(g) * weight
            larger, smaller = jnp.maximum(*terms), jnp.minimum(*terms)
            # larger·(1 + ratioᵖ)^(1/p), by logarithms: XLA's `**` is much slower on a CPU.
            negligible = smaller <= larger * 1e-18
            log_ratio = jnp.log(jnp.where(negligible, 1, _over(smaller, larger)))
            powered = jnp.where(negligible, 0, jnp.exp(self.p * log_ratio))
            growth = jnp.exp(root * jnp.log1p(powered))
            return self.b1.average(mu, g), larger * growth

        def emit(g: Array, mu: Array, norm: Array, leaf: Leaf) -> Array:
            return _over(mu, norm.real * unbias + self.eps)

        return Rule(emit, accumulate)
