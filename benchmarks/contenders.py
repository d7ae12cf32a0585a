"""One optimizer behind one interface, ready to be timed."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import adam_jax
from benchmarks import workloads

RATE = 0.01  # Large enough to move bfloat16 weights, so that Optax's step can be compared.
SCAN_STEPS, SWEEP = 10, 64


class Case(NamedTuple):
    tree: str
    interface: str
    optimizer: str = "adamw"
    dtype: str = "float32"
    formats: tuple[str, ...] = ("auto",)


@dataclasses.dataclass
class Contender:
    call: Callable[[], Any]  # Runs once, and returns the arrays to wait for.
    first_step: Callable[[], np.ndarray]  # The same, and returns how one leaf has moved.
    state_bytes: int
    temporary_bytes: int | None = None
    steps: int = 1


def size_in_bytes(tree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _largest(tree):
    return max(jax.tree.leaves(tree), key=lambda leaf: leaf.size)


def _three_stages(rate, b1=0.9, b2=0.999):
    stages = adam_jax.scale_by_moments(b1, b2), adam_jax.bias_correction(b1, b2)
    return optax.chain(*stages, optax.scale_by_learning_rate(rate))


def _factory(case: Case, name: str):
    """`name` is "optax" or a state format."""
    if case.optimizer == "chain":
        return optax.adam if name == "optax" else _three_stages
    if case.optimizer == "lp_adam":  # Optax has none, but p = 2 is Adam.
        ours = functools.partial(adam_jax.lp_adam, p=2)
        return functools.partial(optax.adam, b2=0.999**2) if name == "optax" else ours
    options = {"sgd": {"momentum": 0.9}, "adamw": {"weight_decay": 0.1}}.get(case.optimizer, {})
    if name not in ("optax", "auto"):
        options["state_format"] = name
    library = optax if name == "optax" else adam_jax
    boost = 100 if case.optimizer == "sgd" else 1  # To make its steps as long as the others'.
    return lambda rate: getattr(library, case.optimizer)(boost * rate, **options)


def _step_function(case: Case, make):
    def step(params, state, grads, rate=RATE):
        updates, state = make(rate).update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def scanned(params, state, grads):
        def body(carry, _):
            # Or XLA would do the work on the unchanging gradients once, outside the loop.
            return step(*jax.lax.optimization_barrier((*carry, grads))), None

        return jax.lax.scan(body, (params, state), length=SCAN_STEPS)[0]

    def swept(params, state, grads):
        return jax.vmap(step)(params, state, grads, jnp.linspace(RATE, 2 * RATE, SWEEP))

    def trained(params, state, batch):
        model = workloads.MODELS[case.tree][0]
        return step(
            params, state, jax.grad(lambda p: model.apply(p, *batch, method="loss"))(params)
        )

    function = {"scan": scanned, "vmap": swept, "flax": trained}.get(case.interface, step)
    return jax.jit(function, donate_argnums=() if case.interface == "jit" else (0, 1))


def in_jax(case: Case, name: str, grads) -> Contender:
    make, params = _factory(case, name), workloads.random_tree(case.tree, case.dtype, seed=0)
    tx, start = make(RATE), np.array(_largest(params), np.float32)
    carry = [params, tx.init(params)]
    state_bytes = size_in_bytes(carry[1])

    if case.interface == "eager":

        def update():
            updates, carry[1] = tx.update(grads, carry[1], params)
            return updates

        return Contender(update, lambda: np.float32(_largest(update())), state_bytes)

    if case.interface == "vmap":
        carry, grads = jax.tree.map(
            lambda x: jnp.broadcast_to(x, (SWEEP, *x.shape)), (carry, grads)
        )
    if case.interface == "flax":
        grads = jax.device_put(workloads.MODELS[case.tree][1])
    compiled = _step_function(case, make).lower(*carry, grads).compile()

    def call():
        function = compiled
        if case.interface == "first call":
            jax.clear_caches()
            function = _step_function(case, make)
        carry[:] = function(*carry, grads)
        return carry

    return Contender(
        call,
        lambda: np.array(_largest(call()[0]), np.float32) - start,
        state_bytes,
        compiled.memory_analysis().temp_size_in_bytes,
        SCAN_STEPS if case.interface == "scan" else 1,
    )


def in_torch(case: Case, grads) -> Contender:
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    params = workloads.random_tree(case.tree, "float32", seed=0)
    start = np.array(_largest(params))
    weights = [torch.tensor(np.asarray(leaf), device=device) for leaf in jax.tree.leaves(params)]
    for weight, grad in zip(weights, jax.tree.leaves(grads), strict=True):
        weight.grad = torch.tensor(np.asarray(grad), device=device)
    optimizer = torch.optim.AdamW(weights, RATE, weight_decay=0.1, fused=True)

    def call():
        optimizer.step()
        torch.get_device_module(device).synchronize()

    def first_step():
        call()
        return max(weights, key=torch.numel).cpu().numpy() - start

    return Contender(call, first_step, 2 * size_in_bytes(params))
