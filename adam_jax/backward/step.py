"""`step_in_backward` traces the usual step, and moves each layer's update into its loop."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.extend.core import Literal, Var

from adam_jax import replay
from adam_jax.backward.inlining import inlined, open_calls, open_control_flow
from adam_jax.backward.program import Weight, run_in_loops
from adam_jax.engine.transformation import pipeline_of, update_if
from adam_jax.hyperparameters import Number
from adam_jax.storage import derivatives, placement
from adam_jax.storage.dtypes import is_inexact, widen


def step_in_backward(
    loss: Callable[..., Array],
    tx: optax.GradientTransformation | optax.MultiSteps,
    *,
    max_norm: Number | None = None,
    has_aux: bool = False,
) -> Callable[..., tuple[optax.Params, optax.OptState, Array, Array]]:
    """Makes a training step in which the gradients of layers under `scan` are never all in memory.

    Each layer is updated as soon as the backward pass has its gradient. The result is the usual
    step's, and the model and the state are unchanged. Jit it, and donate its first two arguments:

        step = jax.jit(adam_jax.step_in_backward(loss, tx), donate_argnums=(0, 1))
        params, state, value, grad_norm = step(params, state, batch)

    `grad_norm` is the global norm before any clipping. Weights outside a scan take the usual step.
    It is an error if `tx` needs more than one layer at a time, or if a scanned weight cannot be
    updated in its loop.

    Args:
        loss: A function of the params, and of the step's arguments after the state.
        tx: Any optimizer, ours or Optax's, that can work on one layer at a time.
        max_norm: Clip the gradients to this global norm, which takes a second backward pass. A
            step whose norm is not finite then changes nothing. `math.inf` gives that alone.
        has_aux: `loss` returns a pair, and so `value` is one.
    """
    if not isinstance(max_norm, jax.core.Tracer | None) and not max_norm > 0:
        raise ValueError(f"max_norm must be above 0, or None for no clipping, but got {max_norm}.")

    def differentiate(of_params: Callable, params: optax.Params) -> tuple:
        """The value, the gradients to measure, and the gradients to apply."""
        if max_norm is None:
            value, grads = jax.value_and_grad(of_params, has_aux=has_aux)(params)
            return value, grads, grads
        value, backward, aux = jax.vjp(
            of_params if has_aux else lambda p: (of_params(p), None), params, has_aux=True
        )
        if jnp.shape(value):
            raise TypeError(f"loss must return a scalar, but got the shape {jnp.shape(value)}.")
        # No layer can step before the norm is known, and keeping the first pass would hold it all.
        (measured,), (grads,) = (backward(jnp.ones_like(value)) for _ in range(2))
        return (value, aux) if has_aux else value, measured, grads

    def update(
        params: optax.Params, state: optax.OptState, grads: optax.Updates, norm: Array
    ) -> tuple:
        if max_norm is None:
            updates, new_state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), new_state
        scale, finite = jnp.where(norm > max_norm, max_norm / norm, 1), jnp.isfinite(norm)
        clipped = jax.tree.map(lambda g: g * scale.astype(g.real.dtype), widen(grads))
        if pipeline_of(tx):  # It can skip a leaf's step before the state goes back to the host.
            updates, new_state = update_if(finite, tx, clipped, state, params)
            return optax.apply_updates(params, updates), new_state
        # Optax's state would change its dtype with the gradients'.
        updates, new_state = tx.update(optax.tree.cast_like(clipped, grads), state, params)
        return placement.chosen(
            finite, (optax.apply_updates(params, updates), new_state), (params, state)
        )

    def step(
        params: optax.Params, state: optax.OptState, /, *args: object, **kwargs: object
    ) -> tuple:
        _check_can_step(params)

        def usual_step(params: optax.Params, state: optax.OptState) -> tuple:
            of_params = functools.partial(differentiate, lambda p: loss(p, *args, **kwargs))
            value, measured, grads = inlined(of_params, open_calls, params)
            norm = inlined(lambda g: optax.tree.norm(widen(g)), open_calls, measured)
            new = inlined(update, open_control_flow, params, state, grads, norm)
            return (*new, value, norm), (measured, grads)

        traced, rebuilt = replay.trace(usual_step, params, state)
        # Inlining has dropped the custom derivatives, those of our rounding among them.
        derivatives.refuse(
            "Cannot differentiate through step_in_backward. Take the usual step.",
            (params, state, traced.consts),
        )
        outputs, gradients = rebuilt(traced.outvars)
        paths = [path for path, _ in jax.tree.leaves_with_path(params)]
        weights = list(map(Weight, paths, *map(jax.tree.leaves, gradients)))
        known = run_in_loops(
            traced, jax.tree.leaves((params, state)), jax.tree.leaves(outputs), weights
        )
        return jax.tree.map(
            lambda x: jnp.asarray(replay.read(x, known)) if isinstance(x, Var | Literal) else x,
            outputs,
        )

    return step


def _check_can_step(params: optax.Params) -> None:
    if jax.sharding.get_abstract_mesh().manual_axes:
        raise ValueError(
            "Inside shard_map or pmap, step_in_backward would see only one device's gradients. "
            "Call it under jit, with sharded arrays."
        )
    for path, weight in jax.tree.leaves_with_path(params):
        if not is_inexact(dtype := jnp.result_type(weight)):
            raise TypeError(
                f"params{jax.tree_util.keystr(path)} is {dtype}, which has no gradient. Pass it to "
                "the loss in another argument."
            )
