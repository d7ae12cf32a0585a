"""Which leaves can be optimized, and how gradients, state and params line up by position."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import KeyPath, PyTreeDef, keystr

type Names = tuple[str, ...]
type Shape = tuple[int, ...]

_NUMERIC = (jax.Array, np.ndarray, np.generic, int, float, complex)


def is_none(node: object) -> bool:
    return node is None


def names(path: KeyPath) -> Names:
    """A path that is the same for any kind of container."""
    return tuple(keystr((key,), simple=True) for key in path)


def with_fields(state: optax.OptState, fields: dict[str, optax.Params]) -> optax.OptState:
    """`_replace`, for a state that need not be a NamedTuple if it has no fields."""
    return state._replace(**fields) if fields else state


def with_items[Item](items: Iterable[Item], changes: dict[int, Item]) -> list[Item]:
    return [changes.get(place, item) for place, item in enumerate(items)]


def children(node: optax.Params) -> tuple[list[optax.Params], PyTreeDef]:
    return jax.tree.flatten(node, is_leaf=lambda child: child is not node)


def is_box(node: object) -> bool:
    """Whether this is one of Linen's metadata boxes or an NNX Variable."""
    return hasattr(type(node), "unbox") or hasattr(type(node), "get_metadata")


def _content(node: optax.Params) -> optax.Params:
    return _content(children(node)[0][0]) if is_box(node) else node


def unboxed(tree: optax.Params) -> optax.Params:
    return jax.tree.map(_content, tree, is_leaf=is_box)


def at_leaves(like: optax.Params, tree: optax.Params) -> list[Array | None]:
    """What `tree` holds at each leaf of `like`, or None where it leaves that leaf out.

    Either may have Flax's boxes, and either may have None or a `MaskedNode` for a whole subtree.
    """
    like, tree, count = _content(like), _content(tree), len(jax.tree.leaves(like))
    if not count or tree is None or isinstance(tree, optax.MaskedNode):
        return [None] * count
    if jax.tree_util.all_leaves([like]):
        return [tree]
    inner, node = children(like)
    pairs = zip(inner, node.flatten_up_to(tree), strict=True)
    return [found for pair in pairs for found in at_leaves(*pair)]


@jax.tree_util.register_static
class Frozen:
    """The output of a stage for a None gradient, in a plain `optax.chain`.

    Our next stage takes it as None, where zeros would let momentum move the weight. Optax's
    stateless parts pass it on, and `optax.apply_updates` can add it, which None does not allow.
    """

    __array_ufunc__ = None  # NumPy then leaves the addition to `__radd__`.

    def __radd__(self, weight: Array) -> Array:
        return weight


FROZEN = Frozen()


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


def can_pass_to_jit(tree: optax.Params) -> bool:
    kinds = set(map(type, jax.tree.leaves(tree)))
    return all(issubclass(kind, (*_NUMERIC, jax.core.Tracer)) for kind in kinds)


def as_array(leaf: Array) -> Array:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jnp.zeros_like(leaf)
    unchanged = isinstance(leaf, Array) or getattr(leaf, "dtype", None) is jax.dtypes.float0
    return leaf if unchanged else jnp.asarray(leaf)


def arrays_only(tree: optax.Params) -> optax.Params:
    """`tree` with JAX arrays for its numbers, and None for everything else."""
    return jax.tree.map(
        lambda leaf: as_array(leaf) if _is_numeric(leaf) else None,
        tree,
        is_leaf=lambda node: node is FROZEN,
    )


class Lineup:
    """The places of a step: one for each gradient, and for each array that a None freezes."""

    def __init__(self, grads: optax.Updates, shapes: list[Shape], like: optax.Params) -> None:
        """`shapes` are the weights', and `like` shows which arrays lie below each None."""
        self.given = grads
        found, self.structure = jax.tree.flatten_with_path(grads, is_none)
        self._take(found, shapes)
        if like is not None and len(shapes) < len(found):
            below = zip(self.grads, self.column(like, "params and state"), strict=True)
            filled = self.tree(g if g is not None else _nones(part) for g, part in below)
            found, self.structure = jax.tree.flatten_with_path(filled, is_none)
            self._take(found, shapes)

    def _take(self, found: list[tuple[KeyPath, Array]], shapes: list[Shape]) -> None:
        self.paths, self.grads = [path for path, _ in found], [g for _, g in found]
        self.shapes = self.beside_gradients(shapes)

    def beside_gradients[Item](self, items: Iterable[Item]) -> list[Item | None]:
        """Puts one item at each place that has a gradient."""
        remaining = iter(items)
        return [None if g is None else next(remaining) for g in self.grads]

    def tree(self, column: Iterable[optax.Params]) -> optax.Params:
        return jax.tree.unflatten(self.structure, column)

    def updates(self, column: Iterable[optax.Updates]) -> optax.Updates:
        """`tree`, in which a subtree that has no updates is one None again, as it was given."""
        return jax.tree.map(
            lambda g, new: None if g is None and _all_none(new) else new,
            self.given,
            self.tree(column),
            is_leaf=is_none,
        )

    def column(self, tree: optax.Params, name: str) -> list[Array]:
        """The part of `tree` at each place, which must have the weight's shape."""
        try:
            parts = self.structure.flatten_up_to(tree)  # type: ignore[attr-defined]
        except ValueError as error:
            raise self._mismatch(tree, name, str(error).rstrip(".")) from None
        for shape, part in zip(self.shapes, parts, strict=True):
            if shape is not None and getattr(part, "shape", None) != shape:
                raise self._mismatch(tree, name, "their containers differ")
        return parts

    def where_present(self, tree: optax.Params) -> list[optax.Params]:
        """`column`, for a tree with shapes of its own. A place that it leaves out has None."""
        return at_leaves(self.tree([0] * len(self.paths)), tree)

    def _mismatch(self, tree: optax.Params, name: str, otherwise: str) -> ValueError:
        def described(shapes: Iterable[tuple[KeyPath, Shape | None]]) -> dict[str, str]:
            return {keystr(path): f"shape {shape}" for path, shape in shapes if shape is not None}

        places = list(zip(self.paths, self.shapes, strict=True))
        given = described(places)
        expected = described((path, x.shape) for path, x in jax.tree.leaves_with_path(tree))
        frozen = tuple(keystr(path) for path, shape in places if shape is None)
        differences = [
            f"grads{path} has {given.get(path, 'no array')}, "
            f"where {name} has {expected.get(path, 'no array')}"
            for path in given | expected
            if given.get(path) != expected.get(path) and not path.startswith(frozen)
        ]
        return ValueError(
            f"The gradients do not match {name}: {'; '.join(differences[:4]) or otherwise}. "
            "Pass gradients of the params that `init` was given, with None to freeze a leaf."
        )


def _nones(tree: optax.Params) -> optax.Params:
    """None for each array. A subtree with no array, such as a `MaskedNode`, is one None."""
    return jax.tree.map(lambda _: None, tree) if jax.tree.leaves(tree) else None


def _all_none(tree: optax.Params) -> bool:
    return all(map(is_none, jax.tree.leaves(tree, is_leaf=lambda x: x is None or x is FROZEN)))
