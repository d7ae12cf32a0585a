"""The contract between a stage and the engine that runs it."""

import copy
import dataclasses
import functools
import typing
from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from adam_jax.hyperparameters import Decay, Number
from adam_jax.slots import Mean, Size, Slot
from adam_jax.stages import fields
from adam_jax.trees import Shape

Values = SimpleNamespace  # One leaf's slots, as attributes. A `type` alias could not be called.
NO_STEPS = typing.cast(Array, np.int32(0))  # In NumPy, so that an import touches no device.


@dataclasses.dataclass(frozen=True)
class Context:
    """What a stage's `update` knows about the leaf, besides its input and its slots.

    Attributes:
        t: The step, which counts from 1, as a float.
        keep: `keep(**slots)` stores the new values of slots, and returns them as stored.
            Compute the output from those, and XLA can overwrite the old state in place.
    """

    t: Array
    keep: Callable[..., Values]
    _input: Array  # The stage's input, before it was widened and limited.
    _gradient: Array | None
    _weight: Array | None

    @property
    def gradient(self) -> Array:
        """The gradient as it entered the `adam_jax.chain`, for a stage that is not its first."""
        if self._gradient is None:
            raise ValueError(
                "This stage reads at.gradient, which is not known here. Put it directly in the "
                "adam_jax.chain that gets the gradients, after the optimizer, and after no part "
                "that changes their shapes. A stage that comes first has the gradient as g."
            )
        return self._gradient

    @property
    def weight(self) -> Array:
        """The parameter, in float32 or wider."""
        if self._weight is None:
            raise ValueError("This stage needs the weights: call update(grads, state, params).")
        return self._weight


class Stage:
    """The base class of a stage: the maths of one idea, on one leaf, in float32 or wider.

    A subclass annotates its hyperparameters, declares its `slots` and defines `update`. A
    field's type is `Decay`, `Scalar` for a number that is not negative, or `bool`, `int` or
    `str`. Numbers are checked when the stage is made and are then traced, so only the last
    three may select code.

    Attributes:
        slots: The state, as a dict from a name to its kind: `Mean`, `MeanSquare`, `Norm` or `Slot`.
        elementwise: Each output depends on its own element alone. Row updates need this.
    """

    slots: ClassVar[Mapping[str, Slot]] = {}
    elementwise: ClassVar[bool] = False
    # The state is about the weights. It advances for a frozen leaf, and its count may stand still.
    _follows_weights: ClassVar[bool] = False
    _reads_weights: ClassVar[bool] = False  # So a step without `params` always fails.
    State: ClassVar[Callable[..., tuple]]

    def update(self, g: Array, old: Values, at: Context) -> Array:
        """Maps the previous stage's output `g` to this one's, and passes its slots to `at.keep`."""
        raise NotImplementedError

    def start(self, slot: str, weight: Array) -> Number:
        """The first value of a slot."""
        return 0.0

    def blank_state(self) -> optax.OptState:
        """The first state, a NamedTuple with a count or none, and with None for each slot."""
        return type(self).State(NO_STEPS, *[None] * len(self.slots))

    def between(self, earlier: Sequence["Stage | None"], later: Sequence["Stage | None"]) -> Self:
        """The stage as it will run among these parts of a `chain`. Optax's parts are None."""
        return self

    def _pooled_shapes(self, shape: Shape) -> dict[str, Shape]:
        """The `Pooled` slots that a leaf of this shape has, and their shapes."""
        return {}

    if TYPE_CHECKING:

        def __init__(self, *hyperparameters: object, **named: object) -> None: ...

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclasses.dataclass(frozen=True, eq=False)(cls)
        _check_slots(cls)
        cls.State = namedtuple(f"{cls.__name__}State", ["count", *cls.slots], module=cls.__module__)  # type: ignore[misc]
        cls.State.__qualname__ = f"{cls.__qualname__}.State"  # So that pickle can find it.
        cls.State.counts_steps = True  # type: ignore[attr-defined]  # For `convert_state`.

        @functools.cache
        def flags_and_numbers() -> tuple[list[str], list[str]]:
            flags = [name for name, kind in cls._kinds().items() if kind in fields.SETTINGS]
            return flags, [name for name in cls._kinds() if name not in flags]

        def flatten(stage: Stage) -> tuple[list[Number], tuple[object, ...]]:
            values, (flags, numbers) = vars(stage), flags_and_numbers()
            return [values[name] for name in numbers], tuple([values[name] for name in flags])

        def unflatten(flag_values: tuple[object, ...], values: Sequence[Number]) -> Stage:
            stage = object.__new__(cls)  # Skips the checks, which placeholders would fail.
            flags, numbers = flags_and_numbers()
            vars(stage).update(zip(flags + numbers, (*flag_values, *values), strict=True))
            return stage

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)

    @classmethod
    @functools.cache
    def _kinds(cls) -> dict[str, object]:
        """Each field's type. This waits for the first use, as a type may follow the class."""
        _require(cls, cls.update is not Stage.update, "must define update(self, g, old, at)")
        kinds = fields.types_of(cls)
        for name, kind in kinds.items():
            remedy = f"must annotate {name} as Decay, Scalar, float, bool, int or str, not {kind}"
            _require(cls, fields.is_supported(kind), remedy)
        for name, slot in cls.slots.items():
            if isinstance(slot, Mean | Size):
                remedy = f"has no Decay field {slot.decay!r} for its slot {name!r}"
                _require(cls, fields.is_decay(kinds.get(slot.decay)), remedy)
        return kinds

    def __post_init__(self) -> None:
        for name, kind in self._kinds().items():
            vars(self)[name] = fields.checked(name, kind, vars(self)[name])


