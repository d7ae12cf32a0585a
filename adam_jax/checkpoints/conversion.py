"""Moves optimizer state to another format, or to a model that has changed."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from adam_jax.checkpoints import factoring, matching
from adam_jax.checkpoints.entries import FACTORED, Entry, read_both
from adam_jax.checkpoints.matching import difference
from adam_jax.storage import placement
from adam_jax.storage.dtypes import is_complex, is_narrow
from adam_jax.storage.fixed_point import POOLED, stored_m
from adam_jax.storage.formats import MOMENTS_8BIT
from adam_jax.storage.rounding import HALF, round_moment
from adam_jax.trees import Names


def convert_state(
    state: optax.OptState,
    like: optax.OptState,
    *,
    add: bool = False,
    drop: bool = False,
    resize: bool = False,
    reset: Callable[[str], ArrayLike] | None = None,
) -> optax.OptState:
    """Returns the values of `state` in the layout, dtypes and placement of `like`.

    It works inside any chain or wrapper, between Optax's states and ours and between any two
    formats. It adds or drops master bits and counts, and a new count starts at the run's step. Any
    other difference is an error, unless it is asked for. What is new or reset comes from `like`.

    Args:
        state: The state to convert, or a checkpoint of it that was restored as nested dicts.
        like: A state of the optimizer that will take over: `optimizer.init(params)`. If no
            values are taken from it, `jax.eval_shape(optimizer.init, params)` will do.
        add: Allow arrays that `state` lacks, such as those of a new layer.
        drop: Allow arrays of `state` to be left out.
        resize: Allow an array to grow or shrink at the end of its axes, as a vocabulary does.
        reset: A function of an array's path in `like`, such as `"0/mu/head/kernel"`. It returns
            True to reset the array, or an array of bools to reset some of its entries.
    """
    sources, leaves = read_both(state, like)
    targets = [entry for held in leaves for entry in held]
    paired = matching.pairs(sources, targets)
    factored, used = factoring.from_adam(sources, targets, paired)
    taken = used | set(paired.values())
    unused = [source for source in sources if source.role == "data" and source not in taken]
    chosen = {target: _to_reset(target, reset) for target in targets}

    def origin(target: Entry) -> Entry | None:
        """Where the target's value comes from. It is decoded later, as all at once may not fit."""
        if chosen[target] is True:
            return _fresh(target)
        if target in factored:
            return factored[target]
        if source := paired.get(target):
            matching.check_same_meaning(source, target)
            return source
        if target.role == "low bits":
            return dataclasses.replace(target, array=_no_low_bits(target, sources))
        if target.role == "setting":
            return _fresh(target)
        if target.role == "data":
            factoring.check_same_means(target, paired)
            matching.check_unambiguous(target, unused)
            return None
        count = matching.run_step(target, sources, targets, paired | factored)
        # It is copied, as a step cannot be given one buffer twice to overwrite.
        return None if count is None else dataclasses.replace(target, array=jnp.array(count))

    def value_for(target: Entry) -> Array:
        value = (origins[target] or _fresh(target)).value()
        value = _resized(_same_kind(value, target), target, resize)
        if isinstance(chosen[target], bool):
            return value
        if jnp.broadcast_shapes(shape := jnp.shape(chosen[target]), value.shape) != value.shape:
            raise ValueError(f"reset gave the shape {shape} for {target.label}, of {value.shape}.")
        return jnp.where(chosen[target], _fresh(target).value().astype(value.dtype), value)

    origins = {target: origin(target) for target in targets if target.role != "scale"}
    missing = [target for target, source in origins.items() if source is None]
    _check_asked_for(missing, unused, add, drop)

    # Moments that stay in their packed format keep their scale, and so their bits.
    kept = {t.part: s.mu_scale for t, s in paired.items() if t.packed and t.packed == s.packed}
    kept |= {t.part: s.array for t, s in paired.items() if t.role == "scale" and not t.kind}

    @functools.cache
    def scale_of(part: Names) -> ArrayLike:
        if part in kept:
            return kept[part]
        scaled = (x for x in leaves if x[0].part == part and x[0].packed == MOMENTS_8BIT)
        return _fitting_scale(map(value_for, held) for held in scaled)

    def converted(held: list[Entry]) -> Array:
        first = held[0]
        if first.role == "scale":
            array = jnp.asarray(scale_of(first.part), first.array.dtype)
        else:
            array = _stored(list(map(value_for, held)), first, scale_of(first.part))
        return placement.placed_like(array, first.array)

    return jax.tree.unflatten(jax.tree.structure(like), map(converted, leaves))


