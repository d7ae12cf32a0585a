"""Which leaves can be optimized, and whether gradients, state and params line up."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr

_NUMERIC = (jax.Array, np.ndarray, np.generic, int, float, complex)


def _is_sparse(node: Any) -> bool:
    return hasattr(type(node), "todense")


def _is_atom(node: Any) -> bool:
    return node is None or _is_sparse(node)


def _is_numeric(leaf: Any) -> bool:
    is_key = hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return isinstance(leaf, (*_NUMERIC, jax.ShapeDtypeStruct)) and not is_key


def check_leaves(tree: Any, name: str) -> None:
    for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=_is_sparse):
        if _is_sparse(leaf):
            raise TypeError(f"{name}{keystr(path)} is a sparse array. Call .todense() on it.")
        if not _is_numeric(leaf):
            kind = leaf.dtype if isinstance(leaf, jax.Array) else type(leaf).__name__
            raise TypeError(
                f"{name}{keystr(path)} is a {kind}, which cannot be optimized. Remove it, or "
                "replace it with None, as equinox.filter does."
            )


def can_pass_to_jit(tree: Any) -> bool:
    leaves = jax.tree.leaves(tree)
    one_of_each_type = dict(zip(map(type, leaves), leaves, strict=True)).values()
    return all(isinstance(leaf, _NUMERIC) for leaf in one_of_each_type)


def numeric_only(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf if _is_numeric(leaf) else None, tree)


class Layout:
    """The places of the gradients. A None among them may stand for a whole subtree."""

    def __init__(self, grads: Any) -> None:
        check_leaves(grads, "grads")
        self.structure: Any
        found, self.structure = jax.tree.flatten_with_path(grads, is_leaf=_is_atom)
        self.paths = [path for path, _ in found]
        self.grads = [grad for _, grad in found]

    def split(self, tree: Any, name: str) -> list[Any]:
        """The part of `tree` at each place, which must have the gradient's shape."""
        try:
            parts = self.structure.flatten_up_to(tree)
        except ValueError as error:
            raise self._mismatch(tree, name, str(error).rstrip(".")) from None
        for grad, part in zip(self.grads, parts, strict=True):
            if grad is not None and not (isinstance(part, jax.Array) and part.shape == grad.shape):
                raise self._mismatch(tree, name, "their containers differ")
        return parts

    def _mismatch(self, tree: Any, name: str, otherwise: str) -> ValueError:
        def shapes(found: Iterable[Any]) -> dict[str, str]:
            return {keystr(path): f"shape {x.shape}" for path, x in found if x is not None}

        places = list(zip(self.paths, self.grads, strict=True))
        ours, theirs = shapes(places), shapes(jax.tree.leaves_with_path(tree))
        frozen = tuple(keystr(path) for path, grad in places if grad is None)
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
