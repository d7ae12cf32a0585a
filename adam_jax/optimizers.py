"""The optimizers: each is a list of stages. Arguments beyond Optax's are keyword-only."""

import dataclasses
import functools
import inspect
from collections.abc import Callable

import jax.numpy as jnp
from jax.typing import DTypeLike
from optax import ScalarOrSchedule

from adam_jax.engine.printing import printable
from adam_jax.engine.stage_part import StagePart
from adam_jax.engine.transformation import Transformation, from_stages
from adam_jax.features.masks import Mask
from adam_jax.hyperparameters import Decay, Number
from adam_jax.stages.adam import Belief, MaxMoments, Moments, Rectified
from adam_jax.stages.base import Stage
from adam_jax.stages.correction import correction_for
from adam_jax.stages.factored import FactoredMoments
from adam_jax.stages.momentum import Lion, Momentum, NoMomentum
from adam_jax.stages.norms import InfinityNorm, LpNorm
from adam_jax.stages.rms import RootMeanSquare, StandardDeviation
from adam_jax.stages.scaling import Identity, TrustRatio, WeightDecay, learning_rate_stage
from adam_jax.storage.formats import StateFormat
from adam_jax.storage.writers import like_gradient, rounding_if, shared_or_wide


def _corrected_optimizer(
    moments: StagePart, *then: Stage | StagePart, rate: ScalarOrSchedule, round_updates: bool
) -> Transformation:
    moments = dataclasses.replace(moments, correction=correction_for(moments.stage))
    stages = moments, *then, learning_rate_stage(rate)
    return from_stages(*stages, writer=rounding_if(round_updates))


def _decay(name: str, beta: Number, corrected: bool) -> Decay:
    return Decay.of(name, beta).corrected_if(corrected)


@printable
def adam(
    learning_rate: ScalarOrSchedule,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    eps_root: Number = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    eps_hat: bool = False,
    bias_correction: bool = True,
    state_format: StateFormat = "auto",
    round_updates: bool = True,
) -> Transformation:
    """Adam (Kingma and Ba, 2015, Algorithm 1).

        m = b1·m + (1 − b1)·g       c1 = 1 − b1ᵗ
        v = b2·v + (1 − b2)·g²      c2 = 1 − b2ᵗ
        update = −learning_rate · (m/c1) / (√(v/c2 + eps_root) + eps)

    t counts from 1, and the averages start at 0. Whatever the gradients, a step is at most
    learning_rate·(1 − b1) / √((1 − b2)(1 − b1²/b2)), given b1² < b2. At the defaults that is 7.27
    times the rate, which is more than the paper's bound.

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
        state_format: `"auto"` keeps moments in the weight's dtype, or in float32 for float16.
            `"float32"` never goes below float32. `"16bit"` gives each moment 2 bytes, and
            `"8bit"` 1 byte.
        round_updates: Round updates to 16-bit weights stochastically, so that small steps
            are kept on average. `update` needs `params` for that.
    """
    decays = _decay("b1", b1, bias_correction), _decay("b2", b2, bias_correction)
    moments = StagePart.of(
        Moments(*decays, eps, eps_root, nesterov, eps_hat), state_format, mu_dtype
    )
    return _corrected_optimizer(moments, rate=learning_rate, round_updates=round_updates)


