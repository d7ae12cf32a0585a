"""Times a jitted, donated Adam step on some rows of a table, beside Optax's and PyTorch's."""

import argparse
import importlib.util
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import adam_jax
from benchmarks.recipes import step_of
from benchmarks.speed import seconds_per_call

WIDTH, INDICES = 32, 4096
KINDS = ("uniform", "Zipf")


def in_jax(tx, size, batches, dtype="float32"):
    """Every contender starts from the same indices and rows, so Optax's spreads them first."""
    table, grads = jnp.ones((size, WIDTH), dtype), jnp.full((INDICES, WIDTH), 0.5, dtype)
    carry, batches = [table, (tx or optax.adam(1e-3)).init(table)], itertools.cycle(list(batches))

    def step(table, state, grads, rows):
        if tx:
            return step_of(tx)(table, state, grads, rows=rows)
        return step_of(optax.adam(1e-3))(table, state, jnp.zeros_like(table).at[rows].add(grads))

    step = jax.jit(step, donate_argnums=(0, 1)).lower(*carry, grads, next(batches)).compile()

    def call():
        carry[:] = step(*carry, grads, next(batches))
        return carry

    return call


def in_torch(size, batches):
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    table = torch.ones(size, WIDTH, device=device, requires_grad=True)
    optimizer, rows = (
        torch.optim.SparseAdam([table]),
        torch.full((INDICES, WIDTH), 0.5, device=device),
    )
    batches = itertools.cycle(torch.tensor(np.int64(batches), device=device)[:, None])

    def call():
        table.grad = torch.sparse_coo_tensor(
            next(batches), rows, table.shape, check_invariants=False
        )
        optimizer.step()

    return call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=10**6, help="rows in the table")
    size, random = parser.parse_args().size, np.random.default_rng(0)

    def draw(kind, size):
        shape = 64, INDICES
        ranks = random.zipf(1.1, shape) if kind == "Zipf" else random.integers(size, size=shape)
        return jnp.int32(random.permutation(size)[ranks % size])

    print(jax.devices()[0].device_kind, "jax", jax.__version__)
    print("| Indices | Contender | ms | × Optax |")
    for kind in KINDS:
        batches, adam = draw(kind, size), adam_jax.adam(1e-3)
        field = {
            "Optax, dense": in_jax(None, size, batches),
            "adam_jax": in_jax(adam, size, batches),
            **{
                f"adam_jax, {name}": in_jax(adam_jax.adam(1e-3, state_format=name), size, batches)
                for name in ("16bit", "8bit")
            },
            "adam_jax, 10× the table": in_jax(adam, 10 * size, draw(kind, 10 * size)),
            "adam_jax, bfloat16 table": in_jax(adam, size, batches, "bfloat16"),
        }
        if importlib.util.find_spec("torch"):
            field["PyTorch's SparseAdam"] = in_torch(size, batches)
        # The first calls compile, and touch pages for the first time.
        once = {
            name: min(seconds_per_call(call, 4) for _ in range(3)) for name, call in field.items()
        }
        rounds = [
            [
                seconds_per_call(call, int(np.clip(0.1 / once[name], 2, 200)))
                for name, call in field.items()
            ]
            for _ in range(7)
        ]
        for name, times in zip(field, np.transpose(rounds), strict=True):
            speedup = np.median(np.array(rounds)[:, 0] / times)
            print(f"| {kind} | {name} | {np.median(times) * 1e3:.3g} | {speedup:.1f} |", flush=True)


if __name__ == "__main__":
    main()
