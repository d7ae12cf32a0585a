"""Checks users' arguments, and gives the stages that they describe."""

from typing import Any

from adam_jax.hyperparameters import Number, checked, checked_decay
from adam_jax.stages.base import Decay, Stage
from adam_jax.stages.correction import Correction
from adam_jax.stages.moments import Moments, TwoMoments
from adam_jax.stages.momentum import Momentum
from adam_jax.stages.norms import InfinityNorm, LpNorm
from adam_jax.storage.formats import StateFormat, choose_format


def moments(
    b1: Number,
    b2: Number,
    eps: Number,
    eps_root: Number,
    mu_dtype: Any = None,
    state_format: StateFormat = "auto",
    *,
    correct: tuple[bool, bool] = (True, True),
    kind: type[Moments] = Moments,
    **flags: Any,
) -> Moments:
    return kind(
        Decay.of("b1", b1, correct[0]),
        Decay.of("b2", b2, correct[1]),
        checked("eps", eps),
        checked("eps_root", eps_root),
        format=choose_format(state_format, mu_dtype),
        **flags,
    )


def infinity_norm(b1: Number, b2: Number, eps: Number, state_format: StateFormat) -> InfinityNorm:
    storage = choose_format(state_format, power=InfinityNorm.power)
    return InfinityNorm(Decay.of("b1", b1), Decay.of("b2", b2), checked("eps", eps), format=storage)


def lp_norm(p: Number, b1: Number, b2: Number, eps: Number) -> LpNorm:
    p = checked("p", p, "[1, inf)")
    return LpNorm(Decay.of("b1", b1), Decay.of("b2", b2), checked("eps", eps), p)


def momentum(gamma: Number, nesterov: bool, dtype: Any = None) -> Stage:
    gamma = checked_decay("momentum", gamma, "[0, 1]")
    return Momentum(gamma, nesterov=bool(nesterov), format=choose_format(first_dtype=dtype))


def corrected(stage: TwoMoments) -> tuple[Stage, Stage]:
    """The stage, and the bias correction that it leaves to the next: of m, and of Adam's v."""
    return stage, Correction(stage.b1, stage.b2 if isinstance(stage, Moments) else None)
