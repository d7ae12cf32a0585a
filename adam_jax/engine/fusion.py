"""Keeps XLA's CPU back end from computing 16-bit moments twice.

It would repeat their update inside the pass over the weights, and copy the old moments to
do so, which makes a step four times slower. Other back ends fuse the passes into one.
"""

from collections.abc import Callable

import jax

from adam_jax.storage.formats import Arrays

_SMALLEST_WORTH_A_BRANCH = 1024


def computed_once(advance: Callable[[], Arrays], old: Arrays, step: jax.Array) -> Arrays:
    if jax.__version_info__ >= (0, 11):
        return jax.lax.platform_dependent(
            advance(), cpu=jax.lax.optimization_barrier, default=lambda new: new
        )
    if old[0].size < _SMALLEST_WORTH_A_BRANCH:
        return advance()
    # Older versions drop the barrier before they fuse, but cannot see through a branch.
    return jax.lax.platform_dependent(
        cpu=lambda: jax.lax.cond(step != 0, advance, lambda: old), default=advance
    )
