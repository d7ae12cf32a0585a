"""Runs a scan together with the work on its stacked results, so that those are never whole."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend.core import JaxprEqn, Literal, Var, jaxpr_as_fun

from adam_jax import replay
from adam_jax.backward.axes import REDUCTIONS, Axes, on_one_layer, operand_axes
from adam_jax.backward.loops import Layered, Loop
from adam_jax.replay import Atom, scan_operands, type_of
from adam_jax.storage.dtypes import widen
from adam_jax.storage.placement import is_on_host


def run_fused(
    loop: Loop, known: dict[Var, Array], wanted: Sequence[Var], overwritten: dict[Var, Var]
) -> None:
    """Adds the scan's carry, the totals and the `wanted` arrays to `known`.

    Each wanted array is written layer by layer into a buffer, which is the one that it overwrites.
    """
    axes, totals = [loop.axes[var] for var in wanted], [total for total, _ in loop.totals]
    first = loop.length - 1 if loop.scan.params["reverse"] else 0

    def one_layer(state: tuple[list[Array], ...], turn: tuple[Array, dict]) -> tuple[tuple, None]:
        (carry, buffers, sums), (index, refs) = state, turn
        # Unless the old values are read from the buffers, XLA keeps a copy of them.
        triples = zip(wanted, axes, buffers, strict=True)
        old = {(overwritten[var], axis): x for var, axis, x in triples if var in overwritten}
        slicer = _Slicer(loop, index, known, old)

        carry, ys = slicer.body(carry, refs)
        # If XLA fused the update with the writes, it would need a copy of each buffer.
        new, parts = jax.lax.optimization_barrier(slicer.after(ys, wanted))
        buffers = list(map(functools.partial(_put, index), buffers, new, axes))
        sums = [
            jax.lax.select(index == first, part, REDUCTIONS[total.primitive.name](so_far, part))
            for total, so_far, part in zip(totals, sums, widen(parts), strict=True)
        ]
        return (carry, buffers, sums), None

    buffers = [
        known[overwritten[var]] if var in overwritten else replay.zeros(var) for var in wanted
    ]
    sums = widen([replay.zeros(total.outvars[0]) for total in totals])
    (end, buffers, sums), _ = _over_layers(
        loop, known, one_layer, (_start(loop, known), buffers, sums)
    )
    known.update(zip([*loop.scan.outvars[: len(end)], *wanted], [*end, *buffers], strict=True))
    for total, value in zip(totals, sums, strict=True):
        known[total.outvars[0]] = value.astype(type_of(total.outvars[0]).dtype)


def run_on_slices(loop: Loop, known: dict[Var, Array]) -> list[Array]:
    """The scan's results. A stack that is cast or transposed on its way in is not copied."""

    def one_layer(carry: list[Array], turn: tuple[Array, dict]) -> tuple[list[Array], list[Array]]:
        return _Slicer(loop, turn[0], known, {}).body(carry, turn[1])

    end, ys = _over_layers(loop, known, one_layer, _start(loop, known))
    return [*end, *ys]


def total_by_layers(
    reduction: JaxprEqn,
    axes: Axes,
    layers: int,
    producers: dict[Var, JaxprEqn],
    known: dict[Var, Array],
) -> list[Array]:
    """The reduction's result, from a loop that does nothing else."""
    (scan,) = jax.make_jaxpr(lambda: jax.lax.scan(lambda *_: ((), ()), (), length=layers))().eqns
    run_fused(Loop(scan, producers, totals=[(reduction, axes)]), own := dict(known), [], {})
    return [own[var] for var in reduction.outvars]


def _start(loop: Loop, known: dict[Var, Array]) -> list[Array]:
    return [replay.read(atom, known) for atom in scan_operands(loop.scan).carry]


def _over_layers[Carry](
    loop: Loop, known: dict[Var, Array], body: Callable, start: Carry
) -> tuple[Carry, list[Array]]:
    """Each turn gets its index, and its part of any scanned `Ref`, which only a scan can cut."""
    stacked = enumerate(replay.read(atom, known) for atom in scan_operands(loop.scan).stacked)
    refs = {place: value for place, value in stacked if isinstance(value, jax.Ref)}
    order = {name: loop.scan.params[name] for name in ("reverse", "unroll")}
    return jax.lax.scan(body, start, (jnp.arange(loop.length, dtype=jnp.int32), refs), **order)


