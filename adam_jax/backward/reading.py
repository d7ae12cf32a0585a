"""Which inputs a traced function reads. A weight whose gradient is not read is frozen."""

import functools
import itertools

from jax.extend.core import Jaxpr, jaxprs_in_params

from adam_jax.backward.program import CALLS
from adam_jax.replay import variables
from adam_jax.storage.noise import SALT


def inputs_read(jaxpr: Jaxpr) -> list[bool]:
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
