"""The count behind `round_stochastically`. The rounding itself follows every last stage."""

from typing import Any, NamedTuple, Self

from jax import Array

from adam_jax.stages.base import Stage, zero_count


class RoundingState(NamedTuple):
    rounding_step: Array


class FinalRounding(Stage):
    def blank_state(self) -> Any:
        return RoundingState(zero_count())

    def prepare(self, state: Any, params: Any) -> Self:
        if params is None:
            raise ValueError("Rounding needs the weights: call update(grads, state, params).")
        return self
