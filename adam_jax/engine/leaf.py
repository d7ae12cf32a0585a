"""One leaf's pass through the rules: widen, limit, accumulate, store, emit, round."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from adam_jax.engine.fusion import computed_once
from adam_jax.stages.base import Leaf, Rule, Stage, nan_unless_finite
from adam_jax.storage.dtypes import cast, is_complex, is_inexact, is_narrow
from adam_jax.storage.formats import Arrays, Packed
from adam_jax.storage.noise import Noise
from adam_jax.storage.rounding import round_update, straight_through


def _limited(g: Array, stage: Stage) -> Array:
    """`g`, cut to a size at which the moments cannot overflow."""
    if stage.power is None:
        return g
    if is_complex(g.dtype):
        return jax.lax.complex(_limited(g.real, stage), _limited(g.imag, stage))
    packed = stage.format if isinstance(stage.format, Packed) else None
    limit = 2.0 ** ((jnp.finfo(jnp.float32 if packed else g.dtype).maxexp - 2) // stage.power)
    bound = np.array(min(limit, packed.largest_gradient) if packed else limit, g.dtype)
    return jax.lax.clamp(-bound, g, bound)


def is_lossy(stage: Stage, stored: Arrays) -> bool:
    return isinstance(stage.format, Packed) or any(is_narrow(array.dtype) for array in stored)


def _run_stage(
    stage: Stage, rule: Rule, given: Array, old: Arrays, weight: Any, noise: Any, working: np.dtype
) -> tuple[Array, Arrays]:
    def load(stored: Arrays) -> list[Array]:
        return [cast(moment, working) for moment in stage.format.load(stored)]

    def accumulate() -> tuple[Array, Arrays]:
        g = given.astype(working)
        limited = _limited(g, stage)
        return limited, rule.accumulate(limited + nan_unless_finite(g), *load(old))

    def advance() -> Arrays:
        bits = [noise.draw(position, given.shape) for position in range(len(exact))]
        return stage.format.store(accumulate()[1], old, bits)

    g, exact = accumulate()
    precisions = [float(jnp.finfo(array.dtype).eps) for array in old if is_inexact(array.dtype)]
    leaf = Leaf(weight, max(precisions, default=0.0))
    exact_output = rule.emit(g, *exact, leaf)
    if not is_lossy(stage, old):
        return exact_output, stage.format.store(exact, old, [None] * len(exact))
    if any(is_narrow(array.dtype) and array.dtype != jnp.bfloat16 for array in old):
        return exact_output, advance()  # What is stored may have left the dtype's range.
    new = advance() if isinstance(stage.format, Packed) else computed_once(advance, old, noise.step)
    # Emitting from the new state lets it overwrite the old one in place.
    return straight_through(exact_output, rule.emit(g, *load(new), leaf)), new


def update_leaf(
    rules: Sequence[tuple[Stage, Rule]],
    g: Array,
    state: dict[str, Array],
    weight: Any,
    count: Array | None,
    seed: Array | None,
    *,
    working: np.dtype,
    output: np.dtype,
    weight_stream: int | None,
) -> tuple[Array, dict[str, Array]]:
    """`count` and the leaf's `seed` decide the noise. They are None if nothing is rounded."""
    noise = None if count is None else Noise(count, seed)
    wide_weight = None if weight is None else weight.astype(working)
    new_state: dict[str, Array] = {}
    for stage, rule in rules:
        if not stage.moments:
            g = rule.emit(g.astype(working), Leaf(wide_weight, 0.0))
            continue
        old = tuple(state[name] for name in stage.fields)
        own_noise = noise and noise._replace(first_stream=len(new_state))
        g, new = _run_stage(stage, rule, g, old, wide_weight, own_noise, working)
        new_state.update(zip(stage.fields, new, strict=True))
    if noise and weight_stream is not None:
        return round_update(g, weight, output, noise.draw(weight_stream, g.shape)), new_state
    return cast(g, output), new_state
