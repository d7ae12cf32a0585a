"""Bias correction: undoes the pull of the moments towards their starting value of zero."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from adam_jax.hyperparameters import Decay
from adam_jax.slots import Mean, MeanSquare
from adam_jax.stages.base import NO_STEPS, Context, Stage, Values


class Correction(Stage):
    """Multiplies by √c2 / c1, or by 1 / c1 with no `b2`."""

    b1: Decay
    b2: Decay | None

    elementwise = True

    def update(self, g: Array, old: Values, at: Context) -> Array:
        c2 = 1.0 if self.b2 is None else self.b2.correction
        return g * (jnp.sqrt(c2) / self.b1.correction)


def decays_of(stage: Stage | None) -> tuple[Decay | None, Decay | None]:
    """The b1 and b2 that bias a stage's output. A norm has no bias, and so gives no b2."""

    def decay(kind: type[Mean | MeanSquare]) -> Decay | None:
        slots = stage.slots.values() if stage else ()
        return next((getattr(stage, s.decay) for s in slots if isinstance(s, kind)), None)

    return decay(Mean), decay(MeanSquare)


def correction_for(stage: Stage) -> Correction:
    return Correction(*decays_of(stage))


class BiasCorrectionState(NamedTuple):
    step: Array  # A second `count` would make optax.tree.get(state, "count") ambiguous.


class BiasCorrection(Correction):
    """A correction that users place themselves, so it counts steps and checks its place."""

    b1: Decay | None  # type: ignore[assignment]
    inherits_b2: bool

    def blank_state(self) -> optax.OptState:
        return BiasCorrectionState(NO_STEPS)

    def update(self, g: Array, old: Values, at: Context) -> Array:
        if self.b1 is None or self.inherits_b2:
            raise ValueError(
                "bias_correction() can only take its betas from a stage of ours that is before it "
                "in the same adam_jax.chain. Anywhere else, pass b1 and b2."
            )
        return super().update(g, old, at)

    def between(self, earlier: Sequence[Stage | None], later: Sequence[Stage | None]) -> Self:
        for stage in reversed(earlier):
            if isinstance(stage, Correction):
                raise ValueError(
                    "Bias correction is applied twice. Our optimizers and scale_by_adam include "
                    "it, so use bias_correction only once, after a stage such as scale_by_moments."
                )
            if stage and decays_of(stage)[0]:
                return self._matched(stage)
        # An Optax part may hold the moments, out of our sight.
        if None not in earlier or any(decays_of(stage)[0] for stage in later):
            raise ValueError(
                "bias_correction is placed first, with no moments before it to correct. Move it "
                "after a stage such as scale_by_moments."
            )
        return self

    def _matched(self, stage: Stage) -> Self:
        b1, b2 = decays_of(stage)
        name = type(stage).__name__
        if self.b2 and not b2:
            raise ValueError(f"{name} keeps a norm, which needs no correction. Leave b2 out.")
        for field, given, used in ("b1", self.b1, b1), ("b2", self.b2, b2):
            left_out = given is None and (field == "b1" or self.inherits_b2)
            if used and not left_out and _differ(given, used):
                raise ValueError(
                    f"The betas differ: bias_correction has {field}={given and 1 - given.rate}, "
                    f"but {name} has {field}={1 - used.rate}. Call bias_correction() without them."
                )
        return type(self)(b1, b2, False)


def _differ(given: Decay | None, used: Decay) -> bool:
    if given is None:
        return True
    traced = any(isinstance(decay.rate, jax.core.Tracer) for decay in (given, used))
    return not traced and not np.allclose(given.rate, used.rate, rtol=0, atol=2**-25)
