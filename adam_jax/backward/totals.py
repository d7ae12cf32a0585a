"""Works out which totals over the gradients an update needs, and in which backward pass."""

from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from adam_jax.backward.axes import REDUCTIONS, Axes, known_axes, layer_axes, total_axes
from adam_jax.replay import size_of, variables


class Layers(NamedTuple):
    """How a loop makes a value."""

    axis: int
    length: int
    layer_size: int  # Of the weight that the value is for.


class Flow(NamedTuple):
    """How a value depends on the gradients."""

    # The one weight whose gradient gives the value. A stack's is never whole, so its totals have
    # None here, like those over several weights.
    weight: int | None
    is_total: bool  # It is small enough to keep between passes.
    first_pass: int = 0  # The first backward pass that can compute it.
    layers: Layers | None = None


class Totals:
    """Follows the gradients through an update, one equation after another."""

    def __init__(self, gradients: dict[int, Var], stacks: dict[int, Layers]) -> None:
        self.flows = {
            var: Flow(weight, is_total=size_of(var) == 1, layers=stacks.get(weight))
            for weight, var in gradients.items()
        }

    def gradient_operands(self, operands: Sequence[object]) -> dict[Var, Flow]:
        """The operands that are gradients, or are made from them and are not totals."""
        flows = ((var, self.flows.get(var)) for var in variables(operands))
        return {var: flow for var, flow in flows if flow and not flow.is_total}

    def awaited(self, equation: JaxprEqn) -> list[Var]:
        """The totals that an earlier pass must have measured, as their gradients are gone."""
        weights = {flow.weight for flow in self.gradient_operands(equation.invars).values()}
        return [
            var
            for var in variables(equation.invars)
            if weights and (flow := self.flows.get(var)) and flow.is_total
            if flow.weight is None or weights != {flow.weight}
        ]

    def follow(self, equation: JaxprEqn) -> None:
        flows = {var: self.flows[var] for var in variables(equation.invars) if var in self.flows}
        if not flows:
            return
        operands, awaited = self.gradient_operands(equation.invars), self.awaited(equation)
        first_pass = max(flow.first_pass + (var in awaited) for var, flow in flows.items())
        weights = {flow.weight for flow in (operands or flows).values()}
        weight = weights.pop() if len(weights) == 1 else None
        stacked = self._stacked(equation)

        for result in equation.outvars:
            if stacked:
                self.flows[result] = _from_layers(equation, stacked, weight, first_pass)
            else:
                is_total = not operands or size_of(result) == 1 or _reduces(equation)
                self.flows[result] = Flow(weight, is_total, first_pass)

    def over_layers(self, equation: JaxprEqn) -> tuple[Axes, int] | None:
        """For a reduction over a stack's layers, their axis in each operand and their number."""
        stacked = self._stacked(equation)
        axes = total_axes(equation, _given(equation, stacked)) if stacked else None
        return (axes, next(iter(stacked.values())).length) if axes else None

    def _stacked(self, equation: JaxprEqn) -> dict[Var, Layers]:
        operands = self.gradient_operands(equation.invars)
        return {var: flow.layers for var, flow in operands.items() if flow.layers}

    def pass_count(self, equations: Sequence[JaxprEqn]) -> int:
        results = (var for equation in equations for var in equation.outvars)
        passes = [self.flows[var].first_pass for var in results if var in self.flows]
        return 1 + max(passes, default=0)

    def measured(self, equations: Sequence[JaxprEqn]) -> list[Var]:
        """The totals to keep. Each is a reduction's own result, and not a later broadcast of it."""
        needed, found = set[Var](), []
        for equation in reversed(equations):
            if self.gradient_operands(equation.invars):
                totals = [var for var in equation.outvars if self.flows[var].is_total]
                # A scalar that is only logged is kept too, which spares the last pass that work.
                found += [var for var in totals if var in needed or size_of(var) == 1]
                needed.update(self.awaited(equation))
            elif not needed.isdisjoint(equation.outvars):
                needed.update(variables(equation.invars))
        made = {var for equation in equations for var in equation.outvars}
        return [*(var for var in self.flows if var in needed and var not in made), *found[::-1]]


def _from_layers(
    equation: JaxprEqn, stacked: dict[Var, Layers], weight: int | None, first_pass: int
) -> Flow:
    layers = max(stacked.values(), key=lambda layers: layers.layer_size)
    given = _given(equation, stacked)
    for axis, _ in layer_axes(equation, given, layers.length):
        return Flow(weight, False, first_pass, layers._replace(axis=axis))
    is_small = all(size_of(var) <= layers.layer_size for var in stacked)
    return Flow(None, is_small or total_axes(equation, given) is not None, first_pass)


def _given(equation: JaxprEqn, stacked: dict[Var, Layers]) -> Axes:
    return known_axes(equation, {var: layers.axis for var, layers in stacked.items()})


def _reduces(equation: JaxprEqn) -> bool:
    shrinks = 2 * size_of(equation.outvars[0]) <= max(map(size_of, equation.invars))
    return shrinks and equation.primitive.name in REDUCTIONS
