"""Runs an Optax transformation in float32, and stores its state in 16 bits without bias."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import KeyPath

from adam_jax.engine import layouts
from adam_jax.engine.trees import Names, by_name, names
from adam_jax.storage import placement
from adam_jax.storage.derivatives import with_derivative_of
from adam_jax.storage.dtypes import is_narrow_array
from adam_jax.storage.formats import StateFormat, stores_bfloat16
from adam_jax.storage.noise import Noise, NoiseSource
from adam_jax.storage.rounding import round_to


def widen(tree: optax.Params, keep: type | None = None) -> optax.Params:
    def widened(x: Array) -> Array:
        return x.astype(jnp.float32) if is_narrow_array(x) and x.dtype != keep else x

    return jax.tree.map(widened, tree)


@functools.partial(jax.jit, static_argnums=1)
def _narrowed(x: Array, dtype: jnp.dtype, noise: Noise) -> Array:
    return with_derivative_of(
        lambda x, noise: x.astype(dtype),
        lambda x, noise: round_to(x, dtype, noise.independent(noise.position(x.shape))),
    )(x, noise)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Foreign:
    init_function: Callable[[optax.Params], optax.OptState]
    update_function: Callable[..., tuple[optax.Updates, optax.OptState]]
    takes_extra_args: bool
    state_format: StateFormat = "auto"

    def init(self, params: optax.Params, offload: bool) -> optax.OptState:
        # Compiled, so that no float32 copy of the weights or of the state is ever whole.
        return jax.jit(functools.partial(self._init, offload=offload))(params)

    def _init(self, params: optax.Params, offload: bool) -> optax.OptState:
        params = placement.fetched(params)
        weights, narrow = by_name(params), self._narrow_in_optax(params)
        shapes = {weight.shape for weight in weights.values()}
        compact = stores_bfloat16(self.state_format, jnp.float32)

        def store(path: KeyPath, array: Array, precise: bool) -> Array:
            if not jnp.ndim(array):
                return array
            name = names(path)
            wanted = name in narrow or (compact and array.shape in shapes)
            if wanted and not precise and array.dtype == jnp.float32:
                array = array.astype(jnp.bfloat16)
            tails = (weights.get(name[start:]) for start in range(len(name) + 1))
            weight = next((w for w in tails if w is not None and w.shape == array.shape), None)
            array = array if weight is None else placement.sharded_like(weight, array)
            return placement.to_host(array) if offload else array

        def store_node(path: KeyPath, node: optax.OptState) -> optax.OptState:
            precise = layouts.needs_float32(node)
            return jax.tree.map_with_path(lambda p, x: store((*path, *p), x, precise), node)

        state = self.init_function(widen(params))
        return jax.tree.map_with_path(store_node, state, is_leaf=layouts.needs_float32)

    def _narrow_in_optax(self, params: optax.Params) -> set[Names]:
        """The arrays that follow bfloat16 weights. float16 lacks the range to hold any."""
        dtypes = {weight.dtype for weight in jax.tree.leaves(params) if is_narrow_array(weight)}
        if not any(stores_bfloat16(self.state_format, dtype) for dtype in dtypes):
            return set()
        state = jax.eval_shape(self.init_function, widen(params, keep=jnp.bfloat16))
        return {name for name, array in by_name(state).items() if is_narrow_array(array)}

    def update(
        self,
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params,
        extra_args: dict[str, object],
        noise: NoiseSource,
    ) -> tuple[optax.Updates, optax.OptState]:
        """`params` are already wide."""
        updates, is_leaf = widen(updates), layouts.is_empty_or_count
        nodes, structure = jax.tree.flatten_with_path(placement.fetched(state), is_leaf)
        wide = [node for _, node in nodes]
        ours = [
            i
            for i, node in enumerate(wide)
            if is_narrow_array(node) or isinstance(node, layouts.RoundingCount)
        ]
        if ours:
            # What the part itself holds in 16 bits, it must also get in 16 bits.
            made = jax.eval_shape(self.init_function, updates if params is None else params)
            expected = dict(jax.tree.leaves_with_path(made, is_leaf))
            ours = [i for i in ours if _kind(wide[i]) != _kind(expected.get(nodes[i][0]))]
        for i in ours:
            wide[i] = optax.EmptyState() if is_leaf(wide[i]) else widen(wide[i])

        extra_args = widen(extra_args) if self.takes_extra_args else {}
        updates, new = self.update_function(
            updates, jax.tree.unflatten(structure, wide), params, **extra_args
        )
        if not ours:
            return updates, new
        stored = structure.flatten_up_to(new)  # type: ignore[attr-defined]
        for i in ours:
            _, old = nodes[i]
            if is_leaf(old):
                stored[i] = jax.tree.map(optax.safe_increment, old)
            else:
                stored[i] = _narrowed(stored[i], old.dtype, noise.next())
        return updates, jax.tree.unflatten(structure, stored)


def _kind(node: object) -> str:
    return str(getattr(node, "dtype", type(node)))
