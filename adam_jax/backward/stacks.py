"""Finds the weights whose gradients are made layer by layer, by following each one backwards.

A gradient is made by a sum, such as a matrix product over the batch. Any other operation, known
or not, only passes it on. If the trail reaches the stacked results of a scan, it is a stack's.
"""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from jax.extend.core import JaxprEqn, Var

from adam_jax.backward.axes import SUMS, holds_matrices
from adam_jax.backward.program import NESTS, bodies_of
from adam_jax.replay import Atom, scan_operands, shape_of, variables
from adam_jax.trees import Shape

# How the loss uses a stack. Only one plain scan lets the stack be updated in its loop.
type Use = Literal["scan", "nested", "picked", "reworked", "sliced"]


class _Trail(NamedTuple):
    weight: int
    layer: Shape | None  # The shape that a layer must have, to tell it from an activation.
    use: Use = "scan"

    def fits(self, stack: Atom) -> bool:
        return holds_matrices(stack) and self.layer in (None, _squeezed(shape_of(stack)[1:]))


type _Trails = collections.defaultdict[Var, set[_Trail]]


def uses_of_stacks(
    equations: Sequence[JaxprEqn], seed: Var, gradients: dict[int, Var]
) -> dict[int, list[Use]]:
    """For the place of each weight that the loss loops over, how each loop uses it.

    A loop in Python shows as one slice for each of its turns.
    """
    trails: _Trails = collections.defaultdict(set)
    for weight, gradient in gradients.items():
        # A weight that is a single matrix can only be one layer, of a stack that the loss makes.
        layer = None if holds_matrices(gradient) else _squeezed(shape_of(gradient))
        trails[gradient].add(_Trail(weight, layer))
    uses = collections.defaultdict(list)
    for weight, use in _followed(_making_cotangents(equations, seed), trails, in_loop=False):
        uses[weight].append(use)
    return dict(sorted(uses.items()))


def _making_cotangents(equations: Sequence[JaxprEqn], seed: Var) -> Iterator[JaxprEqn]:
    """This leaves out the forward pass, whose scans stack what the backward pass will need."""
    cotangents = {seed}
    for whole in equations:
        parts = [whole]
        if whole.primitive.name == "optimization_barrier":
            pairs = zip(whole.invars, whole.outvars, strict=True)
            parts = [whole.replace(invars=[x], outvars=[y]) for x, y in pairs]
        for equation in parts:
            if not cotangents.isdisjoint(variables(equation.invars)):
                cotangents.update(equation.outvars)
                yield equation


def _followed(
    equations: Iterable[JaxprEqn], trails: _Trails, in_loop: bool
) -> Iterator[tuple[int, Use]]:
    """Extends the trails from results to operands, and yields each loop that one of them finds."""
    for equation in reversed([*equations]):
        name, operands = equation.primitive.name, variables(equation.invars)
        arriving = [(var, trail) for var in equation.outvars for trail in trails.get(var, ())]
        if name == "scan":
            carry, stacked = scan_operands(equation)[1:]
            results = set(equation.outvars[len(carry) :])
            found = {(var, trail) for var, trail in arriving if var in results and trail.fits(var)}
            yield from {(trail.weight, trail.use) for _, trail in found}
            for var, trail in found:
                trails[var].remove(trail)
                # If this loop is only a `lax.map` over the stack, the trail leads on to another.
                for operand in (x for x in variables(stacked) if shape_of(x) == shape_of(var)):
                    trails[operand].add(trail._replace(use="reworked"))
        if name in NESTS:
            yield from _followed_inside(equation, trails, in_loop or name in ("scan", "while"))
            continue
        for var, trail in arriving:
            if in_loop and _writes_one_slice(equation) and trail.fits(var):
                yield trail.weight, "picked"
            elif name not in SUMS:
                if name in ("concatenate", "pad", "stack") and not in_loop and trail.fits(var):
                    yield from ((trail.weight, "sliced") for x in operands if len(shape_of(x)) > 1)
                for operand in operands:
                    trails[operand].add(trail)
            elif name in ("reduce_sum", "scatter-add") and holds_matrices(var):
                # The loss may have repeated or reordered whole layers.
                layer = _squeezed(shape_of(var))[1:]
                for operand in (
                    x for x in operands if _squeezed(shape_of(x))[-len(layer) :] == layer
                ):
                    trails[operand].add(trail._replace(layer=trail.layer or layer))


def _followed_inside(
    equation: JaxprEqn, trails: _Trails, in_loop: bool
) -> Iterator[tuple[int, Use]]:
    if not any(trails.get(var) for var in equation.outvars):
        return
    for body in bodies_of(equation):
        inner: _Trails = collections.defaultdict(set)
        for outer, result in zip(equation.outvars, body.outvars, strict=True):
            if isinstance(result, Var):
                inner[result] |= trails[outer]
        for weight, use in _followed(body.eqns, inner, in_loop):
            yield weight, use if use in ("picked", "sliced") else "nested"
        # The inputs of a body are the last operands of its equation.
        for operand, given in zip(equation.invars[::-1], body.invars[::-1], strict=False):
            if isinstance(operand, Var):
                trails[operand] |= inner[given]


def _writes_one_slice(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    return name == "dynamic_update_slice" or (
        name == "scatter-add" and len(shape_of(equation.invars[1])) < 2
    )


def _squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)
