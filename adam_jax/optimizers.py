"""The optimizers: each is a list of stages. Arguments beyond Optax's are keyword-only."""

import functools
from typing import Any

from optax import GradientTransformationExtraArgs as Optimizer
from optax import ScalarOrSchedule

from adam_jax.engine.transformation import transformation
from adam_jax.hyperparameters import Number, checked
from adam_jax.stages import recipes
from adam_jax.stages.base import Decay, Stage
from adam_jax.stages.moments import MaxMoments
from adam_jax.stages.momentum import NoMomentum
from adam_jax.stages.rms import RootMeanSquare, StandardDeviation
from adam_jax.stages.scheduled import LearningRate, WeightDecay
from adam_jax.storage.formats import StateFormat
from adam_jax.storage.noise import OPTIMIZER_STREAM


def _optimizer(*stages: Stage, round_updates: bool) -> Optimizer:
    return transformation(*stages, weight_stream=OPTIMIZER_STREAM if round_updates else None)


def adam(
    learning_rate: ScalarOrSchedule,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    eps_root: Number = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
    eps_hat: bool = False,
    bias_correction: bool = True,
    state_format: StateFormat = "auto",
    round_updates: bool = True,
) -> Optimizer:
    """Adam (Kingma and Ba, 2015, Algorithm 1).

        m = b1·m + (1 − b1)·g       c1 = 1 − b1ᵗ
        v = b2·v + (1 − b2)·g²      c2 = 1 − b2ᵗ
        update = −learning_rate · (m/c1) / (√(v/c2 + eps_root) + eps)

    Args:
        learning_rate: A number, or a schedule, which sees step 0 first.
        b1: The decay of the gradient's average, in [0, 1).
        b2: The decay of the squared gradient's average, in [0, 1).
        eps: Added outside the root. It may be 0.
        eps_root: Added inside the root. Derivatives are finite without it.
        mu_dtype: The dtype to store m in. A narrow one is rounded stochastically.
        nesterov: Replace m/c1 with b1·m/(1 − b1ᵗ⁺¹) + (1 − b1)·g/c1.
        eps_hat: Use the reordered form, (√c2/c1) · m / (√(v + eps_root) + eps), as Keras does.
        bias_correction: If false, c1 = c2 = 1.
        state_format: "auto" keeps moments in the weight's dtype, or in float32 for float16.
            "float32" never goes below float32. "16bit" packs both moments into 4 bytes, and
            "8bit" into 2.
        round_updates: Round updates to 16-bit weights stochastically, so that small steps
            are kept on average. `update` needs `params` for that.
    """
    stage = recipes.moments(
        b1,
        b2,
        eps,
        eps_root,
        mu_dtype,
        state_format,
        correct=(bias_correction, bias_correction),
        nesterov=nesterov,
        eps_hat=eps_hat,
    )
    rate = LearningRate.of(learning_rate)
    return _optimizer(*recipes.corrected(stage), rate, round_updates=round_updates)


