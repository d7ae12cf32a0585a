"""The models and parameter trees that the benchmarks use."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from adam_jax.paper.models import Classifier


class Transformer(nn.Module):
    """A decoder-only language model whose output layer is its embedding."""

    width: int
    layers: int
    words: int = 12_000
    heads: int = 4

    @nn.compact
    def loss(self, tokens: jax.Array) -> jax.Array:
        inputs, targets = tokens[:, :-1], tokens[:, 1:]
        embed = nn.Embed(self.words, self.width, dtype=jnp.float32)
        x = embed(inputs) + nn.Embed(inputs.shape[1], self.width)(jnp.arange(inputs.shape[1]))
        for _ in range(self.layers):
            attention = nn.MultiHeadAttention(self.heads)
            x += attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(inputs))
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        logits = embed.attend(nn.LayerNorm()(x))
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def _examples(features: int) -> tuple[np.ndarray, ...]:
    random = np.random.default_rng(0)
    return random.random((128, features), np.float32), random.integers(10, size=128)


_TOKENS = (np.random.default_rng(0).integers(12_000, size=(4, 65)),)

# Each model, and a batch for it.
MODELS = {
    "tiny": (Classifier(10, widths=(32, 32)), _examples(64)),
    "1.8M": (Classifier(10, widths=(1000, 1000)), _examples(784)),
    "25M": (Transformer(512, 6), _TOKENS),
    "250M": (Transformer(1280, 12), _TOKENS),
    "850M": (Transformer(4096, 4), _TOKENS),
}


def shapes(tree: str):
    """A model's parameter shapes; or, for a name like "400 leaves", that many small ones."""
    if tree in MODELS:
        model, batch = MODELS[tree]
        return jax.eval_shape(lambda: model.init(jax.random.key(0), *batch, method="loss"))
    kinds = [(32, 32), (32,), (32, 96), (96,), (96, 32), (4, 8, 32), (3, 3, 8, 8), (8,)]
    leaves = range(int(tree.split()[0]))
    return {f"leaf {i}": jax.ShapeDtypeStruct(kinds[i % len(kinds)], "float32") for i in leaves}


_repeated = jax.jit(jnp.resize, static_argnums=1)


def random_tree(tree: str, dtype: str, seed: int):
    """Values like a trained network's. They repeat, as drawing a billion would take minutes."""
    values = np.random.default_rng(seed).normal(0, 0.02, 100_003).astype(jnp.dtype(dtype))
    return jax.tree.map(lambda leaf: _repeated(values, leaf.shape), shapes(tree))
