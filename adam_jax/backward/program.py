"""A flat list of equations, which is built by copying them from traced functions."""

from collections.abc import Callable, Iterable, Sequence

import jax
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from adam_jax import replay
from adam_jax.replay import Atom

type Add = Callable[[JaxprEqn, list[Atom]], Sequence[Atom]]

CALLS = {"jit", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call"}
NESTS = {*CALLS, "cond", "remat2", "scan", "shard_map", "while"}


class Program:
    """Opens each call that is added, so that one list shows all that happens to a weight."""

    def __init__(self) -> None:
        self.equations: list[JaxprEqn] = []
        self.producers: dict[Var, JaxprEqn] = {}

    def add(self, equation: JaxprEqn, inputs: list[Atom]) -> Sequence[Atom]:
        """Adds the equation's work on these inputs, and gives its results."""
        if equation.primitive.name in CALLS:
            return self.call(body_of(equation), inputs)
        return self.append(equation, inputs)

    def append(self, equation: JaxprEqn, inputs: list[Atom]) -> Sequence[Atom]:
        """Adds the equation as it is."""
        results = [Var(var.aval) for var in equation.outvars]
        self.equations.append(copy := equation.replace(invars=inputs, outvars=results))
        self.producers |= dict.fromkeys(results, copy)
        return results

    def copy(
        self, equations: Iterable[JaxprEqn], copies: dict[Var, Atom], add: Add | None = None
    ) -> None:
        """Adds the equations. A variable stands for its entry in `copies`, which gains the rest."""
        for equation in equations:
            results = (add or self.add)(equation, replaced(equation.invars, copies))
            for var, result in zip(equation.outvars, results, strict=True):
                copies.setdefault(var, result)

    def call(self, jaxpr: Jaxpr, inputs: Sequence[Atom], add: Add | None = None) -> list[Atom]:
        jaxpr = in_plain_operations(jaxpr)
        constants = map(Literal, jaxpr.consts, (var.aval for var in jaxpr.constvars))
        copies = dict(zip(jaxpr.all_invars, [*constants, *inputs], strict=True))
        self.copy(jaxpr.eqns, copies, add)
        return replaced(jaxpr.outvars, copies)

    def apply(self, function: Callable, *inputs: Atom, add: Add | None = None) -> list[Atom]:
        traced = jax.make_jaxpr(function)(*(atom.aval for atom in inputs))
        return self.call(traced, inputs, add)

    def barrier(self, inputs: Sequence[Atom]) -> list[Atom]:
        """The same values. XLA starts no work on any of them until it has them all."""
        return self.apply(_barrier, *inputs, add=self.append)


def body_of(call: JaxprEqn) -> Jaxpr:
    return call.params.get("jaxpr") or call.params["call_jaxpr"]


def bodies_of(nest: JaxprEqn) -> list[Jaxpr]:
    """The programs that can give the equation's results."""
    return [
        body for body in jaxprs_in_params(nest.params) if body is not nest.params.get("cond_jaxpr")
    ]


def replaced(atoms: Iterable[Atom], copies: dict[Var, Atom]) -> list[Atom]:
    return [copies.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]


def _barrier(*arrays: Array) -> Sequence[Array]:
    return jax.lax.optimization_barrier(arrays)


def in_plain_operations(traced: Jaxpr) -> Jaxpr:
    """JAX can trace a custom derivative to an opaque operation, which it expands only later."""
    if not traced.is_high:
        return traced

    def program(constants: list[Array], inputs: list[Array]) -> Sequence[Array]:
        return replay.run(traced.with_consts(constants), inputs, replay.bind)

    plain = jax.jit(program).trace(traced.consts, traced.in_avals).lojax.jaxpr
    return plain.with_consts([*plain.consts, *traced.consts])