@functools.partial(jax.jit, static_argnums=3, inline=True)  # Stacks that are alike share a trace.
def _put(index: Array, buffer: Array, layer: Array, axis: int) -> Array:
    buffer = jax.lax.dynamic_update_slice_in_dim(
        buffer, layer, index * layer.shape[axis], axis, allow_negative_indices=False
    )
    if is_on_host(buffer):
        return buffer
    # Left to choose, a GPU may transpose a whole stack for the loop, which takes a copy of it.
    by_rows = functools.partial(with_layout_constraint, layouts=Layout(tuple(range(buffer.ndim))))
    return jax.lax.platform_dependent(buffer, cuda=by_rows, default=lambda buffer: buffer)


@functools.partial(jax.jit, static_argnums=(2, 3), inline=True)
def _cut(index: Array, whole: Array, axis: int, layers: int) -> Array:
    if (*jax.typeof(whole).sharding.spec, *[None] * whole.ndim)[axis]:
        raise ValueError(
            f"An array of the shape {whole.shape} is sharded by layers, so one device would "
            "hold all of a layer. Shard the stacks and their state along another axis."
        )
    size = whole.shape[axis] // layers
    return jax.lax.dynamic_slice_in_dim(
        whole, index * size, size, axis, allow_negative_indices=False
    )


@dataclasses.dataclass
class _Slicer:
    """Gives one layer of any value, and where it can, computes no more than that layer."""

    loop: Loop
    index: Array
    known: dict[Var, Array]
    buffers: dict[Layered, Array]
    made: dict[Layered, Array] = dataclasses.field(default_factory=dict)
    returned: list[Array] = dataclasses.field(default_factory=list)  # The last sent to the host.

    def body(self, carry: list[Array], refs: dict[int, Array]) -> tuple[list[Array], list[Array]]:
        """One turn of the scan as it was, which gives its carry and its stacked results."""
        operands = scan_operands(self.loop.scan)
        constants = [self.of(atom, None) for atom in operands.constants]
        xs = [
            refs[place] if place in refs else jax.lax.squeeze(self.of(atom, 0), [0])
            for place, atom in enumerate(operands.stacked)
        ]
        outputs = jaxpr_as_fun(self.loop.scan.params["jaxpr"])(*constants, *carry, *xs)
        return outputs[: len(carry)], outputs[len(carry) :]

    def after(self, ys: list[Array], wanted: Sequence[Var]) -> tuple[list[Array], list[Array]]:
        """From the scan's own results, this layer of each wanted array and of each total."""
        axes = self.loop.axes
        stacked = self.loop.scan.outvars[len(scan_operands(self.loop.scan).carry) :]
        self.made |= {
            (var, 0): jax.lax.expand_dims(y, [0]) for var, y in zip(stacked, ys, strict=True)
        }
        for equation in self.loop.inside:
            self._make(equation, axes[equation.outvars[0]])
        parts = [
            replay.bind(total, list(map(self.of, total.invars, its_axes)))[0]
            for total, its_axes in self.loop.totals
        ]
        return [self.of(var, axes[var]) for var in wanted], parts

    def of(self, atom: Atom, axis: int | None) -> Array:
        if axis is None:
            return replay.read(atom, self.known)
        if isinstance(atom, Literal):
            return _cut(self.index, atom.val, axis, self.loop.length)
        for (var, along), operands in self.loop.in_order((atom, axis), self.made):
            if operands is None:
                whole = self.buffers.get((var, along), self.known[var])
                if is_on_host(whole) and self.returned:
                    # Without this, XLA would fetch a layer of every stack at once.
                    self.index, _ = jax.lax.optimization_barrier((self.index, self.returned))
                self.made[var, along] = _cut(self.index, whole, along, self.loop.length)
            else:
                self._make(self.loop.producers[var], along)  # XLA then drops the whole array.
        return self.made[atom, axis]

    def _make(self, equation: JaxprEqn, axis: int) -> None:
        axes = cast(Axes, operand_axes(equation, axis, self.loop.length))
        inputs = list(map(self.of, equation.invars, axes))
        results = on_one_layer(equation, inputs, axis, self.index, self.loop.length)
        if equation.primitive.name == "device_put" and is_on_host(results[0]):
            self.returned = results
        self.made.update(((var, axis), x) for var, x in zip(equation.outvars, results, strict=True))
