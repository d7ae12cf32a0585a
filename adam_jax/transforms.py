"""Stages for `optax.chain`. The optimizers run the same ones, in a single call."""

from typing import Any

from optax import GradientTransformationExtraArgs as Transformation

from adam_jax.engine.transformation import transformation
from adam_jax.hyperparameters import Number
from adam_jax.stages import recipes
from adam_jax.stages.base import Decay
from adam_jax.stages.correction import Correction
from adam_jax.stages.final_rounding import FinalRounding
from adam_jax.storage.formats import StateFormat
from adam_jax.storage.noise import FINAL_STREAM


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
    """Adam's moments. Follow it with `bias_correction(b1, b2)` for the paper's Algorithm 1.

        m = b1·m + (1 − b1)·g
        v = b2·v + (1 − b2)·g²
        output = m / (√(v + eps_root·c2) + eps·√c2),   c2 = 1 − b2ᵗ

    With `eps_hat`, c2 is left out here. The arguments are those of `adam`.
    """
    return transformation(
        recipes.moments(
            b1, b2, eps, eps_root, None, state_format, eps_hat=eps_hat, nesterov=nesterov
        )
    )


def scale_by_infinity_norm(
    b1: Number = 0.9, b2: Number = 0.999, eps: Number = 1e-8, *, state_format: StateFormat = "auto"
) -> Transformation:
    """Adamax's moments. Follow it with `bias_correction(b1, None)`.

    m = b1·m + (1 − b1)·g
    u = max(b2·u, |g| + eps)
    output = m / u
    """
    return transformation(recipes.infinity_norm(b1, b2, eps, state_format))


def scale_by_lp_norm(
    p: Number, b1: Number = 0.9, b2: Number = 0.999, eps: Number = 1e-8
) -> Transformation:
    """Lp Adam's moments, for any p ≥ 1. Follow it with `bias_correction(b1, None)`.

        m = b1·m + (1 − b1)·g
        v = b2ᵖ·v + (1 − b2ᵖ)·|g|ᵖ
        output = m / ((v / (1 − b2ᵖᵗ))^(1/p) + eps)

    The state's `nu` holds v^(1/p).
    """
    return transformation(recipes.lp_norm(p, b1, b2, eps))


def bias_correction(b1: Number, b2: Number | None) -> Transformation:
    """Multiplies by √(1 − b2ᵗ) / (1 − b1ᵗ), or by 1 / (1 − b1ᵗ) if `b2` is None.

    `b1` and `b2` must be those of the stage before it, so bind them once for both:

        b1, b2 = 0.9, 0.999
        optax.chain(
            scale_by_moments(b1, b2), bias_correction(b1, b2), optax.scale_by_learning_rate(1e-3)
        )

    After `scale_by_infinity_norm` or `scale_by_lp_norm`, pass `b2=None`.
    """
    second = None if b2 is None else Decay.of("b2", b2)
    return transformation(Correction(Decay.of("b1", b1), second, own_count=True))


def scale_by_adam(
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    eps_root: Number = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
    eps_hat: bool = False,
    state_format: StateFormat = "auto",
) -> Transformation:
    """`scale_by_moments` and `bias_correction` as one stage, with Optax's state."""
    stage = recipes.moments(
        b1, b2, eps, eps_root, mu_dtype, state_format, eps_hat=eps_hat, nesterov=nesterov
    )
    return transformation(*recipes.corrected(stage))


def scale_by_adamax(
    b1: Number = 0.9, b2: Number = 0.999, eps: Number = 1e-8, *, state_format: StateFormat = "auto"
) -> Transformation:
    """`scale_by_infinity_norm` and `bias_correction` as one stage, with Optax's state."""
    return transformation(*recipes.corrected(recipes.infinity_norm(b1, b2, eps, state_format)))


def round_stochastically() -> Transformation:
    """Keeps small steps on 16-bit weights, on average. It goes last in a chain.

        output = round(θ + u) − θ

    where `round` goes up or down to the weight's dtype at random, without bias. Updates to
    wider weights pass through. It needs `params`, and no PRNG key.
    """
    return transformation(FinalRounding(), weight_stream=FINAL_STREAM)
