"""The Adam family for JAX: a drop-in for Optax's, right in 16 bits, with compact state."""

from adam_jax.backward.step import step_in_backward
from adam_jax.checkpoints.conversion import convert_state
from adam_jax.checkpoints.entries import read_moments
from adam_jax.checkpoints.loading import load_master_weights
from adam_jax.composition import chain, transformation
from adam_jax.features.master import master_weights
from adam_jax.hyperparameters import Decay, Scalar
from adam_jax.optimizers import (
    adabelief,
    adam,
    adamax,
    adamaxw,
    adamw,
    amsgrad,
    factored_adamw,
    lamb,
    lion,
    lp_adam,
    nadam,
    nadamw,
    radam,
    rmsprop,
    sgd,
)
from adam_jax.row_gradients import value_and_row_grad
from adam_jax.slots import Mean, MeanSquare, Norm, Slot
from adam_jax.stages.base import Context, Stage, abs2
from adam_jax.transforms import (
    add_decayed_weights,
    average_weights,
    bias_correction,
    round_stochastically,
    scale_by_adam,
    scale_by_adamax,
    scale_by_infinity_norm,
    scale_by_learning_rate,
    scale_by_lp_norm,
    scale_by_moments,
)

__version__ = "0.3.0"

__all__ = [
    "Context",
    "Decay",
    "Mean",
    "MeanSquare",
    "Norm",
    "Scalar",
    "Slot",
    "Stage",
    "abs2",
    "adabelief",
    "adam",
    "adamax",
    "adamaxw",
    "adamw",
    "add_decayed_weights",
    "amsgrad",
    "average_weights",
    "bias_correction",
    "chain",
    "convert_state",
    "factored_adamw",
    "lamb",
    "lion",
    "load_master_weights",
    "lp_adam",
    "master_weights",
    "nadam",
    "nadamw",
    "radam",
    "read_moments",
    "rmsprop",
    "round_stochastically",
    "scale_by_adam",
    "scale_by_adamax",
    "scale_by_infinity_norm",
    "scale_by_learning_rate",
    "scale_by_lp_norm",
    "scale_by_moments",
    "sgd",
    "step_in_backward",
    "transformation",
    "value_and_row_grad",
]
