"""Optax's names give Optax's signatures, steps and states."""

import inspect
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
    ("radam", {"b2": 0.9, "eps_root": 1e-2, "nesterov": True}),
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
DTYPES = [np.float32, np.complex64, np.float64]


def in_each_dtype(cases):
    """Every other case is slow in float64, and the rest are slow in complex64."""
    return [
        pytest.param(*case, dtype, marks=[pytest.mark.slow] * (dtype == DTYPES[2 - index % 2]))
        for index, case in enumerate(cases)
        for dtype in DTYPES
    ]


def run_on(series, tx):
    grads = {"w": series[:, 1:], "rest": {"b": series[:, 0]}}
    return run(tx, grads, jax.tree.map(lambda g: g[-1], grads))


@pytest.mark.parametrize(("name", "options", "dtype"), in_each_dtype(CASES))
@pytest.mark.sweep(3)
def test_each_step_matches(name, options, dtype):
    options = options if name in STAGES else {"learning_rate": RATE, **options}
    series = noisy(30, 9, dtype=dtype)
    with jax.enable_x64(dtype == np.float64):
        ours, theirs = (run_on(series, getattr(lib, name)(**options)) for lib in (adam_jax, optax))
        assert types(ours) == types(theirs)
    assert_each_leaf_is_close(ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_radam_at_its_defaults(dtype):
    """Optax's warm-up is inexact in float32 at b2 = 0.999, so it runs in float64 here."""
    series = noisy(30, 9, dtype=dtype)
    with jax.enable_x64(dtype == np.float64):
        ours = run_on(series, adam_jax.radam(0.01))
        assert types(ours) == types(run_on(series, optax.radam(0.01)))
    with jax.enable_x64():
        theirs = run_on(series.astype(np.result_type(dtype, np.float64)), optax.radam(0.01))
    assert_each_leaf_is_close(*jax.device_get((ours, theirs)))


def assert_each_leaf_is_close(ours, theirs):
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
