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
from adam_jax.backward.axes import Axes, on_one_layer, operand_axes
from adam_jax.backward.loops import Loop
from adam_jax.replay import Atom, scan_operands, type_of, variables
from adam_jax.storage.placement import is_on_host

type ByAxis = dict[tuple[Var, int], Array]  # For a variable and the axis of its layers.


def run_fused(
    loop: Loop, known: dict[Var, Array], wanted: Sequence[Var], overwritten: dict[Var, Var]
) -> None:
    """Adds the scan's carry, the totals and the `wanted` arrays to `known`.

    Each wanted array is written layer by layer into a buffer, which is the one that it overwrites.
    """
    replay.evaluate(loop.before, known, replay.bind)
    axes = [loop.axes[var] for var in wanted]

    def one_layer(state: tuple[list[Array], list[Array]], index: Array) -> tuple[tuple, list]:
        carry, buffers = state
        # Unless the old values are read from the buffers, XLA keeps a copy of them.
        triples = zip(wanted, axes, buffers, strict=True)
        old = {(overwritten[var], axis): x for var, axis, x in triples if var in overwritten}
        slicer = functools.partial(_Slicer, loop, index, known, old)

        carry, ys = slicer().body(carry)
        # If XLA fused the update with the writes, it would need a copy of each buffer.
        new, parts = jax.lax.optimization_barrier(slicer().after(ys, wanted))
        buffers = list(map(functools.partial(_put, index), buffers, new, axes))
        return (carry, buffers), parts

    buffers = [known[overwritten[var]] if var in overwritten else _zeros(var) for var in wanted]
    (end, buffers), parts = _over_layers(loop, one_layer, (_start(loop, known), buffers))
    known.update(zip([*loop.scan.outvars[: len(end)], *wanted], [*end, *buffers], strict=True))
    for total, part in zip(loop.totals, parts, strict=True):
        over_layers = total.replace(params={**total.params, "axes": (0,)})
        (known[total.outvars[0]],) = replay.bind(over_layers, [part])


def run_on_slices(loop: Loop, known: dict[Var, Array]) -> None:
    """Runs the scan alone. A stack that is cast or transposed on its way in is then not copied."""
    end, ys = _over_layers(
        loop, lambda carry, index: _Slicer(loop, index, known, {}).body(carry), _start(loop, known)
    )
    known.update(zip(loop.scan.outvars, [*end, *ys], strict=True))


def _start(loop: Loop, known: dict[Var, Array]) -> list[Array]:
    return [replay.read(atom, known) for atom in scan_operands(loop.scan).carry]


def _over_layers[Output](loop: Loop, body: Callable, start: Output) -> tuple[Output, list[Array]]:
    order = {name: loop.scan.params[name] for name in ("reverse", "unroll")}
    return jax.lax.scan(body, start, jnp.arange(loop.length), **order)


def _put(index: Array, buffer: Array, layer: Array, axis: int) -> Array:
    buffer = jax.lax.dynamic_update_slice_in_dim(
        buffer, layer, index * layer.shape[axis], axis, allow_negative_indices=False
    )
    if is_on_host(buffer):
        return buffer
    # Left to choose, a GPU may transpose a whole stack for the loop, which takes a copy of it.
    by_rows = functools.partial(with_layout_constraint, layouts=Layout(tuple(range(buffer.ndim))))
    return jax.lax.platform_dependent(buffer, cuda=by_rows, default=lambda buffer: buffer)


def _zeros(var: Var) -> Array:
    kind = type_of(var)
    sharding = kind.sharding if any(kind.sharding.spec) else None
    return jnp.zeros(kind.shape, kind.dtype, out_sharding=sharding)


@dataclasses.dataclass
class _Slicer:
    """Gives one layer of any value, and where it can, computes no more than that layer."""

    loop: Loop
    index: Array
    known: dict[Var, Array]
    buffers: ByAxis
    made: ByAxis = dataclasses.field(default_factory=dict)
    returned: list[Array] = dataclasses.field(default_factory=list)  # The last sent to the host.

    def body(self, carry: list[Array]) -> tuple[list[Array], list[Array]]:
        """One turn of the scan as it was, which gives its carry and its stacked results."""
        operands = scan_operands(self.loop.scan)
        constants = [self.of(atom, None) for atom in operands.constants]
        xs = [self.of(atom, 0)[0] for atom in operands.stacked]
        outputs = jaxpr_as_fun(self.loop.scan.params["jaxpr"])(*constants, *carry, *xs)
        return outputs[: len(carry)], outputs[len(carry) :]

    def after(self, ys: list[Array], wanted: Sequence[Var]) -> tuple[list[Array], list[Array]]:
        """From the scan's own results, this layer of each wanted array and of each total."""
        axes = self.loop.axes
        stacked = self.loop.scan.outvars[len(scan_operands(self.loop.scan).carry) :]
        self.made |= {(var, 0): y[None] for var, y in zip(stacked, ys, strict=True)}
        for equation in self.loop.inside:
            self._make(equation, axes[equation.outvars[0]])
        parts = [
            replay.bind(total, [self.of(x, axes[x]) for x in variables(total.invars)])[0]
            for total in self.loop.totals
        ]
        return [self.of(var, axes[var]) for var in wanted], parts

    def of(self, atom: Atom, axis: int | None) -> Array:
        if axis is None:
            return replay.read(atom, self.known)
        if isinstance(atom, Literal):
            return self._cut(jnp.asarray(atom.val), axis)
        if (atom, axis) not in self.made:
            producer = self.loop.producers.get(atom)
            can_recompute = self.loop.axes_to_recompute(atom, axis) is not None
            # If an earlier loop has made the value, its operands are gone.
            if producer and can_recompute and self.known.keys() >= {*variables(producer.invars)}:
                self._make(producer, axis)  # XLA then drops the whole array.
            else:
                whole = self.buffers.get((atom, axis), self.known[atom])
                self.made[atom, axis] = self._cut(whole, axis)
        return self.made[atom, axis]

    def _make(self, equation: JaxprEqn, axis: int) -> None:
        axes = cast(Axes, operand_axes(equation, axis, self.loop.length))
        inputs = [self.of(*operand) for operand in zip(equation.invars, axes, strict=True)]
        moves = equation.primitive.name == "device_put"
        if moves and is_on_host(inputs[0]) and self.returned:
            # Without this, XLA would fetch a layer of every stack at once.
            inputs, _ = jax.lax.optimization_barrier((inputs, self.returned))
        results = on_one_layer(equation, inputs, axis, self.index, self.loop.length)
        if moves and is_on_host(results[0]):
            self.returned = results
        self.made.update(((var, axis), x) for var, x in zip(equation.outvars, results, strict=True))

    def _cut(self, whole: Array, axis: int) -> Array:
        if (*jax.typeof(whole).sharding.spec, *[None] * whole.ndim)[axis]:
            raise ValueError(
                f"An array of the shape {whole.shape} is sharded by layers, so one device would "
                "hold all of a layer. Shard the stacks and their state along another axis."
            )
        size = whole.shape[axis] // self.loop.length
        return jax.lax.dynamic_slice_in_dim(
            whole, self.index * size, size, axis, allow_negative_indices=False
        )
