"""Runs a rewritten step, in an order that lets XLA overwrite the weights and the state."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Var

from adam_jax import replay
from adam_jax.backward.axes import REDUCTIONS
from adam_jax.backward.fused import run_fused, run_on_slices, total_by_layers
from adam_jax.backward.loops import Loop
from adam_jax.backward.rewriting import Rewritten
from adam_jax.backward.totals import Totals
from adam_jax.replay import operands_of, scan_operands, shape_of, size_of, type_of, variables


def run(program: Rewritten, inputs: list[Array], one: Array) -> tuple[list[Array], ...]:
    """The new leaves of the params and the state, the results of the loss, and the norm."""
    known = dict(zip(program.inputs, inputs, strict=True))
    known[program.seed] = one.astype(type_of(program.seed).dtype)
    pairs = zip(program.stepped, program.inputs, strict=False)
    overwritten = {new: old for new, old in pairs if isinstance(new, Var) and _is_alike(new, old)}
    results = variables(
        [*program.stepped, *program.of_loss, program.norm, *operands_of(program.frozen_updates)]
    )
    outside = _Outside(program, known)
    for loop in program.loops:
        outside.evaluate(loop.before)
        # State that is made from a stack with no gradient, as a copy is, joins the stack's loop.
        own = {place for place in program.stacks if program.stepped[place] in loop.axes}
        for var, flow in outside.of_stacks.gradient_operands([*overwritten]).items():
            if flow.weight in own and flow.layers and loop.can_slice(var, flow.layers.axis):
                loop.axes[var] = flow.layers.axis
        run_fused(loop, known, loop.needed_whole(results), overwritten)
    outside.evaluate(program.rest)
    if program.frozen_updates:
        # If XLA were free to overwrite these weights early, it would give the model a copy.
        waiting = jax.lax.optimization_barrier([known[var] for var in program.before_frozen])
        known |= zip(program.before_frozen, waiting, strict=True)
        replay.evaluate(program.frozen_updates, known, replay.bind)
    outputs = program.stepped, program.of_loss, [program.norm]
    return tuple([jnp.asarray(replay.read(x, known)) for x in group] for group in outputs)


class _Outside:
    """Evaluates what is in no loop. A stack that is cast or scaled there is never made whole."""

    def __init__(self, program: Rewritten, known: dict[Var, Array]) -> None:
        self.known, self.producers = known, dict[Var, JaxprEqn]()
        arrays = [*known.values(), *program.constants]
        self.stack_sizes = {jnp.size(array) for array in arrays if getattr(array, "ndim", 0) > 2}
        self.of_stacks = Totals(
            {place: program.inputs[place] for place in program.stacks}, program.stacks
        )

    def evaluate(self, equations: list[JaxprEqn]) -> None:
        replay.evaluate(equations, self.known, self._by_layers)

    def _by_layers(self, equation: JaxprEqn, inputs: list[Array]) -> Sequence[Array]:
        whole = functools.partial(replay.bind, equation, inputs)
        self.producers |= dict.fromkeys(equation.outvars, equation)
        self.of_stacks.follow(equation)
        if equation.primitive.name == "scan" and equation.params["length"]:
            stacked = variables(scan_operands(equation).stacked)
            if any(var in self.producers and size_of(var) in self.stack_sizes for var in stacked):
                return run_on_slices(Loop(equation, self.producers), self.known)
        if equation.primitive.name in REDUCTIONS and (
            found := self.of_stacks.over_layers(equation)
        ):
            # A GPU computes the terms of a sum as it adds them, but a CPU may store them all first.
            in_parts = functools.partial(
                total_by_layers, equation, *found, self.producers, self.known
            )
            return jax.lax.platform_dependent(cpu=in_parts, default=whole)
        return whole()


def _is_alike(new: Var, old: Var) -> bool:
    return (shape_of(new), type_of(new).dtype) == (shape_of(old), type_of(old).dtype)
