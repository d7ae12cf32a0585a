"""State formats: which arrays hold a stage's slots, and how to load and store them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import DTypeLike

from adam_jax.slots import Mean, MeanSquare, Size, Slot
from adam_jax.stages.base import NO_STEPS, Stage, checked_blank_state
from adam_jax.stages.factored import FactoredMoments
from adam_jax.storage import codecs, derivatives
from adam_jax.storage.dtypes import Arrays, cast, is_complex, is_inexact, is_narrow, widened
from adam_jax.storage.fixed_point import (
    FIXED_POINT,
    FactoredMomentsState,
    FixedPoint,
    factored_field,
)
from adam_jax.storage.noise import Noise
from adam_jax.storage.rounding import HALF, round_moment

type StateFormat = Literal["auto", "float32", "16bit", "8bit", "4bit"]
STATE_FORMATS = get_args(StateFormat.__value__)

CONVERT_HINT = "Convert it with adam_jax.convert_state(state, like=optimizer.init(params))."


def stores_bfloat16(name: StateFormat, weight_dtype: DTypeLike) -> bool:
    """Of the narrow types, only bfloat16 has the range for a squared gradient."""
    return name in ("16bit", "8bit", "4bit") or (name == "auto" and weight_dtype == jnp.bfloat16)


@dataclasses.dataclass(frozen=True)
class Separate:
    """One floating-point array for each slot, as in Optax."""

    slots: tuple[tuple[str, Slot], ...]
    name: StateFormat = "auto"
    mean_dtype: np.dtype | None = None  # Of the slots that are not sizes.
    largest_gradient = math.inf
    largest_exponent = math.inf

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.slots)

    def blank(self, stage: Stage) -> optax.OptState:
        return checked_blank_state(stage)

    def scalars(self, state: optax.OptState) -> Arrays:
        return {}

    def next_scalars(self, old: Arrays, stage: Stage, t: Array, grads: optax.Updates) -> Arrays:
        return {}

    def dtype(self, field: str, weight_dtype: np.dtype) -> np.dtype:
        slot = dict(self.slots)[field]
        if not is_inexact(weight_dtype):
            return weight_dtype
        if self.mean_dtype is not None and not isinstance(slot, Size):
            return jax.dtypes.canonicalize_dtype(self.mean_dtype)
        if slot.precise or not stores_bfloat16(self.name, weight_dtype):
            return widened(weight_dtype)
        _refuse_complex(weight_dtype)
        return np.dtype(jnp.bfloat16)

    def accepts(self, field: str, dtype: np.dtype) -> bool:
        return not is_narrow(dtype) or self.dtype(field, dtype) == dtype

    def is_unused(self, array: Array) -> bool:
        """Whether this is what `init` gives a leaf that is not optimized."""
        return not is_inexact(array.dtype)

    def is_lossy(self, stored: Arrays) -> bool:
        return any(is_narrow(array.dtype) for array in stored.values())

    def load(self, stored: Arrays, scalars: Arrays) -> Arrays:
        return stored

    def reload(self, stored: Arrays, scalars: Arrays, exact: Arrays) -> Arrays:
        """What was just stored, unless it may have left the range of its dtype."""
        return exact | {name: x for name, x in stored.items() if x.dtype == jnp.bfloat16}

    def store(self, values: Arrays, like: Arrays, scalars: Arrays, noise: Arrays | None) -> Arrays:
        """With no `noise` this is a plain cast, which has a derivative."""
        return {
            name: round_moment(value.real, like[name].dtype, noise[name])
            if noise and is_narrow(like[name].dtype)
            else cast(value, like[name].dtype)
            for name, value in values.items()
        }

    def carried_over(self, stored: Arrays, old: Arrays, new: Arrays, noise: Noise | None) -> Arrays:
        return stored


@dataclasses.dataclass(frozen=True)
class Packed:
    """The slots mu and nu in one integer array, with mu in units of the state's `mu_scale`."""

    state_type: type
    field: str
    word: DTypeLike
    encode: Callable[..., Array] = dataclasses.field(compare=False)
    decode: Callable[[Array], codecs.Pair] = dataclasses.field(compare=False)
    largest_gradient: float = math.inf
    power: int = 2
    moving_scale: bool = False  # Whether mu has so little range that `mu_scale` must follow it.
    largest_exponent = 128

    @property
    def fields(self) -> tuple[str, ...]:
        return (self.field,)

    def blank(self, stage: Stage) -> optax.OptState:
        unpacked: type = type(checked_blank_state(stage))
        return _declaring(self.state_type, unpacked)(NO_STEPS, None, np.float32(1))

    def scalars(self, state: optax.OptState) -> Arrays:
        return {"mu_scale": state.mu_scale}

    def next_scalars(self, old: Arrays, stage: Stage, t: Array, grads: optax.Updates) -> Arrays:
        scale = old["mu_scale"]
        if self.moving_scale:
            scale = _typical_ratio(jax.lax.stop_gradient(stage), t.astype(scale.dtype))
        return {"mu_scale": derivatives.guarded(old["mu_scale"], scale, (grads, stage))}

    def dtype(self, field: str, weight_dtype: np.dtype) -> np.dtype:
        _refuse_complex(weight_dtype)
        return np.dtype(self.word if is_inexact(weight_dtype) else bool)

    def accepts(self, field: str, dtype: np.dtype) -> bool:
        return dtype == self.word

    def is_unused(self, array: Array) -> bool:
        return array.dtype == bool

    def is_lossy(self, stored: Arrays) -> bool:
        return True

    def load(self, stored: Arrays, scalars: Arrays) -> Arrays:
        mu, nu = self.decode(stored[self.field])
        scale = jax.lax.stop_gradient(scalars["mu_scale"])
        return {"mu": mu * scale if self.moving_scale else mu, "nu": nu}

    def reload(self, stored: Arrays, scalars: Arrays, exact: Arrays) -> Arrays:
        return self.load(stored, scalars)

    def store(self, values: Arrays, like: Arrays, scalars: Arrays, noise: Arrays | None) -> Arrays:
        mu, nu = values["mu"].astype(jnp.float32), values["nu"].astype(jnp.float32)
        if self.moving_scale:
            mu *= 1 / scalars["mu_scale"]  # With `/=`, a CPU would divide each element.
        bits = [noise["mu"], noise["nu"]] if noise else [HALF, HALF]
        return {self.field: self.encode(*jax.lax.stop_gradient((mu, nu)), bits)}

    def carried_over(self, stored: Arrays, old: Arrays, new: Arrays, noise: Noise | None) -> Arrays:
        """Moments that take no part in a step, in the new scale. That changes only a few times."""
        words = stored[self.field]
        if not self.moving_scale or noise is None or self.is_unused(words):
            return stored

        def rescaled(words: Array) -> Array:
            moments = self.load({self.field: words}, old)
            bits = dict.fromkeys(moments, noise.draws(words.shape).independent())
            return self.store(moments, {}, new, bits)[self.field]

        changed = old["mu_scale"] != new["mu_scale"]
        return {self.field: jax.lax.cond(changed, rescaled, lambda words: words, words)}


