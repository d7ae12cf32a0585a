"""Adam with the L2 norm of past gradients replaced by their L∞ or Lp norm."""

from typing import Annotated

import jax
import jax.numpy as jnp
import optax
from jax import Array

from adam_jax.hyperparameters import Allowed, Decay, Scalar
from adam_jax.slots import Mean, Norm
from adam_jax.stages.base import NO_STEPS, Context, Stage, Values


def _divisor(norm: Array) -> Array:
    # Near underflow an average stops fading, and the ratio of two would move a weight for ever.
    return jnp.where(norm < float(jnp.finfo(norm.dtype).tiny) * 2**24, jnp.inf, norm)


@jax.custom_jvp
def _over(x: Array, norm: Array) -> Array:
    """x / norm, or 0 where the norm has faded away."""
    return x / _divisor(norm)


@_over.defjvp
def _over_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # JAX's own rule squares the norm, which can underflow.
    ratio = _over(*primals)
    with jax.numpy_dtype_promotion("standard"):
        return ratio, (tangents[0] - ratio * tangents[1]) / _divisor(primals[1])


class InfinityNorm(Stage):
    """Adamax."""

    b1: Decay
    b2: Decay
    eps: Scalar

    slots = {"mu": Mean("b1"), "nu": Norm("b2", bounds="mu")}
    elementwise = True

    def blank_state(self) -> optax.OptState:
        return optax.ScaleByAdamState(NO_STEPS, None, None)  # As for Optax's Adamax.

    def update(self, g: Array, old: Values, at: Context) -> Array:
        u = jnp.maximum(self.b2.fade(old.nu), abs(g) + self.eps)
        new = at.keep(mu=self.b1.average(old.mu, g), nu=u)
        return _over(new.mu, new.nu)


class LpNorm(Stage):
    """Holds the norm v^(1/p), as v itself would overflow."""

    p: Annotated[Array, Allowed("[1, inf)")]
    b1: Decay
    b2: Decay
    eps: Scalar

    slots = {"mu": Mean("b1"), "nu": Norm("b2")}
    elementwise = True

    def update(self, g: Array, old: Values, at: Context) -> Array:
        weight = self.b2.at(self.p).correction ** (1 / self.p)
        unbias = self.b2.at(self.p * at.t).correction ** (-1 / self.p)
        norm = self.hypot(self.b2.fade(old.nu), weight * abs(g))
        new = at.keep(mu=self.b1.average(old.mu, g), nu=norm)
        return _over(new.mu, new.nu * unbias + self.eps)

    def hypot(self, a: Array, b: Array) -> Array:
        """(aᵖ + bᵖ)^(1/p), by logarithms, as two `**` for each element are slower on a CPU."""
        larger, smaller = jnp.maximum(a, b), jnp.minimum(a, b)
        ratio = jnp.maximum(_over(smaller, larger), 1e-18)  # Negligible, with a finite logarithm.
        return larger * jnp.exp(jnp.log(1 + jnp.exp(self.p * jnp.log(ratio))) * (1 / self.p))
