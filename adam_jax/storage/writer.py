"""Turns the last stage's float32 output into the update that `apply_updates` adds to a weight."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from adam_jax.storage import master
from adam_jax.storage.dtypes import cast, is_inexact, is_narrow, widened
from adam_jax.storage.noise import Noise, fingerprint
from adam_jax.storage.rounding import round_to, round_update


@dataclasses.dataclass(frozen=True)
class Writer:
    final: bool = True  # If not, more stages follow, and the output stays float32 or wider.
    rounds: bool = True  # Whether updates to 16-bit weights are rounded stochastically.
    narrows: bool = False  # Whether those are 16-bit even when the input is float32.
    refuses_16_bits: bool = False
    # Optax's wrappers need updates in the gradients' dtype, where its own stage gives that.
    follows_gradient: bool = False
    master_bits: int | None = None

    @property
    def state_types(self) -> tuple[type, ...]:
        return (master.MASTER_STATES[self.master_bits][0],) if self.master_bits else ()

    def dtype(self, gradient: np.dtype, weight: np.dtype | None) -> np.dtype:
        """The dtype of the update."""
        dtypes = {gradient} if weight is None else {gradient, weight}
        narrow_weight = weight is not None and is_narrow(weight)
        if self.refuses_16_bits and narrow_weight and is_narrow(gradient):
            raise ValueError(
                f"round_stochastically() got {gradient} updates, which have been rounded already. "
                "Remove it, and replace optax.chain with adam_jax.chain, which rounds once, last."
            )
        # A 16-bit update cannot take a weight to every other value, which master bits need.
        if not self.final or (narrow_weight and self.master_bits):
            return widened(*dtypes)
        if weight is not None and narrow_weight and self.narrows:
            return weight
        if self.follows_gradient and not narrow_weight and is_narrow(gradient):
            return gradient
        inexact = set(filter(is_inexact, dtypes))
        return inexact.pop() if len(inexact) == 1 else widened(*inexact)

    def is_lossy(self, dtype: np.dtype, weight: Array | None) -> bool:
        return self.rounds and weight is not None and (is_narrow(weight.dtype) or is_narrow(dtype))

    def write(
        self,
        update: Array,
        dtype: np.dtype,
        weight: Array | None,
        low: Array | None,
        noise: Noise | None,
        varying: Array,
    ) -> tuple[Array, Array | None]:
        """The update and the new low bits. `varying` is an array that follows the gradient."""
        if noise is None or weight is None or not self.is_lossy(dtype, weight):
            return cast(update, dtype), low
        position = noise.position(update.shape)
        if low is not None:
            target = master.join(weight, low) + update.astype(jnp.float32)
            nearest, low = master.split(
                target, weight.dtype, low.dtype, noise.independent(position)
            )
            return (nearest - weight.astype(jnp.float32)).astype(dtype), low
        bits = noise.independent(position + fingerprint(weight, varying))
        if is_narrow(weight.dtype):
            return round_update(update, weight, dtype, bits), low
        return round_to(update, dtype, bits), low


PASS_ON = Writer(final=False, rounds=False)
