"""The training loop."""

import functools
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike
from tqdm import tqdm

# Called with a traced learning rate and options, so that one compilation serves a grid.
type MakeOptimizer = Callable[..., optax.GradientTransformation]
type Carry = tuple[optax.Params, optax.OptState]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _start(
    model: nn.Module,
    optimizer: MakeOptimizer,
    dtype: DTypeLike,
    rate: jax.Array,
    options: dict[str, float],
    data: Sequence[jax.Array],
    key: jax.Array,
) -> Carry:
    def start(rate: jax.Array) -> Carry:
        params = model.init(key, *(column[:1] for column in data), method="loss")
        params = optax.tree.cast(params, dtype)
        return params, optimizer(rate, **options).init(params)

    return (jax.vmap(start) if rate.ndim else start)(rate)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _steps(
    model: nn.Module,
    optimizer: MakeOptimizer,
    carry: Carry,
    rate: jax.Array,
    options: dict[str, float],
    data: Sequence[jax.Array],
    batches: Sequence[jax.Array],
) -> tuple[Carry, jax.Array]:
    def loss(params: optax.Params, rows: jax.Array, key: jax.Array) -> jax.Array:
        batch = [column[rows] for column in data]
        return model.apply(params, *batch, method="loss", rngs={"dropout": key})  # type: ignore[return-value]

    def run(carry: Carry, rate: jax.Array) -> tuple[Carry, jax.Array]:
        def step(carry: Carry, batch: Sequence[jax.Array]) -> tuple[Carry, jax.Array]:
            params, state = carry
            cost, grads = jax.value_and_grad(loss)(params, *batch)
            updates, state = optimizer(rate, **options).update(grads, state, params)
            return (optax.apply_updates(params, updates), state), cost

        if len(batches[0]) > 1:
            return jax.lax.scan(step, carry, batches)
        carry, cost = step(carry, [part[0] for part in batches])
        return carry, cost[None]

    return (jax.vmap(run) if rate.ndim else run)(carry, rate)


def train(
    model: nn.Module,
    data: Sequence[np.ndarray],
    optimizer: MakeOptimizer,
    rate: float | Sequence[float],
    epochs: int,
    *,
    seed: int = 0,
    dtype: DTypeLike = "float32",
    batch_size: int = 128,
    label: str = "training",
    **options: float,
) -> tuple[optax.Params, np.ndarray]:
    """Returns the params, and the loss of each batch with the shape (epochs, steps).

    `options` go to the optimizer. Several rates are trained at once under vmap, and add a
    leading axis to both results. The seed alone decides the weights, batches and dropout.
    """
    columns, rates = tuple(map(jnp.asarray, data)), jnp.asarray(rate, jnp.float32)
    start_key, key = jax.random.split(jax.random.key(seed))
    carry = _start(model, optimizer, dtype, rates, options, columns, start_key)
    batch_size = min(batch_size, len(data[0]))
    steps = len(data[0]) // batch_size
    # On a CPU, convolutions are some twenty times slower inside a scan.
    stride = 1 if getattr(model, "channels", ()) and jax.default_backend() == "cpu" else steps
    losses = np.full((*rates.shape, epochs, steps), np.nan)
    with tqdm(desc=label, total=epochs * steps, unit="step", leave=False) as progress:
        for epoch in range(epochs):
            key, order_key, noise_key = jax.random.split(key, 3)
            order = np.asarray(jax.random.permutation(order_key, len(data[0])))
            rows = order[: steps * batch_size].reshape(steps, batch_size)
            keys = jax.random.split(noise_key, steps)
            for first in range(0, steps, stride):
                part = slice(first, first + stride)
                batches = rows[part], keys[part]
                carry, costs = _steps(model, optimizer, carry, rates, options, columns, batches)
                losses[..., epoch, part] = costs
                if np.isnan(losses[..., epoch, part.stop - 1]).all():
                    return carry[0], losses
                least = np.fmin.reduce(losses[..., epoch, part].mean(-1), axis=None)
                progress.set_postfix(loss=f"{least:.4g}", refresh=False)
                progress.update(stride)
    return carry[0], losses