def _typical_ratio(stage: Stage, t: Array) -> Array:
    """A size that |mu|/√nu is mostly below, and is never seven times as large as.

    Seven is the top notch of the 8-bit word. At Adam's defaults the ratio settles below 0.72.
    """
    slots = [slot for slot in map(stage.slots.get, ("mu", "nu")) if isinstance(slot, Mean | Size)]
    b1, b2 = (getattr(stage, slot.decay).corrected_if(True).at(t) for slot in slots)
    # Two deviations under pure noise, unless a steady or a single gradient would not fit.
    noise, steady = 2 * jnp.sqrt(b1.rate / (2 - b1.rate)), 1 / 7
    early = jnp.sqrt(b1.correction / b2.correction)
    single = b1.rate / jnp.sqrt(b2.rate) / 7
    ratio = jnp.max(jnp.maximum(jnp.maximum(noise, steady) * early, single))
    # In whole octaves, so that moments which sit out a step seldom need a new scale.
    return jnp.ldexp(t.dtype.type(0.72), jnp.ceil(jnp.log2(ratio / 0.72)).astype(jnp.int32))


def _refuse_complex(dtype: np.dtype) -> None:
    if is_complex(dtype):
        raise TypeError(
            'compact state cannot hold complex moments. Use state_format="auto", which '
            "optax.partition can apply to that leaf alone."
        )


type Format = Separate | Packed | FixedPoint


# Each layout has a field name of its own, so that a checkpoint of another cannot be restored.
class Moments16BitState(NamedTuple):
    count: Array  # type: ignore[assignment]
    mu_nu_16bit: optax.Params
    mu_scale: Array


class Variance16BitState(NamedTuple):
    count: Array  # type: ignore[assignment]
    mu_variance_16bit: optax.Params
    mu_scale: Array


class Moments8BitState(NamedTuple):
    count: Array  # type: ignore[assignment]
    mu_nu_8bit: optax.Params
    mu_scale: Array


class InfinityNorm8BitState(NamedTuple):
    count: Array  # type: ignore[assignment]
    mu_norm_8bit: optax.Params
    mu_scale: Array


