"""Finds out what an Optax part's `init` would make, without making it."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Self

import jax
import numpy as np
import optax
from jax import Array
from jax.tree_util import KeyPath
from jax.typing import DTypeLike

from adam_jax.storage.dtypes import is_narrow_array, widen
from adam_jax.trees import Names, names

type Init = Callable[[optax.Params], optax.OptState]


def abstract_state(init: Init, params: optax.Params) -> optax.OptState:
    """`init(params)`, of which only the structure, shapes and dtypes mean anything."""
    try:
        return jax.eval_shape(init, params)
    except TypeError:  # It reads values, which a trace does not have.
        with jax.ensure_compile_time_eval():  # Or under jit, these ones would be traced too.
            return init(jax.tree.map(lambda x: jax.numpy.ones(x.shape, x.dtype), params))


def shapes_of(params: optax.Params, keep: DTypeLike | None = None) -> optax.Params:
    """Stands for `widen(params, keep)`, and takes no memory."""
    return jax.eval_shape(lambda params: widen(params, keep), params)


@dataclasses.dataclass(eq=False)
class _Log:
    entries: list[object]


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass
class _Watched:
    """A box around a leaf, which logs each label or flag that `jax.tree.map` puts in its place."""

    leaf: Array
    path: KeyPath
    log: _Log

    def __getattr__(self, name: str) -> object:
        """For a function that takes the box for the leaf, and whose result is out of sight."""
        value = getattr(self.leaf, name)
        if name == "dtype":
            self.log.entries.append((self.path, value))
        return value

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, Array]], tuple[KeyPath, _Log]]:
        # The last key is repeated, for functions that label a leaf by it.
        return [(self.path[-1] if self.path else "", self.leaf)], (self.path, self.log)

    @classmethod
    def tree_unflatten(cls, place: tuple[KeyPath, _Log], leaves: list[Array]) -> Self:
        (path, log), (leaf,) = place, leaves
        if isinstance(leaf, str | int | np.bool_):
            log.entries.append((path, leaf))
        return cls(leaf, path, log)


def _labels(survey: Init, params: optax.Params) -> list[object] | None:
    """The labels and flags that `init` works out. A stateless part shows no other sign of them."""
    log = _Log([])
    watched = jax.tree.map_with_path(lambda path, leaf: _Watched(leaf, path, log), params)
    with contextlib.suppress(Exception):  # The user's function need not work on boxes.
        survey(watched)
        return log.entries
    return None


def check_masks_ignore_dtypes(survey: Init, params: optax.Params) -> None:
    """Refuses a mask or labels that would choose otherwise once the weights are widened."""

    def is_masked(node: object) -> bool:
        return isinstance(node, optax.MaskedState)

    def choices(shown: optax.Params) -> tuple[list[Names], list[object] | None]:
        layout = [names(path) for path, _ in jax.tree.leaves_with_path(survey(shown))]
        return layout, _labels(survey, shown)

    narrow = {weight.dtype for weight in jax.tree.leaves(params) if is_narrow_array(weight)}
    wide = shapes_of(params)
    if not narrow or not any(map(is_masked, jax.tree.leaves(survey(wide), is_masked))):
        return
    layout, labels = choices(wide)
    for dtype in narrow:
        other_layout, other_labels = choices(shapes_of(params, keep=dtype))
        if layout != other_layout or (labels and other_labels and labels != other_labels):
            raise ValueError(
                f"A mask or a label function in this chain may pick {dtype} weights by their "
                "dtype, but the chain shows its parts float32 alone. Call the function on the "
                "params yourself, and pass the tree that it returns."
            )
