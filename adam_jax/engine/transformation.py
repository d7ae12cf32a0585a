"""The `init` and `update` pair: self-compiling, comparable, hashable and picklable."""

from collections.abc import Callable

import jax
import numpy as np
import optax
from jax import Array

from adam_jax import trees
from adam_jax.engine.compiling import compiled
from adam_jax.engine.enclosure import Claimed, Enclosure, enclosure
from adam_jax.engine.pipeline import Pipeline
from adam_jax.engine.stage_part import StagePart
from adam_jax.engine.state import initial_state
from adam_jax.engine.step import step
from adam_jax.features import offload
from adam_jax.features.row_inputs import checked_indices
from adam_jax.stages.base import Stage, scheduled
from adam_jax.storage.dtypes import is_narrow_array
from adam_jax.storage.writers import Writer

_compiled_step = compiled(step)


def _same(a: Array, b: Array) -> bool:
    if isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer):
        return a is b
    return bool(a == b) if callable(a) and callable(b) else np.array_equal(a, b)


class _Function:
    """Compares by content, which a closure or a bound method would not."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, type(self)):
            return False
        leaves, structure = jax.tree.flatten(self.pipeline)
        other_leaves, other_structure = jax.tree.flatten(other.pipeline)
        return structure == other_structure and all(map(_same, leaves, other_leaves))  # type: ignore[operator]

    def __hash__(self) -> int:
        return hash((type(self), *(x for x in jax.tree.leaves(self.pipeline) if type(x) is float)))

    def _around(self, params: optax.Params) -> Enclosure | None:
        """The chain whose Optax part is calling this transformation, if there is one."""
        around = enclosure.value
        if around is None or around.surveying:
            return around
        # A chain shows only wide weights. Others belong to an optimization of the part's own.
        return None if any(map(is_narrow_array, jax.tree.leaves(params))) else around


class _Init(_Function):
    __name__ = "init"
    call: Callable[[], str]  # Set by `printable`.

    def __call__(self, params: optax.Params) -> optax.OptState:
        around = self._around(params)
        pipeline = self.pipeline if around is None else self.pipeline.enclosed(around.state_format)
        state = initial_state(pipeline, params, inner=around is not None)
        if around is None or not around.surveying:
            return state
        has_count = pipeline.steady_count(pipeline.split(state).parts) is not None
        return jax.tree.map(lambda array: Claimed(array, has_count), state)


class _Update(_Function):
    __name__ = "update"

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__(pipeline)
        # These are worked out here because an eager step on a small tree takes microseconds.
        self.has_foreign = pipeline.has_foreign
        self.calls_user = any(
            isinstance(part, StagePart) and (scheduled(part.stage) or part.mask is not None)
            for part in pipeline.flat
        )

    def __call__(
        self,
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        *,
        rows: optax.Params | None = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, optax.OptState]:
        around = self._around(params)
        pipeline = self.pipeline if around is None else self.pipeline.enclosed(around.state_format)
        if self.calls_user:
            pipeline = pipeline.prepared(state, params)
        if not trees.can_pass_to_jit((updates, params)):  # jit's own error would name no remedy.
            trees.check_leaves(updates, "grads")
            params = trees.arrays_only(params)
        if pipeline.offload:
            state = offload.moved_to_host(state)
        indices = None if rows is None else checked_indices(rows, updates, params)
        if self.has_foreign:  # Optax's parts may be plain Python, so they run as they are.
            return step(pipeline, updates, state, params, indices, extra_args)
        return _compiled_step(pipeline, updates, state, params, indices, {})


class Transformation(optax.GradientTransformationExtraArgs):
    """An Optax transformation that prints as the call that made it."""

    def __repr__(self) -> str:
        return self.init.call() if pipeline_of(self) else super().__repr__()


def pipeline_of(transformation: object) -> Pipeline | None:
    """The pipeline behind one of our transformations, or None for any other."""
    init, update = getattr(transformation, "init", None), getattr(transformation, "update", None)
    if isinstance(init, _Init) and isinstance(update, _Update) and init.pipeline is update.pipeline:
        return init.pipeline
    return None


def from_pipeline(pipeline: Pipeline) -> Transformation:
    return Transformation(_Init(pipeline), _Update(pipeline))


def from_stages(*stages: Stage | StagePart, writer: Writer) -> Transformation:
    parts = tuple(
        stage if isinstance(stage, StagePart) else StagePart.of(stage) for stage in stages
    )
    return from_pipeline(Pipeline(parts[0] if len(parts) == 1 else parts, writer))
