"""Adam in the least state: v by rows and columns, and momentum of the gradient over √v."""

import jax.numpy as jnp
from jax import Array

from adam_jax.hyperparameters import Decay, Scalar
from adam_jax.slots import Bounded, Pooled
from adam_jax.stages.base import Context, Stage, Values
from adam_jax.storage.pooling import mean_squares_to, mean_to
from adam_jax.trees import Shape


class FactoredMoments(Stage):
    """Factors v as Adafactor does, and divides by it before averaging, as LaProp does."""

    b1: Decay
    b2: Decay
    eps: Scalar
    factored: bool

    slots = {"m": Bounded("b1"), "v": Pooled("b2"), "v_row": Pooled("b2"), "v_col": Pooled("b2")}

    def update(self, g: Array, old: Values, at: Context) -> Array:
        v = at.keep(**self.mean_squares(at._input, old))
        m = self.b1.average(old.m, self.normalized(g, v))
        at.keep(m=m)  # The step is taken from m before it is rounded.
        return m * (1 / self.b1.correction)

    def mean_squares(self, g: Array, old: Values) -> dict[str, Array]:
        pooled = {name: v for name, v in vars(old).items() if name != "m"}
        shapes = self._pooled_shapes(g.shape)
        if {name: v.shape for name, v in pooled.items()} != shapes:
            raise ValueError(
                f"The state factors a weight of the shape {g.shape} in another way. Use the value "
                "of `factored` that made it."
            )
        squares = mean_squares_to(shapes, g)
        return {name: self.b2.average(v, squares[name]) for name, v in pooled.items()}

    def normalized(self, g: Array, v: Values) -> Array:
        """g / max(√(v/c2), ε), cut to the most that it could be with the element's own v."""
        eps = jnp.maximum(self.eps, jnp.finfo(g.dtype).tiny)
        largest = jnp.sqrt(self.b2.correction / self.b2.rate)
        return jnp.clip(g * jnp.minimum(self.inverse_root(v), 1 / eps), -largest, largest)

    def inverse_root(self, v: Values) -> Array:
        """√(c2/v), where a matrix has v = v_row·v_col / mean(v_row). It divides only vectors."""
        root, root_c2 = self.b2.root, jnp.sqrt(self.b2.correction)
        if not hasattr(v, "v_col"):
            return root_c2 / root(*vars(v).values())
        mean = mean_to((*v.v_row.shape[:-2], 1, 1), v.v_row)
        return (root(mean) / root(v.v_row)) * (root_c2 / root(v.v_col))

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
