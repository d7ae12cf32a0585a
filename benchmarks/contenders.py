"""One optimizer behind one interface, ready to be timed."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import recipes, workloads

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
    return sum(x.size * jax.dtypes.itemsize_bits(x.dtype) for x in jax.tree.leaves(tree)) // 8


def _largest(tree):
    return max(jax.tree.leaves(tree), key=lambda leaf: leaf.size)


def _sample(tree) -> np.ndarray:
    return np.float32(_largest(tree)[..., :64, :])


def _optimizer(case: Case, name: str, rate=RATE):
    """Its `init` and its step. `name` is "optax", a state format or a peer."""
    if name in recipes.installed_peers():
        return recipes.peer(name, rate, weight_decay=0.1)
    tx = recipes.make(case.optimizer, name, rate)
    return tx.init, recipes.step_of(tx)


def _step_function(case: Case, name: str):
    def step(params, state, grads, rate=RATE):
        return _optimizer(case, name, rate)[1](params, state, grads)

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
    params = workloads.random_tree(case.tree, case.dtype, seed=0)
    carry, start = [params, _optimizer(case, name)[0](params)], _sample(params)
    state_bytes = size_in_bytes(carry[1])

    if case.interface == "eager":
        tx = recipes.make(case.optimizer, name, RATE)
        tx.init(params)

        def update():
            updates, carry[1] = tx.update(grads, carry[1], params)
            return updates

        return Contender(update, lambda: _sample(update()), state_bytes)

    if case.interface == "vmap":
        carry, grads = jax.tree.map(
            lambda x: jnp.broadcast_to(x, (SWEEP, *x.shape)), (carry, grads)
        )
    if case.interface == "flax":
        grads = jax.device_put(workloads.MODELS[case.tree][1])
    compiled = _step_function(case, name).lower(*carry, grads).compile()

    def call():
        function = compiled
        if case.interface == "first call":
            jax.clear_caches()
            function = _step_function(case, name)
        carry[:] = function(*carry, grads)
        return carry

    def first_step():
        for _ in range(4 if case.optimizer == "accumulated" else 1):
            call()
        return _sample(carry[0]) - start

    return Contender(
        call,
        first_step,
        state_bytes,
        compiled.memory_analysis().temp_size_in_bytes,
        SCAN_STEPS if case.interface == "scan" else 1,
    )


@dataclasses.dataclass
class _Synchronized:
    device_module: object

    def block_until_ready(self):
        self.device_module.synchronize()


def in_torch(case: Case, grads) -> Contender:
    import torch

    params = workloads.random_tree(case.tree, case.dtype, seed=0)
    weights = [torch.from_dlpack(leaf).clone() for leaf in jax.tree.leaves(params)]
    start = _sample(params)
    for weight, grad in zip(weights, jax.tree.leaves(grads), strict=True):
        weight.grad = torch.from_dlpack(grad).clone()
    optimizer = torch.optim.AdamW(weights, RATE, weight_decay=0.1, fused=True)

    def call():
        optimizer.step()
        return _Synchronized(torch.get_device_module(weights[0].device))

    def first_step():
        call()
        return max(weights, key=torch.numel)[:64].float().cpu().numpy() - start

    return Contender(call, first_step, 2 * size_in_bytes(params))
