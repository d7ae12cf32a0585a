"""Feeds the same gradients to `factored_adamw` and to torchao's 4-bit AdamW, if it is installed."""

import argparse
import importlib.util
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import adam_jax
from benchmarks import problems
from benchmarks.recipes import step_of

STEPS, LAST = 1000, 100


def real_gradients(data_dir: Path | None) -> np.ndarray:
    """Those of one matrix of a language model, while AdamW trains it."""
    problem, tx = problems.language_model(data_dir, batch=8), optax.adamw(1e-3)

    def step(carry, rows):
        grads = jax.grad(problem.loss)(carry[0], rows)
        return step_of(tx)(*carry, grads), grads["layers"]["up"][0]

    params = problem.init(jax.random.key(0))
    batches = np.concatenate(list(problem.batches(0)))[:STEPS]
    return np.array(jax.lax.scan(step, (params, tx.init(params)), batches)[1])


def last_updates(tx, grads: np.ndarray) -> np.ndarray:
    zeros = jnp.zeros_like(grads[0])
    return jax.lax.scan(lambda s, g: tx.update(g, s, zeros)[::-1], tx.init(zeros), grads)[1][-LAST:]


def last_updates_of_torchao(b1: float, grads: np.ndarray) -> np.ndarray:
    import torch
    from torchao.optim import AdamW4bit

    weight, updates = torch.zeros(grads[0].shape), []
    optimizer = AdamW4bit([weight], lr=1.0, betas=(b1, 0.999), weight_decay=0.0)
    for gradient in grads:
        weight.zero_().grad = torch.from_numpy(gradient)
        optimizer.step()
        updates.append(weight.numpy().copy())
    return np.array(updates[-LAST:])


def distances(b1: float, grads: np.ndarray) -> Iterator[str]:
    """How far each update is from Adam's, and its gain along Adam's, which shows any bias."""
    found = {"Adam": last_updates(optax.adam(1.0, b1), grads)}
    for name in "float32", "8bit", "4bit":
        found[name] = last_updates(adam_jax.factored_adamw(1.0, b1, state_format=name), grads)
    if importlib.util.find_spec("torchao"):
        found["torchao"] = last_updates_of_torchao(b1, grads)
    for name in [*found][1:]:
        a, b = found[name], found["Adam"]
        distance, gain = np.linalg.norm(a - b) / np.linalg.norm(b), np.vdot(a, b) / np.vdot(b, b)
        yield f"{name}: {distance:.0%}, gain {gain:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, help="holds imdb/; default: download")
    real = real_gradients(parser.parse_args().data_dir)
    noise = np.random.default_rng(0).standard_normal(real.shape, np.float32)
    kinds = {"noise": noise, "a language model": real, "steady": noise[[0] * STEPS]}
    for label, grads in kinds.items():
        for b1 in 0.9, 0.95:
            print(f"| {label} | b1 = {b1} | {' | '.join(distances(b1, grads))} |", flush=True)


if __name__ == "__main__":
    main()
