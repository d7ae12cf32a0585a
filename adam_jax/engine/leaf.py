"""One leaf's pass through consecutive stages: widen, limit, update, store, and write."""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from adam_jax.engine.pipeline import Stored
from adam_jax.slots import Size
from adam_jax.stages.base import Context, Values
from adam_jax.storage import master
from adam_jax.storage.derivatives import with_derivative_of
from adam_jax.storage.dtypes import cast, is_complex
from adam_jax.storage.formats import Arrays
from adam_jax.storage.noise import Noise
from adam_jax.storage.writer import Writer


class Running(NamedTuple):
    """A stage at one step, with what all leaves share."""

    part: Stored
    t: Array
    old_scalars: Arrays
    new_scalars: Arrays
    advances: Array | None  # If this is False, the state stays as it is.


class Leaf(NamedTuple):
    update: Array
    gradient: Array
    weight: Array | None
    stored: list[Arrays]  # For each stage.
    low_bits: Array | None


class Result(NamedTuple):
    update: Array
    stored: list[Arrays]
    low_bits: Array | None = None


class Settings(NamedTuple):
    writer: Writer
    working: np.dtype
    output: np.dtype
    selected: tuple[bool, ...]  # Which stages apply to the leaf.


def _limited(g: Array, part: Stored) -> Array:
    """`g`, cut to a size at which no slot can overflow."""
    power = max(slot.power for slot in part.stage.slots.values() if isinstance(slot, Size))
    if is_complex(g.dtype):
        return jax.lax.complex(_limited(g.real, part), _limited(g.imag, part))
    exponent = min(jnp.finfo(g.dtype).maxexp, part.format.largest_exponent)
    bound = np.array(min(2.0 ** ((exponent - 2) // power), part.format.largest_gradient), g.dtype)
    return jax.lax.clamp(-bound, g, bound)


def _run_stage(
    running: Running, g: Array, stored: Arrays, leaf: Leaf, noise: Arrays | None
) -> tuple[Array, Arrays, Arrays]:
    """The output, the arrays to store and their values. With no `noise`, nothing is rounded."""
    stage, storage = running.part.stage, running.part.format

    sizes = [name for name, slot in stage.slots.items() if isinstance(slot, Size)]
    nan_unless_finite = 0 * g  # Added to the state, it keeps an infinite gradient in sight.

    def widened(values: Arrays) -> Arrays:
        return {n: cast(x, running.t.dtype if n in sizes else g.dtype) for n, x in values.items()}

    old = widened(storage.load(stored, running.old_scalars))
    new: Arrays = {}
    kept: Arrays = {}

    def keep(**values: Array) -> Values:
        if any(n in kept or n not in old or jnp.shape(x) != g.shape for n, x in values.items()):
            raise misuse
        for name in filter(values.__contains__, sizes):
            values[name] += nan_unless_finite.real
            # A checkpoint of Optax's may hold an overflowed size, which must not turn into NaN.
            if storage.largest_gradient == np.inf:
                values[name] = jax.lax.select(
                    old[name] == np.inf, old[name], cast(values[name], old[name].dtype)
                )
        if running.advances is not None:
            values = {n: jnp.where(running.advances, x, old[n]) for n, x in values.items()}
        arrays = storage.store(values, stored, running.new_scalars, noise)
        new.update(arrays)
        exact = widened(values)
        if noise:
            # A CPU makes one pass for each output, and works in place only if the pass over the
            # weights reads what the others have stored. Other back ends make one pass in all.
            reloaded = lambda: widened(storage.reload(arrays, running.new_scalars, values))  # noqa: E731
            kept.update(jax.lax.platform_dependent(cpu=reloaded, default=lambda: exact))
        else:
            kept.update(exact)
        return Values(**kept)

    misuse = TypeError(
        f"{type(stage).__name__}.update must pass each of its slots {list(stage.slots)} to "
        "at.keep once, as an array of the gradient's shape, and return one of that shape."
    )
    if stage.slots:
        g = _limited(g, running.part) if sizes else g + nan_unless_finite
    output = stage.update(g, Values(**old), Context(running.t, leaf.gradient, keep, leaf.weight))
    if kept.keys() != old.keys() or getattr(output, "shape", None) != g.shape:
        raise misuse
    return output, new, kept


def _update_leaf(
    settings: Settings, stages: list[Running], leaf: Leaf, noise: Noise | None
) -> Result:
    working, weight = settings.working, leaf.weight
    if weight is not None:
        weight = weight if leaf.low_bits is None else master.join(weight, leaf.low_bits)
        weight = weight.astype(working)
    wide = leaf._replace(gradient=leaf.gradient.astype(working), weight=weight)
    g, varying, stored, slots = leaf.update.astype(working), wide.gradient, list(leaf.stored), 0
    position = noise.position(g.shape) if noise else None
    for index, running in itertools.compress(enumerate(stages), settings.selected):
        declared, bits = running.part.stage.slots, None
        if noise and position is not None and running.part.format.is_lossy(stored[index]):
            bits = {n: noise.even(place, position) for place, n in enumerate(declared, slots)}
        g, stored[index], kept = _run_stage(running, g, stored[index], wide, bits)
        slots += len(declared)
        # A size follows the gradient too, and a CPU reads it anyway in its pass over the weights.
        varying = next((kept[n] for n in reversed(kept) if isinstance(declared[n], Size)), varying)
    update, low_bits = settings.writer.write(
        g, settings.output, leaf.weight, leaf.low_bits, noise, varying
    )
    return Result(update, stored, low_bits)


@functools.partial(jax.jit, static_argnums=0)  # So that leaves which are alike share one trace.
def update_leaf(
    settings: Settings, stages: list[Running], leaf: Leaf, noise: Noise | None
) -> Result:
    """The leaf's update and its new state. `noise` is None if nothing is rounded."""

    def rounded(stages: list[Running], leaf: Leaf, noise: Noise | None) -> Result:
        # A stage may multiply complex values by real ones, whatever the user has set.
        with jax.numpy_dtype_promotion("standard"):
            return _update_leaf(settings, stages, leaf, noise)

    def exact(stages: list[Running], leaf: Leaf, noise: Noise | None) -> Result:
        return rounded(stages, leaf, None)

    return (with_derivative_of(exact, rounded) if noise else rounded)(stages, leaf, noise)
