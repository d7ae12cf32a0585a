"""Takes each framework's params and state apart into plain arrays, and puts the results back."""

import sys
from collections.abc import Callable
from types import ModuleType, UnionType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from adam_jax import replay
from adam_jax.backward.reading import inputs_returned
from adam_jax.storage.dtypes import is_inexact
from adam_jax.trees import with_items

type Loss = Callable[..., tuple[Array, object]]  # It gives a value and its aux.


class Problem(NamedTuple):
    """A step on pytrees of arrays. `finish` takes its params, state and aux to the user's."""

    loss: Loss
    params: optax.Params
    state: optax.OptState
    finish: Callable[..., tuple] = lambda *results: results


def unpacked(
    loss: Loss, tx: object, params: optax.Params, state: optax.OptState, arguments: tuple
) -> Problem:
    """`loss` takes the params and the `arguments`."""
    # Whoever has such objects has imported their library, and others need not install it.
    nnx, equinox = sys.modules.get("flax.nnx"), sys.modules.get("equinox")
    if nnx and isinstance(state, nnx.Optimizer) and _holds(params, nnx.Module):
        if state.tx != tx:
            raise ValueError(
                "The nnx.Optimizer has another tx. Give step_in_backward optimizer.tx."
            )
        return _in_nnx(nnx, loss, params, state, arguments)
    if nnx and _holds((params, state), nnx.Module | nnx.OptState | nnx.RngState):
        raise TypeError(
            "With NNX, pass the model and its nnx.Optimizer themselves: step(model, optimizer, "
            "batch). The step then keeps the model's random numbers and statistics moving."
        )
    if equinox and _holds(params, equinox.Module):
        weights, rest = equinox.partition(params, equinox.is_inexact_array)
        return Problem(
            lambda weights: loss(equinox.combine(weights, rest), arguments),
            weights,
            state,
            lambda weights, *others: (equinox.combine(weights, rest), *others),
        )
    _check_all_have_gradients(params)
    return Problem(lambda params: loss(params, arguments), params, state)


def _in_nnx(
    nnx: ModuleType, loss: Loss, model: optax.Params, optimizer: optax.OptState, arguments: tuple
) -> Problem:
    """As `nnx.grad` and `optimizer.update` do, this changes the objects in place."""
    kinds = nnx.Pytree, nnx.Variable
    leaves, structure = jax.tree.flatten(arguments, is_leaf=lambda x: isinstance(x, kinds))
    others = {place: x for place, x in enumerate(leaves) if isinstance(x, kinds)}  # Such as Rngs.
    graph, variables = nnx.split((model, others))

    def called(params: optax.Params) -> tuple:
        own_model, own_others = nnx.merge(graph, variables, copy=True)
        nnx.update(own_model, params)
        given = jax.tree.unflatten(structure, with_items(leaves, own_others))
        value, aux = loss(own_model, given)
        trained, untrained = nnx.state(own_model, optimizer.wrt, ...)
        return trained, value, (aux, untrained, nnx.state(own_others))

    def pure_loss(params: optax.Params) -> tuple[Array, object]:
        traced, rebuilt = replay.trace(called, params)
        paths = [path for path, _ in jax.tree.leaves_with_path(params)]
        for place, (path, source) in enumerate(zip(paths, inputs_returned(traced), strict=False)):
            if source != place:
                raise ValueError(
                    f"The forward pass changes params{jax.tree_util.keystr(path)}, as "
                    "nnx.WeightNorm does. Compute with a copy of it, or take the usual step."
                )
        return rebuilt(replay.run(traced, jax.tree.leaves(params), replay.bind))[1:]

    def finish(params: optax.Params, state: optax.OptState, results: tuple) -> tuple:
        aux, untrained, of_others = results
        nnx.update(model, params)
        nnx.update(model, untrained)
        nnx.update(others, of_others)
        nnx.update(optimizer.opt_state, nnx.state(state))
        optimizer.step[...] += 1
        return model, optimizer, aux

    params = nnx.as_pure(nnx.state(model, optimizer.wrt))
    _check_all_have_gradients(params)
    return Problem(pure_loss, params, nnx.as_pure(optimizer.opt_state), finish)


def _holds(tree: object, kind: type | UnionType) -> bool:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return any(isinstance(node, kind) for node in nodes)


def _check_all_have_gradients(params: optax.Params) -> None:
    for path, leaf in jax.tree.leaves_with_path(params):
        is_number = hasattr(leaf, "dtype") or isinstance(leaf, int | float | complex)
        if not (is_number and is_inexact(jnp.result_type(leaf))):
            kind = jnp.result_type(leaf) if is_number else f"a {type(leaf).__name__}"
            raise TypeError(
                f"params{jax.tree_util.keystr(path)} is {kind}, which has no gradient. Pass it to "
                "the loss in another argument."
            )
