"""Stages for a chain. The optimizers run the same ones, in a single call."""

from typing import Literal

from jax.typing import DTypeLike
from optax import ScalarOrSchedule

from adam_jax.engine.printing import printable
from adam_jax.engine.stage_part import StagePart
from adam_jax.engine.transformation import Transformation, from_stages
from adam_jax.features.masks import Mask
from adam_jax.hyperparameters import Number
from adam_jax.stages.adam import Moments
from adam_jax.stages.averaging import WeightAverage
from adam_jax.stages.correction import BiasCorrection, correction_for
from adam_jax.stages.final_rounding import FinalRounding
from adam_jax.stages.norms import InfinityNorm, LpNorm
from adam_jax.stages.scaling import WeightDecay, learning_rate_stage
from adam_jax.storage.formats import StateFormat
from adam_jax.storage.writers import PassOn, RoundingOnly, Stochastic, Writer, narrowest


@printable
def scale_by_moments(
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    eps_root: Number = 0.0,
    *,
    eps_hat: bool = False,
    nesterov: bool = False,
    state_format: StateFormat = "auto",
) -> Transformation:
    """The moments of `adam`, before bias correction. Follow it with `bias_correction`.

        output = m / (√(v + eps_root·c2) + eps·√c2)

    With `eps_hat`, c2 is left out here. m, v, c2 and the arguments are those of `adam`.
    """
    stage = Moments(b1, b2, eps, eps_root, nesterov, eps_hat)
    return from_stages(StagePart.of(stage, state_format), writer=PassOn())


@printable
def scale_by_infinity_norm(
    b1: Number = 0.9, b2: Number = 0.999, eps: Number = 1e-8, *, state_format: StateFormat = "auto"
) -> Transformation:
    """The moments of `adamax`, before bias correction. Follow it with `bias_correction`.

    It emits m / u.
    """
    return from_stages(StagePart.of(InfinityNorm(b1, b2, eps), state_format), writer=PassOn())


@printable
def scale_by_lp_norm(
    p: Number,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    *,
    state_format: StateFormat = "auto",
) -> Transformation:
    """The step of `lp_adam`, before m is corrected. Follow it with `bias_correction`."""
    return from_stages(StagePart.of(LpNorm(p, b1, b2, eps), state_format), writer=PassOn())


@printable
def bias_correction(
    b1: Number | Literal["inherit"] = "inherit", b2: Number | Literal["inherit"] | None = "inherit"
) -> Transformation:
    """Undoes the pull of the moments towards their starting value of zero.

        output = input · √(1 − b2ᵗ) / (1 − b1ᵗ),   or input / (1 − b1ᵗ) if b2 is None

    In `adam_jax.chain` it takes the betas of the stage before it:

        adam_jax.chain(scale_by_moments(), bias_correction(), scale_by_learning_rate(1e-3))

    In `optax.chain` it cannot see that stage, and must be given the same `b1` and `b2`. After
    `scale_by_infinity_norm` or `scale_by_lp_norm`, that means `b2=None`.
    """
    inherits = [isinstance(beta, str) and beta == "inherit" for beta in (b1, b2)]
    betas = [
        None if inherited else beta for inherited, beta in zip(inherits, (b1, b2), strict=True)
    ]
    return from_stages(BiasCorrection(*betas, inherits_b2=inherits[1]), writer=PassOn())


@printable
def scale_by_adam(
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    eps_root: Number = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    eps_hat: bool = False,
    state_format: StateFormat = "auto",
) -> Transformation:
    """`scale_by_moments` and `bias_correction` as one stage, with Optax's state."""
    stage = Moments(b1, b2, eps, eps_root, nesterov, eps_hat)
    moments = StagePart.of(stage, state_format, mu_dtype, correction=correction_for(stage))
    return from_stages(moments, writer=PassOn())


@printable
def scale_by_adamax(
    b1: Number = 0.9, b2: Number = 0.999, eps: Number = 1e-8, *, state_format: StateFormat = "auto"
) -> Transformation:
    """`scale_by_infinity_norm` and `bias_correction` as one stage, with Optax's state."""
    stage = InfinityNorm(b1, b2, eps)
    moments = StagePart.of(stage, state_format, correction=correction_for(stage))
    return from_stages(moments, writer=PassOn())


@printable
def add_decayed_weights(weight_decay: ScalarOrSchedule = 0.0, mask: Mask = None) -> Transformation:
    """Adds weight_decay·θ, in float32. The arguments are those of `adamw`."""
    return from_stages(StagePart.of(WeightDecay(weight_decay), mask=mask), writer=PassOn())


@printable
def scale_by_learning_rate(
    learning_rate: ScalarOrSchedule | None = None, *, flip_sign: bool = True
) -> Transformation:
    """Multiplies by −learning_rate, and rounds updates to 16-bit weights stochastically.

    In `optax.chain` it must come last, and `update` needs `params`. Without `flip_sign` the
    factor is positive, and with no learning rate it is 1.
    """
    stage = learning_rate_stage(learning_rate, flip_sign)
    return from_stages(stage, writer=Stochastic(narrowest))


@printable
def round_stochastically() -> Transformation:
    """Rounds float32 updates to 16-bit weights, as the last stage of an `optax.chain`.

        output = round(θ + input) − θ

    `round` goes up or down to the weight's dtype at random, without bias. Updates to wider
    weights pass through. 16-bit updates have been rounded already, and are refused: use
    `adam_jax.chain`, which rounds by itself and refuses this stage.
    """
    return from_stages(FinalRounding(), writer=RoundingOnly())


@printable
def average_weights(decay: ScalarOrSchedule, *, bias_correction: bool = False) -> Transformation:
    """Keeps a float32 average of the weights after each step. It goes last in a chain.

        average = decay·average + (1 − decay)·θ

    Read it with `optax.tree.get(state, "average")`. In `adam_jax.chain`, it stands still on a
    step that an earlier `MultiSteps`, `apply_every` or `apply_if_finite` has skipped.

    Args:
        decay: A number in [0, 1), or a schedule.
        bias_correction: If false, the average starts at the initial weights. If true, it starts
            at 0 and is stored divided by 1 − decayᵗ, as in section 7.2 of the Adam paper.
    """
    return from_stages(WeightAverage(decay, bias_correction), writer=Writer())