@printable
def adamw(
    learning_rate: ScalarOrSchedule,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    eps_root: Number = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: Mask = None,
    *,
    nesterov: bool = False,
    eps_hat: bool = False,
    bias_correction: bool = True,
    state_format: StateFormat = "auto",
    round_updates: bool = True,
) -> Transformation:
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019).

        update = −learning_rate · (Adam's step + weight_decay·θ)

    θ is the weight, and `weight_decay` a number or a schedule. `mask` is a prefix of the params
    with True where they decay, or a function that makes one from them. The rest is as in `adam`.
    """
    decays = _decay("b1", b1, bias_correction), _decay("b2", b2, bias_correction)
    moments = StagePart.of(
        Moments(*decays, eps, eps_root, nesterov, eps_hat), state_format, mu_dtype
    )
    decay = StagePart.of(WeightDecay(weight_decay), mask=mask)
    return _corrected_optimizer(moments, decay, rate=learning_rate, round_updates=round_updates)


@printable
def factored_adamw(
    learning_rate: ScalarOrSchedule,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    *,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: Mask = None,
    factored: bool = True,
    state_format: StateFormat = "auto",
    round_updates: bool = True,
) -> Transformation:
    """A relative of AdamW with one byte of state for each parameter, or half a byte.

        v_row = b2·v_row + (1 − b2)·mean(g², along each row)
        v_col = b2·v_col + (1 − b2)·mean(g², along each column)
        v = max(v_row·v_col / mean(v_row), min(v_row, v_col) / 4)
        n = clip(g / max(√(v/c2), eps), ±√(c2 / (1 − b2)))
        m = b1·m + (1 − b1)·n
        update = −learning_rate · (m/c1 + weight_decay·θ)

    v is Adafactor's (Shazeer and Stern, 2018), and the order LaProp's (Ziyin et al., 2020). The
    floor keeps a spike in a few elements from more than doubling the steps of the others, and the
    clip is the most that n could be with a whole v. m is then stored within ±4, or ±1 in `"4bit"`.

    The matrix is a leaf's last two axes, if both are 128 or longer. Otherwise a leaf with three
    axes or more has v = v_row if its last is 64 or longer, and any other keeps Adam's whole v. The
    arguments are those of `adamw`, but for these.

    Args:
        factored: If false, every leaf keeps a whole v. Use it, through `optax.partition`, where a
            leaf only looks like a matrix, as the stacked biases of 128 experts do.
        state_format: How m is stored: `"8bit"`, which `"auto"` also gives, `"4bit"`, `"16bit"` or
            `"float32"`. `"4bit"` refuses a b1 above 0.95, though it cannot check a traced one. v is
            always float32 or wider.
    """
    if not isinstance(factored, bool):
        raise TypeError("factored must be True or False. To choose by leaf, use optax.partition.")
    if jnp.ndim(b2) or jnp.ndim(eps):
        raise ValueError("Elements share v here, so b2 and eps must be scalars.")
    moments = StagePart.of(FactoredMoments(b1, b2, eps, factored), state_format)
    decay = StagePart.of(WeightDecay(weight_decay), mask=mask)
    stages = moments, decay, learning_rate_stage(learning_rate)
    return from_stages(*stages, writer=rounding_if(round_updates))


def _with_nesterov[**Arguments](
    make: Callable[Arguments, Transformation],
) -> Callable[Arguments, Transformation]:
    variant = functools.partial(make, nesterov=True)  # type: ignore[arg-type]
    name = f"n{make.__name__}"
    vars(variant).update(
        __name__=name,
        __qualname__=name,
        __module__=__name__,
        __doc__=f"`{make.__name__}` with Nesterov momentum (Dozat, 2016).",
        __signature__=inspect.signature(variant),
    )
    return printable(variant)


nadam = _with_nesterov(adam)
nadamw = _with_nesterov(adamw)


@printable
def adamax(
    learning_rate: ScalarOrSchedule,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    *,
    state_format: StateFormat = "auto",
    round_updates: bool = True,
) -> Transformation:
    """Adam with the infinity norm (Kingma and Ba, 2015, Algorithm 2).

        u = max(b2·u, |g| + eps)
        update = −learning_rate · (m/c1) / u

    m, c1 and the arguments are as in `adam`. A step is at most learning_rate·(1 − b1) /
    (1 − b1/b2), given b1 < b2. The paper uses a rate of 0.002 and no eps.
    """
    moments = StagePart.of(InfinityNorm(b1, b2, eps), state_format)
    return _corrected_optimizer(moments, rate=learning_rate, round_updates=round_updates)


@printable
def adamaxw(
    learning_rate: ScalarOrSchedule,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: Mask = None,
    *,
    state_format: StateFormat = "auto",
    round_updates: bool = True,
) -> Transformation:
    """`adamax` with the weight decay of `adamw`."""
    moments = StagePart.of(InfinityNorm(b1, b2, eps), state_format)
    decay = StagePart.of(WeightDecay(weight_decay), mask=mask)
    return _corrected_optimizer(moments, decay, rate=learning_rate, round_updates=round_updates)


@printable
def lp_adam(
    learning_rate: ScalarOrSchedule,
    p: Number,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    *,
    state_format: StateFormat = "auto",
    round_updates: bool = True,
) -> Transformation:
    """Adam with the Lp norm, for any finite p ≥ 1.

        v = b2ᵖ·v + (1 − b2ᵖ)·|g|ᵖ
        update = −learning_rate · (m/c1) / ((v / (1 − b2ᵖᵗ))^(1/p) + eps)

    p = 2 is `adam` with b2², and a large p approaches `adamax`. The state's `nu` holds
    v^(1/p), which cannot overflow. There is no `"8bit"` format.
    """
    moments = StagePart.of(LpNorm(p, b1, b2, eps), state_format)
    return _corrected_optimizer(moments, rate=learning_rate, round_updates=round_updates)


@printable
def amsgrad(
    learning_rate: ScalarOrSchedule,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    eps_root: Number = 0.0,
    mu_dtype: DTypeLike | None = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
    *,
    raw_max: bool = False,
    eps_hat: bool = False,
    state_format: StateFormat = "auto",
    round_updates: bool = True,
) -> Transformation:
    """Adam with a denominator that remembers its maximum (Reddi, Kale and Kumar, 2018).

        v̂ = max(v̂, v/c2)
        update = −learning_rate · (m/c1) / (√(v̂ + eps_root) + eps)

    With `raw_max`, as in PyTorch, v̂ = max(v̂, v) and it is divided by c2 afterwards.
    `bias_correction_mu=False` sets c1 to 1, and `bias_correction_nu=False` sets c2 to 1. The
    rest is as in `adam`, but there is no `"8bit"` format.
    """
    decays = _decay("b1", b1, bias_correction_mu), _decay("b2", b2, bias_correction_nu)
    stage = MaxMoments(*decays, eps, eps_root, eps_hat=eps_hat, raw_max=raw_max)
    moments = StagePart.of(stage, state_format, mu_dtype)
    return _corrected_optimizer(moments, rate=learning_rate, round_updates=round_updates)


@printable
def adabelief(
    learning_rate: ScalarOrSchedule,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-16,
    eps_root: Number = 1e-16,
    weight_decay: ScalarOrSchedule | None = None,
    weight_decay_mask: Mask = None,
    *,
    nesterov: bool = False,
    state_format: StateFormat = "auto",
    round_updates: bool = True,
) -> Transformation:
    """Adam that divides by how far gradients stray from their mean (Zhuang et al., 2020).

        s = b2·s + (1 − b2)·(g − m)² + eps_root
        update = −learning_rate · (m/c1) / (√(s/c2) + eps)

    The rest is as in `adamw`, but there is no `"8bit"` format.
    """
    moments = StagePart.of(Belief(b1, b2, eps, eps_root, nesterov), state_format)
    decay = (
        []
        if weight_decay is None
        else [StagePart.of(WeightDecay(weight_decay), mask=weight_decay_mask)]
    )
    return _corrected_optimizer(moments, *decay, rate=learning_rate, round_updates=round_updates)


@printable
def radam(
    learning_rate: ScalarOrSchedule,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    eps_root: Number = 0.0,
    threshold: Number = 5.0,
    *,
    nesterov: bool = False,
    state_format: StateFormat = "auto",
    round_updates: bool = True,
) -> Transformation:
    """Adam with a built-in warm-up (Liu et al., 2020).

        ρ∞ = 2/(1 − b2) − 1         ρ = ρ∞ − 2t·b2ᵗ/c2
        r = √((ρ − 4)(ρ − 2)·ρ∞ / ((ρ∞ − 4)(ρ∞ − 2)·ρ))
        update = r · Adam's update,   or −learning_rate · m/c1 while ρ < threshold

    The rest is as in `adam`.
    """
    stage = Rectified(b1, b2, eps, eps_root, nesterov, threshold=threshold)
    moments = StagePart.of(stage, state_format)
    return _corrected_optimizer(moments, rate=learning_rate, round_updates=round_updates)


@printable
def lamb(
    learning_rate: ScalarOrSchedule,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-6,
    eps_root: Number = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Mask = None,
    *,
    state_format: StateFormat = "auto",
    round_updates: bool = True,
) -> Transformation:
    """AdamW with each leaf's step scaled to the norm of its weights (You et al., 2020).

        u = Adam's step + weight_decay·θ
        update = −learning_rate · u · ‖θ‖/‖u‖

    The ratio is 1 if either norm is 0. As in Optax, a stack of layers is one leaf and gets one
    ratio: the manual has a recipe with one for each layer. The rest is as in `adamw`.
    """
    moments = StagePart.of(Moments(b1, b2, eps, eps_root), state_format)
    then = StagePart.of(WeightDecay(weight_decay), mask=mask), TrustRatio()
    return _corrected_optimizer(moments, *then, rate=learning_rate, round_updates=round_updates)


@printable
def lion(
    learning_rate: ScalarOrSchedule,
    b1: Number = 0.9,
    b2: Number = 0.99,
    mu_dtype: DTypeLike | None = None,
    weight_decay: ScalarOrSchedule = 1e-3,
    mask: Mask = None,
    *,
    state_format: StateFormat = "auto",
    round_updates: bool = True,
) -> Transformation:
    """The sign of a blend of momentum and gradient (Chen et al., 2023).

        update = −learning_rate · (sign(b1·m + (1 − b1)·g) + weight_decay·θ)
        m = b2·m + (1 − b2)·g

    The arguments are as in `adamw`, but there is no `"8bit"` format.
    """
    return from_stages(
        StagePart.of(Lion(b1, b2), state_format, mu_dtype),
        StagePart.of(WeightDecay(weight_decay), mask=mask),
        learning_rate_stage(learning_rate),
        writer=rounding_if(round_updates),
    )


@printable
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
    state_format: StateFormat = "auto",
    round_updates: bool = True,
) -> Transformation:
    """RMSProp (Tieleman and Hinton, 2012).

        v = decay·v + (1 − decay)·g²,   starting from initial_scale
        update = −learning_rate · g / √(v + eps)

    `eps_in_sqrt=False` divides by √v + eps. `centered` subtracts the squared average of g
    from v. `bias_correction` divides the averages by 1 − decayᵗ. `momentum` and `nesterov`
    act as in `sgd`, but on the update, after the learning rate. There is no `"8bit"` format.
    """
    kind = StandardDeviation if centered else RootMeanSquare
    stage = kind(_decay("decay", decay, bias_correction), eps, initial_scale, eps_in_sqrt)
    return from_stages(
        StagePart.of(stage, state_format),
        learning_rate_stage(learning_rate),
        StagePart.of(
            Identity() if momentum is None else Momentum(momentum, nesterov), state_format
        ),
        writer=rounding_if(round_updates),
    )


@printable
def sgd(
    learning_rate: ScalarOrSchedule,
    momentum: Number | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    *,
    state_format: StateFormat = "auto",
    round_updates: bool = True,
) -> Transformation:
    """Gradient descent, with optional momentum in [0, 1].

        w = momentum·w + g
        update = −learning_rate · w,   or with nesterov −learning_rate · (momentum·w + g)

    w is stored in `accumulator_dtype`, if one is given. It has no `"8bit"` format.
    """
    stage = NoMomentum() if momentum is None else Momentum(momentum, nesterov)
    return from_stages(
        StagePart.of(stage, state_format, accumulator_dtype),
        learning_rate_stage(learning_rate),
        writer=rounding_if(round_updates, like_gradient if momentum is None else shared_or_wide),
    )
