"""Runs a traced training step with each stack's update inside its loop, or says why it cannot."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var
from jax.tree_util import KeyPath, keystr

from adam_jax import replay
from adam_jax.backward.loops import Loop
from adam_jax.backward.scanned import scanned
from adam_jax.replay import Atom, shape_of, type_of, variables


class Weight(NamedTuple):
    path: KeyPath
    gradients: tuple[Atom, ...]  # The one that is measured, and the one that is applied.


def run_in_loops(
    traced: ClosedJaxpr, inputs: list[Array], outputs: list[object], weights: list[Weight]
) -> dict[Var, Array]:
    """The program's values. Its inputs and its outputs both start with the params and the state."""
    jaxpr, known = traced.jaxpr, replay.known_at_start(traced, inputs)
    pairs = zip(outputs, jaxpr.invars, strict=False)
    old = {new: was for new, was in pairs if isinstance(new, Var) and _is_alike(new, was)}
    stacks, results = _stacks(jaxpr, weights), variables(outputs)
    shapes = {shape_of(weight.gradients[0]) for weight in stacks}
    pending = replay.needed_for(results, [*_unordered(jaxpr.eqns, shapes)])

    layered: set[Var] = set()
    producers = {var: equation for equation in pending for var in equation.outvars}
    gradients = variables(gradient for weight in weights for gradient in weight.gradients)
    scans = [e for e in replay.needed_for(gradients, pending) if e.primitive.name == "scan"]
    for scan in scans:
        loop = Loop.around(scan, pending, scans, producers)
        if found := {var: w for w in weights for var in variables(w.gradients) if var in loop.axes}:
            _check_nothing_is_whole(loop, found)
            loop.run(known, loop.needed_whole(results), old)
            pending, layered = loop.after, layered | found.keys()

    # A gradient that is made after the last loop, or in a loop that is hidden, would be whole.
    for weight in stacks:
        if not layered.issuperset(variables(weight.gradients)):
            raise ValueError(
                f"params{keystr(weight.path)} is scanned, but cannot be updated in its loop. Pass "
                "all its layers to one scan as its scanned input, outside any other loop, cond or "
                "shard_map, and use it nowhere else but in a penalty. Or take the usual step."
            )
    replay.evaluate(pending, known, replay.bind)
    return known


def _is_alike(new: Var, old: Var) -> bool:
    return (shape_of(new), type_of(new).dtype) == (shape_of(old), type_of(old).dtype)


def _is_large(gradient: Atom) -> bool:
    """A stack of one number for each layer may take the usual step, as there is nothing to save."""
    return len(shape_of(gradient)) > 1


def _stacks(jaxpr: Jaxpr, weights: list[Weight]) -> list[Weight]:
    """The scanned weights, but for those whose gradient is a constant, as after `stop_gradient`."""
    constants = {var for e in jaxpr.eqns if not variables(e.invars) for var in e.outvars}
    places = [{place} if place < len(weights) else set() for place in range(len(jaxpr.invars))]
    found = (weights[place] for place in sorted(set(scanned(jaxpr, places))))
    return [
        w
        for w in found
        if _is_large(w.gradients[0]) and constants.isdisjoint(variables(w.gradients))
    ]


def _unordered(equations: Sequence[JaxprEqn], shapes: set[tuple[int, ...]]) -> Iterator[JaxprEqn]:
    """Offload makes each leaf wait for the one before. In a loop, a stack must not wait so."""
    for equation in equations:
        is_barrier = equation.primitive.name == "optimization_barrier"
        if is_barrier and not shapes.isdisjoint(map(shape_of, equation.invars)):
            pairs = zip(equation.invars, equation.outvars, strict=True)
            yield from (equation.replace(invars=[x], outvars=[y]) for x, y in pairs)
        else:
            yield equation


def _check_nothing_is_whole(loop: Loop, gradients: dict[Var, Weight]) -> None:
    """Refuses an optimizer that needs something as large as a stack's gradient after the loop."""
    origins = {var: var for var in gradients if _is_large(var)}
    for equation in loop.inside:
        for source in [origins[var] for var in variables(equation.invars) if var in origins]:
            origins.update({var: source for var in equation.outvars if var not in gradients})
    for equation in loop.after:
        for var in filter(origins.__contains__, variables(equation.invars)):
            if math.prod(shape_of(var)) >= math.prod(shape_of(origins[var])):
                raise ValueError(
                    f"The optimizer cannot update params{keystr(gradients[origins[var]].path)} one "
                    f"layer at a time, as its `{equation.primitive.name}` needs other layers or "
                    "leaves too. In place of clip_by_global_norm, apply_if_finite or "
                    "skip_nonfinite, give step_in_backward a max_norm. With LAMB and the like, "
                    "take the usual step."
                )
