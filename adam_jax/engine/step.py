"""One step over a whole pytree."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import keystr

from adam_jax.engine.leaf import is_lossy, update_leaf
from adam_jax.engine.trees import Layout, numeric_only
from adam_jax.stages.base import Rule, Stage
from adam_jax.storage import derivative_guard
from adam_jax.storage.dtypes import is_complex, is_inexact, is_narrow, widened
from adam_jax.storage.formats import CONVERT_HINT, Packed
from adam_jax.storage.noise import leaf_seed


def _advanced(stage: Stage, state: Any, grads: Any) -> Any:
    """The stage's state one step on, with None for its moments."""
    if not all(hasattr(state, name) for name in stage.fields):
        raise TypeError(
            f"This optimizer needs a state with the fields {stage.fields}, but got a "
            f"{type(state).__name__}. Is it of another state_format? {CONVERT_HINT}"
        )
    if isinstance(stage.format, Packed):
        count, scale = optax.safe_increment(state.count), state.mu_scale
        if stage.format.narrow_mu:
            single = jax.lax.stop_gradient(_numbers_in(stage, scale.dtype))
            scale = single.typical_mu(count.astype(scale.dtype))
        scale = derivative_guard.passed_on(state.mu_scale, scale, (grads, stage))
        return type(state)(count, None, scale)
    return jax.tree.map(optax.safe_increment, _with_fields(state, dict.fromkeys(stage.fields)))


def _numbers_in(stage: Stage, dtype: np.dtype) -> Stage:
    return jax.tree.map(lambda number: jnp.asarray(number).astype(dtype), stage)


def _with_fields(state: Any, fields: dict[str, Any]) -> Any:
    return state._replace(**fields) if fields else state


def _counts(stages: tuple[Stage, ...], states: list[Any]) -> list[Array | None]:
    """The count that each stage goes by, which is the first leaf of its state, if any."""
    counts: list[Array | None] = []
    for stage, state in zip(stages, states, strict=True):
        counts.append(next(iter(jax.tree.leaves(state)), None) if stage.has_state else counts[-1])
    return counts


def _check_storage(stage: Stage, state: dict[str, Array], g: Array, path: Any) -> None:
    for position, name in enumerate(stage.fields):
        dtype = state[name].dtype
        if is_complex(g.dtype) and not is_complex(dtype):
            raise TypeError(
                f"grads{keystr(path)} is complex, which the state's {dtype} {name} cannot hold. "
                "Use complex params, and leave the state's format and dtype at their defaults."
            )
        if not stage.format.accepts(position, dtype):
            raise TypeError(
                f"This optimizer cannot keep {name}{keystr(path)} in {dtype}. {CONVERT_HINT}"
            )


def _common_dtype(*dtypes: np.dtype) -> np.dtype:
    inexact = set(filter(is_inexact, dtypes))
    return inexact.pop() if len(inexact) == 1 else widened(*inexact)


