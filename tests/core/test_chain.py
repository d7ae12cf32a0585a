"""`adam_jax.chain`, around our stages and all that Optax exports."""

import functools
import inspect
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adam_jax
from tests import reference
from tests.helpers import movement, noisy, relative_error, run, state_bytes, types, updates_of

RATE = 1e-4
NOT_FIRST_ORDER = {"lbfgs", "sophia", "dpsgd"}  # The last needs a gradient for each example.
# These set their own step size, so they get a rate of 1 and a loss that has a minimum.
SELF_SCALING = {"cocob", "dadapt_adamw", "dog", "dowg", "prodigy"}
REQUIRED = {"noisy_sgd": {"key": 0}, "galore": {"rank": 4}}


def _exports():
    for library in (optax, optax.contrib):
        for name, make in vars(library).items():
            if inspect.isfunction(make) or isinstance(make, functools.partial):
                is_optimizer = list(inspect.signature(make).parameters)[:1] == ["learning_rate"]
                if is_optimizer and not name.startswith(("_", "scale_by", *NOT_FIRST_ORDER)):
                    yield name, functools.partial(make, **REQUIRED.get(name, {}))


EXPORTS = dict(_exports())
EXPORTS["schedule_free"] = lambda rate: optax.contrib.schedule_free(adam_jax.adam(rate, 0.0), rate)
EXPORTS["polyak_sgd"] = optax.polyak_sgd
WRAPPERS = {
    "alone": lambda make: make(RATE),
    "MultiSteps": lambda make: optax.MultiSteps(make(RATE), 2),
    "apply_if_finite": lambda make: optax.apply_if_finite(make(RATE), 3),
    "partition": lambda make: optax.partition({"all": make(RATE)}, {"w": "all"}),
    "inject_hyperparams": lambda make: optax.inject_hyperparams(lambda rate: make(rate))(RATE),
}


def assert_moves_as_in_float32(tx, **options):
    expected = movement(tx, jnp.float32, **options)
    assert expected > 0
    actual = [movement(tx, dtype, **options) for dtype in (jnp.bfloat16, jnp.float16)]
    np.testing.assert_allclose(actual, expected, rtol=0.03)


@pytest.mark.parametrize(("name", "wrapper"), list(zip(EXPORTS, itertools.cycle(WRAPPERS))))
@pytest.mark.sweep(5)
def test_optax_optimizers_move_16_bit_weights_as_they_do_float32(name, wrapper):
    make = (lambda rate: EXPORTS[name](rate / RATE)) if name in SELF_SCALING else EXPORTS[name]
    pull = 8.0 if name in {*SELF_SCALING, "rprop"} else 0.0
    tx = adam_jax.chain(WRAPPERS[wrapper](make))
    assert_moves_as_in_float32(tx, value=jnp.float32(1e4), start=0.25, pull=pull)


@pytest.mark.parametrize("name", EXPORTS)
def test_state_is_no_larger_than_optax(name):
    tx, params = EXPORTS[name](RATE), jax.ShapeDtypeStruct((256, 256), jnp.bfloat16)
    assert state_bytes(adam_jax.chain(tx), params) <= state_bytes(tx, params)


class Cautious(adam_jax.Stage):
    def update(self, g, old, at):
        return jnp.where(g * at.gradient < 0, g, 0)


@pytest.mark.parametrize(
    "parts",
    [
        (adam_jax.adam(RATE), optax.clip(RATE / 2)),
        (adam_jax.adamax(RATE), optax.scale(0.5)),
        (adam_jax.sgd(RATE), optax.trace(0.5)),
        (adam_jax.adam(1.0), optax.scale_by_trust_ratio(trust_coefficient=RATE)),
        (adam_jax.adam(RATE, state_format="8bit"), Cautious()),
        (adam_jax.rmsprop(RATE), optax.contrib.reduce_on_plateau(0.5, patience=500)),
        (optax.clip_by_global_norm(160.0), adam_jax.sgd(RATE)),
        (optax.inject_hyperparams(adam_jax.adamw)(RATE),),
        (optax.MultiSteps(adam_jax.chain(adam_jax.adam(RATE), optax.scale(0.5)), 2),),
        (optax.apply_if_finite(adam_jax.sgd(RATE, 0.5, accumulator_dtype=jnp.bfloat16), 3),),
    ],
)
@pytest.mark.sweep(5)
def test_stages_around_our_optimizers(parts):
    assert_moves_as_in_float32(adam_jax.chain(*parts), mean=2.5, value=jnp.float32(1))


@pytest.mark.parametrize(
    ("parts", "gradient"),
    [
        ([optax.sgd(RATE)], 1.0),
        ([optax.trace(0.0)], -RATE),
        ([adam_jax.sgd(RATE), optax.contrib.reduce_on_plateau(min_scale=1.0)], 1.0),
    ],
)
def test_a_gradient_that_never_varies_and_a_state_with_no_count(parts, gradient):
    actual = movement(adam_jax.chain(*parts), jnp.bfloat16, mean=gradient, spread=0, value=1.0)
    np.testing.assert_allclose(actual, 0.2, rtol=0.01)


