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

from adam_jax.engine.enclosure import Claimed, Enclosure, enclosure, is_claimed
from adam_jax.engine.survey import abstract_state
from adam_jax.storage import placement
from adam_jax.storage.derivatives import with_derivative_of
from adam_jax.storage.dtypes import is_narrow, is_narrow_array, widen
from adam_jax.storage.formats import PACKED_WORDS, StateFormat
from adam_jax.storage.noise import Noise
from adam_jax.storage.rounding import round_moment
from adam_jax.trees import is_none


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Foreign:
    init_function: Callable[[optax.Params], optax.OptState]
    update_function: Callable[..., tuple[optax.Updates, optax.OptState]]
    takes_extra_args: bool
    state_format: StateFormat = "auto"

    def in_format(self, name: StateFormat) -> Self:
        return dataclasses.replace(self, state_format=name) if self.state_format == "auto" else self

    def survey(self, params: optax.Params) -> optax.OptState:
        """The types of the first state, with the arrays of our own optimizers marked."""
        with enclosure(Enclosure(self.state_format, surveying=True)):
            return abstract_state(self.init_function, params)

    def update(
        self,
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params,
        extra_args: dict[str, object],
        noise: Callable[[int], Noise],
        rows: optax.Params | None,
    ) -> tuple[optax.Updates, optax.OptState]:
        """`params` are already wide, and `noise` gives the noise for each array of the state."""
        # With a state that was restored as NumPy arrays, an eager step would have other bits.
        state = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, state)
        updates, fetched = widen(updates), placement.fetched(state)
        loaded = self._loaded(fetched, updates if params is None else params, rows is not None)
        extra_args = extra_args if rows is None else {**extra_args, "rows": rows}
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
            arrays = structure.flatten_up_to(new)  # type: ignore[attr-defined]
            noises = (functools.partial(noise, place) for place in range(len(old)))
            new = jax.tree.unflatten(structure, map(_stored, arrays, old, noises))
        return updates, placement.returned(new, state)

    def _loaded(self, state: optax.OptState, params: optax.Params, by_rows: bool) -> optax.OptState:
        """The state as the part must get it, which is in float32 unless it narrows it itself."""
        if not any(map(is_narrow_array, jax.tree.leaves(state))):
            return state
        surveyed = dict(jax.tree.leaves_with_path(self.survey(params), is_claimed))

        def loaded(path: KeyPath, array: Array) -> Array:
            made = surveyed.get(path)
            if not isinstance(made, Claimed):
                return array if is_narrow_array(made) else widen(array)
            # If our optimizer rounded its own state, a GPU would keep `apply_if_finite`'s
            # branch, with float32 copies around it. But only it can round a few rows of a table.
            return array if by_rows and made.has_count else widen(array)

        return jax.tree.map_with_path(loaded, state)


def _is_compact(leaf: object) -> bool:
    """Whether the dtype must be restored. `lookahead` promotes even packed words as it resets."""
    return is_narrow_array(leaf) or getattr(leaf, "dtype", None) in PACKED_WORDS


def _stored(new: Array, old: Array, noise: Callable[[], Noise]) -> Array:
    """`new` in the dtype of `old`, if that is compact."""
    if not _is_compact(old) or new.dtype == old.dtype:
        return new
    return _narrowed(new, old.dtype, noise()) if is_narrow(old.dtype) else new.astype(old.dtype)


@functools.partial(jax.jit, static_argnums=1)  # Arrays that are alike then share one trace.
def _narrowed(x: Array, dtype: np.dtype, noise: Noise) -> Array:
    return with_derivative_of(
        lambda x, noise: x.astype(dtype),
        lambda x, noise: round_moment(x, dtype, noise.draws(x.shape).independent()),
    )(x, noise)
