"""What a stage is, and the exponential average that stages are made of."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self, dataclass_transform

import jax
import jax.numpy as jnp
import optax
from jax import Array

from adam_jax.hyperparameters import Number, checked_decay
from adam_jax.storage.formats import Arrays, Format, Separate


def static(*, default: Any = dataclasses.MISSING, kw_only: bool = False) -> Any:
    """Marks a field that selects code. The others are numbers, and may be traced."""
    return dataclasses.field(default=default, kw_only=kw_only, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
class Record:
    """Subclasses are frozen dataclasses and pytrees."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))


def scaled(x: Array, factor: Number) -> Array:
    """`x * factor` for a real factor, with no implicit promotion when `x` is complex."""
    return x * jnp.asarray(factor).astype(x.dtype)


def nan_unless_finite(x: Array) -> Array:
    """Zero, for adding: it keeps an infinite gradient in sight."""
    return scaled(x, 0)


def zero_count() -> Array:
    return jnp.zeros([], jnp.int32)


class Decay(Record):
    """A decay rate β, held as 1 − β: float32 cannot tell β = 1 − 1e-8 from 1."""

    rate: Number
    corrected: bool = static(default=True)

    @classmethod
    def of(cls, name: str, beta: Number, corrected: bool = True) -> Self:
        return cls(1 - checked_decay(name, beta), corrected=bool(corrected))

    def correction(self, step: Number) -> Number:
        """1 − β**step, accurate for β near 1 and differentiable at β = 0."""
        if not self.corrected:
            return 1.0
        slow = self.rate < 0.5
        log_beta = jnp.log1p(-jnp.where(slow, self.rate, 0))
        return jnp.where(slow, -jnp.expm1(step * log_beta), 1 - (1 - self.rate) ** step)

    def fade(self, old: Array, keep_inf: bool = False) -> Array:
        lost = jnp.minimum(old, jnp.finfo(old.dtype).max) if keep_inf else old
        return old - scaled(lost, self.rate)

    def average(self, old: Array, new: Array, keep_inf: bool = False) -> Array:
        return self.fade(old, keep_inf) + scaled(new, self.rate)


class Leaf(NamedTuple):
    """What a rule may know about the leaf, besides its gradient and moments."""

    weight: Any  # None if `update` got no params.
    resolution: float  # The relative precision of the stored moments.


class Rule(NamedTuple):
    """What a stage does to one leaf, in float32 or wider."""

    emit: Callable[..., Array]  # (g, *new moments, leaf) -> the next stage's g
    accumulate: Callable[..., Arrays] = lambda g: ()  # (g, *old moments) -> new moments

    def with_mu_in_units(self, old: Array, new: Array) -> "Rule":
        """The same rule, for a first moment that was held in one unit and will be in another."""
        per_new = 1 / new

        def accumulate(g: Array, mu: Array, *rest: Array) -> Arrays:
            mu, *others = self.accumulate(g, scaled(mu, old), *rest)
            return scaled(mu, per_new), *others

        return Rule(lambda g, mu, *rest: self.emit(g, scaled(mu, new), *rest), accumulate)


class Stage(Record):
    """Hyperparameters, a description of the state, and the rule. This one does nothing."""

    format: Format = static(default=Separate(), kw_only=True)

    # The highest power of the gradient in the moments. Gradients are limited so that it
    # cannot overflow, unless this is None.
    power: ClassVar[int | None] = None

    def rule(self, step: Array) -> Rule:
        """Works out, once, what all leaves share at this step, which counts from 1."""
        return Rule(lambda g, leaf: g)

    @property
    def moments(self) -> tuple[str, ...]:
        """The state's fields that hold an array for each leaf. Any other counts steps."""
        return ()

    @property
    def fields(self) -> tuple[str, ...]:
        return self.format.fields(self.moments)

    @property
    def has_state(self) -> bool:
        """If not, the stage shares the count of the one before it."""
        return True

    def blank_state(self) -> Any:
        """The initial state, with None for its moments."""
        return optax.EmptyState()

    def typical_mu(self, step: Array) -> Number:
        """A size that |mu|/√nu is mostly below, and is never seven times as large as."""
        return 1.0

    def initial(self, moment: str) -> Number:
        return 0

    def prepare(self, state: Any, params: Any) -> Self:
        """Calls the user's own functions, outside the library's jit."""
        return self

    def selection(self, params: Any) -> Any:
        """A tree of bools that says which leaves the stage applies to, or None for all."""
        return None
