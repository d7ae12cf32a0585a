"""Optax's names give Optax's signatures, steps and states."""

import inspect
import itertools
import subprocess
import sys

import chex
import jax
import numpy as np
import optax
import pytest

import adam_jax
from tests.helpers import OPTAX_NAMES, noisy, run, types

RATE, DECAY = optax.cosine_decay_schedule(0.1, 25), optax.linear_schedule(0.3, 0.0, 25)
STAGES = ["scale_by_adam", "scale_by_adamax", "scale_by_learning_rate", "add_decayed_weights"]
BETAS = {"b1": 0.8, "b2": 0.95, "eps": 1e-3}
CASES = [
    *((name, {"learning_rate": 0.01}) for name in OPTAX_NAMES if name != "radam"),
    ("radam", {"b2": 0.9, "eps_root": 1e-2, "nesterov": True}),  # Optax's is inexact at 0.999.
    ("adabelief", {**BETAS, "eps_root": 1e-2, "weight_decay": 0.1, "nesterov": True}),
    ("lamb", {**BETAS, "weight_decay": DECAY}),
    ("add_decayed_weights", {"weight_decay": 0.1, "mask": {"w": True, "rest": False}}),
    ("scale_by_learning_rate", {"learning_rate": RATE, "flip_sign": False}),
    ("adam", {**BETAS, "eps_root": 1e-2, "nesterov": True}),
    ("adamw", {**BETAS, "weight_decay": DECAY, "mask": {"w": True, "rest": False}}),
    ("nadam", {"eps_root": 1e-2}),
    (
        "nadamw",
        {"weight_decay": 0.1, "mask": lambda tree: jax.tree.map(lambda x: x.ndim > 0, tree)},
    ),
    ("adamax", BETAS),
    ("adamaxw", {"weight_decay": DECAY}),
    ("amsgrad", {**BETAS, "eps_root": 1e-2, "bias_correction_mu": False}),
    ("amsgrad", {"bias_correction_nu": False}),
    ("rmsprop", {"decay": 0.8, "eps": 0.1, "eps_in_sqrt": False, "initial_scale": 0.5}),
    ("rmsprop", {"bias_correction": True, "momentum": 0.9, "eps": 0.1}),
    ("rmsprop", {"centered": True, "momentum": 0.9, "nesterov": True, "eps_in_sqrt": False}),
    ("rmsprop", {"centered": True, "bias_correction": True, "initial_scale": 1.0}),
    ("sgd", {"momentum": 0.9}),
    ("sgd", {"momentum": 0.9, "nesterov": True}),
    ("sgd", {"learning_rate": None}),
    ("scale_by_adam", {**BETAS, "eps_root": 1e-2, "nesterov": True}),
    ("scale_by_adamax", BETAS),
]


OTHER_DTYPES = zip(CASES, itertools.cycle([np.complex64, np.float64]))


@pytest.mark.parametrize(
    ("case", "dtype"), [*itertools.product(CASES, [np.float32]), *OTHER_DTYPES]
)
def test_each_step_matches(case, dtype):
    name, options = case
    options = options if name in STAGES else {"learning_rate": RATE, **options}
    series = noisy(30, 9, dtype=dtype)
    grads = {"w": series[:, 1:], "rest": {"b": series[:, 0]}}
    params = jax.tree.map(lambda g: g[-1], grads)
    with jax.enable_x64(dtype == np.float64):
        ours, theirs = (
            run(getattr(lib, name)(**options), grads, params) for lib in (adam_jax, optax)
        )
        assert types(ours) == types(theirs)
    for actual, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        chex.assert_trees_all_close(
            actual, expected, rtol=1e-4, atol=1e-5 * abs(np.array(expected)).max()
        )


@pytest.mark.parametrize("name", [*OPTAX_NAMES, *STAGES])
def test_signature(name):
    ours, theirs = (
        [
            (p.name, p.kind, p.default)
            for p in inspect.signature(getattr(lib, name)).parameters.values()
        ]
        for lib in (adam_jax, optax)
    )
    assert ours[: len(theirs)] == theirs
    assert all(kind == inspect.Parameter.KEYWORD_ONLY for _, kind, _ in ours[len(theirs) :])


@pytest.mark.slow
@pytest.mark.parametrize("suite", ["alias_test", "sharding_test"])
def test_optax_own_suite(suite):
    command = [sys.executable, "-m", "tests.optax_suite", suite]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
