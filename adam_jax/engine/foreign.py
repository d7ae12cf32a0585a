"""Runs an Optax transformation in float32, and stores its state in 16 bits without bias."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import KeyPath

from adam_jax.engine.enclosure import Claimed, Enclosure, enclosure
from adam_jax.engine.survey import check_masks_ignore_dtypes, described, shapes_of
from adam_jax.storage import placement
from adam_jax.storage.derivatives import with_derivative_of
from adam_jax.storage.dtypes import is_narrow, is_narrow_array, widen
from adam_jax.storage.formats import StateFormat, stores_bfloat16
from adam_jax.storage.noise import Noise
from adam_jax.storage.rounding import round_moment
from adam_jax.trees import at_leaves, is_none


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Foreign:
    init_function: Callable[[optax.Params], optax.OptState]
    update_function: Callable[..., tuple[optax.Updates, optax.OptState]]
    takes_extra_args: bool
    state_format: StateFormat = "auto"

    def in_format(self, name: StateFormat, or_nearest: bool = True) -> Self:
        return dataclasses.replace(self, state_format=name) if self.state_format == "auto" else self

    def init(self, params: optax.Params, offload: bool) -> optax.OptState:
        compact = stores_bfloat16(self.state_format, jnp.float32)
        narrow = any(map(is_narrow_array, jax.tree.leaves(params)))
        dtypes = self._stored_dtypes(params, compact) if compact or narrow else {}

        def first_state(params: optax.Params) -> optax.OptState:
            params = placement.fetched(params)
            with enclosure(Enclosure(self.state_format)):
                state = self.init_function(widen(params))
            state = jax.tree.map_with_path(
                lambda path, x: x.astype(dtypes[path]) if path in dtypes else x, state
            )
            state = _sharded_like(params, state)
            return placement.arrays_to_host(state) if offload else state

        if compact or narrow or offload:
            try:  # Uncompiled, it would hold the weights and the state whole in float32.
                return jax.jit(first_state)(params)
            except TypeError:  # It reads values, which a trace does not have.
                pass
        return first_state(params)

    def _survey(self, params: optax.Params) -> optax.OptState:
        with enclosure(Enclosure(self.state_format, surveying=True)):
            return described(self.init_function, params)

    def _stored_dtypes(self, params: optax.Params, compact: bool) -> dict[KeyPath, np.dtype]:
        """The arrays that are made in float32, and kept in a narrower dtype."""
        check_masks_ignore_dtypes(self._survey, params)
        shapes = {weight.shape for weight in jax.tree.leaves(params)}
        dtypes = {}
        # Of the narrow types only bfloat16 has the range for state, so only it is shown.
        survey = self._survey(shapes_of(params, keep=jnp.bfloat16))
        for start, node in jax.tree.leaves_with_path(survey, _is_centered):
            for path, array in jax.tree.leaves_with_path(node, _is_claimed):
                if _is_claimed(array):
                    if is_narrow_array(array.array):
                        dtypes[start + path] = array.array.dtype
                elif getattr(array, "ndim", 0) and not _is_centered(node):
                    as_in_optax = array.dtype == jnp.bfloat16 and self.state_format != "float32"
                    if as_in_optax or (compact and array.dtype == "f" and array.shape in shapes):
                        dtypes[start + path] = np.dtype(jnp.bfloat16)
        return dtypes

    def update(
        self,
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params,
        extra_args: dict[str, object],
        noise: Callable[[int], Noise],
    ) -> tuple[optax.Updates, optax.OptState]:
        """`params` are already wide, and `noise` gives the noise for each array of the state."""
        updates, fetched = widen(updates), placement.fetched(state)
        loaded = self._loaded(fetched, updates if params is None else params, "rows" in extra_args)
        extra_args = widen(extra_args) if self.takes_extra_args else {}
        with enclosure(Enclosure(self.state_format)):
            updates, new = self.update_function(updates, loaded, params, **extra_args)

        old, structure = jax.tree.flatten(fetched)
        if len(jax.tree.leaves(new)) < len(old):
            # For a None gradient, Optax returns None in place of the moments.
            new = jax.tree.map(
                lambda x, was: was if x is None else x, new, fetched, is_leaf=is_none
            )
        if any(map(_is_compact, old)):
            pairs = enumerate(zip(structure.flatten_up_to(new), old, strict=True))  # type: ignore[attr-defined]
            arrays = [_stored(x, was, functools.partial(noise, i)) for i, (x, was) in pairs]
            new = jax.tree.unflatten(structure, arrays)
        return updates, placement.returned(new, state)

    def _loaded(self, state: optax.OptState, params: optax.Params, by_rows: bool) -> optax.OptState:
        """The state as the part must get it, which is in float32 unless it narrows it itself."""
        if not any(map(is_narrow_array, jax.tree.leaves(state))):
            return state
        surveyed = dict(jax.tree.leaves_with_path(self._survey(params), _is_claimed))

        def loaded(path: KeyPath, array: Array) -> Array:
            made = surveyed.get(path)
            # Rounding inside a wrapper's branch keeps XLA from removing the branch, which costs
            # temporaries. Rounding outside would take a whole table for a few rows.
            as_stored = (
                by_rows and made.has_count if isinstance(made, Claimed) else is_narrow_array(made)
            )
            return array if as_stored else widen(array)

        return jax.tree.map_with_path(loaded, state)


def _is_claimed(node: object) -> bool:
    return isinstance(node, Claimed)


def _is_centered(node: object) -> bool:
    """Whether this is centered RMSProp's state, whose variance bfloat16 would lose."""
    is_optax = type(node).__name__.startswith("ScaleByRStdDev")  # It exports only one of two.
    return _is_claimed(node) or is_optax


def _is_compact(leaf: object) -> bool:
    packed = getattr(leaf, "ndim", 0) and jnp.issubdtype(leaf.dtype, jnp.unsignedinteger)  # type: ignore[attr-defined]
    return bool(packed) or is_narrow_array(leaf)


def _stored(new: Array, old: Array, noise: Callable[[], Noise]) -> Array:
    """`new` in the dtype of `old`, if that is compact."""
    if not _is_compact(old) or new.dtype == old.dtype:
        return new
    return _narrowed(new, old.dtype, noise()) if is_narrow(old.dtype) else new.astype(old.dtype)


@functools.partial(jax.jit, static_argnums=1)
def _narrowed(x: Array, dtype: np.dtype, noise: Noise) -> Array:
    return with_derivative_of(
        lambda x, noise: x.astype(dtype),
        lambda x, noise: round_moment(x, dtype, noise.draws(x.shape).independent()),
    )(x, noise)


def _sharded_like(params: optax.Params, state: optax.OptState) -> optax.OptState:
    """Gives each subtree of the state that is laid out like the params their sharding."""
    weights = jax.tree.leaves(params)
    if not any(isinstance(weight, jax.core.Tracer) for weight in weights):
        return state  # Outside a trace, `zeros_like` keeps it.

    def weights_of(node: optax.OptState) -> list[Array]:
        try:
            pairs = zip(weights, at_leaves(params, node), strict=True)
        except ValueError:
            return []
        found = [weight for weight, x in pairs if getattr(x, "shape", None) == weight.shape]
        return found if len(found) == len(jax.tree.leaves(node)) else []

    def sharded(node: optax.OptState) -> optax.OptState:
        arrays, structure = jax.tree.flatten(node)
        found = weights_of(node)
        return (
            jax.tree.unflatten(structure, map(placement.sharded_like, found, arrays))
            if found
            else node
        )

    return jax.tree.map(sharded, state, is_leaf=lambda node: bool(weights_of(node)))
