"""The `init` and `update` pair: self-compiling, comparable, hashable and picklable."""

import functools
from collections.abc import Callable, Hashable
from typing import ParamSpec

import jax
import numpy as np
import optax
from jax import Array

from adam_jax.engine import trees
from adam_jax.engine.foreign import Foreign
from adam_jax.engine.pipeline import Pipeline, Stored, flat, rebuilt
from adam_jax.engine.rows import indices_by_name
from adam_jax.engine.state import initial_state
from adam_jax.engine.step import step
from adam_jax.stages.base import Stage, scheduled
from adam_jax.storage.writer import Writer

# XLA needs about 0.4 MB for each leaf in one program. Past this many, an eager call runs
# one small program for each leaf.
_MOST_LEAVES_IN_ONE_PROGRAM = 1024

Arguments = ParamSpec("Arguments")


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
        (ours, structure), (theirs, other_structure) = map(
            jax.tree.flatten, (self.pipeline, other.pipeline)
        )
        return structure == other_structure and all(map(_same, ours, theirs))  # type: ignore[operator]

    def __hash__(self) -> int:
        return hash((type(self), *(x for x in jax.tree.leaves(self.pipeline) if type(x) is float)))


def _packed(pipeline: Pipeline) -> tuple[Hashable, np.ndarray, list[Array | None]]:
    """One transfer for all the floats: each of its own would cost as much as a small leaf."""
    numbers, structure = jax.tree.flatten(pipeline)
    floats = np.array([x for x in numbers if type(x) is float])
    return structure, floats, [None if type(x) is float else x for x in numbers]


# At module level, with the numbers as arguments: inject_hyperparams rebuilds the optimizer
# on every step, and must not compile it again.
@functools.partial(jax.jit, static_argnums=0, inline=True)
def _compiled_step(
    structure: jax.tree_util.PyTreeDef, floats: Array, others: list[Array | None], arguments: tuple
) -> tuple[optax.Updates, optax.OptState]:
    numbers = iter(floats)
    return step(
        jax.tree.unflatten(structure, [next(numbers) if x is None else x for x in others]),
        *arguments,
    )


class _Update(_Function):
    __name__ = "update"

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__(pipeline)
        self.parts = flat(pipeline.parts)
        ours = [part for part in self.parts if isinstance(part, Stored)]
        self.constant = not any(scheduled(part.stage) or part.mask is not None for part in ours)
        self.has_foreign = any(isinstance(part, Foreign) for part in self.parts)
        # Optax's parts are compiled by identity, which does not pay for a chain that is rebuilt
        # on every step. One that has seen `init` or a step is here to stay.
        self.reused, self.traceable = False, True

    def __call__(
        self,
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        *,
        rows: optax.Params | None = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, optax.OptState]:
        pipeline = self.pipeline if self.constant else self._prepared(state, params)
        indices = {} if rows is None else indices_by_name(rows, updates, params)
        extra_args = extra_args if self.has_foreign else {}
        leaves = jax.tree.leaves(updates)
        types = {*map(type, leaves), *map(type, jax.tree.leaves(params))}
        if not trees.can_pass_to_jit(types):
            trees.check_leaves(updates, "grads")
            params = trees.arrays_only(params)
        arguments = updates, state, params, indices, extra_args
        compiles = len(leaves) <= _MOST_LEAVES_IN_ONE_PROGRAM
        if self.has_foreign:
            traced = any(issubclass(kind, jax.core.Tracer) for kind in types)
            passable = trees.can_pass_to_jit(set(map(type, jax.tree.leaves((state, extra_args)))))
            compiles &= self.reused and self.traceable and passable and not traced
            self.reused = True
        if compiles:
            try:
                return _compiled_step(*_packed(pipeline), arguments)
            except jax.errors.JAXTypeError:  # An Optax part, such as a schedule, is plain Python.
                self.traceable = False
        return step(pipeline, *arguments)

    def _prepared(self, state: optax.OptState, params: optax.Params) -> Pipeline:
        pairs = zip(self.parts, self.pipeline.split(state)[0], strict=True)
        parts = (p.prepared(own, params) if isinstance(p, Stored) else p for p, own in pairs)
        return Pipeline(
            rebuilt(self.pipeline.parts, parts), self.pipeline.writer, self.pipeline.offload
        )


class _Init(_Function):
    __name__ = "init"

    def __init__(self, update: _Update) -> None:
        super().__init__(update.pipeline)
        self.update = update
        self.call: Callable[[], str]  # Set by `printable`.

    def __call__(self, params: optax.Params) -> optax.OptState:
        self.update.reused = True
        return initial_state(self.pipeline, params)


class Transformation(optax.GradientTransformationExtraArgs):
    """An Optax transformation that prints as the call that made it."""

    def __repr__(self) -> str:
        return self.init.call() if pipeline_of(self) else super().__repr__()


def pipeline_of(transformation: object) -> Pipeline | None:
    """The pipeline behind one of our transformations, or None for any other."""
    init, update = getattr(transformation, "init", None), getattr(transformation, "update", None)
    return init.pipeline if isinstance(init, _Init) and init.update is update else None


def from_pipeline(pipeline: Pipeline) -> Transformation:
    update = _Update(pipeline)
    return Transformation(_Init(update), update)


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
