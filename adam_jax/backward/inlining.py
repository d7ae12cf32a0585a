"""Flattens a traced program, so that one list of equations shows all that it does to a weight."""

import functools
from collections.abc import Callable, Sequence

import jax
import optax
from jax import Array
from jax.extend import core

from adam_jax import replay

_CALLS = {"jit", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call"}
_LONGEST_UNROLLED = 32  # Muon iterates a few times. A much longer loop would be slow to compile.


def has_scan(jaxpr: core.Jaxpr) -> bool:
    found = any(equation.primitive.name == "scan" for equation in jaxpr.eqns)
    return found or any(map(has_scan, core.subjaxprs(jaxpr)))


def open_calls(equation: core.JaxprEqn, inputs: list[Array]) -> Sequence[Array]:
    """A hook for the loss, which opens nested calls, and a `checkpoint` that hides a scan."""
    return _opened(equation, inputs, open_calls)


def _opened(equation: core.JaxprEqn, inputs: list[Array], hook: replay.Hook) -> Sequence[Array]:
    name, settings = equation.primitive.name, equation.params
    if name in _CALLS or (name == "remat2" and has_scan(settings["jaxpr"])):
        with equation.ctx.manager:
            return replay.run(settings.get("jaxpr") or settings["call_jaxpr"], inputs, hook)
    return replay.bind(equation, inputs)


def open_control_flow(equation: core.JaxprEqn, inputs: list[Array]) -> Sequence[Array]:
    """A hook for the optimizer, which also opens branches, as in `MultiSteps`, and short loops."""
    name, settings = equation.primitive.name, equation.params
    if name == "cond" and not equation.effects:
        which, *operands = inputs
        branches = [
            replay.run(branch, operands, open_control_flow) for branch in settings["branches"]
        ]
        return list(map(functools.partial(jax.lax.select_n, which), *branches))
    if name == "scan" and settings["length"] <= _LONGEST_UNROLLED:
        constants, carry, stacked = map(len, replay.scan_operands(equation))
        if not stacked and carry == len(equation.outvars):
            for _ in range(settings["length"]):
                inputs[constants:] = replay.run(settings["jaxpr"], inputs, open_control_flow)
            return inputs[constants:]
    return _opened(equation, inputs, open_control_flow)


def inlined[Output](
    function: Callable[..., Output], hook: replay.Hook, *trees: optax.Params
) -> Output:
    traced, rebuilt = replay.trace(function, *trees)
    return rebuilt(replay.run(_in_plain_operations(traced), jax.tree.leaves(trees), hook))


def _in_plain_operations(traced: core.Jaxpr) -> core.Jaxpr:
    """JAX can trace a custom derivative to an opaque operation, which it expands only later."""
    if not traced.is_high:
        return traced

    def program(constants: list[Array], inputs: list[Array]) -> Sequence[Array]:
        return replay.run(traced.with_consts(constants), inputs, replay.bind)

    plain = jax.jit(program).trace(traced.consts, traced.in_avals).lojax.jaxpr
    return plain.with_consts([*plain.consts, *traced.consts])