def _require(cls: type[Stage], condition: bool, remedy: str) -> None:
    if not condition:
        raise TypeError(f"Stage {cls.__name__} {remedy}.")


def _check_slots(cls: type[Stage]) -> None:
    require = functools.partial(_require, cls)
    require(isinstance(cls.slots, Mapping), 'needs slots in a dict, such as {"mu": Mean("b1")}')
    for name, slot in cls.slots.items():
        require(name.isidentifier() and name != "count", f"cannot call a slot {name!r}")
        require(isinstance(slot, Slot), f"needs a Mean, MeanSquare, Norm or Slot as {name!r}")
        for mean in filter(None, (slot.bounds, slot.centre) if isinstance(slot, Size) else ()):
            require(isinstance(cls.slots.get(mean), Mean), f"has no Mean slot {mean!r}")


def checked_blank_state(stage: Stage) -> optax.OptState:
    state = stage.blank_state()
    has_slots = set(stage.slots) <= set(getattr(state, "_fields", ()))
    dtypes = [getattr(leaf, "dtype", None) for leaf in jax.tree.leaves(state)]
    if not has_slots or dtypes not in ([], [np.int32]):
        raise TypeError(
            f"{type(stage).__name__}.blank_state must return a NamedTuple with None for each slot, "
            "and with nothing else but one int32 count."
        )
    return state


def scheduled(stage: Stage) -> bool:
    return any(map(callable, vars(stage).values()))


def on_schedule(stage: Stage, count: Array) -> Stage:
    """The stage, with each schedule replaced by its value at `count`."""
    stage = copy.copy(stage)
    for name, kind in stage._kinds().items():
        if callable(schedule := vars(stage)[name]):
            value = schedule(count)
            vars(stage)[name] = Decay(1 - value) if fields.is_decay(kind) else value
    return stage


def at_step[Stages](stages: Stages, t: Array) -> Stages:
    """Stages with their numbers in the dtype of `t`, and their decays' corrections worked out."""
    return jax.tree.map(
        lambda value: value.at(t) if isinstance(value, Decay) else jnp.asarray(value, t.dtype),
        stages,
        is_leaf=lambda value: isinstance(value, Decay),
    )


def abs2(x: Array) -> Array:
    """The squared magnitude of `x`, which is real for a complex `x` too."""
    return x.real * x.real + x.imag * x.imag if jnp.iscomplexobj(x) else x * x
