"""State formats: which arrays hold a stage's moments, and how to load and store them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import jax
import jax.numpy as jnp
import numpy as np

from adam_jax.storage import codecs
from adam_jax.storage.dtypes import cast, is_complex, is_inexact, is_narrow, widened
from adam_jax.storage.rounding import round_moment

StateFormat: TypeAlias = Literal["auto", "float32", "16bit", "8bit"]
Arrays: TypeAlias = tuple[jax.Array, ...]

CONVERT_HINT = "Convert it with adam_jax.convert_state(state, like=optimizer.init(params))."


@dataclasses.dataclass(frozen=True)
class Separate:
    """One floating-point array for each moment, as in Optax."""

    wide: bool = False
    first_dtype: np.dtype | None = None

    def blank(self, state: Any) -> Any:
        return state

    def fields(self, moments: tuple[str, ...]) -> tuple[str, ...]:
        return moments

    def dtype(self, position: int, weight_dtype: np.dtype) -> np.dtype:
        if not is_inexact(weight_dtype):
            return weight_dtype
        if position == 0 and self.first_dtype is not None:
            return jax.dtypes.canonicalize_dtype(self.first_dtype)
        # Of the narrow types, only bfloat16 has the range for a squared gradient.
        if weight_dtype == jnp.bfloat16 and not self.wide:
            return weight_dtype
        return widened(weight_dtype)

    def accepts(self, position: int, dtype: np.dtype) -> bool:
        return not is_narrow(dtype) or self.dtype(position, dtype) == dtype

    def likely_weight_dtype(self, stored: Arrays) -> np.dtype:
        return stored[-1].dtype

    def load(self, stored: Arrays) -> Arrays:
        return stored

    def store(self, moments: Arrays, like: Arrays, noise: Sequence[Any]) -> Arrays:
        return tuple(
            round_moment(new.real, old.dtype, bits)
            if is_narrow(old.dtype)
            else cast(new, old.dtype)
            for new, old, bits in zip(moments, like, noise, strict=True)
        )


@dataclasses.dataclass(frozen=True)
class Packed:
    """Both moments in one integer array, with mu in units of the state's `mu_scale`."""

    state_type: Any
    word: type
    encode: Callable[..., jax.Array]
    decode: Callable[..., codecs.Pair]
    power: int = 2
    largest_gradient: float = math.inf
    narrow_mu: bool = False  # Whether mu has so little range that `mu_scale` must follow it.

    def blank(self, state: Any) -> Any:
        return self.state_type(state.count, None, jnp.ones([], jnp.float32))

    def fields(self, moments: tuple[str, ...]) -> tuple[str, ...]:
        return self.state_type._fields[1:2]

    def dtype(self, position: int, weight_dtype: np.dtype) -> np.dtype:
        if is_complex(weight_dtype):
            raise TypeError(
                'packed state cannot hold complex moments. Use state_format="auto", which '
                "optax.partition can apply to that leaf alone."
            )
        return np.dtype(self.word if is_inexact(weight_dtype) else bool)

    def accepts(self, position: int, dtype: np.dtype) -> bool:
        return dtype == self.word

    def likely_weight_dtype(self, stored: Arrays) -> np.dtype:
        # Promoted with the gradient's dtype, bfloat16 changes only float16, to float32.
        return np.dtype(bool if stored[0].dtype == bool else jnp.bfloat16)

    def load(self, stored: Arrays) -> Arrays:
        return self.decode(stored[0], self.power)

    def store(self, moments: Arrays, like: Arrays, noise: Sequence[Any]) -> Arrays:
        mu, nu = (jax.lax.stop_gradient(moment).astype(jnp.float32) for moment in moments)
        return (self.encode(mu, nu, noise, self.power),)


Format: TypeAlias = Separate | Packed


# Each layout has a field name of its own, so that a checkpoint of another cannot be restored.
class Moments16BitState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    mu_nu_16bit: Any
    mu_scale: jax.Array


class Moments8BitState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    mu_nu_8bit: Any
    mu_scale: jax.Array


class InfinityNorm8BitState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    mu_norm_8bit: Any
    mu_scale: jax.Array


_packed_8bit = functools.partial(
    Packed,
    word=np.uint16,
    encode=codecs.encode_8bit,
    decode=codecs.decode_8bit,
    largest_gradient=codecs.LARGEST_8BIT_GRADIENT,
)
_16BIT = Packed(Moments16BitState, np.uint32, codecs.encode_16bit, codecs.decode_16bit)
_8BIT = {
    2: _packed_8bit(Moments8BitState, narrow_mu=True),
    1: _packed_8bit(InfinityNorm8BitState, power=1),
}
PACKED_BY_STATE_TYPE = {packed.state_type: packed for packed in (_16BIT, *_8BIT.values())}


def choose_format(name: StateFormat = "auto", first_dtype: Any = None, power: int = 2) -> Format:
    if name not in get_args(StateFormat):
        raise ValueError(f"state_format must be one of {get_args(StateFormat)}, but got {name!r}.")
    if first_dtype is None:
        return {"16bit": _16BIT, "8bit": _8BIT[power]}.get(name) or Separate(name == "float32")
    if name != "auto":
        raise ValueError(f"state_format={name!r} sets how mu is stored, so leave mu_dtype out.")
    if not is_inexact(np.dtype(first_dtype)):
        raise ValueError(f"Moments need a floating-point dtype, but got {np.dtype(first_dtype)}.")
    return Separate(first_dtype=np.dtype(first_dtype))
