"""The types of a stage's hyperparameters, and their range checks."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from adam_jax.storage.dtypes import is_narrow

type Number = float | np.ndarray | Array
type Interval = Literal["[0, 1)", "[0, 1]", "[0, inf)", "[1, inf)", "(-inf, inf)"]

_INSIDE: dict[Interval, Callable[[np.ndarray], np.ndarray]] = {
    "[0, 1)": lambda x: (x >= 0) & (x < 1),
    "[0, 1]": lambda x: (x >= 0) & (x <= 1),
    "[0, inf)": lambda x: (x >= 0) & (x < np.inf),
    "[1, inf)": lambda x: (x >= 1) & (x < np.inf),
    "(-inf, inf)": np.isfinite,
}


class Allowed(NamedTuple):
    """Annotates a field with its range, and with whether a schedule may stand for it."""

    interval: Interval
    schedule: bool = False

    def check(self, name: str, value: Number) -> Number:
        """Returns `value`, as a Python float if it is a concrete scalar."""
        if isinstance(value, jax.core.Tracer):
            return value
        array = np.asarray(value)
        if not (jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.kind in "iu"):
            raise TypeError(f"{name} must be a real number in {self.interval}, but got {value!r}.")
        array = array.astype(np.float64)
        if not _INSIDE[self.interval](array).all():
            raise ValueError(f"{name} must be in {self.interval}, but got {name}={value}.")
        return array if array.ndim else float(array)


type Scalar = Annotated[Array, Allowed("[0, inf)")]


def _refuse_16_bits(name: str, value: Number) -> None:
    if hasattr(value, "dtype") and is_narrow(value.dtype):
        raise ValueError(
            f"{name} is a {value.dtype} value, which is too coarse: 0.999 would be 1. Pass a "
            "Python float, or give optax.inject_hyperparams hyperparam_dtype=jnp.float32."
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Decay:
    """The type of a stage's field that is the decay rate β of an average, in [0, 1).

    Attributes:
        rate: 1 − β. It is held in place of β, as float32 cannot tell 1 − 1e-8 from 1.
        correction: 1 − βᵗ at the current step t.
    """

    rate: Number
    correction: Number = 1.0
    underflow: Number = 0.0  # The most that an average at this rate can have lost so far.
    corrected: bool = jax.tree.static(default=True)

    @classmethod
    def of(cls, name: str, beta: Number, interval: Interval = "[0, 1)") -> Self:
        # A chain traces `inject_hyperparams` on 16-bit weights just to learn the state's dtypes,
        # so a traced value is refused only in `at`, where it would be used.
        if not isinstance(beta, jax.core.Tracer):
            _refuse_16_bits(name, beta)
        return cls(1 - Allowed(interval).check(name, beta))

    def corrected_if(self, corrected: bool) -> Self:
        """The same decay, whose `correction` stays 1 unless `corrected`."""
        return dataclasses.replace(self, corrected=bool(corrected))

    def at(self, t: Array) -> Self:
        """The same decay, with the `correction` of step `t` and in its dtype."""
        _refuse_16_bits("A decay rate", self.rate)
        rate = jnp.asarray(self.rate, t.dtype)
        # The first form is accurate for β near 1, and the second differentiable at β = 0.
        slow = rate < 0.5
        log_beta = jnp.log1p(-jnp.where(slow, rate, 0))
        correction = jnp.where(slow, -jnp.expm1(t * log_beta), 1 - (1 - rate) ** t)
        correction = correction if self.corrected else jnp.ones_like(t)
        underflow = correction / jnp.maximum(rate, 1e-9) * (4 * float(jnp.finfo(t.dtype).tiny))
        return type(self)(rate, correction, underflow, self.corrected)

    def fade(self, old: Array) -> Array:
        """β·old."""
        return old - self.rate * old

    def average(self, old: Array, new: Array) -> Array:
        """β·old + (1 − β)·new."""
        return self.fade(old) + self.rate * new

    def root(self, mean_square: Array, eps_root: Number = 0.0) -> Array:
        """√(mean_square + eps_root), which is never 0 and has a finite derivative."""
        return jnp.sqrt(mean_square + (eps_root + self.underflow))
