import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import adam_jax


def adam_chain(learning_rate, b1=0.9, b2=0.999, **options):
    return optax.chain(
        adam_jax.scale_by_moments(b1, b2, **options),
        adam_jax.bias_correction(b1, b2),
        optax.scale_by_learning_rate(learning_rate),
    )


def adamax_chain(learning_rate, b1=0.9, b2=0.999, **options):
    return optax.chain(
        adam_jax.scale_by_infinity_norm(b1, b2, **options),
        adam_jax.bias_correction(b1, None),
        optax.scale_by_learning_rate(learning_rate),
    )


OPTAX_NAMES = [
    *("adam", "adamw", "nadam", "nadamw", "adamax", "adamaxw", "amsgrad", "rmsprop", "sgd"),
    *("adabelief", "radam", "lion", "lamb"),
]
FORMATS = ["auto", "float32", "16bit", "8bit"]
PACKED = ["16bit", "8bit"]

# One of each rule, and of each way of combining rules.
ADAPTIVE = {
    "adam": adam_jax.adam,
    "nadamw": adam_jax.nadamw,
    "adamax": adam_jax.adamax,
    "amsgrad": adam_jax.amsgrad,
    "lp_adam": functools.partial(adam_jax.lp_adam, p=3.0),
    "rmsprop": adam_jax.rmsprop,
    "centered": functools.partial(adam_jax.rmsprop, centered=True, momentum=0.5),
}
OPTIMIZERS = {
    **ADAPTIVE,
    "sgd": adam_jax.sgd,
    "momentum": functools.partial(adam_jax.sgd, momentum=0.9),
    **{name: functools.partial(adam_jax.adamw, state_format=name) for name in PACKED},
}


def step(tx, params, state, grads):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def run(tx, grads, params=None, state=None):
    """Steps through the leading axis of `grads`. Returns all updates, the params and the state."""
    grads = jax.tree.map(jnp.asarray, grads)
    params = jax.tree.map(lambda g: jnp.zeros_like(g[0]), grads) if params is None else params

    def body(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0])
        # XLA takes quadratic time to stack bfloat16 on a CPU.
        wide = jax.tree.map(lambda u: u.astype("f") if u.dtype == jnp.bfloat16 else u, updates)
        return (optax.apply_updates(carry[0], updates), state), wide

    state = tx.init(params) if state is None else state
    (params, state), updates = jax.lax.scan(body, (params, state), grads)
    return updates, params, state


def movement(
    tx, dtype, steps=2000, shape=(16, 1024), start=1.0, mean=1.0, spread=0.5, pull=0.0, **extra
):
    """How far weights move on average. Every dtype gets the same gradients, rounded."""
    params = {"w": jnp.full(shape, start, dtype)}
    pool = jnp.bfloat16(np.random.default_rng(0).normal(mean, spread, (13, *shape))).astype(dtype)

    def body(t, carry):
        g = pool[t % 13] + pull * (carry[0]["w"] - start)
        updates, state = tx.update({"w": g}, carry[1], carry[0], **extra)
        return optax.apply_updates(carry[0], updates), state

    end, _ = jax.lax.fori_loop(0, steps, body, (params, tx.init(params)))
    return np.float64(params["w"]).mean() - np.float64(end["w"]).mean()


def temporary_bytes(tx, params, grads=None, **extra):
    """Of a jitted, donated step."""

    def advance(params, state, grads, extra):
        updates, state = tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    arguments = params, jax.eval_shape(tx.init, params), params if grads is None else grads, extra
    compiled = jax.jit(advance, donate_argnums=(0, 1)).lower(*arguments).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def state_bytes(tx, params):
    leaves = jax.tree.leaves(jax.eval_shape(tx.init, params))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in leaves if leaf.ndim)


def updates_of(tx, grads, params=None):
    updates = np.asarray(run(tx, grads, params)[0])
    return updates.astype(np.complex128 if np.iscomplexobj(updates) else np.float64)


def noisy(steps, size=64, scales=(1.0, 1.0), mean=0.0, dtype=np.float32, seed=0):
    random = np.random.default_rng(seed)
    values = random.normal(mean, size=(steps, size))
    if np.issubdtype(dtype, np.complexfloating):
        values = values + 1j * random.normal(size=(steps, size))
    return (values * np.geomspace(*scales, size)).astype(dtype)


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def mean(x):
    return np.asarray(x, np.float64).mean()


def adam_bound(b1=0.9, b2=0.999):
    return (1 - b1) / np.sqrt((1 - b2) * (1 - b1**2 / b2))


def types(tree):
    return jax.tree.map(jax.typeof, tree)
