"""`step_in_backward` gives the usual step's result or an error, and holds no whole gradient."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import adam_jax
from benchmarks.llama import Llama
from tests.core import stacked_models as models
from tests.core.stacked_models import NOT_STACKED, STACKED, TOKENS, scanned, with_body
from tests.helpers import mean, types

RATE = optax.linear_schedule(0.01, 0.005, 3)
ADAMW = adam_jax.adamw(RATE, eps=1e-3)


def usual_step(loss, tx, max_norm=None):
    def step(params, state, *args):
        value, grads = jax.value_and_grad(loss)(params, *args)
        norm = optax.tree.norm(optax.tree.cast(grads, "f"))
        if max_norm:
            grads, _ = optax.clip_by_global_norm(max_norm).update(optax.tree.cast(grads, "f"), ())
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value, norm

    return step


def three_steps(make, params, loss, tx, max_norm):
    step, results = jax.jit(make(loss, tx, max_norm=max_norm)), (params, tx.init(params))
    for _ in range(3):
        results = step(*results[:2], TOKENS)
    return results


def assert_takes_the_usual_step(params, loss, tx=ADAMW, max_norm=None, reference=None):
    actual = three_steps(adam_jax.step_in_backward, params, loss, tx, max_norm)
    expected = three_steps(usual_step, params, loss, reference or tx, max_norm)
    assert types(actual) == types(expected)
    chex.assert_trees_all_close(*jax.device_get((actual, expected)), rtol=2e-4, atol=2e-6)


def loops_that_write(step, *arguments):
    """How many loops overwrite a slice of a stack, which `lax.scan` alone never shows."""
    scans = [e for e in jax.make_jaxpr(step)(*arguments).eqns if e.primitive.name == "scan"]
    return sum("dynamic_update_slice" in str(scan.params["jaxpr"]) for scan in scans)


@pytest.mark.parametrize("max_norm", [None, 0.1])
@pytest.mark.parametrize("name", [*STACKED, *NOT_STACKED])
@pytest.mark.sweep(5)
def test_each_way_to_write_a_model(name, max_norm):
    params, loss = {**STACKED, **NOT_STACKED}[name]()
    assert_takes_the_usual_step(params, loss, ADAMW, max_norm, optax.adamw(RATE, eps=1e-3))
    step = adam_jax.step_in_backward(loss, ADAMW, max_norm=max_norm)
    loops = 2 if name == "two stacks" else name in STACKED
    assert loops_that_write(step, params, ADAMW.init(params), TOKENS) == loops


def test_under_the_next_defaults_of_jax(each_next_default):
    params, loss = STACKED["remat"]()
    tx = adam_jax.adamw(RATE, eps=1e-3, state_format="16bit")
    assert_takes_the_usual_step(params, loss, tx, max_norm=0.1)
    step = adam_jax.step_in_backward(loss, tx)
    assert loops_that_write(step, params, tx.init(params), TOKENS) == 1


def test_nnx_scan(nnx):
    params, loss = models.in_nnx(nnx)
    assert_takes_the_usual_step(params, loss, max_norm=0.1)
    step = adam_jax.step_in_backward(loss, ADAMW)
    assert loops_that_write(step, params, ADAMW.init(params), TOKENS) == 1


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
    assert_takes_the_usual_step(*STACKED["remat"](), OPTIMIZERS[name], max_norm)


@pytest.mark.parametrize(
    "options",
    [{}, {"state_format": "8bit"}, {"state_format": "16bit", "master_bits": 24, "offload": True}],
    ids=str,
)
@pytest.mark.sweep(2)
def test_16_bit_weights_get_the_noise_of_the_usual_step(options, either_arithmetic):
    def loss(params, _):  # Its gradient is exactly 1, so that every bit can be compared.
        return jax.lax.scan(lambda x, w: (x + w.astype("f").sum(), None), 0.0, params)[0]

    tx, params = adam_jax.chain(adam_jax.adam(1e-3), **options), jnp.ones((4, 32, 32), jnp.bfloat16)
    actual, expected = (
        three_steps(make, params, loss, tx, None)[:2]
        for make in (adam_jax.step_in_backward, usual_step)
    )
    chex.assert_trees_all_equal(*jax.device_get((actual, expected)), strict=True)
    weights = adam_jax.master_weights(*actual[::-1]) if "master_bits" in options else actual[0]
    np.testing.assert_allclose(1 - mean(weights), 3e-3, rtol=0.05)
    assert (weights[0] != weights[1]).any()


@pytest.mark.parametrize(
    "tx",
    [
        adam_jax.chain(optax.clip_by_global_norm(1.0), ADAMW),
        optax.apply_if_finite(ADAMW, 3),
        adam_jax.chain(ADAMW, skip_nonfinite=True),
        adam_jax.lamb(0.01),
        optax.adafactor(0.01),
        optax.flatten(ADAMW),
        optax.noisy_sgd(0.1, key=0),
        optax.stateless_with_tree_map(
            lambda g, _: jnp.hstack([x / x.std() for x in jnp.split(g, 2, 1)])
        ),
        optax.stateless_with_tree_map(lambda g, _: g - g.mean(0)),
        optax.stateless_with_tree_map(lambda g, _: g[::-1]),
        optax.stateless(lambda g, _: optax.tree.scale(g["embed"].sum(), g)),
    ],
)
def test_an_optimizer_that_mixes_layers_or_leaves_is_refused(tx):
    params, loss = STACKED["scan"]()
    with pytest.raises(ValueError, match=r"cannot update params\['layers'\].*max_norm"):
        jax.eval_shape(adam_jax.step_in_backward(loss, tx), params, tx.init(params), TOKENS)


def picked(x, layers, stride=1):
    def block(index, x):
        return models.layer(x, jax.tree.map(lambda w: w[stride * index], layers))[0]

    return jax.lax.fori_loop(0, models.LAYERS // stride, block, x)


@pytest.mark.parametrize("max_norm", [None, 1.0])
@pytest.mark.parametrize(
    "body",
    [
        picked,
        lambda x, layers: scanned(x, {**layers, "w": layers["w"] + x[0, 0, :, None] * x[0, 0]}),
        lambda x, layers: picked(x, layers, stride=2),
        lambda x, layers: scanned(x, jax.tree.map(lambda w: w[np.array([2, 0, 1, 3])], layers)),
        lambda x, layers: scanned(x, jax.tree.map(lambda w: jnp.repeat(w, 2, 0), layers)),
        lambda x, w: scanned(x, {"w": jnp.tile(w["w"], (2, 1, 1)), "b": jnp.tile(w["b"], (2, 1))}),
        lambda x, layers: scanned(scanned(x, layers), layers),
        lambda x, layers: scanned(x, jax.tree.map(lambda w: w[1:], layers)),
        lambda x, layers: scanned(x @ layers["w"][0] + layers["b"][0], layers),
        lambda x, layers: scanned(x, layers) @ layers["w"][0] + layers["b"][0],
        lambda x, layers: jax.lax.map(lambda row: scanned(row, layers), x),
        lambda x, layers: jax.lax.cond(x.sum() > 0, scanned, lambda x, _: x, x, layers),
    ],
)
def test_a_scanned_weight_that_cannot_be_updated_in_its_loop_is_named(body, max_norm):
    params, loss = with_body(body)()
    step = adam_jax.step_in_backward(loss, ADAMW, max_norm=max_norm)
    with pytest.raises(ValueError, match=r"params\['layers'\]\['.'\] is scanned, but cannot"):
        jax.eval_shape(step, params, ADAMW.init(params), TOKENS)


@pytest.mark.parametrize(
    "tx",
    [
        adam_jax.chain(ADAMW, state_format="8bit", master_bits=24, offload=True),
        adam_jax.chain(ADAMW, skip_nonfinite=True),
        optax.adamw(RATE),
    ],
)
@pytest.mark.sweep(3)
def test_a_step_whose_norm_is_not_finite_changes_nothing(tx):
    params, loss = STACKED["scan"]()
    params = optax.tree.cast(params, jnp.bfloat16)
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


@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_a_derivative_through_the_step_is_refused(wrap):
    params, loss = STACKED["scan"]()

    def after_a_step(scale):
        step = adam_jax.step_in_backward(lambda p: scale * loss(p, TOKENS), ADAMW)
        return loss(step(params, ADAMW.init(params))[0], TOKENS)

    with pytest.raises(TypeError, match="Cannot differentiate through step_in_backward"):
        jax.grad(wrap(after_a_step))(1.0)


@pytest.mark.parametrize("max_norm", [None, 1.0])
@pytest.mark.sweep(2)
def test_aux_and_keyword_arguments(max_norm):
    params, loss = STACKED["scan"]()

    def with_aux(params, *, tokens, name):
        return loss(params, tokens), {"name": name, "size": tokens.size * params["embed"][0, 0]}

    step = adam_jax.step_in_backward(with_aux, ADAMW, max_norm=max_norm, has_aux=True)
    value, aux = step(params, ADAMW.init(params), tokens=TOKENS, name="a")[2]
    np.testing.assert_allclose(value, loss(params, TOKENS), rtol=1e-6)
    assert aux == with_aux(params, tokens=TOKENS, name="a")[1]


def test_what_would_give_a_wrong_norm_or_an_obscure_error_is_refused():
    params, loss = STACKED["scan"]()
    step, state = adam_jax.step_in_backward(loss, ADAMW, max_norm=1.0), ADAMW.init(params)
    with pytest.raises(TypeError, match=r"params\['n'\] is int32"):
        step({**params, "n": jnp.int32(1)}, state, TOKENS)
    with jax.set_mesh(
        jax.make_mesh((4,), ("x",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    ):
        with pytest.raises(ValueError, match="one device's gradients"):
            jax.shard_map(step, in_specs=P(), out_specs=P())(params, state, TOKENS)
        by_layers = jax.tree.map(lambda x: jax.device_put(x, P("x")) if x.ndim == 3 else x, state)
        with pytest.raises(ValueError, match="sharded by layers"):
            jax.eval_shape(step, params, by_layers, TOKENS)


@pytest.mark.parametrize("max_norm", [0, -1.0, np.nan])
def test_a_bad_max_norm(max_norm):
    with pytest.raises(ValueError, match="max_norm must be above 0"):
        adam_jax.step_in_backward(sum, ADAMW, max_norm=max_norm)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_fully_sharded_with_no_collective_of_its_own_but_the_norm_s(kind):
    mesh = jax.make_mesh((8,), ("x",), (kind,), devices=jax.devices("cpu"))
    by_rows, explicit = P("x"), kind == AxisType.Explicit

    def block(x, w):
        return x + jnp.tanh(jnp.matmul(x, w, out_sharding=by_rows if explicit else None)), None

    def loss(params, x):
        return (jax.lax.scan(jax.checkpoint(block), x, params)[0].astype("f") ** 2).mean()

    def large_collectives(compiled):
        found = re.findall(
            r"= (.*?) (all-\w+|collective-\w+|reduce-scatter)[\w-]*\(", compiled.as_text()
        )
        return sorted(name for shapes, name in found if re.search(r"\[\d+,\d+", shapes))

    tx = adam_jax.adamw(0.01, eps=1e-3, state_format="16bit")
    with jax.set_mesh(mesh):
        params = jax.device_put(models.normal(4, 16, 16), NamedSharding(mesh, P(None, "x")))
        arguments = params, tx.init(params), jax.device_put(models.normal(8, 16), by_rows)
        ours, usual = (
            jax.jit(make(loss, tx)).lower(*arguments).compile()
            for make in (adam_jax.step_in_backward, usual_step)
        )
        actual, expected = ours(*arguments), usual(*arguments)
    assert large_collectives(ours) == large_collectives(usual) != []
    for array in actual[0], actual[1][0].mu_nu_16bit:
        assert array.sharding.is_equivalent_to(params.sharding, 3)
    chex.assert_trees_all_close(actual[::3], expected[::3], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("max_norm", [None, 1.0])
@pytest.mark.parametrize("state_format", ["auto", "8bit"])
@pytest.mark.sweep(3)
def test_a_cpu_needs_under_a_byte_of_temporaries_for_each_parameter(state_format, max_norm):
    model, tx = Llama(24, 128, 344, 4, 64), adam_jax.adamw(0.1, state_format=state_format)
    params = model.shapes(jnp.float32)
    arguments = params, jax.eval_shape(tx.init, params), jnp.zeros((1, 9), int)
    step = jax.jit(
        adam_jax.step_in_backward(model.loss, tx, max_norm=max_norm), donate_argnums=(0, 1)
    )
    temporary = step.lower(*arguments).compile().memory_analysis().temp_size_in_bytes
    assert temporary < model.size


def test_a_stack_on_axis_1_is_not_copied_for_the_forward_pass():
    def loss(stack, x):
        layer = jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None))
        return jax.lax.scan(layer, x, stack.swapaxes(0, 1))[0].sum()

    stack, step = jnp.ones((128, 24, 128)), adam_jax.step_in_backward(loss, ADAMW)
    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(stack, ADAMW.init(stack), stack[0, :1])
    assert lowered.compile().memory_analysis().temp_size_in_bytes < stack.size
