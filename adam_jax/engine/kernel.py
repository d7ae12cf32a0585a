"""One leaf's step: through its stages in float32 or wider, and then through the writer."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from adam_jax.slots import Pooled, Size
from adam_jax.stages.base import Context, Stage, Values
from adam_jax.storage.derivatives import with_derivative_of
from adam_jax.storage.dtypes import Arrays, cast, is_complex, is_inexact, widened
from adam_jax.storage.fixed_point import FixedPoint
from adam_jax.storage.formats import Format, Packed
from adam_jax.storage.noise import Noise
from adam_jax.storage.writers import Writer
from adam_jax.trees import Shape


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StageAtStep:
    """A stage at one step, with what all leaves share."""

    stage: Stage
    correction: Stage | None
    t: Array
    old_scalars: Arrays
    new_scalars: Arrays
    format: Format = jax.tree.static()
    sees_gradient: bool = jax.tree.static()


class Leaf(NamedTuple):
    update: Array  # None for a frozen leaf, which `features/frozen.py` deals with.
    gradient: Array | None  # As it entered the chain.
    weight: Array | None
    stored: tuple[Arrays, ...]  # The state of each stage.
    writer_state: Arrays  # The state of the writer.
    noise: Noise | None = None  # None if nothing is rounded.
    proceed: Array | None = None  # If this is False, the weight and the state stay as they are.


class Result(NamedTuple):
    update: Array
    stored: tuple[Arrays, ...]
    writer_state: Arrays


type Kernel = Callable[[Sequence[StageAtStep], Writer, Leaf], Result]


@functools.partial(jax.jit, static_argnums=1)  # Leaves that are alike then share one trace.
def update_leaf(stages: Sequence[StageAtStep], writer: Writer, leaf: Leaf) -> Result:
    def rounded(stages: Sequence[StageAtStep], leaf: Leaf) -> Result:
        # A stage may multiply complex values by real ones, whatever the user has set.
        with jax.numpy_dtype_promotion("standard"):
            return _update(stages, writer, leaf)

    def exact(stages: Sequence[StageAtStep], leaf: Leaf) -> Result:
        return rounded(stages, leaf._replace(noise=None))

    return (with_derivative_of(exact, rounded) if leaf.noise else rounded)(stages, leaf)


def _update(stages: Sequence[StageAtStep], writer: Writer, leaf: Leaf) -> Result:
    dtype = working_dtype(leaf)
    weight = (
        None if leaf.weight is None else writer.read(leaf.weight, leaf.writer_state).astype(dtype)
    )
    gradient = None if leaf.gradient is None else leaf.gradient.astype(dtype)
    draws = leaf.noise and leaf.noise.draws(leaf.update.shape)
    streams = itertools.count()

    g, stored = leaf.update, []
    signal = g.astype(dtype) if gradient is None else gradient
    for bound, arrays in zip(stages, leaf.stored, strict=True):
        noise = None
        if draws and bound.format.is_lossy(arrays):
            noise = {name: draws.even(next(streams)) for name in bound.stage.slots}
        slots = _Slots(bound, arrays, noise, g.astype(dtype), leaf.proceed)
        at = Context(bound.t, slots.keep, g, gradient if bound.sees_gradient else None, weight)
        g = slots.checked(bound.stage.update(slots.input, Values(**slots.old), at))
        if bound.correction:
            g = bound.correction.update(g, Values(), at)
        stored.append(slots.stored)
        # The writer's noise is salted with something that varies with the gradient. A CPU's pass
        # over the weights reads the stage's size anyway, and would need one more read for g.
        signal = slots.kept[slots.sizes[-1]] if slots.sizes else signal

    g = g.astype(dtype)
    if leaf.proceed is not None:
        g = jnp.where(leaf.proceed, g, 0)
    update, writer_state = writer.write(
        g, update_dtype(writer, leaf), leaf.weight, leaf.writer_state, draws, signal
    )
    return Result(update, tuple(stored), writer_state)


def working_dtype(leaf: Leaf) -> np.dtype:
    inputs = [x.dtype for x in (leaf.update, leaf.weight) if x is not None]
    state = [x.dtype for x in jax.tree.leaves(leaf.stored)]
    return widened(*inputs, *(jnp.finfo(dtype).dtype for dtype in filter(is_inexact, state)))


def update_dtype(writer: Writer, leaf: Leaf) -> np.dtype:
    gradient = next(x for x in (leaf.gradient, leaf.weight, leaf.update) if x is not None)
    return writer.dtype(gradient.dtype, (gradient if leaf.weight is None else leaf.weight).dtype)


def _limited(g: Array, power: int, storage: Format) -> Array:
    """`g`, cut to a size at which its `power` cannot overflow."""
    if is_complex(g.dtype):
        return jax.lax.complex(_limited(g.real, power, storage), _limited(g.imag, power, storage))
    exponent = min(jnp.finfo(g.dtype).maxexp, storage.largest_exponent)
    largest = np.array(min(2.0 ** ((exponent - 2) // power), storage.largest_gradient), g.dtype)
    return jax.lax.clamp(-largest, g, largest)


def _nan_unless_finite(g: Array) -> Array:
    return 0 * g


def _check_pooled_shapes(stage: Stage, old: Arrays, shape: Shape) -> None:
    found = {name: x.shape for name, x in old.items() if isinstance(stage.slots[name], Pooled)}
    if found != stage._pooled_shapes(shape):
        raise ValueError(
            f"The state factors a weight of the shape {shape} in another way. Use the value of "
            "`factored` that made it, and do not split a matrix with shard_map."
        )


class _Slots:
    """Loads one stage's state for one leaf, and collects what the stage keeps."""

    def __init__(
        self,
        bound: StageAtStep,
        stored: Arrays,
        noise: Arrays | None,
        g: Array,
        proceed: Array | None,
    ) -> None:
        self.bound, self.noise, self.g, self.proceed = bound, noise, g, proceed
        kinds = bound.stage.slots
        powers = {name: slot.power for name, slot in kinds.items() if isinstance(slot, Size)}
        # These are the sizes that have the gradient's shape.
        self.sizes = [name for name in powers if not isinstance(kinds[name], Pooled)]
        self.old = self._widened(bound.format.load(stored, bound.old_scalars))
        _check_pooled_shapes(bound.stage, self.old, g.shape)
        self.stored = dict(stored)
        self.kept: Arrays = {}
        self.input = _limited(g, max(powers.values()), bound.format) if powers else g
        if stored and not powers:  # Otherwise the sizes get this term.
            self.input += _nan_unless_finite(g)

    def keep(self, **values: Array) -> Values:
        storage, scalars = self.bound.format, self.bound.new_scalars
        for name, value in values.items():
            is_new = name in self.old and name not in self.kept
            if not is_new or jnp.shape(value) != self.old[name].shape:
                raise self._misuse()
        exact = self._widened(values)
        for name in filter(exact.__contains__, self.sizes):
            # Limiting hides an infinite gradient. If the input had this term, a CPU would copy it.
            exact[name] += _nan_unless_finite(self.g).real
            # A checkpoint of Optax's may hold an overflowed size, which fading would make NaN.
            if storage.largest_gradient == np.inf:
                exact[name] = jax.lax.select(self.old[name] == np.inf, self.old[name], exact[name])
        if isinstance(storage, Packed):
            exact = self.kept | exact
            if exact.keys() != self.old.keys():  # One word holds both slots, so it waits for both.
                self.kept = exact
                return Values(**exact)
        if isinstance(storage, Packed | FixedPoint):
            words = storage.store(exact, self.stored, scalars, self.noise)
            arrays = self._unless_skipped(words, self.stored)
        else:  # Rounding leaves an old value as it is.
            exact = self._unless_skipped(exact, self.old)
            arrays = storage.store(exact, self.stored, scalars, self.noise)
        self.stored |= arrays
        if self.noise:
            # Unless a CPU's pass over the weights reads what the other passes stored, it computes
            # the moments again from the old state. A GPU makes one pass, and need not decode.
            self.kept |= jax.lax.platform_dependent(
                cpu=lambda: self._widened(storage.reload(arrays, scalars, exact)),
                default=lambda: exact,
            )
        else:
            self.kept |= exact
        return Values(**self.kept)

    def checked(self, output: Array) -> Array:
        if self.kept.keys() != self.old.keys() or getattr(output, "shape", None) != self.g.shape:
            raise self._misuse()
        return output

    def _unless_skipped(self, new: Arrays, old: Arrays) -> Arrays:
        """If this choice were made after the kernel, XLA could not overwrite the state in place."""
        if self.proceed is None:
            return new
        return {name: jnp.where(self.proceed, value, old[name]) for name, value in new.items()}

    def _widened(self, values: Arrays) -> Arrays:
        real = self.bound.t.dtype
        return {n: cast(x, real if n in self.sizes else self.g.dtype) for n, x in values.items()}

    def _misuse(self) -> TypeError:
        stage = self.bound.stage
        return TypeError(
            f"{type(stage).__name__}.update must pass each of its slots {list(stage.slots)} to "
            "at.keep once, as an array of the gradient's shape, and return one of that shape."
        )


def carried_over(stages: Sequence[StageAtStep], leaf: Leaf) -> tuple[Arrays, ...]:
    """State that takes no part in this step, and has the same meaning after it."""
    return tuple(
        bound.format.carried_over(arrays, bound.old_scalars, bound.new_scalars, leaf.noise)
        for bound, arrays in zip(stages, leaf.stored, strict=True)
    )
