"""Random optimizers on random models take Optax's usual step, and hold no whole gradient.

A case is made from its seed alone, and a failure prints what was chosen. BACKWARD_CASES sets the
number of seeds.
"""

import functools
import os
from random import Random

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adam_jax
from tests.core.backward_helpers import usual_step

WIDTH = 64
BATCH = np.random.default_rng(0).normal(size=(3, 2, WIDTH)).astype(np.float32)


def block(x, weights):
    return x + jnp.tanh(x @ weights["in"] + weights["bias"]) @ weights["out"], None


class Chooser(Random):
    def __call__(self, **choices):
        print(name := self.choice(list(choices)))
        return choices[name]


def random_model(choose):
    random = np.random.default_rng(1)

    def normal(*shape):
        return jnp.float32(random.normal(0, 0.03, shape))

    def layer():
        return {"in": normal(WIDTH, WIDTH), "bias": normal(WIDTH), "out": normal(WIDTH, WIDTH)}

    axis = choose(stacked=0, stacked_again=0, on_axis_1=1, unrolled=None)
    # A deep stack costs no more to compile, and shows a whole gradient clearly.
    layers = [layer() for _ in range(8 if axis is None else 48)]
    if axis is not None:
        layers = jax.tree.map(lambda *each: jnp.stack(each, axis), *layers)
    options = choose(forwards={}, reverse={"reverse": True}, two_at_once={"unroll": 2})
    change = choose(as_they_are=lambda w: w, scaled=lambda w: 2 * w, sinh=jnp.sinh)
    penalty = choose(no_penalty=0, l2=0.01)

    def loss(params, x):
        x, body = x @ params["tied"], jax.checkpoint(block)
        if axis is None:
            x = functools.reduce(lambda x, w: body(x, w)[0], params["layers"], x)
        else:
            stack = jax.tree.map(lambda w: jnp.moveaxis(change(w), axis, 0), params["layers"])
            x, _ = jax.lax.scan(body, x, stack, **options)
        value = params["gain"] * jnp.mean((x @ params["tied"].T - 1) ** 2)
        return value + penalty * optax.tree.norm(params, squared=True) if penalty else value

    params = {"gain": jnp.float32(1), "layers": layers, "tied": normal(WIDTH, WIDTH)}
    return params, choose(plain=loss, jit=jax.jit(loss), checkpoint=jax.checkpoint(loss))


def random_optimizer(choose):
    """A function of a library, and the name of the weights that it leaves frozen."""
    name, options = choose(
        adamw=("adamw", {"eps": 1e-3, "weight_decay": 0.1}),
        adamax=("adamax", {"eps": 1e-3}),
        momentum=("sgd", {"momentum": 0.9}),
        lamb=("lamb", {"eps": 1e-3}),
    )
    first = choose(
        nothing=optax.identity(),
        clip=optax.clip_by_global_norm(0.1),
        scale_and_clip=optax.chain(optax.scale(0.25), optax.clip_by_global_norm(0.1)),
        block_rms=optax.clip_by_block_rms(1e-3),
    )
    last = choose(nothing=optax.identity(), logged=optax.snapshot("norm", optax.tree.norm))
    wrap = choose(
        unwrapped=lambda tx: tx,
        accumulated=lambda tx: optax.MultiSteps(tx, 2).gradient_transformation(),
        if_finite=lambda tx: optax.apply_if_finite(tx, 5),
        masked=lambda tx: optax.conditionally_mask(tx, lambda step: step != 1),
    )
    frozen = choose(all_train=None, all_train_again=None, a_stack="'in'", the_table="'tied'")

    def make(library):
        tx = wrap(library.chain(first, getattr(library, name)(0.01, **options), last))
        groups = {True: tx, False: optax.set_to_zero()}
        return library.chain(optax.partition(groups, trains(frozen)) if frozen else tx)

    return make, frozen


def trains(frozen):
    return functools.partial(
        jax.tree.map_with_path, lambda path, _: str(frozen) not in jax.tree_util.keystr(path)
    )


def run(step, params, tx):
    """The results after three steps, and the bytes of temporaries."""
    results = jax.tree.map(jnp.copy, (params, tx.init(params)))
    step = jax.jit(step, donate_argnums=(0, 1)).lower(*results, BATCH[0]).compile()
    for batch in BATCH:
        results = step(*results[:2], batch)
    return jax.tree.leaves(results), step.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("seed", range(int(os.environ.get("BACKWARD_CASES", 24))))
@pytest.mark.sweep(8)
def test_a_random_case(seed):
    choose = Chooser(seed)
    (params, loss), (make, frozen) = random_model(choose), random_optimizer(choose)
    tx = make(choose(ours=adam_jax, theirs=optax))
    max_norm = choose(unclipped=None, unclipped_again=None, max_norm=0.2)

    actual, temporaries = run(adam_jax.step_in_backward(loss, tx, max_norm=max_norm), params, tx)
    reference = usual_step(loss, make(optax), max_norm, trains(frozen)(params))
    expected, usual = run(reference, params, make(optax))
    chex.assert_trees_all_close(actual, expected, rtol=2e-3, atol=2e-6)
    # One whole stack would take 2 bytes for each parameter. A CPU may copy unrolled weights.
    is_unrolled = isinstance(params["layers"], list)
    assert temporaries < (0.75 * usual if is_unrolled else 1.25 * optax.tree.size(params))
