"""The format of a factored stage: m in fixed point, beside mean squares in float32."""

import dataclasses
import math
from collections import namedtuple
from collections.abc import Collection
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from adam_jax.stages.base import NO_STEPS, Stage
from adam_jax.stages.factored import FactoredMoments
from adam_jax.storage import codecs, derivatives
from adam_jax.storage.dtypes import Arrays, is_complex, is_inexact, widened
from adam_jax.storage.noise import Noise
from adam_jax.storage.rounding import HALF

POOLED = ("v", "v_row", "v_col")
# 1 − b2 and eps. `convert_state` needs them to turn Adam's moments into these.
SETTINGS = ("v_rate", "v_eps")


def _layout(name: str, m_field: str) -> type:
    return namedtuple(name, ["count", m_field, *POOLED, *SETTINGS], module=__name__)


# Each has a field name of its own, so that a checkpoint of another cannot be restored.
FactoredMomentsState = _layout("FactoredMomentsState", "m")
Factored16BitState = _layout("Factored16BitState", "m_16bit")
Factored8BitState = _layout("Factored8BitState", "m_8bit")
Factored4BitState = _layout("Factored4BitState", "m_4bit")


@dataclasses.dataclass(frozen=True)
class FixedPoint:
    name: str
    state_type: type
    field: str  # The one that holds m.
    integer: DTypeLike | None
    largest_gradient = math.inf
    largest_exponent = 128

    @property
    def fields(self) -> tuple[str, ...]:
        return (self.field, *POOLED)

    def checked_for(self, stage: FactoredMoments) -> Self:
        """Rounding errors last as long as the average does, and in four bits they then swamp it."""
        rate = stage.b1.rate
        if (
            self.name == "4bit"
            and not isinstance(rate, jax.core.Tracer)
            and np.any(1 - rate > 0.95)
        ):
            raise ValueError(
                f'state_format="4bit" is too coarse for b1={1 - np.min(rate):g}. Use a b1 of at '
                'most 0.95, or state_format="8bit".'
            )
        return self

    def blank(self, stage: Stage) -> optax.OptState:
        return self.state_type(NO_STEPS, *[None] * len(self.fields), **_settings(stage))

    def scalars(self, state: optax.OptState) -> Arrays:
        return {name: getattr(state, name) for name in SETTINGS}

    def next_scalars(self, old: Arrays, stage: Stage, t: Array, grads: optax.Updates) -> Arrays:
        new = _settings(stage)
        if self.integer:
            new["v_rate"] = derivatives.guarded(old["v_rate"], new["v_rate"], (grads, stage))
        return new

    def dtype(self, field: str, weight_dtype: np.dtype) -> np.dtype:
        if is_complex(weight_dtype):
            raise TypeError("factored state cannot hold complex moments. Give that leaf to adamw.")
        if not is_inexact(weight_dtype):
            return np.dtype(bool)
        is_integer = self.integer and field == self.field
        return np.dtype(self.integer) if is_integer else widened(weight_dtype)

    def accepts(self, field: str, dtype: np.dtype) -> bool:
        return self.dtype(field, widened(dtype)) == dtype

    def is_unused(self, array: Array) -> bool:
        return array.dtype == bool

    def is_lossy(self, stored: Arrays) -> bool:
        return self.integer is not None

    def load(self, stored: Arrays, scalars: Arrays) -> Arrays:
        pooled = {name: x for name, x in stored.items() if name != self.field}
        return {"m": loaded_m(stored[self.field]), **pooled}

    def reload(self, stored: Arrays, scalars: Arrays, exact: Arrays) -> Arrays:
        return exact

    def store(self, values: Arrays, like: Arrays, scalars: Arrays, noise: Arrays | None) -> Arrays:
        stored = {name: x.astype(like[name].dtype) for name, x in values.items() if name != "m"}
        if "m" in values:
            bits = noise["m"] if noise else HALF
            stored[self.field] = stored_m(values["m"], like[self.field].dtype, bits)
        return stored

    def carried_over(self, stored: Arrays, old: Arrays, new: Arrays, noise: Noise | None) -> Arrays:
        return stored


FIXED_POINT = {
    fixed.name: fixed
    for fixed in (
        FixedPoint("float32", FactoredMomentsState, "m", None),
        FixedPoint("16bit", Factored16BitState, "m_16bit", jnp.int16),
        FixedPoint("8bit", Factored8BitState, "m_8bit", jnp.int8),
        # Under a name of its own, so that a chain can tell that it may choose another.
        FixedPoint("auto", Factored8BitState, "m_8bit", jnp.int8),
        FixedPoint("4bit", Factored4BitState, "m_4bit", jnp.int4),
    )
}


def factored_field(fields: Collection[str]) -> str | None:
    """The field that holds m, if these are the fields of a factored state."""
    found = (fixed.field for fixed in FIXED_POINT.values() if fixed.field in fields)
    return next(found, None) if "v_rate" in fields else None


def loaded_m(array: Array) -> Array:
    return codecs.decode_fixed_point(array) if jnp.issubdtype(array.dtype, jnp.integer) else array


def stored_m(m: Array, dtype: np.dtype, noise: ArrayLike = HALF) -> Array:
    if jnp.issubdtype(dtype, jnp.integer):
        return codecs.encode_fixed_point(jax.lax.stop_gradient(m).astype(jnp.float32), dtype, noise)
    limit = codecs.fixed_point_limit(dtype)
    return jnp.clip(m, -limit, limit).astype(dtype)


def _settings(stage: Stage) -> Arrays:
    assert isinstance(stage, FactoredMoments)
    values = zip(SETTINGS, (stage.b2.rate, stage.eps), strict=True)
    return {name: jax.lax.stop_gradient(jnp.float32(x)) for name, x in values}
