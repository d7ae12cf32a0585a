"""Masks, which leave a stage out for some leaves."""

import itertools
from collections.abc import Callable, Sequence

import jax
import optax
from jax.tree_util import KeyPath

from adam_jax.engine.kernel import Kernel, Leaf, Result, StageAtStep, carried_over
from adam_jax.storage.writers import Writer
from adam_jax.trees import Names, is_none, names, unboxed

type Mask = optax.Params | Callable[[optax.Params], optax.Params] | None


class Flags:
    """The leaves that a mask selects. They are matched by name, so its containers do not matter."""

    def __init__(self, flags: dict[Names, bool]) -> None:
        self.flags = flags

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Flags) and self.flags == other.flags

    def __hash__(self) -> int:
        return hash(tuple(self.flags.values()))

    def selects(self, path: KeyPath) -> bool:
        name = names(path)
        for length in range(len(name) + 1):
            if name[:length] in self.flags:
                return self.flags[name[:length]]
        raise ValueError(f"mask must be a prefix of params, but has nothing for {'/'.join(name)}.")


def flags_of(mask: Mask, params: optax.Params) -> Flags:
    # A model with bools for weights is a mask, although it can be called.
    if callable(mask) and any(map(callable, jax.tree.leaves(mask))):
        mask = mask(params)
    found = jax.tree.leaves_with_path(unboxed(mask), is_none)
    return Flags({names(path): bool(flag) for path, flag in found})


def masked(kernel: Kernel, selected: Sequence[bool]) -> Kernel:
    """Runs only the selected stages."""

    def some_stages(stages: Sequence[StageAtStep], writer: Writer, leaf: Leaf) -> Result:
        stored = tuple(itertools.compress(leaf.stored, selected))
        chosen = list(itertools.compress(stages, selected))
        result = kernel(chosen, writer, leaf._replace(stored=stored))
        stepped, pairs = iter(result.stored), zip(selected, carried_over(stages, leaf), strict=True)
        return result._replace(stored=tuple(next(stepped) if flag else x for flag, x in pairs))

    return kernel if all(selected) else some_stages
