"""Master weights: a writer that keeps the bits below each 16-bit weight."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from adam_jax.storage import placement
from adam_jax.storage.dtypes import Arrays, is_narrow, widen, widened
from adam_jax.storage.master import MASTER_STATES, Master24State, Master32State, join, split
from adam_jax.storage.noise import Draws
from adam_jax.storage.writers import Stochastic
from adam_jax.trees import Lineup, at_leaves


def _is_16_bits(dtype: np.dtype) -> bool:
    return is_narrow(dtype) and dtype.itemsize == 2


# Without jit, each operation would make a whole array.
@functools.partial(jax.jit, static_argnums=(1, 2))
def _no_low_bits(weight: Array, dtype: type, offload: bool) -> Array:
    return placement.state_for(weight, jnp.zeros([], dtype), offload)


def _master(weight: Array, low: Array | optax.MaskedNode | None) -> Array:
    if low is None or isinstance(low, optax.MaskedNode):
        return weight
    if not _is_16_bits(weight.dtype) or weight.shape != low.shape:
        raise TypeError(
            f"Master bits of shape {low.shape} met {weight.dtype} weights of shape {weight.shape}. "
            "Pass the 16-bit params that `init` was given, and add updates with "
            "optax.apply_updates, which keeps their dtype."
        )
    return join(weight, placement.fetched(low))


@dataclasses.dataclass(frozen=True)
class Master(Stochastic):
    bits: int = 32

    def __post_init__(self) -> None:
        if self.bits not in MASTER_STATES:
            raise ValueError(f"master_bits must be 24, 32 or None, but got {self.bits!r}.")

    @property
    def state_type(self) -> type:
        return MASTER_STATES[self.bits][0]

    def init(self, params: optax.Params, offload: bool) -> optax.OptState:
        def first(weight: Array) -> Array | optax.MaskedNode:
            if not _is_16_bits(weight.dtype):
                return optax.MaskedNode()
            return _no_low_bits(weight, MASTER_STATES[self.bits][1], offload)

        return self.state_type(jax.tree.map(first, params))

    def columns(self, state: optax.OptState, lineup: Lineup) -> dict[str, list[Array]]:
        return {state._fields[0]: lineup.structure.flatten_up_to(state[0])}  # type: ignore[attr-defined]

    def read(self, weight: Array, state: Arrays) -> Array:
        return _master(weight, *state.values())

    def read_tree(self, params: optax.Params, state: optax.OptState) -> optax.Params:
        return params if params is None else widen(master_weights(state, params))

    def dtype(self, gradient: np.dtype, weight: np.dtype) -> np.dtype:
        # A 16-bit update cannot take a weight to every other value, which master bits need.
        return widened(gradient) if _is_16_bits(weight) else super().dtype(gradient, weight)

    def write(
        self,
        update: Array,
        dtype: np.dtype,
        weight: Array | None,
        state: Arrays,
        draws: Draws | None,
        signal: Array,
    ) -> tuple[Array, Arrays]:
        ((field, low),) = state.items()
        has_low_bits = not isinstance(low, optax.MaskedNode)
        if weight is None and has_low_bits:
            raise ValueError("Master bits need the weights: call update(grads, state, params).")
        if draws is None or weight is None or not has_low_bits:
            return super().write(update, dtype, weight, state, draws, signal)
        target = join(weight, low) + update.astype(jnp.float32)
        nearest, low = split(target, weight.dtype, low.dtype, draws.independent())
        return (nearest - weight.astype(jnp.float32)).astype(dtype), {field: low}

    def check_can_be_inner(self) -> None:
        raise ValueError(
            "master_bits belongs on the outermost adam_jax.chain. Move it there, or use "
            "optax.partition as the outermost part, with a chain for each group."
        )


def is_master(node: object) -> bool:
    return isinstance(node, Master24State | Master32State)


def at_weights(params: optax.Params, tree: optax.Params, name: str) -> list[Array | None]:
    try:
        return at_leaves(params, tree)
    except ValueError as error:
        raise ValueError(
            f"The structure of {name} does not match params. Pass those that `init` was given."
        ) from error


def low_bits_of(state: optax.OptState, params: optax.Params) -> list[Array | None]:
    """The low bits of each leaf of `params`, or None where it has none."""
    found = list(filter(is_master, jax.tree.leaves(state, is_master)))
    if not found:
        raise ValueError(
            "The state holds no master bits. Make the optimizer with "
            "adam_jax.chain(..., master_bits=32)."
        )
    columns = [at_weights(params, low_bits, "the master bits") for (low_bits,) in found]
    held = [[low for low in lows if low is not None] for lows in zip(*columns, strict=True)]
    if any(len(lows) > 1 for lows in held):
        raise ValueError("The state holds two sets of master bits for one weight. Pass one part.")
    return [lows[0] if lows else None for lows in held]


def master_weights(state: optax.OptState, params: optax.Params) -> optax.Params:
    """Returns the float32 weights of a run with `chain(..., master_bits=...)`.

    Leaves with no master bits, such as frozen or float32 ones, are returned as they are.
    """
    weights, structure = jax.tree.flatten(params)
    return jax.tree.unflatten(structure, map(_master, weights, low_bits_of(state, params)))