def adamw(
    learning_rate: ScalarOrSchedule,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    eps_root: Number = 0.0,
    mu_dtype: Any = None,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
    eps_hat: bool = False,
    bias_correction: bool = True,
    state_format: StateFormat = "auto",
    round_updates: bool = True,
) -> Optimizer:
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019).

        update = −learning_rate · (Adam's step + weight_decay·θ)

    `weight_decay` is a number or a schedule. `mask` is a prefix of the params with True
    where they decay, or a function that makes one from them. The rest is as in `adam`.
    """
    stage = recipes.moments(
        b1,
        b2,
        eps,
        eps_root,
        mu_dtype,
        state_format,
        correct=(bias_correction, bias_correction),
        nesterov=nesterov,
        eps_hat=eps_hat,
    )
    decay, rate = WeightDecay.of(weight_decay, mask), LearningRate.of(learning_rate)
    return _optimizer(*recipes.corrected(stage), decay, rate, round_updates=round_updates)


nadam = functools.partial(adam, nesterov=True)
nadam.__doc__ = "`adam` with Nesterov momentum (Dozat, 2016)."

nadamw = functools.partial(adamw, nesterov=True)
nadamw.__doc__ = "`adamw` with Nesterov momentum."


def adamax(
    learning_rate: ScalarOrSchedule,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    *,
    state_format: StateFormat = "auto",
    round_updates: bool = True,
) -> Optimizer:
    """Adam with the infinity norm (Kingma and Ba, 2015, Algorithm 2).

        u = max(b2·u, |g| + eps)
        update = −learning_rate · (m/c1) / u

    m, c1 and the arguments are as in `adam`.
    """
    stages = recipes.corrected(recipes.infinity_norm(b1, b2, eps, state_format))
    return _optimizer(*stages, LearningRate.of(learning_rate), round_updates=round_updates)


def adamaxw(
    learning_rate: ScalarOrSchedule,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: Any = None,
    *,
    state_format: StateFormat = "auto",
    round_updates: bool = True,
) -> Optimizer:
    """`adamax` with the weight decay of `adamw`."""
    stages = recipes.corrected(recipes.infinity_norm(b1, b2, eps, state_format))
    decay, rate = WeightDecay.of(weight_decay, mask), LearningRate.of(learning_rate)
    return _optimizer(*stages, decay, rate, round_updates=round_updates)


def lp_adam(
    learning_rate: ScalarOrSchedule,
    p: Number,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    *,
    round_updates: bool = True,
) -> Optimizer:
    """Adam with the Lp norm, for any p ≥ 1.

        v = b2ᵖ·v + (1 − b2ᵖ)·|g|ᵖ
        update = −learning_rate · (m/c1) / ((v / (1 − b2ᵖᵗ))^(1/p) + eps)

    p = 2 is `adam` with b2², and a large p approaches `adamax`.
    """
    stages = recipes.corrected(recipes.lp_norm(p, b1, b2, eps))
    return _optimizer(*stages, LearningRate.of(learning_rate), round_updates=round_updates)


def amsgrad(
    learning_rate: ScalarOrSchedule,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    eps_root: Number = 0.0,
    mu_dtype: Any = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
    *,
    raw_max: bool = False,
    eps_hat: bool = False,
    round_updates: bool = True,
) -> Optimizer:
    """Adam with a denominator that remembers its maximum (Reddi, Kale and Kumar, 2018).

        v̂ = max(v̂, v/c2)
        update = −learning_rate · (m/c1) / (√(v̂ + eps_root) + eps)

    With `raw_max`, as in PyTorch, v̂ = max(v̂, v) and it is divided by c2 afterwards.
    `eps_hat` is as in `adam`.
    `bias_correction_mu=False` sets c1 to 1, and `bias_correction_nu=False` sets c2 to 1.
    """
    stage = recipes.moments(
        b1,
        b2,
        eps,
        eps_root,
        mu_dtype,
        correct=(bias_correction_mu, bias_correction_nu),
        kind=MaxMoments,
        raw_max=raw_max,
        eps_hat=eps_hat,
    )
    rate = LearningRate.of(learning_rate)
    return _optimizer(*recipes.corrected(stage), rate, round_updates=round_updates)


def rmsprop(
    learning_rate: ScalarOrSchedule,
    decay: Number = 0.9,
    eps: Number = 1e-8,
    initial_scale: Number = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: Number | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
    *,
    round_updates: bool = True,
) -> Optimizer:
    """RMSProp (Tieleman and Hinton, 2012).

        v = decay·v + (1 − decay)·g²,   starting from initial_scale
        update = −learning_rate · g / √(v + eps)

    `eps_in_sqrt=False` divides by √v + eps. `centered` subtracts the squared average of g
    from v. `bias_correction` divides the averages by 1 − decayᵗ. `momentum` and `nesterov`
    act as in `sgd`, but on the update, after the learning rate.
    """
    stage = (StandardDeviation if centered else RootMeanSquare)(
        Decay.of("decay", decay, bias_correction),
        checked("eps", eps),
        checked("initial_scale", initial_scale),
        eps_in_sqrt=bool(eps_in_sqrt),
    )
    trace = Stage() if momentum is None else recipes.momentum(momentum, nesterov)
    return _optimizer(stage, LearningRate.of(learning_rate), trace, round_updates=round_updates)


def sgd(
    learning_rate: ScalarOrSchedule,
    momentum: Number | None = None,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
    *,
    round_updates: bool = True,
) -> Optimizer:
    """Gradient descent, with optional momentum.

        w = momentum·w + g
        update = −learning_rate · w,   or with nesterov −learning_rate · (momentum·w + g)

    w is stored in `accumulator_dtype`, if one is given.
    """
    trace = (
        NoMomentum()
        if momentum is None
        else recipes.momentum(momentum, nesterov, accumulator_dtype)
    )
    return _optimizer(trace, LearningRate.of(learning_rate), round_updates=round_updates)
