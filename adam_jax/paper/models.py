"""The paper's models. Each has a `loss` method on a batch, which is all that training needs."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array


def _as_floats(inputs: Array) -> Array:
    return inputs / 255 if inputs.dtype == jnp.uint8 else inputs.astype(jnp.float32)


class Classifier(nn.Module):
    """Convolutions with pooling, then ReLU layers. With neither, it is logistic regression."""

    classes: int
    channels: tuple[int, ...] = ()
    widths: tuple[int, ...] = ()
    input_dropout: float = 0.0
    dropout: float = 0.0
    l2: float = 0.0

    @nn.compact
    def __call__(self, inputs: Array, training: bool = False) -> Array:
        x = nn.Dropout(self.input_dropout, deterministic=not training)(_as_floats(inputs))
        for channels in self.channels:
            x = nn.Conv(channels, (5, 5))(x)
            x = nn.relu(nn.max_pool(x, (3, 3), strides=(2, 2), padding="SAME"))
        x = x.reshape(len(x), -1)
        for width in self.widths:
            x = nn.Dropout(self.dropout, deterministic=not training)(nn.relu(nn.Dense(width)(x)))
        return nn.Dense(self.classes)(x)

    def loss(self, inputs: Array, labels: Array) -> Array:
        logits = self(inputs, training=True)
        cost = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
        if not self.l2:
            return cost
        kernels = [layer["kernel"] for layer in self.variables["params"].values()]
        return cost + self.l2 / 2 * optax.tree.norm(kernels, squared=True)


ARCHITECTURES: dict[str, dict[str, tuple[int, ...]]] = {
    "logistic": {},
    "mlp": {"widths": (1000, 1000)},
    "cnn": {"channels": (64, 64, 128), "widths": (1000,)},
}


def classifier(architecture: str, classes: int, **regularization: float) -> Classifier:
    return Classifier(classes, **{**ARCHITECTURES[architecture], **regularization})  # type: ignore[arg-type]


class Autoencoder(nn.Module):
    """A variational autoencoder with Gaussian latents and Bernoulli pixels."""

    width: int = 500
    latents: int = 50

    @nn.compact
    def loss(self, images: Array, labels: Array) -> Array:
        """The negative evidence lower bound, in nats per image."""
        pixels = _as_floats(images).reshape(len(images), -1)
        hidden = nn.softplus(nn.Dense(self.width)(pixels))
        mean, log_variance = jnp.split(nn.Dense(2 * self.latents)(hidden), 2, axis=-1)
        noise = jax.random.normal(self.make_rng("dropout"), mean.shape)
        hidden = nn.softplus(nn.Dense(self.width)(mean + jnp.exp(log_variance / 2) * noise))
        surprise = optax.sigmoid_binary_cross_entropy(nn.Dense(pixels.shape[1])(hidden), pixels)
        divergence = (jnp.exp(log_variance) + mean**2 - 1 - log_variance) / 2
        return (surprise.sum(-1) + divergence.sum(-1)).mean()
