"""Runs `step_in_backward` beside the usual step."""

import chex
import jax
import optax

import adam_jax
from tests.core.stacked_models import TOKENS
from tests.helpers import types

RATE = optax.linear_schedule(0.01, 0.005, 3)
ADAMW, CLIP = adam_jax.adamw(RATE, eps=1e-3), optax.clip_by_global_norm(0.1)
CLIPPED = adam_jax.chain(CLIP, ADAMW)


def usual_step(loss, tx, max_norm=None, trained=True):
    """`trained` is a mask of the weights that count in the norm."""

    def step(params, state, *args):
        value, grads = jax.value_and_grad(loss)(params, *args)
        grads = jax.tree.map(lambda counts, g: optax.tree.scale(counts, g), trained, grads)
        norm = optax.tree.norm(optax.tree.cast(grads, "f"))
        if max_norm:
            grads, _ = optax.clip_by_global_norm(max_norm).update(optax.tree.cast(grads, "f"), ())
        updates, state = optax.with_extra_args_support(tx).update(grads, state, params, value=value)
        return optax.apply_updates(params, updates), state, value, norm

    return step


def three_steps(step, params, tx):
    step, results = jax.jit(step), (params, tx.init(params))
    for _ in range(3):
        results = step(*results[:2], TOKENS)
    return results


def assert_takes_the_usual_step(
    params, loss, tx=ADAMW, max_norm=None, reference=None, trained=True
):
    actual = three_steps(adam_jax.step_in_backward(loss, tx, max_norm=max_norm), params, tx)
    reference = reference or tx
    expected = three_steps(usual_step(loss, reference, max_norm, trained), params, reference)
    assert types(actual) == types(expected)
    chex.assert_trees_all_close(*jax.device_get((actual, expected)), rtol=2e-4, atol=2e-6)


def plan_of(params, loss, tx, max_norm=None):
    step = adam_jax.step_in_backward(loss, tx, max_norm=max_norm)
    return step.plan(params, jax.eval_shape(tx.init, params), TOKENS)


def temporaries(step, params, tx, *batch):
    """In bytes, for a jitted and donated step."""
    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(
        params, jax.eval_shape(tx.init, params), *batch
    )
    return lowered.compile().memory_analysis().temp_size_in_bytes


def loops_that_write(step, *arguments):
    """How many loops overwrite a slice of a stack, which `lax.scan` alone never shows."""
    scans = [e for e in jax.make_jaxpr(step)(*arguments).eqns if e.primitive.name == "scan"]
    return sum("dynamic_update_slice" in str(scan.params["jaxpr"]) for scan in scans)