class _Step:
    """Decides how each leaf is treated, and shares one trace among leaves that are alike."""

    def __init__(
        self, stages: tuple[Stage, ...], old: list[Any], new: list[Any], weight_stream: int | None
    ):
        self.stages, self.old, self.new, self.weight_stream = stages, old, new, weight_stream
        self.counts = _counts(stages, new)
        self.holder = next((stage for stage in stages if stage.moments), None)
        self.noise_count = next((count for count in self.counts if count is not None), None)
        self.lacked_weights = False
        self.rules = functools.cache(self._rules)
        self.traced = functools.cache(self._traced)

    def _rules(self, real: np.dtype) -> list[tuple[Stage, Rule]]:
        rules = []
        for place, stage in enumerate(self.stages):
            count, old, new = self.counts[place], self.old[place], self.new[place]
            step = jnp.asarray(1 if count is None else count).astype(real)
            rule = _numbers_in(stage, real).rule(step)
            if isinstance(stage.format, Packed) and stage.format.narrow_mu:
                rule = rule.with_mu_in_units(old.mu_scale, jax.lax.stop_gradient(new.mu_scale))
            rules.append((stage, rule))
        return rules

    def _traced(
        self, selected: tuple[bool, ...], working: np.dtype, **options: Any
    ) -> Callable[..., Any]:
        rules = list(itertools.compress(self.rules(jnp.finfo(working).dtype), selected))
        return jax.jit(functools.partial(update_leaf, rules, working=working, **options))

    def frozen(self, state: dict[str, Any], weight: Any) -> Any:
        """Zeros for a None gradient, or None again where `init` had no leaf either."""
        stored = [*state.values()][-1:]
        if stored and not jax.tree.leaves(stored):
            return None
        return jax.tree.map(jnp.zeros_like, stored[0] if stored and weight is None else weight)

    def update(
        self,
        place: int,
        path: Any,
        g: Array,
        state: dict[str, Array],
        weight: Any,
        selected: tuple[bool, ...],
    ) -> tuple[Array, dict[str, Array]]:
        held = [tuple(state[name] for name in stage.fields) for stage in self.stages]
        weight_dtype = None if weight is None else weight.dtype
        if weight is None and self.holder:
            weight_dtype = self.holder.format.likely_weight_dtype(next(filter(None, held)))
        if weight_dtype is not None and not is_inexact(weight_dtype):
            return jnp.zeros_like(g, weight_dtype), state
        if g.dtype == jax.dtypes.float0:
            return jnp.zeros(g.shape, weight_dtype or jnp.int32), state

        for stage in self.stages:
            _check_storage(stage, state, g, path)
        dtypes = [g.dtype] if weight_dtype is None else [g.dtype, weight_dtype]
        rounds = self.weight_stream is not None
        if rounds and weight is None:
            self.lacked_weights |= any(is_narrow(x.dtype) for x in (g, state.get("nu", g)))
        rounds = rounds and weight is not None and is_narrow(weight.dtype)
        noisy = rounds or any(map(is_lossy, self.stages, held))
        if noisy and self.noise_count is None:
            raise TypeError(
                f"grads{keystr(path)} needs 16-bit rounding, but the state has no count for its "
                f"noise. Is it a checkpoint of Optax's? {CONVERT_HINT}"
            )
        precisions = [jnp.finfo(x.dtype).dtype for x in state.values() if is_inexact(x.dtype)]
        traced = self.traced(
            selected,
            widened(*dtypes, *precisions),
            output=_common_dtype(*dtypes),
            weight_stream=self.weight_stream if rounds else None,
        )
        seeds = (self.noise_count, leaf_seed(place)) if noisy else (None, None)
        return traced(g, state, weight, *seeds)


def step(
    stages: tuple[Stage, ...], weight_stream: int | None, grads: Any, states: list[Any], params: Any
) -> tuple[Any, list[Any], bool]:
    """The updates, the stages' new states, and whether rounding had to go without params."""
    layout, params = Layout(grads), numeric_only(params)
    blanks = [_advanced(stage, state, grads) for stage, state in zip(stages, states, strict=True)]
    columns = {
        name: layout.split(getattr(state, name), "the state")
        for stage, state in zip(stages, states, strict=True)
        for name in stage.fields
    }
    weights = [None] * len(layout.grads) if params is None else layout.split(params, "params")
    masks = [stage.selection(params) for stage in stages]
    masks = [mask if mask is None else layout.structure.flatten_up_to(mask) for mask in masks]

    leaves, updates = _Step(stages, states, blanks, weight_stream), []
    for place, g in enumerate(layout.grads):
        path, weight = layout.paths[place], weights[place]
        state = {name: column[place] for name, column in columns.items()}
        if g is None:
            updates.append(leaves.frozen(state, weight))
            continue
        selected = tuple(mask is None or mask[place] for mask in masks)
        update, state = leaves.update(place, path, g, state, weight, selected)
        updates.append(update)
        for name, array in state.items():
            columns[name][place] = array

    rebuild = layout.structure.unflatten
    states = [
        _with_fields(blank, {name: rebuild(columns[name]) for name in stage.fields})
        for stage, blank in zip(stages, blanks, strict=True)
    ]
    return rebuild(updates), states, leaves.lacked_weights
