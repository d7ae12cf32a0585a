"""Moves optimizer state to another format, or to a model that has changed."""

import collections
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from adam_jax.engine.foreign import widen
from adam_jax.engine.trees import Names, by_name, names, unboxed
from adam_jax.storage import placement
from adam_jax.storage.dtypes import is_complex, is_narrow
from adam_jax.storage.formats import MOMENTS_8BIT, NORM_8BIT, PACKED, VARIANCE_16BIT, Packed
from adam_jax.storage.master import Master24State, Master32State
from adam_jax.storage.rounding import HALF, round_moment

_ROUNDING_COUNTS = {"rounding_count", "rounding_step"}
_LOW_BITS = {*Master24State._fields, *Master32State._fields}


class _Entry(NamedTuple):
    """One value of a state, whichever format holds it."""

    name: Names  # With `mu` or `nu` in place of a packed field.
    array: Array
    optional: bool = False  # It belongs to a format, so it comes and goes without being asked.
    packed: Packed | None = None
    slot: str = ""
    mu_scale: ArrayLike = 1.0

    def value(self) -> Array:
        array = placement.fetched(jnp.asarray(self.array))
        if self.packed is None or array.dtype == bool:
            return array
        return self.packed.load({self.packed.field: array}, {"mu_scale": self.mu_scale})[self.slot]  # type: ignore[dict-item]


def _entries(state: optax.OptState) -> dict[Names, list[_Entry]]:
    """The values that each leaf holds."""
    leaves, entries = by_name(unboxed(state)), {}
    fields = collections.defaultdict(set)  # Of each node.
    for name in leaves:
        for length, key in enumerate(name):
            fields[name[:length]].add(key)
    for name, array in leaves.items():
        depth = next((depth for depth, key in enumerate(name) if key in PACKED), None)
        siblings = fields[name[:-1]]
        if depth is not None:
            node, packed = name[:depth], PACKED[name[depth]]
            scale = leaves[(*node, "mu_scale")]
            entries[name] = [
                _Entry((*node, slot, *name[depth + 1 :]), array, False, packed, slot, scale)
                for slot in ("mu", "nu")
            ]
        elif name[-1:] == ("mu_scale",) and siblings & PACKED.keys():
            entries[name] = []
        elif _LOW_BITS.intersection(name):
            entries[name] = [
                _Entry(tuple("low_bits" if k in _LOW_BITS else k for k in name), array, True)
            ]
        elif _ROUNDING_COUNTS.intersection(name) or (
            name[-1:] == ("count",) and len(siblings) == 1
        ):
            # A schedule's count, or the one for rounding, which can stand in for each other.
            entries[name] = [_Entry((*name[:-1], "lone_count"), array, True)]
        else:
            optional = name[-1:] == ("count",) and VARIANCE_16BIT.field in siblings
            entries[name] = [_Entry(name, array, optional)]
    return entries


