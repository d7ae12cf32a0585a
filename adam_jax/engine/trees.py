"""Which leaves can be optimized, and how gradients, state, params and masks line up."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import KeyPath, keystr

Names: TypeAlias = tuple[str, ...]

_NUMERIC = (jax.Array, np.ndarray, np.generic, int, float, complex)


def names(path: KeyPath) -> Names:
    """A path that is the same for any kind of container."""
    return tuple(keystr((key,), simple=True) for key in path)


def _is_box(node: object) -> bool:
    """Whether this is one of Linen's metadata boxes or an NNX Variable."""
    return hasattr(type(node), "unbox") or hasattr(type(node), "get_metadata")


def unboxed(tree: optax.Params) -> optax.Params:
    return jax.tree.map(
        lambda x: jax.tree.leaves(x, lambda y: y is not x)[0] if _is_box(x) else x,
        tree,
        is_leaf=_is_box,
    )


def by_name(tree: optax.Params) -> dict[Names, Array]:
    return {names(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def places_of(tree: optax.Params, matches: Callable[[object], bool]) -> set[Names]:
    return {names(path) for path, x in jax.tree.leaves_with_path(tree, matches) if matches(x)}


def prefixes(name: Names) -> list[Names]:
    return [name[:length] for length in range(len(name), -1, -1)]


def flags_of(mask: optax.Params, params: optax.Params) -> tuple[tuple[KeyPath, bool], ...]:
    """A mask, or a function that makes one, in a hashable form."""
    # A model with bools for weights is a mask, although it can be called.
    if callable(mask) and any(map(callable, jax.tree.leaves(mask))):
        mask = mask(params)
    found = jax.tree.leaves_with_path(unboxed(mask), is_leaf=lambda flag: flag is None)
    return tuple((path, bool(flag)) for path, flag in found)


class Selection:
    """The leaves that a mask selects. They are matched by name, so its containers do not matter."""

    def __init__(self, flags: tuple[tuple[KeyPath, bool], ...]) -> None:
        self.flags = {names(path): flag for path, flag in flags}

    def __contains__(self, name: Names) -> bool:
        for prefix in prefixes(name):
            if prefix in self.flags:
                return self.flags[prefix]
        raise ValueError(f"mask must be a prefix of params, but has nothing for {'/'.join(name)}.")


def _is_sparse(node: object) -> bool:
    return hasattr(type(node), "todense")


def _is_numeric(leaf: object) -> bool:
    is_key = hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return isinstance(leaf, (*_NUMERIC, jax.ShapeDtypeStruct)) and not is_key


def check_leaves(tree: optax.Params, name: str) -> None:
    for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=_is_sparse):
        if _is_sparse(leaf):
            raise TypeError(
                f"{name}{keystr(path)} is a sparse array. Call .todense() on it, or pass rows=."
            )
        if not _is_numeric(leaf):
            kind = leaf.dtype if isinstance(leaf, jax.Array) else type(leaf).__name__
            raise TypeError(
                f"{name}{keystr(path)} is a {kind}, which cannot be optimized. Remove it, or "
                "replace it with None, as equinox.filter does."
            )


def can_pass_to_jit(types: set[type]) -> bool:
    return all(issubclass(kind, (*_NUMERIC, jax.core.Tracer)) for kind in types)


def as_array(leaf: Array) -> Array:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jnp.zeros_like(leaf)
    unchanged = isinstance(leaf, Array) or getattr(leaf, "dtype", None) is jax.dtypes.float0
    return leaf if unchanged else jnp.asarray(leaf)


def arrays_only(tree: optax.Params) -> optax.Params:
    return jax.tree.map(lambda leaf: as_array(leaf) if _is_numeric(leaf) else None, tree)


class Layout:
    """The places of the gradients. A None among them may stand for a whole subtree."""

    def __init__(self, grads: optax.Updates, table_shapes: dict[Names, tuple[int, ...]]) -> None:
        found, self.structure = jax.tree.flatten_with_path(grads, is_leaf=lambda g: g is None)
        self.paths = [path for path, _ in found]
        self.names = [names(path) for path in self.paths]
        self.grads = [grad for _, grad in found]
        self.shapes = [
            None if grad is None else table_shapes.get(name, grad.shape)
            for name, grad in zip(self.names, self.grads, strict=True)
        ]

    def split(self, tree: optax.Params, name: str) -> list[Array]:
        """The part of `tree` at each place, which must have the gradient's shape."""
        try:
            parts = self.structure.flatten_up_to(tree)  # type: ignore[attr-defined]
        except ValueError as error:
            raise self._mismatch(tree, name, str(error).rstrip(".")) from None
        for shape, part in zip(self.shapes, parts, strict=True):
            if shape is not None and getattr(part, "shape", None) != shape:
                raise self._mismatch(tree, name, "their containers differ")
        return parts

    def _mismatch(self, tree: optax.Params, name: str, otherwise: str) -> ValueError:
        def described(shapes: Iterable[tuple[KeyPath, tuple[int, ...] | None]]) -> dict[str, str]:
            return {keystr(path): f"shape {shape}" for path, shape in shapes if shape is not None}

        places = list(zip(self.paths, self.shapes, strict=True))
        ours = described(places)
        theirs = described((path, x.shape) for path, x in jax.tree.leaves_with_path(tree))
        frozen = tuple(keystr(path) for path, shape in places if shape is None)
        differences = [
            f"grads{path} has {ours.get(path, 'no array')}, "
            f"where {name} has {theirs.get(path, 'no array')}"
            for path in ours | theirs
            if ours.get(path) != theirs.get(path) and not path.startswith(frozen)
        ]
        return ValueError(
            f"The gradients do not match {name}: {'; '.join(differences[:4]) or otherwise}. "
            "Pass gradients of the params that `init` was given, with None to freeze a leaf."
        )
