"""Joins the model and the optimizer: passes that measure totals, and a last one that steps."""

from collections.abc import Sequence

import jax
from jax.extend.core import JaxprEqn, Var

from adam_jax import replay
from adam_jax.backward import refusals
from adam_jax.backward.axes import REDUCTIONS
from adam_jax.backward.model import Model
from adam_jax.backward.program import Program, replaced
from adam_jax.backward.totals import Flow
from adam_jax.backward.update import Update
from adam_jax.replay import Atom, size_of, variables


class Passes(Program):
    """The whole step.

    Attributes:
        count: The number of backward passes.
        gradients: Each pass's gradients, and the place of the weight that each belongs to.
        outputs: What stands here for the `outputs` of the update.
    """

    def __init__(self, model: Model, update: Update, outputs: Sequence[Atom]) -> None:
        super().__init__()
        self._model, self._totals = model, update.totals
        self.equations, backward = model.split()
        self._blocks = _in_blocks(backward)
        self.gradients: dict[Var, int] = {}

        needed, totals = replay.needed_for(outputs, update.equations), update.totals
        self.count, to_measure = totals.pass_count(needed), totals.measured(needed)
        measured = self._add_totals_of_weights(needed)
        # If XLA were free to compute a penalty or a norm of the weights late, it would copy them.
        seed, *_ = self.barrier([model.seed, *variables([*model.results, *measured.values()])])
        for number in range(self.count - 1):
            wanted = [var for var in to_measure if totals.flows[var].first_pass == number]
            part = replay.needed_for(wanted, needed, measured, with_effects=False)
            if repeated := [equation for equation in [*backward, *part] if _is_noticed(equation)]:
                raise refusals.of_repeated_effect(repeated[0])
            found = self._add_pass(seed, part, wanted, measured)
            # Unless the next pass waits for this one, XLA merges them and holds every gradient.
            seed, *values = self.barrier([seed, *found])
            measured.update(zip(wanted, values, strict=True))
        part = replay.needed_for(outputs, needed, measured)
        self.outputs = self._add_pass(seed, part, outputs, measured)

    def _add_totals_of_weights(self, update: list[JaxprEqn]) -> dict[Var, Atom]:
        """Adds the reductions that need no gradient, such as LAMB's norm of each weight."""
        late, wanted = set(self._totals.flows), []
        for equation in update:
            if equation.effects or not late.isdisjoint(variables(equation.invars)):
                late.update(equation.outvars)
            elif equation.primitive.name in REDUCTIONS and size_of(equation.outvars[0]) == 1:
                wanted += equation.outvars
        copies: dict[Var, Atom] = {}
        self.copy(replay.needed_for(wanted, update, with_effects=False), copies)
        return {var: copies[var] for var in wanted}

    def _add_pass(
        self, seed: Atom, update: list[JaxprEqn], wanted: Sequence[Atom], measured: dict[Var, Atom]
    ) -> list[Atom]:
        """Adds a backward pass, with each part of the update after the block that it waits for."""
        copies = {self._model.seed: seed} | measured
        finished: list[Var] = []
        kept = set(variables(wanted))
        for block, part in zip(self._blocks, self._by_block(update), strict=True):
            if finished:
                # Left to choose, XLA puts a block's work off, and holds what that work needs.
                starts = [*filter(copies.__contains__, variables(block[0].invars))]
                waiting = self.barrier(replaced([*starts, *finished], copies))
                copies |= zip(starts, waiting, strict=False)
            self.copy(block, copies)
            self.copy(part, copies)
            flows = ((x, self._totals.flows.get(x)) for e in part for x in e.outvars)
            finished = [x for x, flow in flows if x in kept and flow and _ends_with_block(x, flow)]
        for weight, gradient in self._model.gradients.items():
            self.gradients |= dict.fromkeys(variables(replaced([gradient], copies)), weight)
        return replaced(wanted, copies)

    def _by_block(self, update: list[JaxprEqn]) -> list[list[JaxprEqn]]:
        """For each block, the equations that can run once it has. Effects stay last, in order."""
        parts: list[list[JaxprEqn]] = [[] for _ in self._blocks]
        ready = {x: n for n, block in enumerate(self._blocks) for e in block for x in e.outvars}
        for equation in update:
            number = max((ready.get(var, 0) for var in variables(equation.invars)), default=0)
            number = len(parts) - 1 if equation.effects else number
            parts[number].append(equation)
            ready |= dict.fromkeys(equation.outvars, number)
        return parts


def _is_noticed(equation: JaxprEqn) -> bool:
    """A `Ref` that lives and dies inside the equation is an effect that may be repeated."""
    return bool(equation.effects and equation.effects - jax.make_jaxpr(_use_a_ref)().effects)


def _use_a_ref() -> None:
    jax.new_ref(0.0)


def _ends_with_block(result: Var, flow: Flow) -> bool:
    """Whether the next block must wait for this. Stacks and frozen weights are written later."""
    return not flow.layers and (size_of(result) == 1 or not flow.is_total)


def _in_blocks(backward: list[JaxprEqn]) -> list[list[JaxprEqn]]:
    """A new block starts at each `checkpoint`. One that has been opened begins with a barrier."""
    blocks: list[list[JaxprEqn]] = [[]]
    for equation in backward:
        if equation.primitive.name in ("remat2", "optimization_barrier"):
            blocks.append([])
        blocks[-1].append(equation)
    return blocks
