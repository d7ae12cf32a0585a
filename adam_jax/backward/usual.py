"""The usual update, and what `max_norm` adds to it."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from jax import Array

from adam_jax.engine.transformation import from_pipeline, pipeline_of
from adam_jax.features.skipping import SkipState
from adam_jax.hyperparameters import Number
from adam_jax.storage import placement
from adam_jax.storage.dtypes import widen

type Optimizer = optax.GradientTransformation | optax.MultiSteps
type Stepped = tuple[optax.Params, optax.OptState]


def norm_of(*grads: Array) -> Array:
    """Leaves may differ in dtype, whatever promotion the user has set."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.asarray(optax.tree.norm(widen(grads)))


def updated(
    tx: Optimizer, params: optax.Params, state: optax.OptState, grads: optax.Updates, value: Array
) -> Stepped:
    takes_value = isinstance(tx, optax.GradientTransformationExtraArgs | optax.MultiSteps)
    with jax.numpy_dtype_promotion("standard"):  # `clipped` may have widened the gradients.
        try:
            updates, state = tx.update(
                grads, state, params, **{"value": value} if takes_value else {}
            )
        except TypeError as error:
            # Some parts, such as Optax's SAM, have the type that takes any argument, but do not.
            if "unexpected keyword argument 'value'" not in str(error):
                raise
            updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state


def clipped(tx: Optimizer, max_norm: Number, norm: Array, *grads: Array) -> list[Array]:
    """Whether the norm is finite, and the clipped gradients.

    If it is not, they are all NaN, so that `skip_nonfinite` in `tx` counts the step.
    """
    limit, finite = jnp.asarray(max_norm, norm.dtype), jnp.isfinite(norm)
    scale = jnp.where(finite, jnp.where(norm > limit, limit / norm, 1), jnp.nan)

    def scaled(g: Array) -> Array:
        wide = widen(g) * scale.astype(widen(g).dtype)
        # Optax's wrappers need the weights' dtype, but in float16 a clipped gradient may be zero.
        return wide if pipeline_of(tx) or g.dtype == jnp.float16 else wide.astype(g.dtype)

    return [finite, *map(scaled, grads)]


def updated_if(
    tx: Optimizer,
    params: optax.Params,
    state: optax.OptState,
    grads: optax.Updates,
    value: Array,
    finite: Array,
) -> Stepped:
    """`updated` on `clipped` gradients. If they are not finite, only skips are counted."""
    own = pipeline_of(tx)
    if own and isinstance(own.parts, tuple) and not own.skip_nonfinite:
        # Our kernel skips in place, and before the state goes back to the host.
        skipping = dataclasses.replace(own, skip_nonfinite=True)
        state = skipping.joined(own.split(state)._replace(skips=SkipState(jnp.int32(0))))
        params, state = updated(from_pipeline(skipping), params, state, grads, value)
        return params, own.joined(skipping.split(state)._replace(skips=None))

    new = updated(tx, params, state, grads, value)
    if own and own.skip_nonfinite:
        return new

    def chosen(new: Array | SkipState, old: Array | SkipState) -> Array | SkipState:
        if isinstance(new, SkipState) or isinstance(old, SkipState):
            return new
        # Optax's state would keep the dtype of the gradients that `clipped` has widened.
        new = new.astype(old.dtype) if jnp.result_type(old) == jnp.float16 else new
        return placement.chosen(finite, new, old)

    return jax.tree.map(chosen, new, (params, state), is_leaf=lambda x: isinstance(x, SkipState))
