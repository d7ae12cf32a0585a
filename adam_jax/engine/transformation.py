"""The `init` and `update` pair: self-compiling, comparable, hashable and picklable."""

import functools
from collections.abc import Callable
from typing import ParamSpec

import jax
import numpy as np
import optax
from jax import Array

from adam_jax import trees
from adam_jax.engine.compiling import compiled
from adam_jax.engine.enclosure import Claimed, enclosure
from adam_jax.engine.pipeline import Pipeline, Stored
from adam_jax.engine.state import initial_state
from adam_jax.engine.step import step
from adam_jax.features import offload
from adam_jax.features.rows import checked_indices
from adam_jax.stages.base import Stage, scheduled
from adam_jax.storage.writers import Writer

Arguments = ParamSpec("Arguments")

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

    def _as_called(self) -> Pipeline:
        """The pipeline as it is, or as a part of the chain whose Optax wrapper is calling it."""
        if enclosure.value is None:
            return self.pipeline
        name = enclosure.value.state_format
        return self.pipeline.as_inner().mapped(lambda part: part.in_format(name, or_nearest=True))


class _Init(_Function):
    __name__ = "init"
    call: Callable[[], str]  # Set by `printable`.

    def __call__(self, params: optax.Params) -> optax.OptState:
        pipeline, around = self._as_called(), enclosure.value
        state = initial_state(pipeline, params, inner=around is not None)
        if around is None or not around.surveying:
            return state
        has_count = pipeline.steady_count(pipeline.split(state)[0]) is not None
        return jax.tree.map(lambda array: Claimed(array, has_count), state)


class _Update(_Function):
    __name__ = "update"

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__(pipeline)
        # These are worked out here because an eager step on a small tree takes microseconds.
        self.has_foreign = pipeline.has_foreign
        self.calls_user = any(
            isinstance(part, Stored) and (scheduled(part.stage) or part.mask is not None)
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
        pipeline = self._as_called()
        if self.calls_user:
            pairs = zip(pipeline.flat, pipeline.split(state)[0], strict=True)
            pipeline = pipeline.with_parts(
                part.prepared(own, params) if isinstance(part, Stored) else part
                for part, own in pairs
            )
        if not trees.can_pass_to_jit((updates, params)):
            trees.check_leaves(updates, "grads")
            params = trees.arrays_only(params)
        if pipeline.offload:
            state = offload.on_the_host(state)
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


def from_stages(*stages: Stage | Stored, writer: Writer) -> Transformation:
    parts = tuple(stage if isinstance(stage, Stored) else Stored.of(stage) for stage in stages)
    return from_pipeline(Pipeline(parts[0] if len(parts) == 1 else parts, writer))


def _described(name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> str:
    arguments = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
    return f"adam_jax.{name}({', '.join(arguments)})"


def printable(make: Callable[Arguments, Transformation]) -> Callable[Arguments, Transformation]:
    """Makes a public function's result remember the call, for `repr`."""

    @functools.wraps(make)
    def remembering(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Transformation:
        made = make(*args, **kwargs)
        made.init.call = functools.partial(_described, remembering.__name__, args, kwargs)
        return made

    return remembering
