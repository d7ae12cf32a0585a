"""Evaluates a traced function again, with a hook that decides what each equation does."""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.core import ShapedArray
from jax.extend import core, source_info_util

# A hook may return its own stand-ins for arrays. Constants and literals reach it as they are.
type Hook[StandIn] = Callable[[core.JaxprEqn, list[Array | StandIn]], Sequence[Array | StandIn]]


type Atom = core.Var | core.Literal


def type_of(atom: Atom) -> ShapedArray:
    return cast(ShapedArray, atom.aval)


def shape_of(atom: Atom) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def size_of(atom: Atom) -> int:
    return math.prod(shape_of(atom))


def zeros(like: core.Var) -> Array:
    kind = type_of(like)
    sharding = kind.sharding if any(kind.sharding.spec) else None
    array = jnp.zeros(kind.shape, kind.dtype, out_sharding=sharding)
    is_on_host = kind.memory_space == jax.memory.Space.Host
    return jax.device_put(array, kind.memory_space) if is_on_host else array


def variables(atoms: Iterable[object]) -> list[core.Var]:
    return [atom for atom in atoms if isinstance(atom, core.Var)]


def operands_of(equations: Iterable[core.JaxprEqn]) -> list[core.Var]:
    return variables(atom for equation in equations for atom in equation.invars)


def trace[Output](
    function: Callable[..., Output], *trees: optax.Params
) -> tuple[core.Jaxpr, Callable[[Sequence[object]], Output]]:
    """The function's program, and what builds its result, which may hold any Python object."""
    results = []

    def arrays_of(*trees: optax.Params) -> list[Array]:
        leaves, structure = jax.tree.flatten(function(*trees))
        # No leaf is None, so that can stand for each tracer, which must not outlive the trace.
        results.append(([None if isinstance(x, Array) else x for x in leaves], structure))
        return [leaf for leaf in leaves if isinstance(leaf, Array)]

    traced = jax.make_jaxpr(arrays_of)(*trees)
    ((others, structure),) = results

    def rebuilt(outputs: Sequence[object]) -> Output:
        rest = iter(outputs)
        return jax.tree.unflatten(structure, [next(rest) if x is None else x for x in others])

    return traced, rebuilt


class ScanOperands(NamedTuple):
    constants: Sequence[Atom]
    carry: Sequence[Atom]
    stacked: Sequence[Atom]


def scan_operands(scan: core.JaxprEqn) -> ScanOperands:
    """What is stacked has one more axis outside than inside. JAX's own record of it is private."""
    body = scan.params["jaxpr"]

    def unstacked(outer: Sequence[Atom], inner: Sequence[Atom]) -> int:
        return sum(len(shape_of(a)) == len(shape_of(b)) for a, b in zip(outer, inner, strict=True))

    end = unstacked(scan.invars, body.invars)
    start = end - unstacked(scan.outvars, body.outvars)
    return ScanOperands(scan.invars[:start], scan.invars[start:end], scan.invars[end:])


def needed_for(
    outputs: Iterable[Atom],
    equations: Sequence[core.JaxprEqn],
    known: Container[core.Var] = (),
    *,
    with_effects: bool = True,
) -> list[core.JaxprEqn]:
    needed, kept = {var for var in variables(outputs) if var not in known}, []
    for equation in reversed(equations):
        if (with_effects and equation.effects) or not needed.isdisjoint(equation.outvars):
            kept.append(equation)
            needed.update(var for var in variables(equation.invars) if var not in known)
    return kept[::-1]


def bind(equation: core.JaxprEqn, inputs: Sequence[Array]) -> list[Array]:
    """What the equation does by itself."""
    primitive, source = equation.primitive, equation.source_info
    # Errors and profiles then point to the user's code, and not to this file.
    scopes = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=scopes), equation.ctx.manager:
        result = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return result if primitive.multiple_results else [result]


def read[StandIn](atom: Atom, known: dict[core.Var, Array | StandIn]) -> Array | StandIn:
    return atom.val if isinstance(atom, core.Literal) else known[atom]


def evaluate[StandIn](
    equations: Iterable[core.JaxprEqn], known: dict[core.Var, Array | StandIn], hook: Hook[StandIn]
) -> None:
    """Adds the results of the equations to `known`."""
    for equation in equations:
        outputs = hook(equation, [read(atom, known) for atom in equation.invars])
        known.update(zip(equation.outvars, outputs, strict=True))


def known_at_start[StandIn](
    traced: core.Jaxpr, inputs: Sequence[Array | StandIn]
) -> dict[core.Var, Array | StandIn]:
    return dict(zip(traced.all_invars, [*traced.consts, *inputs], strict=True))


def run[StandIn](
    traced: core.Jaxpr, inputs: Sequence[Array | StandIn], hook: Hook[StandIn]
) -> list[Array | StandIn]:
    known = known_at_start(traced, inputs)
    evaluate(traced.eqns, known, hook)
    return [read(atom, known) for atom in traced.outvars]