def _to_reset(target: Entry, reset: Callable[[str], ArrayLike] | None) -> ArrayLike:
    chosen = False if reset is None or target.role == "scale" else reset(target.label)
    if target.kind == FACTORED and target.name[0] in POOLED:
        # A mean is reset only together with all that it averages.
        shape = jnp.shape(target.array)
        axes = [axis for axis in (-1, -2)[: jnp.ndim(chosen)] if shape[axis:][:1] == (1,)]
        chosen = jnp.all(chosen, axes, keepdims=True) if axes else chosen
    return chosen if jnp.ndim(chosen) or isinstance(chosen, jax.core.Tracer) else bool(chosen)


def _fitting_scale(moments: Iterable[Iterable[Array]]) -> Array:
    """A `mu_scale` at which most of m is in the fine, even notches. Early in a run, 1 is not."""
    ratios = [jnp.float32(1)]
    for mu, nu in moments:
        ratio = jnp.where(nu > 0, abs(mu) / jnp.sqrt(nu), 0)
        ratios.append(2 * jnp.nan_to_num(ratio, posinf=0).clip(max=7).sum() / max(ratio.size, 1))
    return functools.reduce(jnp.maximum, ratios)


def _check_asked_for(missing: list[Entry], lost: list[Entry], add: bool, drop: bool) -> None:
    new, old = (", ".join(entry.label for entry in found[:4]) for found in (missing, lost))
    if missing and lost and not (add and drop):
        factoring.check_not_unfactored(missing, lost)
        raise difference(
            f"`state` has no {new}, and `like` has no {old}. If these are the same arrays, rename "
            "them in the checkpoint. Only if they may be lost, pass add=True and drop=True"
        )
    if missing and not add:
        raise difference(f"`state` has no {new}. Pass add=True to take that from `like`")
    if lost and not drop:
        raise difference(f"`like` has no {old}. If that may be lost, pass drop=True")


def _no_low_bits(target: Entry, sources: list[Entry]) -> Array:
    """Zeros, sharded like the weight's other state, as an abstract `like` has no sharding."""
    shape, dtype = jnp.shape(target.array), target.array.dtype
    for source in sources:
        if source.name[1:] == target.name[1:] and jnp.shape(source.array) == shape:
            return placement.sharded_like(
                placement.fetched(jnp.asarray(source.array)), jnp.zeros([], dtype)
            )
    return jnp.zeros(shape, dtype)


def _resized(value: Array, target: Entry, allowed: bool) -> Array:
    shape = jnp.shape(target.array)
    if value.shape == shape:
        return value
    if not allowed or value.ndim != len(shape):
        shapes = f"shape {value.shape}, not {shape}"
        raise difference(f"{target.label} has {shapes}. Pass resize=True to cut or extend it")
    overlap = tuple(map(slice, map(min, value.shape, shape)))
    return _fresh(target).value().astype(value.dtype).at[overlap].set(value[overlap])


def _fresh(target: Entry) -> Entry:
    if isinstance(target.array, jax.ShapeDtypeStruct):
        raise ValueError("New entries take their values from `like`. Pass optimizer.init(params).")
    return target


def _same_kind(value: Array, target: Entry) -> Array:
    dtype = jax.dtypes.result_type(target.array)
    if is_complex(value.dtype) and not is_complex(dtype):
        raise difference(f"{target.label} is complex, not {dtype}")
    if target.role == "low bits":  # They are fractions of a spacing, so the top bits stay on top.
        top = value.astype(jnp.int32) << 32 - 8 * value.dtype.itemsize
        return (top >> 32 - 8 * dtype.itemsize).astype(dtype)
    return value


def _stored(values: list[Array], target: Entry, mu_scale: ArrayLike) -> Array:
    dtype, packed = jax.dtypes.result_type(target.array), target.packed
    if target.is_fixed_point:
        return stored_m(values[0], dtype)
    if packed is None or packed.is_unused(target.array):
        value = values[0]
        if value.dtype == dtype:
            return value
        return round_moment(value, dtype, HALF) if is_narrow(dtype) else value.astype(dtype)
    mu, nu = (value.astype(jnp.float32) for value in values)
    if packed.largest_gradient < math.inf:
        # Moments beyond the format's range are scaled down together, which keeps the step.
        largest = packed.largest_gradient**packed.power
        mu /= jnp.maximum(nu / largest, 1) ** (1 / packed.power)
        nu = jnp.minimum(nu, largest) + 0 * mu  # A NaN is marked in nu alone.
    return packed.store({"mu": mu, "nu": nu}, {}, {"mu_scale": mu_scale}, None)[packed.field]  # type: ignore[dict-item]
