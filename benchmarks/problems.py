"""Small real training problems. Each has matrices that are large enough to be factored."""

import collections
import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
from tokenizers import Tokenizer

from adam_jax.paper import data, models
from benchmarks.llama import Llama
from examples import llama

cross_entropy = optax.softmax_cross_entropy_with_integer_labels


class Problem(NamedTuple):
    init: Callable  # From a key to the params.
    loss: Callable  # Of the params and a batch.
    training: tuple  # Arrays with a row for each example.
    held_out: tuple
    batch: int
    steps: int
    rate: float  # Where the search for the best rate starts.

    @property
    def schedule(self) -> optax.Schedule:
        """The rate, as a share of its peak."""
        return optax.warmup_cosine_decay_schedule(0.0, 1.0, self.steps // 10, self.steps)

    def batches(self, seed: int) -> Iterator[list[np.ndarray]]:
        order = np.random.default_rng(seed).permutation(len(self.training[0]))
        for rows in np.resize(order, (self.steps, self.batch)):
            yield [array[rows] for array in self.training]


def shuffled_reviews(data_dir: Path | None) -> list[np.ndarray]:
    """The texts of each split."""
    return [np.random.default_rng(0).permutation(split.inputs) for split in data.reviews(data_dir)]


@functools.cache
def words_of_reviews(data_dir: Path | None, vocabulary: int) -> list[list[list[int]]]:
    """The shuffled reviews of each split. 0 stands for any rare word."""
    splits = shuffled_reviews(data_dir)
    texts = [[re.findall(r"[a-z']+|[.,!?]", text.lower()) for text in split] for split in splits]
    common = collections.Counter(word for text in texts[0] for word in text)
    index = {word: number for number, (word, _) in enumerate(common.most_common(vocabulary - 1), 1)}
    return [[[index.get(word, 0) for word in text] for text in split] for split in texts]


def _rows(texts: list[list[int]], count: int, length: int) -> tuple[np.ndarray]:
    return (np.concatenate(texts[: count * length // 100])[: count * length].reshape(count, -1),)


def language_model(data_dir: Path | None, batch: int) -> Problem:
    """A Llama of two stacked layers, on half a million words that it sees once."""
    model, rows = Llama(layers=2, width=128, hidden=256, heads=4, words=1024), 16_384
    training, held_out = words_of_reviews(data_dir, model.words)
    splits = _rows(training, rows, 33), _rows(held_out, 1024, 33)
    init = functools.partial(model.init, "float32")
    return Problem(init, model.loss, *splits, batch, rows // batch, 1.5e-3)


def with_heads(data_dir: Path | None) -> Problem:
    """The same model, whose attention kernels have an axis of heads, as Flax's do."""
    problem = language_model(data_dir, batch=64)

    def reshaped(params, *last_axes):
        layers = params["layers"]
        kernels = {n: layers[n].reshape(2, 128, *last_axes) for n in ("query", "key", "value")}
        return params | {"layers": layers | kernels}

    return problem._replace(
        init=lambda key: reshaped(problem.init(key), 2, 64),
        loss=lambda params, rows: problem.loss(reshaped(params, 128), rows),
    )


@functools.cache
def fine_tune(data_dir: Path | None) -> Problem:
    """The last layer of SmolLM2-135M, on reviews. It chooses among the tokens that they use."""
    name, files = "HuggingFaceTB/SmolLM2-135M-Instruct", ["*.json", "*.safetensors"]
    folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=files))
    model = llama.Llama.from_folder(folder)
    weights = llama.load(folder, model.shapes("float32"))
    text = "\n\n".join(shuffled_reviews(data_dir)[0][:200])
    tokens = Tokenizer.from_file(folder / "tokenizer.json").compile().encode(text).ids
    rows = np.reshape(tokens[: 320 * 129], (320, 129))
    used, targets = np.unique(rows[:, 1:], return_inverse=True)
    head, scale = weights["embed"][used], weights["final_norm"]
    early, last = ({n: weights[n][part] for n in llama.STACKED} for part in (slice(-1), -1))
    frozen = jax.jit(lambda x, layers: jax.lax.scan(model.layer, x, layers)[0])
    inputs = np.concatenate(
        [frozen(weights["embed"][r], early) for r in np.split(rows[:, :-1], 80)]
    )

    def loss(params, x, targets):
        logits = model.normalized(model.layer(x, params)[0], scale) @ head.T
        return cross_entropy(logits, targets).mean()

    splits = ((inputs[part], targets[part]) for part in (slice(256), slice(256, None)))
    return Problem(lambda key: last, loss, *splits, 1, 256, 5e-4)


def rare_rows(data_dir: Path | None) -> Problem:
    """Predicts the next word from a table of 16,384, most of whose rows are seldom read."""
    vocabulary, common = 16_384, 256
    training, held_out = words_of_reviews(data_dir, vocabulary)

    def init(key):
        shapes = {"table": jnp.zeros((vocabulary, 128)), "head": jnp.zeros((128, common))}
        return optax.tree.scale(0.05, optax.tree.random_like(key, shapes))

    def loss(params, words):
        logits = params["table"][words[:, :-1]] @ params["head"]
        return cross_entropy(logits, jnp.where(words[:, 1:] < common, words[:, 1:], 0)).mean()

    return Problem(
        init, loss, _rows(training, 25_600, 33), _rows(held_out, 4096, 33), 64, 400, 1e-2
    )


def mlp(data_dir: Path | None) -> Problem:
    """The paper's MLP, for one pass over MNIST."""
    (training, held_out, _), model = data.load("mnist", data_dir), models.classifier("mlp", 10)

    def init(key):
        return model.init(key, training.inputs[:1])

    def loss(params, images, labels):
        return cross_entropy(model.apply(params, images), labels).mean()

    return Problem(init, loss, training, held_out, 128, len(training.labels) // 128, 4e-3)


def autoencoder(data_dir: Path | None) -> Problem:
    """Fits 256 images of MNIST in one batch. With no noise to average, momentum matters most."""
    images = (np.float32(data.load("mnist", data_dir).train.inputs[:256].reshape(256, -1)) / 255,)

    def init(key):
        shapes = [jnp.zeros(shape) for shape in ((784, 128), (128, 128), (128, 784))]
        return [w / len(w) ** 0.5 for w in optax.tree.random_like(key, shapes)]

    def loss(params, x):
        decoded = jnp.tanh(jnp.tanh(x @ params[0]) @ params[1]) @ params[2]
        return ((decoded - x) ** 2).sum(1).mean()

    return Problem(init, loss, images, images, 256, 500, 1.2e-2)


PROBLEMS = {
    "language model, small batch": functools.partial(language_model, batch=8),
    "language model, large batch": functools.partial(language_model, batch=64),
    "language model, with heads": with_heads,
    "fine-tune": fine_tune,
    "MLP": mlp,
    "rare rows": rare_rows,
    "full batch": autoencoder,
}
