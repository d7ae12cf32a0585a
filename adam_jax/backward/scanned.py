"""Finds the weights that a loss loops over, however deep the loop is."""

import math
from collections.abc import Iterator, Sequence

from jax.extend import core

from adam_jax.backward.axes import ELEMENTWISE
from adam_jax.replay import scan_operands, shape_of, variables

_JOINS = {"concatenate", "pad", "stack"}
_VIEWS = {"broadcast_in_dim", "reshape", "rev", "slice", "split", "squeeze", "transpose", "unstack"}


def scanned(
    jaxpr: core.Jaxpr, inputs: Sequence[set[int]], turns: int | None = None
) -> Iterator[int]:
    """`inputs` holds the places of the weights in each input, and `turns` is the loop's length."""
    weights = dict(zip(jaxpr.invars[::-1], inputs[::-1], strict=False))

    def weights_in(atoms: Sequence[core.Var | core.Literal]) -> set[int]:
        return set().union(*(weights.get(var, ()) for var in variables(atoms)))

    for equation in jaxpr.eqns:
        name, settings = equation.primitive.name, equation.params
        if name == "scan":
            yield from weights_in(scan_operands(equation).stacked)
        if name in ("dynamic_slice", "gather"):
            sizes = zip(shape_of(equation.invars[0]), settings["slice_sizes"], strict=True)
            if (
                turns and (turns, 1) in sizes
            ):  # The loop picks its layer out of a stack that it closes over.
                yield from weights_in(equation.invars[:1])
        for inner in core.jaxprs_in_params(settings):
            # The inputs of an inner program are the last operands of its equation.
            operands = [weights_in([atom]) for atom in equation.invars]
            yield from scanned(inner, operands, settings["length"] if name == "scan" else turns)
        if name in _JOINS or name in _VIEWS or name in ELEMENTWISE:
            for var in equation.outvars:
                # A bias that is broadcast over a sequence is not what a loop over time steps over.
                size = 0 if name in _JOINS else math.prod(shape_of(var))
                whole = [atom for atom in equation.invars if math.prod(shape_of(atom)) >= size]
                weights[var] = weights_in(whole)
