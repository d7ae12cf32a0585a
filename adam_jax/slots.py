"""The kinds of state that a stage can declare. Each is an array for a leaf."""

import dataclasses
from typing import ClassVar


@dataclasses.dataclass(frozen=True)
class Slot:
    """State of any sign and size, such as a running sum.

    Attributes:
        precise: The slot needs more than bfloat16's eight bits, so it is kept in float32.
    """

    precise: bool = dataclasses.field(default=False, kw_only=True)


@dataclasses.dataclass(frozen=True)
class Mean(Slot):
    """A moving average of the gradient.

    Attributes:
        decay: The name of the stage's `Decay` field for it. `bias_correction()` uses that as b1.
    """

    decay: str


@dataclasses.dataclass(frozen=True)
class Size(Slot):
    """A measure of the gradient's size, never negative, in units of the gradient to a `power`.

    Gradients are limited so that it cannot overflow.
    """

    decay: str
    bounds: str | None = None
    centre: str | None = None
    power: ClassVar[int]


class MeanSquare(Size):
    """A moving average of squares.

    Attributes:
        decay: The name of the stage's `Decay` field for it. `bias_correction()` uses that as b2.
        bounds: The name of a `Mean` slot that averages the same values. That mean is then at
            most a few times the root of this slot, which `"8bit"` relies on.
        centre: The name of a `Mean` slot whose square the stage subtracts from this one.
    """

    power = 2


class Norm(Size):
    """A fading norm of past gradients. It takes the `decay` and `bounds` of `MeanSquare`."""

    power = 1


class Pooled(MeanSquare):
    """A mean square that elements may share. The stage says which leaves have it, in what shape."""
