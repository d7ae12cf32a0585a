"""Reads a state as a list of values, each with what its layout declares it to be.

A checkpoint that was restored without a target has lost its types, so layouts are known by their
field names, which are stored data. Keys inside a tree of parameters are never interpreted.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Literal

import jax
import jax.numpy as jnp
import optax
from jax import Array

from adam_jax.storage import placement
from adam_jax.storage.dtypes import widen
from adam_jax.storage.fixed_point import POOLED, SETTINGS, factored_field, loaded_m
from adam_jax.storage.formats import PACKED, Packed, declared_kind
from adam_jax.storage.master import Master24State, Master32State
from adam_jax.trees import Names, names, unboxed

# The fields in which Optax's wrappers keep a state, or a state for each of some labels.
ACCUMULATED = "inner_opt_state"
_LABELLED = {"inner_states", "hyperparams_states"}
_WRAPPED = {ACCUMULATED, "inner_state", "fast_state", "base_optimizer_state", *_LABELLED}
FACTORED = frozenset({"m", *POOLED, *SETTINGS})
# Beside these fields alone, a count is one of steps.
_COUNTED = {"mu", "nu", "nu_max", "ema", "hyperparams", *FACTORED}
_LOW_BITS = {*Master24State._fields, *Master32State._fields}

type Role = Literal["data", "steps", "rounding", "low bits", "scale", "setting"]
type Nesting = set[tuple[frozenset[str], str]]  # A node's fields, and one that holds a state.


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """One value of a state, whichever format holds it."""

    part: Names  # The path of the state that holds it.
    scope: Names  # The wrappers and labels around that.
    kind: frozenset[str]  # The fields of that state, but for its count.
    declared: str | None  # The type of that state, if it still has one.
    name: Names  # The path inside it, with `mu` or `nu` in place of a packed field.
    role: Role
    array: Array
    packed: Packed | None = None
    mu_scale: Array | float = 1.0
    may_be_boxed: bool = False  # It is alone in a dict, as a box of Flax's is once restored.

    @property
    def label(self) -> str:
        return "/".join(self.part + self.name)

    @property
    def labels(self) -> Names:
        return tuple(key for key in self.scope if key not in _WRAPPED)

    @property
    def is_fixed_point(self) -> bool:
        return self.kind == FACTORED and self.name[0] == "m"

    def value(self) -> Array:
        array = placement.fetched(jnp.asarray(self.array))
        if self.is_fixed_point:
            return loaded_m(array)
        if self.packed is None or self.packed.is_unused(array):
            return array
        scalars = {"mu_scale": jnp.asarray(self.mu_scale)}
        return self.packed.load({self.packed.field: array}, scalars)[self.name[0]]


def _fields(node: optax.OptState) -> dict[str, optax.OptState]:
    found = jax.tree.leaves_with_path(node, lambda child: child is not node)
    return {names(path)[0]: child for path, child in found if path}


def _is_state(node: object) -> bool:
    if type(node) is tuple:
        return any(map(_is_state, node))
    known = type(node).__module__.partition(".")[0] in ("optax", "adam_jax")
    return known and isinstance(node, tuple) and not isinstance(node, optax.MaskedNode)


def nesting_of(node: optax.OptState, labelled: bool = False) -> Nesting:
    """Where states hold other states, as far as their types show. This reaches any wrapper."""
    fields = _fields(node)
    found = {(frozenset(fields), key) for key, child in fields.items() if _is_state(child)}
    within = (nesting_of(child, key in _LABELLED and not labelled) for key, child in fields.items())
    # Labels are the user's words, and may spell the fields of some other state.
    return (set() if labelled else found).union(*within)


def entries(
    node: optax.OptState,
    nesting: Nesting,
    part: Names = (),
    scope: Names = (),
    labelled: bool = False,
) -> Iterator[list[Entry]]:
    """The values that each leaf holds, in the order of the leaves. A packed leaf holds two."""
    fields = _fields(node)
    if not fields and jax.tree.leaves(node):
        yield [Entry(part, scope, frozenset(), None, (), "data", node)]
    inner = {
        key
        for key in fields
        if labelled or key.isdigit() or key in _WRAPPED or (frozenset(fields), key) in nesting
    }
    own = {key for key in fields.keys() - inner if jax.tree.leaves(fields[key])}
    for key, child in fields.items():
        if key in inner:
            within = scope if key.isdigit() and not labelled else (*scope, key)
            holds_labels = key in _LABELLED and not labelled
            yield from entries(child, nesting, (*part, key), within, holds_labels)
        else:
            yield from _arrays(child, _template(node, key, own, part, scope))


def _template(state: optax.OptState, field: str, own: set[str], part: Names, scope: Names) -> Entry:
    """What all the entries in one field have in common."""
    fields = _fields(state)
    packed = next((PACKED[key] for key in fields if key in PACKED and "mu_scale" in fields), None)
    if packed:
        own = own - {"mu_scale", packed.field} | ({"mu", "nu"} if packed.field in own else set())
    if m := factored_field(fields):
        own = {"count", *FACTORED}
    role, kind = _role(field, own, fields, bool(packed)), frozenset(own - {"count"})
    if field == "count" and getattr(state, "counts_steps", False):
        role = "steps"
    entry = Entry(part, scope, kind, declared_kind(state), (field,), role, fields[field])

    if packed and field == packed.field:
        (scale,) = jax.tree.leaves(fields["mu_scale"])
        return dataclasses.replace(entry, packed=packed, mu_scale=scale)
    if field == m:
        return dataclasses.replace(entry, name=("m",))
    if role == "low bits":
        return dataclasses.replace(entry, kind=frozenset(), declared=None, name=("low_bits",))
    if field == "gradient_step":  # The steps of `MultiSteps` are those of the optimizer inside it.
        return dataclasses.replace(entry, scope=(*scope, ACCUMULATED))
    # The type of a count that stands alone says nothing of its meaning.
    return entry if kind else dataclasses.replace(entry, declared=None)


def _arrays(tree: optax.Params, template: Entry) -> Iterator[list[Entry]]:
    def may_be_box(node: object) -> bool:
        return isinstance(node, Mapping) and [*node] == ["value"] and not _fields(node["value"])

    slots = ("mu", "nu") if template.packed else template.name
    for start, node in jax.tree.leaves_with_path(tree, may_be_box):
        for end, array in jax.tree.leaves_with_path(node):
            entry = dataclasses.replace(template, array=array, may_be_boxed=bool(end))
            yield [dataclasses.replace(entry, name=(slot, *names(start + end))) for slot in slots]


def _role(field: str, own: set[str], fields: Mapping[str, object], packed: bool) -> Role:
    if packed and field == "mu_scale":
        return "scale"
    if field in SETTINGS and factored_field(fields):
        return "setting"
    if list(fields) == [field]:
        if field in ("rounding_count", "rounding_step"):
            return "rounding"
        if field in _LOW_BITS:
            return "low bits"
        if field == "step":  # That of `bias_correction`.
            return "steps"
    # Other counts, such as `apply_every`'s, may stand still or start again.
    if field == "count" and own <= {"count", *_COUNTED}:
        return "steps"
    return "steps" if field == "gradient_step" and ACCUMULATED in fields else "data"


def read_both(state: optax.OptState, like: optax.OptState) -> tuple[list[Entry], list[list[Entry]]]:
    """The values of `state`, and those of each leaf of `like`, named alike."""
    state, like = unboxed((state, like))
    nesting = nesting_of((state, like))
    targets = list(entries(like, nesting))
    wanted = {entry.name for held in targets for entry in held}
    sources = [
        dataclasses.replace(entry, name=entry.name[:-1])
        if entry.may_be_boxed and entry.name not in wanted
        else entry
        for held in entries(state, nesting)
        for entry in held
    ]
    return sources, targets


def read_moments(state: optax.OptState) -> tuple[optax.Params, optax.Params]:
    """Returns m and v, in float32 or wider and without bias correction, from any format.

    Each has the structure of the params. For `adamax`, the second is u. The state may be a
    chain's or a wrapper's, and must hold one such pair. `factored_adamw` has none.
    """

    def has_moments(node: object) -> bool:
        fields = set(getattr(node, "_fields", ()))
        return bool(fields & PACKED.keys()) or {"mu", "nu"} <= fields

    found = list(filter(has_moments, jax.tree.leaves(state, is_leaf=has_moments)))
    if len(found) != 1:
        raise ValueError(
            f"The state holds {len(found)} pairs of moments. Pass the part with one. "
            "The state of factored_adamw has none."
        )
    (node,) = found
    layout = jax.tree.structure(getattr(node, next(iter(PACKED.keys() & node._fields), "mu")))
    values = [entry for held in entries(unboxed(node), set()) for entry in held]
    m, v = ([widen(e.value()) for e in values if e.name[0] == slot] for slot in ("mu", "nu"))
    return jax.tree.unflatten(layout, m), jax.tree.unflatten(layout, v)
