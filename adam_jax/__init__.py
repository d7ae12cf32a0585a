"""The Adam family for JAX: a drop-in for Optax's, right in 16 bits, with compact state."""

from adam_jax.optimizers import (
    adam,
    adamax,
    adamaxw,
    adamw,
    amsgrad,
    lp_adam,
    nadam,
    nadamw,
    rmsprop,
    sgd,
)
from adam_jax.storage.convert import convert_state
from adam_jax.transforms import (
    bias_correction,
    round_stochastically,
    scale_by_adam,
    scale_by_adamax,
    scale_by_infinity_norm,
    scale_by_lp_norm,
    scale_by_moments,
)

__all__ = [
    "adam",
    "adamax",
    "adamaxw",
    "adamw",
    "amsgrad",
    "bias_correction",
    "convert_state",
    "lp_adam",
    "nadam",
    "nadamw",
    "rmsprop",
    "round_stochastically",
    "scale_by_adam",
    "scale_by_adamax",
    "scale_by_infinity_norm",
    "scale_by_lp_norm",
    "scale_by_moments",
    "sgd",
]
