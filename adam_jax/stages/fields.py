"""Reads the annotations of a stage's fields, and checks values against them."""

import dataclasses
import functools
import operator
import sys
from types import SimpleNamespace, UnionType
from typing import Annotated, TypeAliasType, Union, get_args, get_origin, get_type_hints

from adam_jax.hyperparameters import Allowed, Decay, Number

SETTINGS = (bool, int, str)  # These are not traced.


def types_of(cls: type) -> dict[str, object]:
    """The type of each field of a dataclass, with no alias left in it."""
    return {field.name: _type_of(cls, field) for field in dataclasses.fields(cls)}


def _type_of(cls: type, field: dataclasses.Field) -> object:
    """Only this annotation is evaluated, as another may name what only a type checker imports."""
    having = (c for c in cls.__mro__[::-1] if dataclasses.is_dataclass(c))
    owner = next(c for c in having if field in dataclasses.fields(c))
    names = getattr(sys.modules.get(owner.__module__), "__dict__", {})
    alone = SimpleNamespace(__annotations__={field.name: field.type})
    try:
        # As for a whole class, the module's names come first, so that no default hides one.
        hints = get_type_hints(alone, dict(vars(owner)), names, include_extras=True)
        return _without_aliases(hints[field.name])
    except (AttributeError, NameError) as error:
        raise TypeError(
            f"Stage {cls.__name__} annotates {field.name} with {error.name}, which is not defined. "
            "Import or define it in the stage's module, and not only for a type checker."
        ) from error


def _without_aliases(kind: object) -> object:
    if isinstance(kind, TypeAliasType):
        return _without_aliases(kind.__value__)
    if get_origin(kind) in (Union, UnionType):
        return functools.reduce(operator.or_, map(_without_aliases, get_args(kind)))
    if get_origin(kind) is Annotated:
        base, *notes = get_args(kind)
        return Annotated[_without_aliases(base), *notes]
    return kind


def _range_of(kind: object) -> Allowed | None:
    if kind in (Decay, Decay | None):
        return Allowed("[0, 1)")
    if kind is float:
        return Allowed("(-inf, inf)")
    return next((note for note in get_args(kind) if isinstance(note, Allowed)), None)


def is_supported(kind: object) -> bool:
    return kind in SETTINGS or _range_of(kind) is not None


def is_decay(kind: object) -> bool:
    return Decay in (kind, *get_args(kind))


def checked(name: str, kind: object, value: Number) -> object:
    """The value as the stage keeps it."""
    if (allowed := _range_of(kind)) is None:
        return bool(value) if kind is bool else value
    absent = value is None and kind == Decay | None
    if absent or isinstance(value, Decay) or (allowed.schedule and callable(value)):
        return value
    return Decay.of(name, value, allowed.interval) if is_decay(kind) else allowed.check(name, value)
