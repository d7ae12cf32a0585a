"""Leaves that take no step: those whose gradient is None, and integers."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from adam_jax.engine.kernel import Kernel, Leaf, Result, StageAtStep, carried_over
from adam_jax.features.masks import masked
from adam_jax.storage.dtypes import is_inexact
from adam_jax.storage.writers import Unfinished, Writer


def is_frozen(stages: Sequence[StageAtStep], leaf: Leaf) -> bool:
    return (
        leaf.update is None or leaf.update.dtype == jax.dtypes.float0 or _is_integer(stages, leaf)
    )


def _is_integer(stages: Sequence[StageAtStep], leaf: Leaf) -> bool:
    if leaf.weight is not None:
        return not is_inexact(leaf.weight.dtype)
    pairs = zip(stages, leaf.stored, strict=True)
    return any(bound.format.is_unused(x) for bound, arrays in pairs for x in arrays.values())


def at_rest(kernel: Kernel) -> Kernel:
    """Gives no update. The state is kept, unless it follows the weights and not the gradients."""

    def no_step(stages: Sequence[StageAtStep], writer: Writer, leaf: Leaf) -> Result:
        stored = [array for arrays in leaf.stored for array in arrays.values()]
        like = next((x for x in (leaf.weight, leaf.update, *stored) if x is not None), None)
        if like is None or not all(
            isinstance(array, jax.Array) for array in stored
        ):  # `init` had None here too.
            return Result(leaf.update, leaf.stored, leaf.writer_state)
        if leaf.update is not None or _is_integer(stages, leaf):
            zeros = jnp.zeros_like(like, jnp.int32 if leaf.weight is None else None)
            return Result(zeros, leaf.stored, leaf.writer_state)

        follows = [bound.stage._follows_weights for bound in stages]
        if any(follows):
            still = leaf._replace(update=jnp.zeros_like(like))
            kept = masked(kernel, follows)(stages, Unfinished(writer=writer), still).stored
        else:
            kept = carried_over(stages, leaf)
        return Result(writer.no_update(like), kept, leaf.writer_state)

    return no_step
