"""Finds the weights that a loss loops over, however deep the loop is."""

import math
from collections.abc import Iterator, Sequence

from jax.extend import core

from adam_jax.backward.axes import ELEMENTWISE
from adam_jax.replay import Atom, scan_operands, shape_of, variables

_JOINS = {"concatenate", "pad", "stack"}
_VIEWS = {"reshape", "rev", "slice", "split", "squeeze", "transpose", "unstack"}
_PICKS = {"dynamic_slice", "gather"}
_REPEATS = {"broadcast_in_dim", "tile"}


def scanned(jaxpr: core.Jaxpr, inputs: Sequence[set[int]], in_loop: bool = False) -> Iterator[int]:
    """The place of each weight that a scan steps over, or from which a loop picks its layer.

    `inputs` has the places of the weights that each input of the program holds.
    """
    weights = dict(zip(jaxpr.invars[::-1], inputs[::-1], strict=False))

    def weights_in(atoms: Sequence[Atom]) -> set[int]:
        return set().union(*(weights.get(var, ()) for var in variables(atoms)))

    for equation in jaxpr.eqns:
        name, passed_on = equation.primitive.name, weights_in(_still_weights(equation))
        weights |= dict.fromkeys(equation.outvars, passed_on)
        if name == "scan":
            yield from weights_in([*filter(_holds_matrices, scan_operands(equation).stacked)])
        if in_loop and name in _PICKS and len(shape_of(equation.invars[1])) < 2:
            yield from passed_on
        for inner in core.jaxprs_in_params(equation.params):
            # The inputs of an inner program are the last operands of its equation.
            operands = [weights_in([atom]) for atom in equation.invars]
            yield from scanned(inner, operands, in_loop or name == "scan")


def _holds_matrices(atom: Atom) -> bool:
    """With a stack of vectors there is little to save, and it may be a table or a sequence."""
    return sum(length > 1 for length in shape_of(atom)) > 2


def _still_weights(equation: core.JaxprEqn) -> Sequence[Atom]:
    """The operands whose layers are still layers in the results, and not activations."""
    name, operands = equation.primitive.name, equation.invars
    if name in _JOINS or name in _VIEWS:
        return operands
    # What is looked up in a table, or broadcast from a bias, may be the input of a loop over time.
    if (name in _PICKS or name in _REPEATS) and _holds_matrices(operands[0]):
        return operands[:1]
    if name in ELEMENTWISE or name in _REPEATS:
        size = math.prod(shape_of(equation.outvars[0]))
        return [atom for atom in operands if math.prod(shape_of(atom)) == size]
    return []
