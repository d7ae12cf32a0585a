"""Which inputs a traced function reads, and which it gives back as they were."""

import functools
import itertools

from jax.extend.core import Jaxpr, Var, jaxprs_in_params

from adam_jax.backward.program import CALLS, NESTS, bodies_of
from adam_jax.replay import variables
from adam_jax.storage.noise import SALT

_MOVES = {"copy", "name", "reshard", "sharding_constraint", "transpose"}


def inputs_read(jaxpr: Jaxpr) -> list[bool]:
    """For an update, this shows the frozen weights, as it does not read their gradients."""

    @functools.cache  # Leaves that are alike share one trace of their kernel.
    def read_for(jaxpr: Jaxpr, outputs: tuple[bool, ...]) -> list[bool]:
        read = set(variables(itertools.compress(jaxpr.outvars, outputs)))
        for equation in reversed(jaxpr.eqns):
            name, operands = equation.primitive.name, equation.invars
            results = tuple(var in read for var in equation.outvars)
            # Rounding noise is salted with the gradient, but any other salt would do.
            if not (any(results) or equation.effects) or equation.params.get("name") == SALT:
                continue
            if name not in (*CALLS, "cond", "remat2"):
                read.update(variables(operands))
                continue
            for body in jaxprs_in_params(equation.params):
                index = [True] * (name == "cond")
                read.update(
                    variables(itertools.compress(operands, index + read_for(body, results)))
                )
        return [var in read for var in jaxpr.invars]

    return read_for(jaxpr, (True,) * len(jaxpr.outvars))


def inputs_returned(jaxpr: Jaxpr) -> list[int | None]:
    """For each output, the input that it is, though a scan or a `vmap` may have moved its axes."""
    sources: dict[Var, int | None] = {var: place for place, var in enumerate(jaxpr.invars)}
    for equation in jaxpr.eqns:
        operands = [sources.get(x) if isinstance(x, Var) else None for x in equation.invars]
        if equation.primitive.name in _MOVES:
            sources[equation.outvars[0]] = operands[0]
        elif equation.primitive.name in NESTS:
            # The inputs of a body are the last operands of its equation.
            each = [
                [i if i is None else operands[i - len(body.invars)] for i in inputs_returned(body)]
                for body in bodies_of(equation)
            ]
            for var, first, *others in zip(equation.outvars, *each, strict=True):
                sources[var] = first if all(other == first for other in others) else None
    return [sources.get(x) if isinstance(x, Var) else None for x in jaxpr.outvars]
