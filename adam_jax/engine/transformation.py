"""The `init` and `update` pair: self-compiling, comparable, hashable and picklable."""

import functools
import warnings
from typing import Any

import jax
import numpy as np
import optax

from adam_jax.engine import trees
from adam_jax.engine.state import initial_states
from adam_jax.engine.step import step
from adam_jax.stages.base import Stage


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer):
        return a is b
    return bool(a == b) if callable(a) and callable(b) else np.array_equal(a, b)


class _Function:
    """Compares by content, which a closure or a bound method would not."""

    def __init__(self, stages: tuple[Stage, ...], weight_stream: int | None) -> None:
        self.stages, self.weight_stream = stages, weight_stream
        self.stateful = [stage.has_state for stage in stages]

    def __eq__(self, other: Any) -> bool:
        if type(other) is not type(self) or self.weight_stream != other.weight_stream:
            return False
        ours: Any = jax.tree.flatten(self.stages)
        theirs: Any = jax.tree.flatten(other.stages)
        return ours[1] == theirs[1] and all(map(_same, ours[0], theirs[0]))

    def __hash__(self) -> int:
        numbers = [leaf for leaf in jax.tree.leaves(self.stages) if isinstance(leaf, float)]
        return hash((type(self), *map(type, self.stages), *numbers))


def _joined(states: list[Any]) -> optax.OptState:
    """A chain's state is a tuple, and a lone stage's is bare."""
    return states[0] if len(states) == 1 else tuple(states)


class _Init(_Function):
    __name__ = "init"

    def __call__(self, params: optax.Params) -> optax.OptState:
        stages = [stage for stage in self.stages if stage.has_state]
        return _joined(initial_states(stages, params, self.weight_stream is not None))


# At module level, with the numbers as arguments: inject_hyperparams rebuilds the optimizer
# on every step, and must not compile it again.
@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _compiled_step(
    structure: Any, weight_stream: int | None, floats: Any, others: list[Any], *trees: Any
) -> Any:
    numbers = iter(floats)
    stages = structure.unflatten([next(numbers) if x is None else x for x in others])
    updates, states, lacked_weights = step(stages, weight_stream, *trees)
    # A fact that is known when tracing can only leave jit as the shape of a pytree.
    return (
        updates,
        _joined([state for state in states if state is not None]),
        [None] * lacked_weights,
    )


class _Update(_Function):
    __name__ = "update"
    warned = False

    def __call__(
        self, updates: optax.Updates, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        states = self._split(state)
        stages = tuple([s.prepare(own, params) for s, own in zip(self.stages, states, strict=True)])
        if not trees.can_pass_to_jit((updates, params)):
            trees.check_leaves(updates, "grads")
            params = trees.numeric_only(params)
        # One transfer for all the floats: each of its own would cost as much as a small leaf.
        numbers, structure = jax.tree.flatten(stages)
        floats = np.array(
            [x for x in numbers if type(x) is float], jax.dtypes.canonicalize_dtype(float)
        )
        others = [None if type(x) is float else x for x in numbers]
        updates, state, lacked_weights = _compiled_step(
            structure, self.weight_stream, floats, others, updates, states, params
        )
        if lacked_weights and not self.warned:
            self.warned = True
            warnings.warn(
                "Small steps will be lost on 16-bit weights, as rounding needs to see them. Call "
                "update(grads, state, params), or pass round_updates=False.",
                stacklevel=2,
            )
        return updates, state

    def _split(self, state: Any) -> list[Any]:
        """One entry for each stage, with None where it has no state of its own."""
        entries = [state] if hasattr(state, "_fields") else state
        if not isinstance(entries, tuple | list) or len(entries) != sum(self.stateful):
            raise TypeError(
                f"This is not a state of this optimizer: expected {sum(self.stateful)} part(s), "
                f"as `init` returns, but got {jax.tree.structure(state)}."
            )
        remaining = iter(entries)
        return [next(remaining) if stateful else None for stateful in self.stateful]


def transformation(
    *stages: Stage, weight_stream: int | None = None
) -> optax.GradientTransformationExtraArgs:
    """Runs `stages` in one compiled call, then rounds with `weight_stream`'s noise, if any."""
    return optax.GradientTransformationExtraArgs(
        _Init(stages, weight_stream), _Update(stages, weight_stream)
    )
