"""Bad input gets an error that names the cause."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import sparse

import adam_jax
from tests.helpers import OPTIMIZERS

BAD = {
    "learning_rate": [np.inf],
    "b1": [-0.1, 1],
    "b2": [1.0, jnp.float32(2)],
    "decay": [1.0],
    "momentum": [-0.5, 1.5],
    "eps": [-2],
    "eps_root": [-1e-9],
    "initial_scale": [-1.0],
    "weight_decay": [-1.0],
    "p": [0.5, np.inf],
}
REQUIRED = {"learning_rate": 0.1, "p": 2, "b1": 0.9, "b2": 0.999, "decay": 0.9}


FACTORIES = [
    name
    for name in adam_jax.__all__
    if inspect.isfunction(make := getattr(adam_jax, name))
    and BAD.keys() & inspect.signature(make).parameters.keys()
]


@pytest.mark.parametrize("name", FACTORIES)
def test_hyperparameters_out_of_range(name):
    make = getattr(adam_jax, name)
    accepted = inspect.signature(make).parameters
    good = {key: value for key, value in REQUIRED.items() if key in accepted}
    for key in BAD.keys() & accepted.keys():
        for value in [*BAD[key], np.nan]:
            with pytest.raises(ValueError, match=rf"{key} must be in [\[(].*{key}={value}"):
                make(**{**good, key: value})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"b1": "0.9"}, "b1 must be a real number"),
        ({"b2": optax.constant_schedule(0.9)}, "b2 must be a real number"),
        ({"state_format": "2bit"}, "state_format must be one of .*'8bit'"),
        ({"state_format": "8bit", "mu_dtype": jnp.bfloat16}, "leave mu_dtype out"),
        ({"mu_dtype": jnp.int8}, "floating-point dtype"),
    ],
)
def test_other_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        adam_jax.adam(0.1, **options)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"w": np.ones(3)}, r"\['layer'\]\['w'\] has shape \(3,\).* shape \(2, 3\)"),
        ({}, r"\['layer'\]\['w'\] has no array.* shape \(2, 3\)"),
        (
            {"w": np.ones((2, 3)), "b": np.ones(4)},
            r"\['layer'\]\['b'\] has shape \(4,\).* no array",
        ),
        (np.ones((2, 3)), r"grads\['layer'\] has shape \(2, 3\).* no array"),
    ],
)
def test_gradients_that_do_not_match(name, layer, message):
    tx, params = OPTIMIZERS[name](0.1), {"layer": {"w": jnp.ones((2, 3))}}
    with pytest.raises(ValueError, match=message):
        tx.update({"layer": layer}, tx.init(params), params)


@pytest.mark.parametrize("name", ["adam", "sgd"])
@pytest.mark.parametrize(
    ("leaf", "remedy"),
    [
        (jax.nn.relu, "replace it with None"),
        (jax.random.key(0), "replace it with None"),
        (sparse.BCOO.fromdense(jnp.eye(2)), "todense"),
    ],
)
def test_leaves_that_cannot_be_optimized(name, leaf, remedy):
    tx, dense = OPTIMIZERS[name](0.1), {"odd": jnp.eye(2)}
    with pytest.raises(TypeError, match=rf"params\['odd'\].*{remedy}"):
        tx.init({"odd": leaf})
    with pytest.raises(TypeError, match=rf"grads\['odd'\].*{remedy}"):
        tx.update({"odd": leaf}, tx.init(dense), dense)


@pytest.mark.parametrize(
    "tx", [adam_jax.adamw(0.1), adam_jax.adamaxw(0.1), adam_jax.round_stochastically()]
)
def test_missing_params(tx):
    with pytest.raises(ValueError, match=r"update\(grads, state, params\)"):
        tx.update(1.0, tx.init(1.0))


def test_mask_that_does_not_match():
    tx, params = adam_jax.adamw(0.1, mask={"b": True}), {"a": 1.0}
    with pytest.raises(ValueError, match="mask must be a prefix of params"):
        tx.update(params, tx.init(params), params)


def test_state_of_another_optimizer():
    with pytest.raises(TypeError, match="not a state of this optimizer"):
        adam_jax.adamw(0.1).update(1.0, adam_jax.adam(0.1).init(1.0), 1.0)
    with pytest.raises(TypeError, match="convert_state"):
        adam_jax.adam(0.1, state_format="8bit").update(1.0, adam_jax.adam(0.1).init(1.0))
    with pytest.raises(TypeError, match="schedule.*convert_state"):
        adam_jax.adam(optax.constant_schedule(0.1)).update(1.0, adam_jax.adam(0.1).init(1.0))


def test_complex_values_are_never_cut_to_real():
    z = {"z": jnp.complex64([1j])}
    with pytest.raises(TypeError, match=r"params\['z'\].*complex"):
        adam_jax.adam(0.1, state_format="16bit").init(z)
    tx = adam_jax.adam(0.1, mu_dtype=jnp.float32)
    with pytest.raises(TypeError, match=r"grads\['z'\] is complex"):
        tx.update(z, tx.init(z))
