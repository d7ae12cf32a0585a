"""Sorts a program's equations by whether they can run before a scan, inside it, or only after."""

import collections
import dataclasses
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from adam_jax.backward.axes import (
    Axes,
    known_axes,
    layer_axes,
    operand_axes,
    total_axes,
)
from adam_jax.replay import Atom, operands_of, scan_operands, size_of, variables

type Layered = tuple[Var, int]  # A variable, and the axis along which its layers lie.


class Whole(NamedTuple):
    weight: int
    reader: JaxprEqn


@dataclasses.dataclass
class Loop:
    scan: JaxprEqn
    producers: dict[Var, JaxprEqn]  # Of all but the values that an earlier loop has made.
    before: list[JaxprEqn] = dataclasses.field(default_factory=list)
    inside: list[JaxprEqn] = dataclasses.field(default_factory=list)
    # Reductions over the layers, of which each layer gives a part, and their operands' axes.
    totals: list[tuple[JaxprEqn, Axes]] = dataclasses.field(default_factory=list)
    after: list[JaxprEqn] = dataclasses.field(default_factory=list)
    # The values that are made layer by layer, and where their layers lie.
    axes: dict[Var, int] = dataclasses.field(default_factory=dict)
    _largest_whole: dict[Layered, int] = dataclasses.field(default_factory=dict)

    @property
    def length(self) -> int:
        return self.scan.params["length"]

    def sort(self, equations: list[JaxprEqn]) -> None:
        """Puts each equation in the first list that can take it. The scans keep their order."""
        place, carried = equations.index(self.scan), len(scan_operands(self.scan).carry)
        self.before += equations[:place]
        self.axes |= dict.fromkeys(self.scan.outvars[carried:], 0)
        late = set(self.scan.outvars[:carried])
        for equation in equations[place + 1 :]:
            inputs = variables(equation.invars)
            steps = equation.primitive.name == "scan" and scan_operands(equation).stacked
            waits = equation.effects or steps or not late.isdisjoint(inputs)
            if not waits and self.axes.keys().isdisjoint(inputs):
                self.before.append(equation)
            elif not waits and (axis := self._result_axis(equation)) is not None:
                self.inside.append(equation)
                self.axes |= dict.fromkeys(equation.outvars, axis)
            else:
                if not waits and (axes := total_axes(equation, known_axes(equation, self.axes))):
                    self.totals.append((equation, axes))
                else:
                    self.after.append(equation)
                late.update(equation.outvars)

    def _result_axis(self, equation: JaxprEqn) -> int | None:
        """Where the layers lie in the result, if it can be made from one layer at a time."""
        for axis, axes in layer_axes(equation, known_axes(equation, self.axes), self.length):
            others = [pair for pair in _layered(equation, axes) if pair[0] not in self.axes]
            # A temporary as large as the result, such as a second gradient, would undo the saving.
            if all(self._whole_size(pair) < size_of(equation.outvars[0]) for pair in others):
                return axis
        return None

    def _whole_size(self, value: Layered) -> int:
        """The size of the largest temporary from which one layer of the value must be cut."""
        sizes = self._largest_whole
        for (var, axis), operands in self.in_order(value, sizes):
            whole = size_of(var) if operands is None and var in self.producers else 0
            sizes[var, axis] = max((sizes[x] for x in operands or ()), default=whole)
        return sizes[value]

    def in_order(
        self, value: Layered, done: Container[Layered]
    ) -> Iterator[tuple[Layered, list[Layered] | None]]:
        """The steps to one layer of a value from outside. The caller adds each to `done`.

        A step has the operands from which to compute its layer again, or None if it must be cut.
        """
        pending = [value]
        while pending:
            if pending[-1] in done:
                pending.pop()
                continue
            operands = self._operands(*pending[-1])
            if missing := [operand for operand in operands or () if operand not in done]:
                pending += missing
            else:
                yield pending.pop(), operands

    def _operands(self, var: Var, axis: int) -> list[Layered] | None:
        if (producer := self.producers.get(var)) is None or producer.effects:
            return None
        # The operands of a matrix product may be activations, which would all be computed again.
        if producer.primitive.name == "dot_general" and producer.params["dimension_numbers"][0][0]:
            return None
        axes = operand_axes(producer, axis, self.length)
        return None if axes is None else _layered(producer, axes)

    def can_slice(self, var: Var, axis: int) -> bool:
        """Whether one layer of an earlier result can be computed without all of it."""
        return var in self.producers and self._whole_size((var, axis)) < size_of(var)

    def needed_whole(self, outputs: Iterable[Atom]) -> list[Var]:
        used = [*variables(outputs), *operands_of(self.after)]
        return [var for var in dict.fromkeys(used) if var in self.axes]

    def whole_gradient(self, weights: dict[Var, int], stacks: Container[int]) -> Whole | None:
        """One of the `stacks`, of whose gradient more than half is needed after the loop.

        `weights` has the weight of each gradient. The values on the way to a gradient count as that
        gradient too, and so do those that are computed from any of them.
        """
        gradients = {var: var for var in weights if var in self.axes and weights[var] in stacks}
        backwards = ((e.outvars, variables(e.invars)) for e in reversed(self.inside))
        forwards = ((variables(e.invars), e.outvars) for e in self.inside)
        for sources, targets in [*backwards, *forwards]:
            for source in filter(gradients.__contains__, sources):
                for target in filter(self.axes.__contains__, targets):
                    gradients.setdefault(target, gradients[source])

        kept: dict[Var, set[Var]] = collections.defaultdict(set)
        for equation in self.after:
            for var in filter(gradients.__contains__, variables(equation.invars)):
                kept[gradient := gradients[var]].add(var)
                if 2 * sum(map(size_of, kept[gradient])) > size_of(gradient):
                    return Whole(weights[gradient], equation)
        return None


def sorted_into_loops(
    equations: list[JaxprEqn], scans: Sequence[JaxprEqn], gradients: Collection[Var]
) -> tuple[list[Loop], list[JaxprEqn]]:
    """A loop for each of the scans that makes a gradient, and the equations after the last."""
    producers = {var: equation for equation in equations for var in equation.outvars}
    loops = []
    for scan in scans:
        loop = Loop(scan, producers)
        loop.sort(equations)
        if not loop.axes.keys().isdisjoint(gradients):
            loops.append(loop)
            equations = loop.after
            producers = {var: e for var, e in producers.items() if var not in loop.axes}
    return loops, equations


def _layered(equation: JaxprEqn, axes: Axes) -> list[Layered]:
    pairs = zip(equation.invars, axes, strict=True)
    return [(atom, axis) for atom, axis in pairs if isinstance(atom, Var) and axis is not None]