def _keys(entries: list[_Entry]) -> dict[Names, tuple[object, ...]]:
    """Keys that ignore how chains nest: the kind of part, which of that kind, and the rest."""

    def part_of(name: Names) -> Names:
        return name[: next((i for i, key in enumerate(name) if not key.isdigit()), len(name))]

    kinds: dict[Names, set[str]] = collections.defaultdict(set)
    for entry in entries:
        part = part_of(entry.name)
        field = entry.name[len(part) :]
        kinds[part] |= set(field[:1]) - {"count"} if len(field) < 2 or not entry.optional else set()
    seen: collections.Counter[frozenset[str]] = collections.Counter()
    labels = {}
    for part in sorted(kinds, key=lambda part: list(map(int, part))):
        kind = frozenset(kinds[part])
        labels[part], seen[kind] = (kind, seen[kind]), seen[kind] + 1
    return {e.name: (labels[part_of(e.name)], e.name[len(part_of(e.name)) :]) for e in entries}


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
    formats. It adds or drops master bits, and the count that rounding needs. Any other
    difference is an error, unless it is asked for. What is new or reset comes from `like`.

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
    sources = [entry for held in _entries(state).values() for entry in held]
    targets = _entries(like)
    source_keys = _keys(sources)
    target_keys = _keys([entry for held in targets.values() for entry in held])
    unused = {source_keys[entry.name]: entry for entry in sources}
    scales: dict[Names, ArrayLike] = {}

    def value_for(target: _Entry) -> Array:
        source, label = unused.pop(target_keys[target.name], None), "/".join(target.name)
        if source is None:
            if target.optional:
                return jnp.zeros(jnp.shape(target.array), target.array.dtype)
            if not add:
                raise _difference(f"`state` has no {label}. Pass add=True to start it afresh")
            return _fresh(target)
        if {source.packed, target.packed} == {MOMENTS_8BIT, NORM_8BIT}:
            raise _difference(f"At {label}, one is Adam's and the other Adamax's")
        if source.packed and source.packed == target.packed:
            scales[_node_of(target)] = source.mu_scale
        value = _same_kind(source.value(), target)
        if value.shape != jnp.shape(target.array):
            if not resize or value.ndim != jnp.ndim(target.array):
                shapes = f"shape {value.shape}, not {jnp.shape(target.array)}"
                raise _difference(f"{label} has {shapes}. Pass resize=True to cut or extend it")
            overlap = tuple(map(slice, map(min, value.shape, target.array.shape)))
            value = _fresh(target).astype(value.dtype).at[overlap].set(value[overlap])
        chosen = False if reset is None else reset(label)
        return (
            value
            if chosen is False
            else jnp.where(chosen, _fresh(target).astype(value.dtype), value)
        )

    def convert(path: jax.tree_util.KeyPath, array: Array) -> Array:
        held = targets[names(path)]
        if not held:  # A `mu_scale`, which follows the arrays that it belongs to.
            return jnp.asarray(scales.get(names(path)[:-1], 1.0), array.dtype)
        values = list(map(value_for, held))
        scale = scales.get(_node_of(held[0]), 1.0)
        return placement.placed_like(_stored(values, held[0], scale), array)

    # A schedule must not start again because its count has moved to another place.
    restarts = any(
        name[-1:] == ("count",) and target_keys[held[0].name] not in unused
        for name, held in targets.items()
    )
    arrays = jax.tree.leaves(jax.tree.map_with_path(convert, unboxed(like)))
    converted = jax.tree.unflatten(jax.tree.structure(like), arrays)
    lost = [
        "/".join(entry.name)
        for entry in unused.values()
        if not entry.optional or (restarts and entry.name[-1] == "lone_count")
    ]
    if lost and not drop:
        raise _difference(f"`like` has no {', '.join(lost[:4])}. Pass drop=True to leave it out")
    return converted


def _difference(detail: str) -> ValueError:
    return ValueError(f"`state` and `like` must differ in format alone. {detail}.")


def _node_of(entry: _Entry) -> Names:
    return entry.name[: entry.name.index(entry.slot)] if entry.slot else entry.name


def _fresh(target: _Entry) -> Array:
    if isinstance(target.array, jax.ShapeDtypeStruct):
        raise ValueError("New entries take their values from `like`. Pass optimizer.init(params).")
    return target.value()


def _same_kind(value: Array, target: _Entry) -> Array:
    dtype = jax.dtypes.result_type(target.array)
    if is_complex(value.dtype) and not is_complex(dtype):
        raise _difference(f"{'/'.join(target.name)} is complex, not {dtype}")
    if "low_bits" in target.name:  # They are fractions of a spacing, so the top bits stay on top.
        top = value.astype(jnp.int32) << 32 - 8 * value.dtype.itemsize
        return (top >> 32 - 8 * dtype.itemsize).astype(dtype)
    return value


def _stored(values: list[Array], target: _Entry, mu_scale: ArrayLike) -> Array:
    dtype, packed = jax.dtypes.result_type(target.array), target.packed
    if packed is None or dtype == jnp.bool:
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


def read_moments(state: optax.OptState) -> tuple[optax.Params, optax.Params]:
    """Returns m and v, in float32 or wider and without bias correction, from any format.

    Each has the structure of the params. For `adamax`, the second is u. The state may be a
    chain's or a wrapper's, and must hold one such pair.
    """

    def has_moments(node: object) -> bool:
        fields = set(getattr(node, "_fields", ()))
        return bool(fields & PACKED.keys()) or {"mu", "nu"} <= fields

    found = list(filter(has_moments, jax.tree.leaves(state, is_leaf=has_moments)))
    if len(found) != 1:
        raise ValueError(f"The state holds {len(found)} pairs of moments. Pass the part with one.")
    (node,) = found
    packed = next((PACKED[field] for field in node._fields if field in PACKED), None)

    def read(slot: str) -> optax.Params:
        def value(array: Array) -> Array:
            return widen(
                _Entry((), array, False, packed, slot, getattr(node, "mu_scale", 1)).value()
            )

        return jax.tree.map(value, getattr(node, packed.field if packed else slot))

    return read("mu"), read("nu")