@functools.cache
def _declaring(layout: type, unpacked: type) -> type:
    """A subclass of a packed layout, which remembers the type of state that it packs."""

    def reduce(state: tuple) -> tuple[object, ...]:  # For pickle, which cannot import the subclass.
        return _unpickled, (layout, unpacked, *state)

    members = {"__slots__": (), "__reduce__": reduce, "unpacked": unpacked}
    return type(layout.__name__, (layout,), members)


def _unpickled(layout: type, unpacked: type, *fields: optax.Params) -> optax.OptState:
    return _declaring(layout, unpacked)(*fields)


def declared_kind(state: optax.OptState) -> str | None:
    """Which optimizer's state this is by its type, in any format. A dict does not say."""
    fields = getattr(state, "_fields", ())
    if factored_field(fields):
        return FactoredMomentsState.__name__
    kind = getattr(state, "unpacked", None) if PACKED.keys() & fields else fields and type(state)
    # Optax has two types for each RMSProp, whose arrays mean the same.
    return kind.__name__.replace("WithCount", "") if kind else None


def _packed_8bit(state_type: type, field: str, power: int) -> Packed:
    encode = functools.partial(codecs.encode_8bit, power=power)
    decode = functools.partial(codecs.decode_8bit, power=power)
    limit = codecs.LARGEST_8BIT_GRADIENT
    return Packed(state_type, field, np.uint16, encode, decode, limit, power, power == 2)


MOMENTS_16BIT = Packed(
    Moments16BitState, "mu_nu_16bit", np.uint32, codecs.encode_16bit, codecs.decode_16bit
)
VARIANCE_16BIT = Packed(
    Variance16BitState,
    "mu_variance_16bit",
    np.uint32,
    codecs.encode_variance,
    codecs.decode_variance,
)
MOMENTS_8BIT = _packed_8bit(Moments8BitState, "mu_nu_8bit", power=2)
NORM_8BIT = _packed_8bit(InfinityNorm8BitState, "mu_norm_8bit", power=1)
PACKED = {f.field: f for f in (MOMENTS_16BIT, VARIANCE_16BIT, MOMENTS_8BIT, NORM_8BIT)}
PACKED_WORDS = [np.dtype(packed.word) for packed in PACKED.values()]


def check_name(name: StateFormat) -> None:
    if name not in STATE_FORMATS:
        raise ValueError(f"state_format must be one of {STATE_FORMATS}, but got {name!r}.")


def _pair_format(slots: Mapping[str, Slot], name: StateFormat) -> Packed | None:
    mu, nu = slots.get("mu"), slots.get("nu")
    if not (len(slots) == 2 and isinstance(mu, Mean) and isinstance(nu, Size)):
        return None
    if name == "16bit" and nu.centre:
        return VARIANCE_16BIT
    if mu.precise or nu.precise:
        return None
    if name == "8bit" and nu.bounds:
        return MOMENTS_8BIT if isinstance(nu, MeanSquare) else NORM_8BIT
    return MOMENTS_16BIT if name == "16bit" else None


def nearest_format(stage: Stage, name: StateFormat) -> StateFormat:
    """`name`, or the smallest format that can hold the stage if that one cannot."""
    narrowable = any(isinstance(slot, Size) or not slot.precise for slot in stage.slots.values())
    if name not in ("8bit", "4bit") or not narrowable or isinstance(stage, FactoredMoments):
        return name
    return "8bit" if _pair_format(stage.slots, "8bit") else "16bit"


def choose_format(stage: Stage, name: StateFormat, mean_dtype: DTypeLike | None = None) -> Format:
    check_name(name)
    if mean_dtype is not None:
        mean_dtype = np.dtype(mean_dtype)
        if name != "auto":
            raise ValueError(f"state_format={name!r} sets how mu is stored, so leave mu_dtype out.")
        if not is_inexact(mean_dtype):
            raise ValueError(f"Moments need a floating-point dtype, but got {mean_dtype}.")
    if isinstance(stage, FactoredMoments):
        return FIXED_POINT[name].checked_for(stage)
    if name == "4bit" and (nearest := nearest_format(stage, name)) != name:
        raise ValueError(
            f'state_format="4bit" is for factored_adamw, and cannot hold the stage '
            f'{type(stage).__name__}. Give that one state_format="{nearest}".'
        )
    if nearest_format(stage, name) != name:
        raise ValueError(
            f'state_format="8bit" cannot hold the stage {type(stage).__name__}: it needs just two '
            'slots, a Mean "mu" and a "nu" that bounds it. Use state_format="16bit".'
        )
    return _pair_format(stage.slots, name) or Separate(tuple(stage.slots.items()), name, mean_dtype)
