"""`step_in_backward` gives the usual step's result on each model, or an error with the cause."""

import re

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import adam_jax
from adam_jax.backward import axes, fused, loops
from tests.core import stacked_models as models
from tests.core.backward_helpers import (
    ADAMW,
    CLIPPED,
    RATE,
    assert_takes_the_usual_step,
    loops_that_write,
    plan_of,
    three_steps,
    usual_step,
)
from tests.core.stacked_models import NOT_STACKED, STACKED, TOKENS, scanned, with_body
from tests.helpers import mean


@pytest.mark.parametrize("max_norm", [None, 0.1])
@pytest.mark.parametrize("name", [*STACKED, *NOT_STACKED])
@pytest.mark.sweep(5)
def test_each_way_to_write_a_model(name, max_norm):
    params, loss = {**STACKED, **NOT_STACKED}[name]()
    assert_takes_the_usual_step(params, loss, ADAMW, max_norm, optax.adamw(RATE, eps=1e-3))
    step = adam_jax.step_in_backward(loss, ADAMW, max_norm=max_norm)
    stacks = 2 if name == "two stacks" else name in STACKED
    assert loops_that_write(step, params, ADAMW.init(params), TOKENS) == stacks
    assert bool(plan_of(params, loss, ADAMW).in_loop) == bool(stacks)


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
        three_steps(make(loss, tx), params, tx)[:2]
        for make in (adam_jax.step_in_backward, usual_step)
    )
    chex.assert_trees_all_equal(*jax.device_get((actual, expected)), strict=True)
    weights = adam_jax.master_weights(*actual[::-1]) if "master_bits" in options else actual[0]
    np.testing.assert_allclose(1 - mean(weights), 3e-3, rtol=0.05)
    assert (weights[0] != weights[1]).any()


