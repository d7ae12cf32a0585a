"""A Llama-style model as large models are written: layers stacked under `scan` and `remat`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax


class Llama(NamedTuple):
    layers: int
    width: int
    hidden: int
    heads: int
    words: int
    stacked: bool = True  # Otherwise the layers are a list, which Python loops over.

    def shapes(self, dtype):
        square, up = (self.width, self.width), (self.width, self.hidden)
        layer = {
            **dict.fromkeys(("query", "key", "value", "out"), square),
            **{"gate": up, "up": up, "down": up[::-1]},
            **dict.fromkeys(("attention_scale", "mlp_scale"), (self.width,)),
        }
        stack = {name: (self.layers, *shape) for name, shape in layer.items()}
        shapes = {
            "embed": (self.words, self.width),
            "layers": stack if self.stacked else [layer] * self.layers,
            "scale": (self.width,),
            "head": (self.width, self.words),
        }
        return jax.tree.map(
            lambda shape: jax.ShapeDtypeStruct(shape, dtype),
            shapes,
            is_leaf=lambda x: type(x) is tuple,
        )

    @property
    def size(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.shapes("float32")))

    def init(self, dtype, key):
        return optax.tree.scale(0.02, optax.tree.random_like(key, self.shapes(dtype)))

    def loss(self, params, tokens):
        """`tokens` has one more column than the model reads."""
        x, layer = params["embed"][tokens[:, :-1]], jax.checkpoint(self._layer)
        if self.stacked:
            x, _ = jax.lax.scan(layer, x, params["layers"])
        else:
            for weights in params["layers"]:
                x, _ = layer(x, weights)
        logits = (_normalized(x, params["scale"]) @ params["head"]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    def _layer(self, x, weights):
        h = _normalized(x, weights["attention_scale"])
        q, k, v = (
            (h @ weights[name]).reshape(*x.shape[:2], self.heads, -1)
            for name in ("query", "key", "value")
        )
        scores = jnp.einsum("bqhd,bkhd->bhqk", _rotated(q), _rotated(k)).astype(jnp.float32)
        odds = jax.nn.softmax(scores / q.shape[-1] ** 0.5, where=jnp.tri(x.shape[1], dtype=bool))
        attended = jnp.einsum("bhqk,bkhd->bqhd", odds.astype(x.dtype), v)
        x += attended.reshape(x.shape) @ weights["out"]
        h = _normalized(x, weights["mlp_scale"])
        return x + (jax.nn.silu(h @ weights["gate"]) * (h @ weights["up"])) @ weights["down"], None


def _normalized(x, scale):
    wide = x.astype(jnp.float32)
    unit = wide * jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + 1e-6)
    return unit.astype(x.dtype) * (1 + scale)


def _rotated(x):
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** -(jnp.arange(half) / half)
    cos, sin, a, b = jnp.cos(angles), jnp.sin(angles), x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


LLAMA_7B = Llama(layers=32, width=4096, hidden=11_008, heads=32, words=32_000)
LLAMA_76M = Llama(layers=24, width=512, hidden=1376, heads=8, words=256)
