"""Adam in the least state: v by rows and columns, and momentum of the gradient over √v."""

import math

import jax.numpy as jnp
from jax import Array

from adam_jax.hyperparameters import Decay, Scalar
from adam_jax.slots import Bounded, Pooled
from adam_jax.stages.base import Context, Stage, Values
from adam_jax.trees import Shape


class FactoredMoments(Stage):
    """Factors v as Adafactor does, and divides by it before averaging, as LaProp does."""

    b1: Decay
    b2: Decay
    eps: Scalar
    factored: bool

    slots = {"m": Bounded("b1"), "v": Pooled("b2"), "v_row": Pooled("b2"), "v_col": Pooled("b2")}

    def update(self, g: Array, old: Values, at: Context) -> Array:
        root_v = self.root_v(at.keep(**self.mean_squares(g, old)))
        m = self.b1.average(old.m, self.normalized(g, root_v))
        at.keep(m=m)  # The step is taken from m before it is rounded.
        return m * (1 / self.b1.correction)

    def mean_squares(self, g: Array, old: Values) -> dict[str, Array]:
        pooled = {name: v for name, v in vars(old).items() if name != "m"}
        if {name: v.shape for name, v in pooled.items()} != self._pooled_shapes(g.shape):
            raise ValueError(
                f"The state factors a weight of the shape {g.shape} in another way. Use the value "
                "of `factored` that made it."
            )
        return {name: self.b2.average(v, mean_to(v.shape, g, g)) for name, v in pooled.items()}

    def root_v(self, new: Values) -> Array:
        """√v, where a matrix has v = v_row·v_col / mean(v_row)."""
        if not hasattr(new, "v_col"):
            return self.b2.root(*vars(new).values())
        mean = mean_to((*new.v_row.shape[:-2], 1, 1), new.v_row)
        return self.b2.root(new.v_row) / self.b2.root(mean) * self.b2.root(new.v_col)

    def normalized(self, g: Array, root_v: Array) -> Array:
        """g / (√(v/c2) + ε), cut to the most that it could be with the element's own v."""
        root_c2 = jnp.sqrt(self.b2.correction)
        eps = jnp.maximum(self.eps, jnp.finfo(g.dtype).tiny)  # A product of roots can underflow.
        largest = root_c2 / jnp.sqrt(self.b2.rate)
        return jnp.clip(g / (root_v * (1 / root_c2) + eps), -largest, largest)

    def _pooled_shapes(self, shape: Shape) -> dict[str, Shape]:
        """Only the last two axes are ever averaged, as any other may be of layers or experts."""
        if self.factored and len(shape) >= 2:
            *stack, rows, columns = shape
            if rows >= 128 and columns >= 128:
                return {"v_row": (*stack, rows, 1), "v_col": (*stack, 1, columns)}
            # These few rows may be heads, layers or experts. With two axes, they are vectors.
            if stack and columns >= 64:
                return {"v_row": (*stack, rows, 1)}
        return {"v": shape}


def mean_to(shape: Shape, x: Array, times: Array | float = 1.0) -> Array:
    """The mean of x·times over the axes along which `shape` has length 1."""
    axes = [axis for axis, length in enumerate(shape) if length != x.shape[axis]]
    count = math.prod(x.shape[axis] for axis in axes)
    # Divided last, the sum could overflow. Multiplied first, a GPU would store g² for both means.
    return (x * (1 / count) * times).sum(axes, keepdims=True)