def picked(x, layers, stride=1):
    def block(index, x):
        return models.layer(x, jax.tree.map(lambda w: w[stride * index], layers))[0]

    return jax.lax.fori_loop(0, models.LAYERS // stride, block, x)


def through(change):
    return lambda x, layers: scanned(x, {**layers, "w": change(layers["w"])})


@jax.custom_vjp
def opaque(w):
    return w


def on_the_host(g):
    return jax.pure_callback(np.copy, jax.ShapeDtypeStruct(g.shape, g.dtype), g)


opaque.defvjp(lambda w: (w, None), lambda _, g: (on_the_host(g),))
REFUSED = {
    "picks each layer out": [
        lambda x, layers: eqx.internal.scan(models.layer, x, layers, kind="checkpointed")[0],
        picked,
        lambda x, layers: picked(x, layers, stride=2),
    ],
    "other work on it outside": [
        lambda x, layers: scanned(x, jax.tree.map(lambda w: w[np.array([2, 0, 1, 3])], layers)),
        lambda x, layers: scanned(x, jax.tree.map(lambda w: jnp.repeat(w, 2, 0), layers)),
        lambda x, w: scanned(x, {"w": jnp.tile(w["w"], (2, 1, 1)), "b": jnp.tile(w["b"], (2, 1))}),
        lambda x, layers: scanned(x, jax.tree.map(lambda w: w[1:], layers)),
        lambda x, layers: scanned(x @ layers["w"][0] + layers["b"][0], layers),
        lambda x, layers: scanned(x, layers) @ layers["w"][0] + layers["b"][0],
        through(lambda w: jax.lax.cond(w.sum() > 0, jnp.sin, jnp.cos, w)),
        through(lambda w: jax.lax.map(jnp.sin, w)),
        through(lambda w: w.at[0, 0].set(0.0)),
        through(lambda w: jnp.cumsum(w, 0)),
        through(jax.checkpoint(jnp.sin)),
        through(opaque),
    ],
    "Join the batches": [
        lambda x, layers: scanned(scanned(x, layers), layers),
        lambda x, layers: scanned(x, layers) - scanned(x[::-1], layers),
    ],
    "inside another loop, a cond": [
        lambda x, layers: jax.lax.map(lambda row: scanned(row, layers), x),
        lambda x, layers: jax.lax.cond(x.sum() > 0, scanned, lambda x, _: x, x, layers),
    ],
}


@pytest.mark.parametrize("tx", [ADAMW, CLIPPED], ids=["one pass", "two"])
@pytest.mark.parametrize(("cause", "body"), [(c, b) for c in REFUSED for b in REFUSED[c]])
def test_a_scanned_weight_that_cannot_be_updated_in_its_loop_is_named(cause, body, tx):
    with pytest.raises(ValueError, match=rf"params\['layers'\]\['w'\] is scanned, but .*{cause}"):
        plan_of(*with_body(body)(), tx)


def test_layers_that_the_loss_stacks_are_refused():
    def body(x, layers):
        return scanned(x, jax.tree.map(lambda *each: jnp.stack(each), *layers))

    layers = [{"w": models.normal(8, 8), "b": models.normal(8)}] * 3
    with pytest.raises(ValueError, match=r"\[0\]\['w'\] is scanned.* stacked in the params"):
        plan_of(*models.language_model(layers, body), ADAMW)


@pytest.mark.parametrize("parts", [lambda w: [w[i] for i in range(len(w))], jnp.unstack])
def test_a_python_loop_over_a_stack_is_refused(parts):
    def body(x, layers):
        return models.unrolled(x, [{"w": w, "b": 0} for w in parts(layers["w"])])

    params, loss = with_body(body)()
    with pytest.raises(ValueError, match=r"takes params\['layers'\]\['w'\] apart by index"):
        plan_of(params, loss, ADAMW)
    assert not plan_of(params | {"embed": models.normal(999, 8)}, loss, ADAMW).in_loop


def counting(calls):
    """A layer that reports each time that its backward pass runs."""

    @jax.custom_vjp
    def counted(x):
        return x

    counted.defvjp(lambda x: (x, None), lambda _, g: (calls(g) or g,))
    return with_body(lambda x, w: jax.lax.scan(lambda x, w: models.layer(counted(x), w), x, w)[0])()


@pytest.mark.parametrize("kind", ["callback", "Ref"])
def test_an_effect_in_the_backward_pass_happens_once_or_is_refused(kind):
    seen, count = [], jax.new_ref(jnp.int32(0))
    calls = {
        "callback": lambda g: jax.debug.callback(seen.append, g),
        "Ref": lambda g: jax.ref.addupdate(count, ..., jnp.int32(g.any())),
    }
    params, loss = counting(calls[kind])
    step = jax.jit(adam_jax.step_in_backward(loss, ADAMW))
    jax.block_until_ready(step(params, ADAMW.init(params), TOKENS))
    jax.effects_barrier()
    assert len(seen) + count[...] == models.LAYERS
    with pytest.raises(ValueError, match="would repeat a callback or a use of a Ref"):
        plan_of(params, loss, CLIPPED)


def test_an_effect_in_the_optimizer_happens_once_and_after_the_loop_s():
    log = jax.new_ref(jnp.float32(0))

    def logged(updates, _):
        log[...] = 10 * log[...] + 2
        return updates

    params, logging = counting(lambda g: jax.ref.addupdate(log, ..., 1.0))
    for tx, loss, expected in [(ADAMW, logging, 42), (CLIPPED, STACKED["scan"]()[1], 422)]:
        tx = optax.chain(optax.stateless(logged), tx)
        jax.jit(adam_jax.step_in_backward(loss, tx))(params, tx.init(params), TOKENS)
        assert log[...] == expected


def test_a_ref_is_read_after_it_is_written():
    largest, normalized = jax.new_ref(jnp.float32(1)), jax.custom_vjp(lambda x: x)

    def backward(_, g):
        largest[...] = abs(g).max()
        return (g / largest[...],)

    normalized.defvjp(lambda x: (x, None), backward)
    assert_takes_the_usual_step(*with_body(lambda x, w: normalized(scanned(x, w)))())


def through_a_ref(x):
    scratch = jax.new_ref(jnp.concatenate([0 * x, x]))
    scratch[: len(x)] = x
    return scratch[: len(x)]


def test_a_ref_that_the_loss_makes():
    assert_takes_the_usual_step(*with_body(lambda x, w: through_a_ref(scanned(x, w)))())

    def body(x, layers):
        return jax.lax.scan(
            jax.checkpoint(lambda x, w: models.layer(through_a_ref(x), w)), x, layers
        )[0]

    assert_takes_the_usual_step(*with_body(body)(), CLIPPED)


def test_a_scanned_ref():
    sizes = jax.new_ref(jnp.zeros(models.LAYERS))

    def block(x, inputs):
        weights, size = inputs
        size[...] += jax.lax.stop_gradient(weights["w"]).sum()
        return models.layer(x, weights)

    params, loss = with_body(
        lambda x, w: jax.lax.scan(block, x, (jax.tree.map(jnp.sinh, w), sizes))[0]
    )()
    jax.jit(adam_jax.step_in_backward(loss, CLIPPED))(params, CLIPPED.init(params), TOKENS)
    np.testing.assert_allclose(sizes[...], np.sinh(params["layers"]["w"]).sum((1, 2)), rtol=1e-4)
    assert_takes_the_usual_step(params, loss, CLIPPED)


@pytest.mark.parametrize("tx", [ADAMW, optax.sgd(0.1)])
def test_strict_promotion_and_checks_for_leaks(tx):
    params, loss = STACKED["scan"]()
    params = params | {"gain": jnp.ones(3, jnp.bfloat16), "phase": jnp.ones(3, jnp.complex64)}
    step, state = adam_jax.step_in_backward(loss, tx, max_norm=jnp.float32(1)), tx.init(params)
    with jax.numpy_dtype_promotion("strict"), jax.checking_leaks():
        assert jax.eval_shape(step, params, state, TOKENS)[3].dtype == jnp.float32


def test_export_for_cuda_with_the_documented_option():
    params, loss = STACKED["scan"]()
    check = jax.export.DisabledSafetyCheck.custom_call("LayoutConstraint")
    step, state = jax.jit(adam_jax.step_in_backward(loss, CLIPPED)), CLIPPED.init(params)
    export = jax.export.export(step, platforms=["cuda", "cpu"], disabled_checks=[check])
    actual = export(params, state, TOKENS).call(params, state, TOKENS)
    chex.assert_trees_all_close(actual, step(params, state, TOKENS), rtol=1e-5, atol=1e-7)


def test_the_work_of_tracing_grows_linearly(monkeypatch):
    calls, operand_axes = [], axes.operand_axes
    for module in axes, fused, loops:
        monkeypatch.setattr(module, "operand_axes", lambda *a: calls.append(1) or operand_axes(*a))

    def work(rounds):
        def sinkhorn(w):
            w = jnp.exp(w)
            for turn in range(2 * rounds):
                w /= w.sum(1 + turn % 2, keepdims=True)
            return w

        params, loss = with_body(through(sinkhorn))()
        calls.clear()
        jax.eval_shape(adam_jax.step_in_backward(loss, ADAMW), params, ADAMW.init(params), TOKENS)
        return len(calls)

    assert work(4) < work(8) < 2 * work(4)
    assert work(150) < 20 * work(8)  # A recursive walk would overflow the stack.


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, lambda f: f], ids=["jit", "remat", ""])
def test_a_derivative_through_the_step_is_refused(wrap, each_next_default):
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
    with pytest.raises(TypeError, match=r"params\['f'\] is a function"):
        step({**params, "f": scanned}, state, TOKENS)
    for wrong in lambda p, t: (loss(p, t), 1), lambda p, t: loss(p, t)[None], lambda p, t: {}:
        with pytest.raises(TypeError, match="loss must return a"):
            plan_of(params, wrong, ADAMW)
    with jax.set_mesh(
        jax.make_mesh((4,), ("x",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    ):
        with pytest.raises(ValueError, match="one device's gradients"):
            jax.shard_map(step, in_specs=P(), out_specs=P())(params, state, TOKENS)
        by_layers = jax.tree.map(lambda x: jax.device_put(x, P("x")) if x.ndim == 3 else x, state)
        with pytest.raises(ValueError, match="sharded by layers"):
            step.plan(params, by_layers, TOKENS)


@pytest.mark.parametrize("max_norm", [0, -1.0, np.nan, RATE])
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