def test_float32_results_and_state_are_those_of_optax_chain():
    def parts(library):
        accumulated = optax.MultiSteps(library.sgd(0.5, 0.9), 2).gradient_transformation()
        return optax.clip_by_global_norm(1.0), library.adamw(0.1), accumulated, optax.ema(0.5)

    grads = {"w": noisy(12, 8), "b": noisy(12, 1)[:, 0]}
    ours, theirs = (
        run(adam_jax.chain(*parts(adam_jax)), grads),
        run(optax.chain(*parts(optax)), grads),
    )
    assert types(ours) == types(theirs)
    chex.assert_trees_all_close(ours, theirs, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("state_format", "dtype", "sizes"),
    [
        ("auto", jnp.bfloat16, (4, 4)),
        ("auto", jnp.float16, (4, 8)),
        ("float32", jnp.bfloat16, (4, 8)),
        ("16bit", jnp.float32, (2, 4)),
        ("8bit", jnp.bfloat16, (2, 2)),
    ],
)
@pytest.mark.sweep(3)
def test_the_state_format_reaches_every_part(state_format, dtype, sizes):
    parts = optax.MultiSteps(optax.identity(), 2), adam_jax.adam(0.1)
    tx, params = adam_jax.chain(*parts, state_format=state_format), jnp.ones(100, dtype)
    state = tx.init(params)
    assert types(tx.update(params, state, params)[1]) == types(state)
    assert tuple(sum(x.nbytes for x in jax.tree.leaves(s) if x.ndim) // 100 for s in state) == sizes


def test_16_bit_state_of_an_optax_part_does_not_stick():
    tx = adam_jax.chain(optax.ema(0.9999, debias=False), state_format="16bit")
    _, _, (state, _) = run(tx, np.ones((5000, 1024), np.float32))
    assert state.ema.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.float64(state.ema).mean(), 1 - 0.9999**5000, rtol=0.01)


def test_lookahead_and_extra_arguments_that_are_functions():
    tx = adam_jax.chain(optax.lookahead(adam_jax.sgd(0.25), 1, 0.5))
    params = optax.LookaheadParams.init_synced(jnp.ones(2, jnp.bfloat16))
    updates, _ = tx.update(params.fast, tx.init(params), params)
    np.testing.assert_array_equal(np.float32(updates), -0.125)

    tx, x, loss = adam_jax.chain(optax.lbfgs()), jnp.ones(2), lambda x: (x**2).sum()
    updates, _ = tx.update(2 * x, tx.init(x), x, value=loss(x), grad=2 * x, value_fn=loss)
    assert loss(x + updates) < loss(x) / 4


def test_a_frozen_leaf_stays_frozen_through_every_part():
    tx = adam_jax.chain(adam_jax.adam(0.1), optax.trace(0.9), adam_jax.add_decayed_weights(0.1))
    params = {"a": jnp.ones(2, jnp.bfloat16), "b": jnp.ones(2, jnp.bfloat16)}
    _, state = tx.update(params, tx.init(params), params)
    updates, after = tx.update({**params, "b": None}, state, params)
    assert not updates["b"].any() and updates["a"].all() and types(after) == types(state)


def test_derivatives_pass_through_narrow_state():
    def total(rate, dtype):
        tx = adam_jax.chain(optax.scale(-rate), optax.trace(0.5))
        return run(tx, jnp.ones((3, 2)), jnp.ones(2, dtype))[0].sum()

    np.testing.assert_allclose(jax.grad(total)(0.01, jnp.bfloat16), -2 * (1 + 1.5 + 1.75))


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        (adam_jax.scale_by_moments(0.8, 0.9), reference.adam),
        (adam_jax.scale_by_infinity_norm(0.8, 0.9), reference.adamax),
    ],
)
def test_bias_correction_takes_the_betas_of_the_stage_before_it(stage, expected):
    tx, grads = adam_jax.chain(stage, optax.scale(2.0), adam_jax.bias_correction()), noisy(20)
    assert relative_error(updates_of(tx, grads), 2 * expected(grads, 0.8, 0.9)) < 3e-6


MOMENTS, CORRECTION = adam_jax.scale_by_moments(), adam_jax.bias_correction


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ((MOMENTS, CORRECTION(0.9, 0.99)), "betas differ.*b2=0.99"),
        ((MOMENTS, CORRECTION(0.8, 0.999)), "betas differ.*b1=0.8"),
        ((MOMENTS, CORRECTION(0.9, None)), "betas differ.*b2=None"),
        ((CORRECTION(), MOMENTS), "placed first"),
        ((optax.clip(1.0), CORRECTION(0.9, 0.999), MOMENTS), "placed first"),
        ((MOMENTS, CORRECTION(), CORRECTION()), "twice"),
        ((adam_jax.scale_by_adam(), CORRECTION()), "twice"),
        ((adam_jax.scale_by_infinity_norm(), CORRECTION(0.9, 0.999)), "norm.*Leave b2 out"),
        ((optax.chain(MOMENTS, CORRECTION()),), "pass b1 and b2"),
        ((adam_jax.adam,), "takes transformations"),
        ((adam_jax.chain(master_bits=32),), "outermost"),
    ],
)
def test_mistakes_are_named(parts, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(adam_jax.chain(*parts), noisy(1))
