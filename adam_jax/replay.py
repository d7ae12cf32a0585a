"""Evaluates a traced function again, with a hook that decides what each equation does."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias, TypeVar

from jax import Array
from jax.extend import core, source_info_util

# A hook may return its own stand-ins for arrays. Constants and literals reach it as they are.
StandIn = TypeVar("StandIn")
Hook: TypeAlias = Callable[[core.JaxprEqn, list[Array | StandIn]], Sequence[Array | StandIn]]


def bind(equation: core.JaxprEqn, inputs: Sequence[Array]) -> list[Array]:
    """What the equation does by itself."""
    primitive, source = equation.primitive, equation.source_info
    # Errors and profiles then point to the user's code, and not to this file.
    scopes = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=scopes), equation.ctx.manager:
        result = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return result if primitive.multiple_results else [result]


def read(atom: core.Var | core.Literal, known: dict[core.Var, Array | StandIn]) -> Array | StandIn:
    return atom.val if isinstance(atom, core.Literal) else known[atom]


def evaluate(
    equations: Iterable[core.JaxprEqn], known: dict[core.Var, Array | StandIn], hook: Hook[StandIn]
) -> None:
    """Adds the results of the equations to `known`."""
    for equation in equations:
        outputs = hook(equation, [read(atom, known) for atom in equation.invars])
        known.update(zip(equation.outvars, outputs, strict=True))


def run(
    traced: core.ClosedJaxpr, inputs: Sequence[Array | StandIn], hook: Hook[StandIn]
) -> list[Array | StandIn]:
    jaxpr = traced.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *inputs], strict=True))
    evaluate(jaxpr.eqns, known, hook)
    return [read(atom, known) for atom in jaxpr.outvars]
