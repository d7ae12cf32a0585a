"""Starts a run with master bits from float32 weights."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from adam_jax.checkpoints.conversion import convert_state
from adam_jax.features.master import at_weights, is_master, low_bits_of
from adam_jax.stages.averaging import AverageState
from adam_jax.storage import placement
from adam_jax.storage.dtypes import is_inexact
from adam_jax.storage.formats import declared_kind
from adam_jax.storage.master import split

# The states of our optimizers, none of which starts from the weights.
_WITHOUT_COPIES = {
    *("ScaleByAdamState", "ScaleByAmsgradState", "ScaleByBeliefState", "ScaleByLionState"),
    *(
        "ScaleByRmsState",
        "ScaleByRStdDevState",
        "LpNormState",
        "TraceState",
        "FactoredMomentsState",
    ),
}


def load_master_weights(
    state: optax.OptState,
    params: optax.Params,
    weights: optax.Params,
    *,
    tx: optax.GradientTransformation | None = None,
) -> tuple[optax.Params, optax.OptState]:
    """Starts a run from float32 `weights`. With 32 master bits and bfloat16, no bit is lost.

    Every copy of the weights in the state, such as their average, starts from them too. Moments
    and counts are kept.

    Args:
        state: A state of `chain(..., master_bits=...)`.
        params: The run's 16-bit weights, which give the dtypes.
        weights: The float32 weights, with the same structure.
        tx: The optimizer. It is needed, and asked for, if the state has a part that is not known
            to be free of such copies, as with Optax's schedule-free optimizers.

    Returns:
        The params and the state to train with.
    """
    old, structure = jax.tree.flatten(params)
    masters = at_weights(params, weights, "weights")
    new, lows = [], []
    for like, master, low in zip(old, masters, low_bits_of(state, params), strict=True):
        if master is None or np.shape(master) != like.shape:
            found = getattr(master, "shape", None)
            raise ValueError(f"weights has shape {found} where params has {like.shape}.")
        if low is not None:
            master, low = split(jnp.asarray(master, jnp.float32), like.dtype, low.dtype)
        new.append(_in_place_of(like, master))
        lows.append(low)

    def loaded(node: optax.OptState) -> optax.OptState:
        if not is_master(node) and (tx is not None or not isinstance(node, AverageState)):
            return node
        *count, tree = node
        pairs = zip(
            at_weights(params, tree, "the state"), lows if is_master(node) else masters, strict=True
        )
        arrays = [_in_place_of(was, value) for was, value in pairs if was is not None]
        return type(node)(*count, jax.tree.unflatten(jax.tree.structure(tree), arrays))

    if tx is None:
        _check_no_other_copy(state, has_scalars=any(not like.ndim for like in old))
    else:
        state = _with_copies_of(jax.tree.unflatten(structure, masters), state, tx)
    return jax.tree.unflatten(structure, new), jax.tree.map(loaded, state, is_leaf=_is_loaded)


def _is_loaded(node: object) -> bool:
    return is_master(node) or isinstance(node, AverageState)


def _in_place_of(old: Array, value: Array | None) -> Array:
    # A copy, or a donated step would find one buffer in both the params and the state.
    return placement.placed_like(jnp.array(value, old.dtype), old)


def _is_float(leaf: object) -> bool:
    return hasattr(leaf, "dtype") and is_inexact(leaf.dtype)


def _check_no_other_copy(state: optax.OptState, has_scalars: bool) -> None:
    def is_known(node: object) -> bool:
        accumulates = isinstance(node, optax.MultiStepsState)
        return accumulates or _is_loaded(node) or declared_kind(node) in _WITHOUT_COPIES

    for path, node in jax.tree.leaves_with_path(state, is_known):
        if isinstance(node, optax.MultiStepsState):
            _check_no_other_copy(node.inner_opt_state, has_scalars)
        elif _is_float(node) and (node.ndim or has_scalars):
            raise ValueError(
                f"The state's {jax.tree_util.keystr(path)} may be a copy of the old weights. Pass "
                "the optimizer too: load_master_weights(state, params, weights, tx=optimizer)."
            )


def _with_copies_of(
    weights: optax.Params, state: optax.OptState, tx: optax.GradientTransformation
) -> optax.OptState:
    """Replaces all that `init` takes from the weights, which is what NaN weights would reach."""

    def replaced(old: Array, new: Array, reached: Array) -> Array:
        if not _is_float(old):
            return old
        reached, new, kept = placement.fetched((reached, new, old))
        return placement.placed_like(jnp.where(jnp.isnan(reached), new, kept), old)

    nans = jax.tree.map(lambda x: x * jnp.nan if _is_float(x) else x, weights)
    return jax.tree.map(
        replaced, state, *(convert_state(tx.init(w), state) for w in (weights, nans))
    )
