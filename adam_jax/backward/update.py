"""The optimizer's step as one flat program, with branches opened where a loop must enter them."""

import functools
import operator
from collections.abc import Sequence

import jax
from jax import Array
from jax.extend.core import JaxprEqn, Var, jaxprs_in_params

from adam_jax import replay
from adam_jax.backward.axes import ELEMENTWISE, REDUCTIONS, holds_matrices
from adam_jax.backward.program import CALLS, Program, body_of
from adam_jax.backward.totals import Layers, Totals
from adam_jax.replay import Atom, shape_of, size_of, variables

_LONGEST_UNROLLED = 32  # Muon iterates a few times. A much longer loop would be slow to compile.
# These are cheap enough to run in a branch that is not taken.
_CHEAP = {
    *(ELEMENTWISE | (REDUCTIONS.keys() - {"dot_general"})),
    *("broadcast_in_dim", "concatenate", "device_put", "optimization_barrier", "reshape"),
    *("slice", "squeeze", "transpose"),
}


class Update(Program):
    """The update, which each backward pass copies as much of as it needs.

    Attributes:
        gradients: For the place of each weight that trains.
        finite_if: For a clipped gradient, a flag that says whether all of it is finite.
    """

    def __init__(self, gradients: dict[int, Var], stacks: dict[int, Layers]) -> None:
        super().__init__()
        self.gradients = gradients
        self.totals = Totals(self.gradients, stacks)
        self.finite_if: dict[Var, Atom] = {}
        self._stack_sizes = {size_of(gradients[weight]) for weight in stacks}
        self._taken: list[tuple[Atom, int]] = []  # The index and number of each open branch.

    def add(self, equation: JaxprEqn, inputs: list[Atom]) -> Sequence[Atom]:
        name, settings = equation.primitive.name, equation.params
        if name in CALLS or name == "remat2":
            return self.call(body_of(equation), inputs)
        if name == "cond" and (self._touches_a_stack(equation, inputs) or self.joins(inputs)):
            return self._all_branches(equation, inputs)
        if name == "scan" and _is_short(equation) and self._touches_a_stack(equation, inputs):
            constants = len(replay.scan_operands(equation).constants)
            for _ in range(settings["length"]):
                inputs[constants:] = self.call(settings["jaxpr"], inputs)
            return inputs[constants:]
        if name == "optimization_barrier" and self._touches_a_stack(equation, inputs):
            # Offload makes each leaf wait for the one before. In a loop, a stack must not wait so.
            return [self.barrier([atom])[0] for atom in inputs]
        if name == "reduce_and" and (flag := self._known_to_be_finite(equation, inputs[0])):
            return [flag]
        if self._taken and self._must_not_run_in_vain(equation, inputs):
            return self._only_if_taken(equation, inputs)
        return self.append(equation, inputs)

    def append(self, equation: JaxprEqn, inputs: list[Atom]) -> Sequence[Atom]:
        results = super().append(equation, inputs)
        self.totals.follow(self.equations[-1])
        return results

    def zeros_like(self, weight: Var) -> Atom:
        return self.apply(functools.partial(replay.zeros, weight))[0]

    def _touches_a_stack(self, equation: JaxprEqn, inputs: list[Atom]) -> bool:
        arrays = [*inputs, *equation.outvars]
        return any(flow.layers for flow in self.totals.gradient_operands(inputs).values()) or any(
            holds_matrices(array) and size_of(array) in self._stack_sizes for array in arrays
        )

    def _must_not_run_in_vain(self, equation: JaxprEqn, inputs: list[Atom]) -> bool:
        """Whether this part of an open branch could be slow, fail or be noticed."""
        name = equation.primitive.name
        if equation.effects or name == "pure_callback":
            return True
        if name in _CHEAP or equation.params.get("branches_platforms"):
            return False
        is_large = any(len(shape_of(atom)) > 1 for atom in inputs)
        has_body = any(True for _ in jaxprs_in_params(equation.params))
        return (is_large or has_body) and not self._touches_a_stack(equation, inputs)

    def joins(self, inputs: Sequence[Atom]) -> bool:
        """Whether these come from the gradients of several weights, and not through totals."""
        return len({flow.weight for flow in self.totals.gradient_operands(inputs).values()}) > 1

    def _all_branches(self, cond: JaxprEqn, inputs: list[Atom]) -> list[Atom]:
        """A cond would need all its gradients at once, so this computes each branch and selects."""
        (index, *operands), branches = inputs, []
        for number, branch in enumerate(cond.params["branches"]):
            self._taken.append((index, number))
            branches.append(self.call(branch, operands))
            self._taken.pop()
        return [self.apply(_selected, index, *cases)[0] for cases in zip(*branches, strict=True)]

    def _only_if_taken(self, equation: JaxprEqn, inputs: list[Atom]) -> Sequence[Atom]:
        indices, numbers = zip(*self._taken, strict=True)

        def guarded(*arrays: Array) -> list[Array]:
            run = functools.partial(replay.bind, equation, arrays[len(indices) :])
            taken = functools.reduce(operator.and_, map(operator.eq, arrays, numbers))
            return jax.lax.cond(taken, run, lambda: list(map(replay.zeros, equation.outvars)))

        return self.apply(guarded, *indices, *inputs, add=self.append)

    def _known_to_be_finite(self, reduction: JaxprEqn, operand: Atom) -> Atom | None:
        """`max_norm` has this answer already, and to measure it would take one more pass."""
        test = self.producers.get(operand) if isinstance(operand, Var) else None
        if test and test.primitive.name == "is_finite" and not shape_of(reduction.outvars[0]):
            return next((self.finite_if.get(var) for var in variables(test.invars)), None)
        return None


def _is_short(scan: JaxprEqn) -> bool:
    """Whether it only repeats its body a few times."""
    _, carry, stacked = replay.scan_operands(scan)
    only_repeats = not stacked and len(carry) == len(scan.outvars)
    return only_repeats and scan.params["length"] <= _LONGEST_UNROLLED


def _selected(index: Array, *cases: Array) -> Array:
    return jax.lax.select_n(index, *cases)
