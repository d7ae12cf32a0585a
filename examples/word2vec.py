"""Trains word vectors on the IMDB reviews, with row updates and with dense ones.

    pip install '.[examples]'
    python examples/word2vec.py

It is the skip-gram model with negative sampling (Mikolov et al., 2013).
"""

import argparse
import collections
import functools
import re
import sys
import time
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from tqdm import trange

import adam_jax
from adam_jax.paper import InputError, data

BATCH, NEGATIVES, WINDOW, CHECKS = 1024, 5, 4, 20


class SkipGram(nn.Module):
    words: int
    width: int = 64

    @nn.compact
    def __call__(self, centres: Array, contexts: Array) -> Array:
        """The loss. Each centre's first context is a true one, and the others are random."""
        embed = functools.partial(nn.Embed, self.words, self.width)
        scores = jnp.einsum("bd,bkd->bk", embed()(centres), embed()(contexts))
        is_true = jnp.arange(contexts.shape[1]) == 0
        return optax.sigmoid_binary_cross_entropy(scores, is_true[None]).sum(1).mean()


def read_corpus(data_dir: Path | None) -> tuple[list[np.ndarray], np.ndarray]:
    """The training and held-out words as numbers, and how often each number occurs."""
    texts = [re.findall(r"[a-z']+", " ".join(s.inputs).lower()) for s in data.reviews(data_dir)]
    counts = collections.Counter(texts[0])
    index = {word: number for number, word in enumerate(counts)}
    numbers = [np.int32([index[word] for word in text if word in index]) for text in texts]
    if min(map(len, numbers)) <= 2 * WINDOW:
        raise InputError("The reviews have too few words. Point --data-dir at the IMDB files.")
    return numbers, np.array(list(counts.values()))


def sample(text: np.ndarray, counts: np.ndarray, batches: int) -> tuple[np.ndarray, np.ndarray]:
    random, shape = np.random.default_rng(0), (batches, BATCH)
    # Frequent words are thinned out, as in the paper.
    kept = text[random.random(len(text)) < np.sqrt(1e-4 * counts.sum() / counts)[text]]
    kept = kept if len(kept) > 2 * WINDOW else text
    places = random.integers(WINDOW, len(kept) - WINDOW, shape)
    near = kept[places + random.integers(1, WINDOW + 1, shape) * random.choice([-1, 1], shape)]
    noise = random.choice(len(counts), (*shape, NEGATIVES), p=counts**0.75 / sum(counts**0.75))
    return kept[places], np.concatenate([near[..., None], noise], -1, dtype=np.int32)


def train(
    model: SkipGram, pairs: tuple, held_out: tuple, rate: float, by_rows: bool
) -> list[tuple[float, float]]:
    """The seconds of training so far and the held-out loss, at even intervals."""
    steps = len(pairs[0])
    tx = adam_jax.adam(optax.linear_schedule(rate, 0.0, steps))

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: optax.Params, state: optax.OptState, *batch: Array) -> tuple:
        if by_rows:
            _, grads, rows = adam_jax.value_and_row_grad(model.apply)(params, *batch)
        else:
            grads, rows = jax.grad(model.apply)(params, *batch), None
        updates, state = tx.update(grads, state, params, rows=rows)
        return optax.apply_updates(params, updates), state

    params = model.init(jax.random.key(0), pairs[0][0], pairs[1][0])
    state, evaluate = tx.init(params), jax.jit(jax.vmap(model.apply, (None, 0, 0)))
    compiled = step.lower(params, state, pairs[0][0], pairs[1][0]).compile()
    seconds, curve = 0.0, []
    for check in trange(CHECKS, desc=f"rate {rate}", leave=False):
        begin = time.perf_counter()
        for t in range(check * steps // CHECKS, (check + 1) * steps // CHECKS):
            params, state = compiled(params, state, pairs[0][t], pairs[1][t])
        jax.block_until_ready(params)
        seconds += time.perf_counter() - begin
        curve.append((seconds, float(evaluate(params, *held_out).mean())))
    return curve


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--data-dir", type=Path, help="a folder with the reviews; default: download"
    )
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--rates", type=float, nargs="+", default=[0.003, 0.01, 0.03])
    options = parser.parse_args(arguments)
    if not 0 < options.steps <= 100_000:
        parser.error("--steps must be from 1 to 100,000")
    try:
        (text, held_out), counts = read_corpus(options.data_dir)
    except InputError as error:
        sys.exit(str(error))
    data_sets = sample(text, counts, options.steps), sample(held_out, counts, 64)
    print(f"{len(counts):,} words")

    best = {}
    for name in ("dense", "by rows"):
        curves = {
            r: train(SkipGram(len(counts)), *data_sets, r, name != "dense") for r in options.rates
        }
        print(name, {rate: round(curve[-1][1], 4) for rate, curve in curves.items()})
        best[name] = min(curves.values(), key=lambda curve: curve[-1][1])
    goal = max(curve[-1][1] for curve in best.values())
    for name, curve in best.items():
        reached = next(seconds for seconds, loss in curve if loss <= goal)
        print(f"{name}: loss {curve[-1][1]:.4f}; reached {goal:.4f} in {reached:.1f} s")


if __name__ == "__main__":
    main()
