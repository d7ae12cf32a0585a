"""`step_in_backward` takes an optimizer as people write it, in as few passes as it needs."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adam_jax
from tests.core import stacked_models as models
from tests.core.backward_helpers import (
    ADAMW,
    CLIP,
    CLIPPED,
    RATE,
    assert_takes_the_usual_step,
    plan_of,
    three_steps,
)
from tests.core.stacked_models import NOT_STACKED, STACKED, TOKENS
from tests.helpers import types


def by_layer(updates, _):
    rates = jnp.arange(1.0, models.LAYERS + 1)
    return {**updates, "layers": jax.tree.map(lambda u: (u.T * rates).T, updates["layers"])}


ONLY_W = {"embed": False, "layers": {"w": True, "b": False}}
MUON_AXES = {"embed": None, "layers": {"w": optax.contrib.MuonDimensionNumbers(1, 2), "b": None}}
OPTIMIZERS = {
    "optax": optax.adamw(RATE, eps=1e-3, mask=ONLY_W),
    "a mask by shape": adam_jax.adamw(
        0.01,
        eps=1e-3,
        weight_decay=1.0,
        mask=lambda p: jax.tree.map(lambda w: w.shape[0] == models.LAYERS, p),
    ),
    "partition": adam_jax.chain(optax.partition({True: ADAMW, False: optax.set_to_zero()}, ONLY_W)),
    "accumulated": adam_jax.chain(optax.MultiSteps(ADAMW, 2), adam_jax.average_weights(0.5)),
    "injected": optax.inject_hyperparams(adam_jax.radam)(RATE, b2=0.5),
    "conditional": optax.conditionally_mask(optax.sgd(0.1, 0.9), lambda step: step != 1),
    "a rate for each layer": adam_jax.chain(ADAMW, optax.stateless(by_layer)),
    "logged": adam_jax.chain(ADAMW, optax.snapshot("norm", optax.tree.norm)),
    "muon": optax.contrib.muon(0.01, adam_eps_root=1e-6, muon_weight_dimension_numbers=MUON_AXES),
    "offloaded": adam_jax.chain(ADAMW, offload=True),
}


@pytest.mark.parametrize("max_norm", [None, 0.1])
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.sweep(5)
def test_optimizers_that_work_by_layers(name, max_norm):
    (params, loss), tx = STACKED["remat"](), OPTIMIZERS[name]
    trained = ONLY_W if name == "partition" else True
    assert_takes_the_usual_step(params, loss, tx, max_norm, trained=trained)
    assert plan_of(params, loss, tx, max_norm).passes == (2 if max_norm else 1)


def each_leaf(function):
    return optax.chain(optax.stateless_with_tree_map(lambda g, _: function(g)), optax.sgd(0.1))


def with_others_frozen(tx):
    return optax.partition({True: tx, False: optax.set_to_zero()}, ONLY_W)


# Each optimizer, and its passes on a stacked model and on an unrolled one.
WITH_TOTALS = {
    "clipped": (CLIPPED, 2, 2),
    "clipped by Optax": (optax.chain(CLIP, optax.adamw(RATE, eps=1e-3)), 2, 2),
    "a loss scale": (adam_jax.chain(optax.scale(1 / 4), CLIP, ADAMW, skip_nonfinite=True), 2, 2),
    "the mean clipped": (adam_jax.chain(optax.MultiSteps(CLIPPED, 2)), 2, 2),
    "Optax's mean clipped": (optax.MultiSteps(optax.chain(CLIP, optax.sgd(0.1)), 2), 2, 2),
    "apply_if_finite": (optax.apply_if_finite(ADAMW, 3), 2, 2),
    "skip_nonfinite": (adam_jax.chain(ADAMW, skip_nonfinite=True, offload=True), 2, 2),
    "skipping in a group": (
        optax.partition({"all": adam_jax.chain(ADAMW, skip_nonfinite=True)}, "all"),
        *(2, 2),
    ),
    "skip_large_updates": (
        optax.MultiSteps(
            ADAMW, 2, should_skip_update_fn=lambda *a: optax.skip_large_updates(*a, 0.8)
        ),
        *(2, 2),
    ),
    "lamb": (adam_jax.lamb(0.01, eps=1e-3), 2, 1),
    "clipped lamb": (adam_jax.chain(CLIP, adam_jax.lamb(0.01, eps=1e-3)), 3, 2),
    "adafactor": (optax.adafactor(0.01, min_dim_size_to_factor=8), 2, 1),
    "mechanic": (optax.contrib.mechanize(optax.sgd(0.1)), 3, 3),
    "polyak": (optax.polyak_sgd(0.1), 2, 2),
    "vdot": (optax.stateless(lambda g, _: optax.tree.scale(-optax.tree.vdot(g, g), g)), 2, 2),
    "a mean over the layers": (each_leaf(lambda g: g - g.mean(0)), 2, 1),
    "the largest": (each_leaf(lambda g: g / abs(g).max()), 2, 1),
    "the median layer": (
        each_leaf(lambda g: g / jnp.median(abs(g).sum(range(1, g.ndim)))),
        *(3, 1),
    ),
    "halves": (each_leaf(lambda g: jnp.hstack([x / x.std() for x in jnp.hsplit(g, 2)])), 3, 1),
    "another leaf's sum": (
        optax.stateless(lambda g, _: optax.tree.scale(abs(g["embed"]).mean(), g)),
        *(2, 2),
    ),
    "reduce_on_plateau": (
        optax.chain(ADAMW, optax.contrib.reduce_on_plateau(rtol=0.5, patience=1)),
        1,
        1,
    ),
}


@pytest.mark.parametrize("model", ["reversed", "unrolled under remat"])
@pytest.mark.parametrize("name", WITH_TOTALS)
@pytest.mark.sweep(5)
def test_optimizers_that_need_totals(name, model):
    assert_takes_the_usual_step(*(STACKED | NOT_STACKED)[model](), WITH_TOTALS[name][0])


@pytest.mark.parametrize("name", WITH_TOTALS)
def test_the_number_of_passes(name):
    tx, *passes = WITH_TOTALS[name]
    assert [plan_of(*m(), tx).passes for m in (STACKED["scan"], NOT_STACKED["unrolled"])] == passes


def test_an_optimizer_that_takes_other_extra_arguments_gets_no_value():
    tx = optax.chain(optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.1)))
    assert plan_of(*STACKED["scan"](), tx).in_loop == ["params['layers']['w']"]


def test_a_check_in_a_schedule_raises_only_when_it_fails():
    def rate(count):
        return eqx.error_if(jnp.float32(0.01), count > 2, "The run is over.")

    (params, loss), tx = STACKED["scan"](), optax.apply_if_finite(optax.sgd(rate), 3)
    step = adam_jax.step_in_backward(loss, tx)
    params, state = jax.block_until_ready(three_steps(step, params, tx))[:2]
    with pytest.raises(Exception, match="The run is over"):
        jax.block_until_ready(jax.jit(step)(params, state, TOKENS))


def test_weights_that_are_scalars_add_no_pass():
    params, loss = STACKED["scan"]()
    params |= {"gains": [jnp.float32(1), jnp.ones(1), jnp.float32(2)]}

    def with_gains(params, tokens):
        return loss(params, tokens) * jnp.hstack(params["gains"]).prod()

    assert plan_of(params, with_gains, CLIPPED).passes == 2
    assert_takes_the_usual_step(params, with_gains, CLIPPED)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("max_norm", [None, 1.0])
@pytest.mark.parametrize(
    "wrap", [adam_jax.chain, lambda tx: optax.conditionally_mask(tx, jnp.isfinite)]
)
def test_a_gradient_that_is_never_read_is_not_computed(wrap, max_norm, dtype):
    params, loss = STACKED["scan"]()
    params, tx = optax.tree.cast(params, dtype), wrap(with_others_frozen(ADAMW))

    def untouchable(params, tokens):
        embed = jax.custom_jvp(lambda table: table)
        embed.defjvp(lambda *_: pytest.fail("The embedding was differentiated."))
        return loss({**params, "embed": embed(params["embed"])}, tokens)

    plan = plan_of(params, untouchable, tx, max_norm)
    assert plan[1:] == (["params['layers']['w']"], [], ["params['embed']", "params['layers']['b']"])


def test_clipping_inside_the_trained_group():
    tx = adam_jax.chain(with_others_frozen(CLIPPED))
    assert_takes_the_usual_step(*STACKED["scan"](), tx, trained=ONLY_W)


@pytest.mark.parametrize("inner", [adam_jax.adam(1e-2, eps=1e-12), optax.sgd(6e4, momentum=0.5)])
def test_max_norm_does_not_narrow_float16_gradients_to_zero(inner):
    params, loss = STACKED["scan"]()
    tx = with_others_frozen(inner)
    step = jax.jit(adam_jax.step_in_backward(loss, tx, max_norm=1e-7))

    def moved(dtype):
        start = optax.tree.cast(params, dtype)
        end, state = step(start, first := tx.init(start), TOKENS)[:2]
        assert types(state) == types(first)
        return np.float64(end["layers"]["w"]) - np.float64(start["layers"]["w"])

    actual, expected = moved(jnp.float16), moved(jnp.float32)
    assert (actual * expected).sum() / (expected**2).sum() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    "tx",
    [
        optax.flatten(ADAMW),
        optax.noisy_sgd(0.1, key=0),
        each_leaf(lambda g: g[::-1]),
        each_leaf(lambda g: jnp.linalg.qr(g)[0] if g.ndim == 3 else g),
    ],
)
def test_an_optimizer_that_needs_whole_gradients_is_blamed(tx):
    with pytest.raises(
        ValueError, match=r"^The optimizer (cannot update params\['layers'\]|joins)"
    ):
        plan_of(*STACKED["scan"](), tx)


def test_joining_the_gradients_of_an_unrolled_model_is_refused():
    with pytest.raises(ValueError, match="Remove optax.flatten"):
        plan_of(*NOT_STACKED["unrolled"](), optax.flatten(ADAMW))


@pytest.mark.parametrize(
    ("wrap", "runs"),
    [
        (lambda tx: tx, 1),
        (lambda tx: optax.conditionally_mask(tx, lambda step: step > 0), 1),
        (lambda tx: optax.conditionally_mask(tx, lambda step: step > 5), 0),
    ],
)
def test_only_the_taken_branch_of_a_cond_that_touches_no_stack_runs(wrap, runs):
    seen = []

    def costly(table):
        return jax.pure_callback(lambda x: seen.append(1) or x, jax.typeof(table), table)

    def update(updates, count, _):
        table = jax.lax.cond(count == 0, costly, lambda table: table, updates["embed"])
        return {**updates, "embed": table}, count + 1

    params, loss = STACKED["scan"]()
    tx = wrap(optax.chain(optax.GradientTransformation(lambda _: jnp.int32(0), update), ADAMW))
    jax.block_until_ready(three_steps(adam_jax.step_in_backward(loss, tx), params, tx))
    assert len(seen) == runs


@pytest.mark.parametrize(
    "tx",
    [
        adam_jax.chain(ADAMW, state_format="8bit", master_bits=24, offload=True),
        adam_jax.chain(ADAMW, skip_nonfinite=True),
        optax.adamw(RATE),
        optax.partition({"all": adam_jax.chain(ADAMW, skip_nonfinite=True)}, "all"),
        optax.apply_if_finite(ADAMW, 3),
    ],
)
@pytest.mark.sweep(2)
def test_a_step_whose_norm_is_not_finite_changes_nothing(tx):
    params, loss = STACKED["scan"]()
    params = optax.tree.cast(params, jnp.bfloat16)
    assert plan_of(params, loss, tx, max_norm=np.inf).passes == 2
    step = jax.jit(adam_jax.step_in_backward(lambda p, s: s * loss(p, TOKENS), tx, max_norm=np.inf))
    before = step(params, tx.init(params), 1.0)[:2]
    assert (before[0]["layers"]["w"] != params["layers"]["w"]).any()
    for scale in np.nan, np.inf, 1e30:
        weights, state, _, norm = step(*before, scale)
        if "SkipState" in str(state):
            assert optax.tree.get(state, "skipped_steps") == 1
            state = optax.tree.set(state, skipped_steps=jnp.int32(0))
        chex.assert_trees_all_equal(*jax.device_get(((weights, state), before)), strict=True)
        assert not np.isfinite(norm)
