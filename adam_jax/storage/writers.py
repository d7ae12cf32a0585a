"""A writer turns the last stage's output into the update that `apply_updates` adds to a weight."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from adam_jax.storage.dtypes import Arrays, cast, is_inexact, is_narrow, widen, widened
from adam_jax.storage.noise import Draws, fingerprint
from adam_jax.storage.rounding import round_to, round_update
from adam_jax.trees import FROZEN, Lineup

# The dtype of an update, from the gradient's and the weight's.
type DtypeRule = Callable[[np.dtype, np.dtype], np.dtype]


def shared_or_wide(gradient: np.dtype, weight: np.dtype) -> np.dtype:
    inexact = set(filter(is_inexact, (gradient, weight)))
    return inexact.pop() if len(inexact) == 1 else widened(*inexact)


def like_gradient(gradient: np.dtype, weight: np.dtype) -> np.dtype:
    """Optax's plain SGD gives this, and its conditional wrappers rely on that."""
    narrower = is_narrow(gradient) and not is_narrow(weight)
    return gradient if narrower else shared_or_wide(gradient, weight)


def narrowest(gradient: np.dtype, weight: np.dtype) -> np.dtype:
    """For a stage that ends an `optax.chain`, whose input has been widened on the way."""
    return weight if is_narrow(weight) else like_gradient(gradient, weight)


@dataclasses.dataclass(frozen=True)
class Writer:
    """Casts the update, and does nothing else."""

    dtype_rule: DtypeRule = shared_or_wide

    final: ClassVar[bool] = True  # Its updates are for the weights, and not for another stage.
    rounds: ClassVar[bool] = False

    def dtype(self, gradient: np.dtype, weight: np.dtype) -> np.dtype:
        return self.dtype_rule(gradient, weight)

    def is_lossy(self, dtype: np.dtype, weight: Array | None) -> bool:
        return self.rounds and weight is not None and (is_narrow(weight.dtype) or is_narrow(dtype))

    def write(
        self,
        update: Array,
        dtype: np.dtype,
        weight: Array | None,
        state: Arrays,
        draws: Draws | None,
        signal: Array,
    ) -> tuple[Array, Arrays]:
        """The update and the writer's new state. `signal` is an array that follows the gradient."""
        return cast(update, dtype), state

    def no_update(self, like: Array) -> optax.Updates:
        """The update for a None gradient."""
        return jnp.zeros_like(like)

    def check_can_be_inner(self) -> None:
        """Raises if a chain around the transformation could not do this writer's work."""

    # The rest is for a writer that has a state, which is a NamedTuple of trees like the params.

    @property
    def state_type(self) -> type | None:
        return None

    def init(self, params: optax.Params, offload: bool) -> optax.OptState:
        return None

    def columns(self, state: optax.OptState, lineup: Lineup) -> dict[str, list[Array]]:
        return {}

    def read(self, weight: Array, state: Arrays) -> Array:
        """The weight, as exactly as it is known."""
        return weight

    def read_tree(self, params: optax.Params, state: optax.OptState) -> optax.Params:
        return widen(params)


class PassOn(Writer):
    """Emits float32 or wider, for the next stage of an `optax.chain`."""

    final = False

    def dtype(self, gradient: np.dtype, weight: np.dtype) -> np.dtype:
        return widened(gradient, weight)

    def no_update(self, like: Array) -> optax.Updates:
        return FROZEN


@dataclasses.dataclass(frozen=True)
class Unfinished(PassOn):
    """For stages in the middle of a chain. They read the weights as its writer does."""

    writer: Writer = PassOn()

    def write(self, update: Array, dtype: np.dtype, *_: object) -> tuple[Array, Arrays]:
        return cast(update, dtype), {}

    def no_update(self, like: Array) -> optax.Updates:
        return None

    def columns(self, state: optax.OptState, lineup: Lineup) -> dict[str, list[Array]]:
        return self.writer.columns(state, lineup)

    def read(self, weight: Array, state: Arrays) -> Array:
        return self.writer.read(weight, state)


class Stochastic(Writer):
    """Rounds a 16-bit result up or down at random, so that small steps are kept on average."""

    rounds = True

    def write(
        self,
        update: Array,
        dtype: np.dtype,
        weight: Array | None,
        state: Arrays,
        draws: Draws | None,
        signal: Array,
    ) -> tuple[Array, Arrays]:
        if draws is None or weight is None or not self.is_lossy(dtype, weight):
            return cast(update, dtype), state
        noise = draws.independent(fingerprint(weight, signal))
        if is_narrow(weight.dtype):
            return round_update(update, weight, dtype, noise), state
        return round_to(update, dtype, noise), state


class RoundingOnly(Stochastic):
    """The writer of `round_stochastically`, which has no use anywhere but after float32 stages."""

    def dtype(self, gradient: np.dtype, weight: np.dtype) -> np.dtype:
        if is_narrow(weight) and is_narrow(gradient):
            raise ValueError(
                f"round_stochastically() got {gradient} updates, which have been rounded already. "
                "Remove it, and replace optax.chain with adam_jax.chain, which rounds once, last."
            )
        return weight if is_narrow(weight) else shared_or_wide(gradient, weight)

    def check_can_be_inner(self) -> None:
        raise ValueError(
            "adam_jax.chain rounds by itself, so remove round_stochastically() from it. To keep a "
            "checkpoint, call adam_jax.convert_state(restored, like=optimizer.init(params))."
        )


def rounding_if(round_updates: bool, dtype_rule: DtypeRule = shared_or_wide) -> Writer:
    return (Stochastic if round_updates else Writer)(dtype_rule)
