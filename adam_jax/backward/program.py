"""Runs a traced training step with each stack's update inside its loop, or says why it cannot."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Var
from jax.tree_util import KeyPath, keystr

from adam_jax import replay
from adam_jax.backward.fused import run_fused, run_on_slices
from adam_jax.backward.loops import Loop
from adam_jax.backward.scanned import scanned
from adam_jax.replay import Atom, shape_of, type_of, variables


class Weight(NamedTuple):
    path: KeyPath
    measured: Atom  # The gradient that gives the norm. Unclipped, it is also the applied one.
    applied: Atom

    @property
    def gradients(self) -> list[Var]:
        return variables([self.measured, self.applied])


def run_in_loops(
    jaxpr: Jaxpr, inputs: list[Array], outputs: list[object], weights: list[Weight]
) -> dict[Var, Array]:
    """The program's values. Its inputs and its outputs both start with the params and the state."""
    known = replay.known_at_start(jaxpr, inputs)
    pairs = zip(outputs, jaxpr.invars, strict=False)
    overwritten = {new: old for new, old in pairs if isinstance(new, Var) and _is_alike(new, old)}
    stacks, results = _scanned_weights(jaxpr, weights), variables(outputs)
    shapes = {shape_of(weight.applied) for weight in stacks}
    pending = replay.needed_for(results, [*_with_barriers_split(jaxpr.eqns, shapes)])

    producers = {var: equation for equation in pending for var in equation.outvars}
    weight_of = {gradient: weight for weight in weights for gradient in weight.gradients}
    of_model = replay.needed_for(weight_of, pending)
    scans = [e for e in of_model if e.primitive.name == "scan" and e.params["length"]]
    stack_of = {gradient: weight for weight in stacks for gradient in weight.gradients}
    sizes = {type_of(gradient).size for gradient in stack_of}
    layered: set[Var] = set()
    for scan in scans:
        loop = Loop(scan, producers)
        loop.sort(pending, scans)
        stacked = variables(replay.scan_operands(scan).stacked)
        if not weight_of.keys().isdisjoint(loop.axes):
            _check_nothing_is_whole(loop, stack_of, of_model)
            run_fused(loop, known, loop.needed_whole(results), overwritten)
            pending, layered = loop.after, layered | loop.axes.keys()
        elif any(var in producers and type_of(var).size in sizes for var in stacked):
            place = pending.index(scan)
            replay.evaluate(pending[:place], known, replay.bind)
            run_on_slices(loop, known)
            pending = pending[place + 1 :]

    # A gradient that is made after the last loop, or in a loop that is hidden, would be whole.
    for gradient, weight in stack_of.items():
        if gradient not in layered:
            raise _model_error(weight)
    replay.evaluate(pending, known, replay.bind)
    return known


def _is_alike(new: Var, old: Var) -> bool:
    return (shape_of(new), type_of(new).dtype) == (shape_of(old), type_of(old).dtype)


def _scanned_weights(jaxpr: Jaxpr, weights: list[Weight]) -> list[Weight]:
    """Those whose gradient is a constant, as after `stop_gradient`, are left out."""
    constants = {var for e in jaxpr.eqns if not variables(e.invars) for var in e.outvars}
    places = [{place} if place < len(weights) else set() for place in range(len(jaxpr.invars))]
    found = (weights[place] for place in sorted(set(scanned(jaxpr, places))))
    return [weight for weight in found if constants.isdisjoint(weight.gradients)]


def _with_barriers_split(
    equations: Sequence[JaxprEqn], shapes: set[tuple[int, ...]]
) -> Iterator[JaxprEqn]:
    """Offload makes each leaf wait for the one before. In a loop, a stack must not wait so."""
    for equation in equations:
        is_barrier = equation.primitive.name == "optimization_barrier"
        if is_barrier and not shapes.isdisjoint(map(shape_of, equation.invars)):
            pairs = zip(equation.invars, equation.outvars, strict=True)
            yield from (equation.replace(invars=[x], outvars=[y]) for x, y in pairs)
        else:
            yield equation


def _check_nothing_is_whole(
    loop: Loop, stack_of: dict[Var, Weight], of_model: list[JaxprEqn]
) -> None:
    """Refuses a step that needs more than half of a stack's gradient after the loop."""
    origins = {gradient: gradient for gradient in stack_of if gradient in loop.axes}
    # What a gradient is made from stands for it, and so does what is made from either.
    for equation in reversed(loop.inside):
        for gradient in [origins[var] for var in equation.outvars if var in origins]:
            layered = loop.axes.keys() & variables(equation.invars)
            origins = dict.fromkeys(layered, gradient) | origins
    for equation in loop.inside:
        for gradient in [origins[var] for var in variables(equation.invars) if var in origins]:
            origins = dict.fromkeys(equation.outvars, gradient) | origins

    kept: dict[Var, set[Var]] = collections.defaultdict(set)
    for equation in loop.after:
        for var in filter(origins.__contains__, variables(equation.invars)):
            gradient = origins[var]
            kept[gradient].add(var)
            if 2 * sum(type_of(x).size for x in kept[gradient]) > type_of(gradient).size:
                weight = stack_of[gradient]
                raise _model_error(weight) if equation in of_model else _tx_error(weight, equation)


def _model_error(weight: Weight) -> ValueError:
    return ValueError(
        f"params{keystr(weight.path)} is scanned, but cannot be updated in its loop. Keep its "
        "layers stacked in the params, and pass them all to one scan that is outside any other "
        "loop, cond or shard_map. Move other work on them into the scan, or take the usual step."
    )


def _tx_error(weight: Weight, equation: JaxprEqn) -> ValueError:
    return ValueError(
        f"The optimizer cannot update params{keystr(weight.path)} one layer at a time, as its "
        f"`{equation.primitive.name}` is not known to need that layer alone. In place of "
        "clip_by_global_norm or apply_if_finite, or beside skip_nonfinite, give step_in_backward "
        "a max_norm. With LAMB and the like, take the usual step."
    )
