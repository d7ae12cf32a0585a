"""Refuses a step without `params` where the weights may be 16-bit, as it could not round them.

Gradients may have been widened on their way, so the state must tell. Mostly its moments do, by
being 16-bit too. Where they would not, `init` marks it.
"""

from collections.abc import Iterable

import jax
import numpy as np
import optax

from adam_jax.engine.pipeline import Pipeline, States
from adam_jax.engine.stage_part import StagePart
from adam_jax.storage.dtypes import BFLOAT16, is_narrow, is_narrow_array, widened


def _telling_fields(part: StagePart, weight: np.dtype) -> list[str]:
    """The fields that have another dtype for such a weight than for a float32 one."""
    dtype = part.format.dtype
    return [f for f in part.format.fields if dtype(f, weight) != dtype(f, widened(weight))]


def needs_mark(pipeline: Pipeline, weights: Iterable[np.dtype]) -> bool:
    """Whether some weights are 16-bit, and nothing else would stop a step without `params`."""
    narrow = set(filter(is_narrow, weights))
    stages = [part for part in pipeline.flat if isinstance(part, StagePart)]
    told = any(_telling_fields(part, dtype) for part in stages for dtype in narrow)
    asks = pipeline.writer.state_type or any(part.stage._reads_weights for part in stages)
    return bool(narrow) and pipeline.writer.rounds and not told and not asks


def check_weights_are_wide(pipeline: Pipeline, grads: optax.Updates, states: States) -> None:
    moments = [
        part.arrays(state)[field]
        for part, state in zip(pipeline.flat, states.parts, strict=True)
        if isinstance(part, StagePart)
        for field in _telling_fields(part, BFLOAT16)
    ]
    if states.marked or any(map(is_narrow_array, jax.tree.leaves((grads, moments)))):
        raise ValueError(
            "Small steps would be lost on 16-bit weights, as rounding needs to see them. Call "
            "update(grads, state, params), or use an optimizer with round_updates=False."
        )
