"""Compiles our part of an eager step, once for all values of its hyperparameters."""

import functools
from collections.abc import Callable

import jax
import numpy as np
import optax
from jax import Array
from jax.tree_util import PyTreeDef

# XLA needs about 0.4 MB for each leaf in one program. Past this many, an eager call runs
# one small program for each leaf.
_MOST_LEAVES_IN_ONE_PROGRAM = 1024


def compiled[Output](function: Callable[..., Output]) -> Callable[..., Output]:
    """`function(settings, updates, ...)` under jit. The numbers in `settings` are traced.

    `inject_hyperparams` makes the optimizer anew on every step, which must not compile it again.
    """

    @functools.partial(jax.jit, static_argnums=0)
    def whole_tree(
        structure: PyTreeDef, floats: Array, others: list[Array | None], arguments: tuple
    ) -> Output:
        numbers = iter(floats)
        leaves = [next(numbers) if x is None else x for x in others]
        return function(jax.tree.unflatten(structure, leaves), *arguments)

    def call(settings: object, updates: optax.Updates, *rest: object) -> Output:
        if len(jax.tree.leaves(updates)) > _MOST_LEAVES_IN_ONE_PROGRAM:
            return function(settings, updates, *rest)
        # The floats go in one transfer, as each of its own would cost as much as a small leaf.
        leaves, structure = jax.tree.flatten(settings)
        floats = np.array([x for x in leaves if type(x) is float])
        others = [None if type(x) is float else x for x in leaves]
        return whole_tree(structure, floats, others, (updates, *rest))

    return call
