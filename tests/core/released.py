"""The runs behind checkpoints/format-N.msgpack: the first five steps, saved by that release."""

import jax.numpy as jnp
import numpy as np
import optax

import adam_jax

DTYPES = ["float32", "bfloat16", "float16"]


def params(dtype):
    return {"w": jnp.full(32, 0.02, dtype)}


def gradients(dtype):
    return [{"w": jnp.asarray(g, dtype)} for g in np.random.default_rng(0).normal(1, 1, (10, 32))]


def _by_stages(first, b2):
    return optax.chain(
        first,
        adam_jax.bias_correction(0.9, b2),
        optax.scale_by_learning_rate(0.01),
        adam_jax.round_stochastically(),
    )


FORMAT_1 = {
    "adamw": lambda: adam_jax.adamw(optax.constant_schedule(0.01), mask={"w": True}),
    "float32": lambda: adam_jax.adam(0.01, state_format="float32"),
    "16bit": lambda: adam_jax.adam(0.01, state_format="16bit"),
    "8bit": lambda: adam_jax.adam(0.01, state_format="8bit"),
    "adamax 8bit": lambda: adam_jax.adamax(0.01, state_format="8bit"),
    "amsgrad": lambda: adam_jax.amsgrad(0.01),
    "lp_adam": lambda: adam_jax.lp_adam(0.01, 3),
    "sgd": lambda: adam_jax.sgd(0.01),
    "momentum": lambda: adam_jax.sgd(0.01, 0.9),
    "rmsprop": lambda: adam_jax.rmsprop(0.01, momentum=0.5),
    "centered": lambda: adam_jax.rmsprop(0.01, centered=True),
    "stages": lambda: _by_stages(adam_jax.scale_by_moments(), 0.999),
    "norm stages": lambda: _by_stages(adam_jax.scale_by_infinity_norm(), None),
}

FORMAT_2 = {
    "master 24": lambda: adam_jax.chain(adam_jax.adam(0.01, state_format="8bit"), master_bits=24),
    "master 32": lambda: adam_jax.chain(adam_jax.sgd(0.01), master_bits=32),
    "average": lambda: adam_jax.chain(adam_jax.lion(0.01), adam_jax.average_weights(0.9)),
    "offload": lambda: adam_jax.chain(adam_jax.adam(0.01), offload=True),
    "centered 16bit": lambda: adam_jax.rmsprop(0.01, centered=True, state_format="16bit"),
    "wrapped": lambda: adam_jax.chain(
        optax.MultiSteps(optax.sgd(0.01, 0.9), 2), state_format="16bit"
    ),
    "no empty state": lambda: adam_jax.chain(optax.trace(0.5)),
}

# Chains that 0.2.0 left without a count for rounding, or without their format inside a wrapper.
FORMAT_2_WRAPPED = {
    "optax": lambda: adam_jax.chain(optax.clip(5.0), optax.adam(0.01)),
    "no empty state": lambda: adam_jax.chain(optax.adam(optax.constant_schedule(0.01))),
    "accumulated": lambda: adam_jax.chain(optax.MultiSteps(adam_jax.adam(0.01), 2), master_bits=32),
    "injected": lambda: adam_jax.chain(
        optax.inject_hyperparams(adam_jax.adam)(optax.constant_schedule(0.01)), state_format="16bit"
    ),
    "groups": lambda: adam_jax.chain(
        optax.partition({"a": adam_jax.adam(0.01), "b": adam_jax.sgd(0.1)}, {"w": "a"}),
        state_format="8bit",
    ),
    "inner count": lambda: adam_jax.chain(
        optax.clip(5.0), optax.MultiSteps(adam_jax.sgd(0.01, 0.9, state_format="16bit"), 2)
    ),
    "centered": lambda: adam_jax.chain(
        optax.masked(adam_jax.rmsprop(0.01, centered=True), True), state_format="16bit"
    ),
}
