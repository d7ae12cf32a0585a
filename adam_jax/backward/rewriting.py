"""Rewrites the usual step so that it holds no whole gradient, or says why it cannot."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import optax
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Var

from adam_jax import replay
from adam_jax.backward import refusals, usual
from adam_jax.backward.axes import holds_matrices
from adam_jax.backward.loops import Loop, sorted_into_loops
from adam_jax.backward.model import Model
from adam_jax.backward.passes import Passes
from adam_jax.backward.program import in_plain_operations
from adam_jax.backward.reading import inputs_read
from adam_jax.backward.stacks import uses_of_stacks
from adam_jax.backward.totals import Layers
from adam_jax.backward.update import Update
from adam_jax.hyperparameters import Number
from adam_jax.replay import Atom, size_of, variables


class Plan(NamedTuple):
    """What a step will do. Each weight is named by its path in the params.

    Attributes:
        passes: The number of backward passes. All but the last measure totals, such as a norm.
        in_loop: The stacks that are updated one layer at a time.
        whole: The other weights that train. Each is updated when its whole gradient is known.
        frozen: The weights whose gradients the optimizer never reads, and which are not computed.
    """

    passes: int
    in_loop: list[str]
    whole: list[str]
    frozen: list[str]


class Rewritten(NamedTuple):
    plan: Plan
    inputs: list[Var]  # The leaves of the params, and then those of the state.
    stacks: dict[int, Layers]
    seed: Var  # The cotangent of the loss.
    constants: list[Array]  # What the loss and the optimizer close over.
    loops: list[Loop]
    rest: list[JaxprEqn]  # What follows the last loop.
    frozen_updates: list[
        JaxprEqn
    ]  # The updates of weights that wait for no gradient, as frozen ones.
    before_frozen: list[Var]  # Those weights, and what is made by reading them.
    stepped: list[Atom]  # The new leaves of the params and the state.
    rebuilt: Callable  # It makes the params and the state from those.
    of_loss: list[Atom]
    norm: Atom


def rewritten(
    loss: Jaxpr,
    tx: usual.Optimizer,
    max_norm: Number | None,
    params: optax.Params,
    state: optax.OptState,
) -> Rewritten:
    names = [f"params{jax.tree_util.keystr(path)}" for path, _ in jax.tree.leaves_with_path(params)]
    places, value = range(len(names)), loss.out_avals[0]
    traced, rebuilt = replay.trace(
        functools.partial(usual.updated, tx), params, state, params, value
    )
    inputs = [Var(aval) for aval in traced.in_avals[: -len(names) - 1]]
    weights, is_read = inputs[: len(names)], inputs_read(in_plain_operations(traced))[len(inputs) :]

    model = Model(loss, weights, trained=[place for place in places if is_read[place]])
    stacks, bodies = _stacks_of(model, names)
    update = Update(model.gradients, stacks)
    (norm,) = update.apply(usual.norm_of, *model.gradients.values())
    grads = [model.gradients.get(place) or update.zeros_like(weights[place]) for place in places]
    others = model.results[:1]
    if max_norm is not None:
        clip = functools.partial(usual.clipped, tx, max_norm)
        finite, *grads = update.apply(clip, norm, *grads)
        update.finite_if |= dict.fromkeys(variables(grads), finite)
        like = jax.tree.unflatten(jax.tree.structure(params), [g.aval for g in grads])
        skipping = functools.partial(usual.updated_if, tx)
        traced, rebuilt = replay.trace(skipping, params, state, like, value, finite.aval)
        others.append(finite)
    stepped = update.call(traced, [*inputs, *grads, *others])
    _check_gradients_stay_apart(update, stepped)
    idle = {place for place in places if not update.totals.gradient_operands([stepped[place]])}

    passes = Passes(model, update, [*stepped, norm])
    busy = [x for place, x in enumerate(passes.outputs) if place not in idle]
    equations = replay.needed_for([*busy, *model.results], passes.equations)
    made = {var for equation in equations for var in equation.outvars}
    scans = [e for e in equations if e.primitive.name == "scan" and e.params["jaxpr"] in bodies]
    loops, rest = sorted_into_loops(equations, scans, passes.gradients)
    for loop in loops:
        if found := loop.whole_gradient(passes.gradients, stacks):
            raise refusals.of_optimizer(names[found.weight], found.reader)

    *stepped, norm = passes.outputs
    plan = Plan(
        passes.count,
        in_loop=[names[place] for place in model.gradients if place in stacks],
        whole=[names[place] for place in model.gradients if place not in stacks],
        frozen=[names[place] for place in places if not is_read[place]],
    )
    latest = [(weights if place in idle else stepped)[place] for place in places]
    return Rewritten(
        plan=plan,
        inputs=inputs,
        stacks=stacks,
        seed=model.seed,
        constants=[*loss.consts, *traced.consts, *jax.tree.leaves(max_norm)],
        loops=loops,
        rest=rest,
        frozen_updates=replay.needed_for(stepped, passes.equations, made, with_effects=False),
        before_frozen=variables([*latest, *model.results, norm]),
        stepped=stepped,
        rebuilt=rebuilt,
        of_loss=model.results,
        norm=norm,
    )


def _stacks_of(model: Model, names: list[str]) -> tuple[dict[int, Layers], set[Jaxpr]]:
    """How loops make the gradients of stacks, and the bodies of those loops."""
    gradients = {gradient: weight for weight, gradient in model.gradients.items()}
    equations, backward = replay.needed_for(gradients, model.equations), set(model.split()[1])
    scans = [e for e in equations if e in backward and e.primitive.name == "scan"]
    loops, _ = sorted_into_loops(equations, [e for e in scans if e.params["length"]], gradients)
    stacks = {
        weight: Layers(loop.axes[gradient], loop.length, size_of(gradient) // loop.length)
        for loop in loops
        for gradient, weight in gradients.items()
        if gradient in loop.axes and holds_matrices(gradient)
    }
    uses = uses_of_stacks(equations, model.seed, model.gradients)
    for weight, all_uses in uses.items():
        in_loops = [use for use in all_uses if use != "sliced"]
        if in_loops and (weight not in stacks or in_loops != ["scan"]):
            raise refusals.of_model(names[weight], in_loops)
        # The experts or the gates of one layer may be sliced too, but are a small part of a model.
        is_large = 8 * size_of(model.gradients[weight]) > sum(map(size_of, gradients))
        if weight not in stacks and len(all_uses) > 3 and is_large:
            raise refusals.of_sliced_stack(names[weight])
    for loop in loops:
        if found := loop.whole_gradient(gradients, stacks):
            raise refusals.of_model(names[found.weight], [])
    return stacks, {loop.scan.params["jaxpr"] for loop in loops}


def _check_gradients_stay_apart(update: Update, outputs: list[Atom]) -> None:
    sizes = [size_of(gradient) for gradient in update.gradients.values()]
    most = max([sum(sizes) // 2, *sizes])
    for equation in replay.needed_for(outputs, update.equations):
        if any(size_of(x) > most for x in equation.outvars) and update.joins(equation.invars):
            raise refusals.of_joined_gradients(equation)
