"""Adam in the least state: v by rows and columns, and momentum of the gradient over √v."""

import jax.numpy as jnp
from jax import Array

from adam_jax.hyperparameters import Decay, Scalar
from adam_jax.slots import Mean, Pooled
from adam_jax.stages.base import Context, Stage, Values
from adam_jax.storage.pooling import mean_squares_to, mean_to
from adam_jax.trees import Shape


class FactoredMoments(Stage):
    """Factors v as Adafactor does, and divides by it before averaging, as LaProp does."""

    b1: Decay
    b2: Decay
    eps: Scalar
    factored: bool

    slots = {"m": Mean("b1"), "v": Pooled("b2"), "v_row": Pooled("b2"), "v_col": Pooled("b2")}

    def update(self, g: Array, old: Values, at: Context) -> Array:
        # From the widened g, a CPU would take the means only by way of a float32 copy.
        squares = mean_squares_to(self._pooled_shapes(g.shape), at._input)
        v = at.keep(**{n: self.b2.average(getattr(old, n), x) for n, x in squares.items()})
        largest = jnp.sqrt(self.b2.correction / self.b2.rate)  # With a whole v, n cannot pass this.
        m = self.b1.average(old.m, jnp.clip(g * self.inverse_root(v), -largest, largest))
        at.keep(m=m)  # The step is taken from m before it is rounded.
        return m * (1 / self.b1.correction)

    def inverse_root(self, v: Values) -> Array:
        """1 / max(√(v/c2), ε). For a matrix, only its means are divided, which is faster."""

        def inverse(mean_square: Array) -> Array:
            return jnp.sqrt(self.b2.correction) / self.b2.root(mean_square)

        inverse_eps = 1 / jnp.maximum(self.eps, jnp.finfo(jnp.result_type(self.eps)).tiny)
        if not hasattr(v, "v_col"):
            return jnp.minimum(inverse(v.v if hasattr(v, "v") else v.v_row), inverse_eps)
        rows, columns = inverse(v.v_row), inverse(v.v_col)
        product = rows / inverse(mean_to((*rows.shape[:-2], 1, 1), v.v_row)) * columns
        # A spike in a few elements raises the mean, and would enlarge all the other steps.
        most = jnp.maximum(*(jnp.minimum(2 * x, inverse_eps) for x in (rows, columns)))
        return jnp.minimum(product, most)

    def _pooled_shapes(self, shape: Shape) -> dict[str, Shape]:
        """Only the last two axes are ever averaged, as any other may be of layers or experts."""
        if self.factored and len(shape) >= 2:
            *stack, rows, columns = shape
            if rows >= 128 and columns >= 128:
                return {"v_row": (*stack, rows, 1), "v_col": (*stack, 1, columns)}
            # So few rows may be heads, layers or experts. A leaf of two axes may be stacked biases.
            if stack and columns >= 64:
                return {"v_row": (*stack, rows, 1)}
        return {"v": shape}
