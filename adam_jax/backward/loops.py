"""Sorts a program's equations by whether they can run before a scan, inside it, or only after."""

import dataclasses
from collections.abc import Iterable

from jax.extend.core import JaxprEqn, Literal, Var

from adam_jax.backward.axes import REDUCTIONS, Axes, operand_axes
from adam_jax.replay import Atom, scan_operands, shape_of, type_of, variables


@dataclasses.dataclass
class Loop:
    scan: JaxprEqn
    producers: dict[Var, JaxprEqn]  # For the whole program.
    # The values that are made layer by layer, and where their layers lie.
    axes: dict[Var, int] = dataclasses.field(default_factory=dict)
    before: list[JaxprEqn] = dataclasses.field(default_factory=list)
    inside: list[JaxprEqn] = dataclasses.field(default_factory=list)
    # Reductions over the layers, of which each layer gives a part.
    totals: list[JaxprEqn] = dataclasses.field(default_factory=list)
    after: list[JaxprEqn] = dataclasses.field(default_factory=list)

    @property
    def length(self) -> int:
        return self.scan.params["length"]

    def sort(self, equations: list[JaxprEqn], model_scans: list[JaxprEqn]) -> None:
        """Puts each equation in the first list that can take it. The scans keep their order."""
        place, carried = equations.index(self.scan), len(scan_operands(self.scan).carry)
        self.before += equations[:place]
        self.axes |= dict.fromkeys(self.scan.outvars[carried:], 0)
        late = set(self.scan.outvars[:carried])
        for equation in equations[place + 1 :]:
            inputs = variables(equation.invars)
            waits = equation.effects or equation in model_scans or not late.isdisjoint(inputs)
            if not waits and self.axes.keys().isdisjoint(inputs):
                self.before.append(equation)
            elif not waits and (axis := self._result_axis(equation)) is not None:
                self.inside.append(equation)
                self.axes |= dict.fromkeys(equation.outvars, axis)
            else:
                is_total = not waits and self._is_total(equation)
                (self.totals if is_total else self.after).append(equation)
                late.update(equation.outvars)

    def _is_total(self, equation: JaxprEqn) -> bool:
        """Over the layers alone, the parts of a reduction would be as large as its operand."""
        if equation.primitive.name not in REDUCTIONS:
            return False
        (operand,), reduced = variables(equation.invars), equation.params["axes"]
        is_small = len(reduced) > 1 or not shape_of(equation.outvars[0])
        return is_small and self.axes[operand] in reduced

    def _result_axis(self, equation: JaxprEqn) -> int | None:
        """Where the layers lie in the result, if it can be made from one layer at a time."""
        given = [None if isinstance(x, Literal) else self.axes.get(x) for x in equation.invars]
        result = equation.outvars[0]
        for axis in range(len(shape_of(result))):
            needed = operand_axes(equation, axis, self.length)
            if needed is None or any(
                a not in (None, b) for a, b in zip(given, needed, strict=True)
            ):
                continue
            operands = zip(equation.invars, needed, given, strict=True)
            others = ((atom, axis) for atom, axis, known in operands if known is None)
            if not any(self._is_made_whole(*other, type_of(result).size) for other in others):
                return axis
        return None

    def _is_made_whole(self, atom: Atom, axis: int | None, size: int) -> bool:
        """Whether one layer of this needs a temporary of `size`, such as a second gradient."""
        if axis is None or isinstance(atom, Literal) or atom not in self.producers:
            return False
        if (axes := self.axes_to_recompute(atom, axis)) is None:
            return type_of(atom).size >= size
        operands = zip(self.producers[atom].invars, axes, strict=True)
        return any(self._is_made_whole(*operand, size) for operand in operands)

    def axes_to_recompute(self, var: Var, axis: int) -> Axes | None:
        """Where the layers lie in the operands of `var`, if the loop may compute it again."""
        if (producer := self.producers.get(var)) is None:
            return None
        # The operands of a matrix product may be activations, which would all be computed again.
        if producer.primitive.name == "dot_general" and any(
            producer.params["dimension_numbers"][0]
        ):
            return None
        return operand_axes(producer, axis, self.length)

    def needed_whole(self, outputs: Iterable[Atom]) -> list[Var]:
        used = variables([*outputs, *(x for equation in self.after for x in equation.invars)])
        return [var for var in dict.fromkeys(used) if var in self.axes]
