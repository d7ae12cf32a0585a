"""`step_in_backward` keeps its saving, and takes no more than the usual step."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest

import adam_jax
from benchmarks.llama import Llama
from tests.core.backward_helpers import (
    ADAMW,
    CLIP,
    CLIPPED,
    temporaries,
    usual_step,
)


@pytest.mark.parametrize("max_norm", [None, 1.0])
@pytest.mark.parametrize("state_format", ["auto", "8bit"])
@pytest.mark.sweep(3)
def test_a_cpu_needs_under_a_byte_of_temporaries_for_each_parameter(state_format, max_norm):
    model, tx = Llama(24, 128, 344, 4, 64), adam_jax.adamw(0.1, state_format=state_format)
    params = model.shapes(jnp.float32)
    step = adam_jax.step_in_backward(model.loss, tx, max_norm=max_norm)
    assert temporaries(step, params, tx, jnp.zeros((1, 9), int)) < model.size


def test_a_stack_on_axis_1_is_not_copied_for_the_forward_pass():
    def loss(stack, x):
        layer = jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None))
        return jax.lax.scan(layer, x, stack.swapaxes(0, 1))[0].sum()

    stack, step = jnp.ones((128, 24, 128)), adam_jax.step_in_backward(loss, ADAMW)
    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(stack, ADAMW.init(stack), stack[0, :1])
    assert lowered.compile().memory_analysis().temp_size_in_bytes < stack.size


LAYERS, WIDTH = 12, 128


def block(x, w):
    return jnp.tanh(x @ w.astype(x.dtype)), None


def stacked(params, x):
    for stack in params.values():
        x, _ = jax.lax.scan(jax.checkpoint(block), x, stack)
    return x.sum()


def with_l2(params, x):
    return stacked(params, x) + optax.tree.norm(params, squared=True)


def half_frozen(tx):
    return adam_jax.chain(optax.partition({0: tx, 1: optax.set_to_zero()}, {"a": 0, "b": 1}))


CASES = {
    "an L2 term": (with_l2, ADAMW),
    "an L2 term, clipped": (with_l2, CLIPPED),
    "an L2 term on scaled weights": (lambda p, x: with_l2(optax.tree.scale(2, p), x), ADAMW),
    "a checkpoint around the loss": (jax.checkpoint(stacked), ADAMW),
    "a checkpoint around the loss, clipped": (jax.checkpoint(stacked), CLIPPED),
    "a norm of the weights": (stacked, optax.adafactor(0.1)),
    "a cast inside a checkpoint": (
        jax.checkpoint(lambda params, x: stacked(jax.tree.map(jnp.sinh, params), x)),
        CLIPPED,
    ),
    "a copy of the first weights": (stacked, optax.contrib.mechanize(optax.sgd(0.1))),
    "frozen": (stacked, half_frozen(CLIPPED)),
}


@pytest.mark.parametrize("name", CASES)
def test_temporaries_are_a_small_part_of_the_weights(name):
    (loss, tx), dtype = CASES[name], "bfloat16" if name == "frozen" else "float32"
    params = dict.fromkeys("ab", jnp.ones((LAYERS, WIDTH, WIDTH), dtype))
    found = temporaries(adam_jax.step_in_backward(loss, tx), params, tx, jnp.ones(WIDTH))
    assert found < 0.7 * params["a"].nbytes


ACCUMULATED = optax.MultiSteps(optax.chain(CLIP, optax.sgd(0.1)), 2)
COPIES = pytest.mark.xfail(
    jax.__version_info__ == (0, 12, 1),
    reason="This release's CPU compiler copies the accumulator. 0.12.2 does not.",
    strict=True,
)


@pytest.mark.parametrize("tx", [CLIPPED, pytest.param(ACCUMULATED, marks=COPIES)])
@pytest.mark.sweep(2)
def test_an_unrolled_model_needs_under_a_byte_for_each_parameter_too(tx):
    model = Llama(10, 128, 344, 4, 64, stacked=False)
    step = adam_jax.step_in_backward(model.loss, tx)
    assert temporaries(step, model.shapes("f"), tx, jnp.zeros((1, 9), int)) < model.size


def test_two_passes_over_an_unrolled_model_are_not_merged_even_with_no_checkpoint():
    def loss(params, x):
        return functools.reduce(lambda x, w: block(x, w)[0], params, x).sum()

    params, step = [jnp.ones((WIDTH, WIDTH))] * 24, adam_jax.step_in_backward(loss, CLIPPED)
    assert temporaries(step, params, CLIPPED, jnp.ones((2, WIDTH))) < optax.tree.size(params)


def test_checkpoints_around_scans_over_time_are_kept():
    @jax.checkpoint
    def recurrent(xs, w):
        def cell(h, x):
            return (h := jnp.tanh(jnp.sin(jnp.sin(h @ w + x))),) * 2

        return jax.lax.scan(cell, xs[0], jnp.sin(jnp.sin(xs @ w) @ w))[1]

    def loss(params, xs):
        return functools.reduce(recurrent, params, xs).sum()

    params, xs = [jnp.ones((16, 16))] * 8, jnp.ones((256, 32, 16))
    ours, usual = (
        temporaries(make(loss, ADAMW), params, ADAMW, xs)
        for make in (adam_jax.step_in_backward, usual_step)
    )
    assert ours <= 1.01 * usual
