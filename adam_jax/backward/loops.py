"""Moves the work on a scan's stacked results into the scan, so that they are never whole."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.extend.core import JaxprEqn, Literal, Var, jaxpr_as_fun

from adam_jax import replay
from adam_jax.backward.axes import REDUCTIONS, on_one_layer, operand_axes
from adam_jax.replay import Atom, scan_operands, shape_of, type_of, variables
from adam_jax.storage.placement import is_on_host

Output = TypeVar("Output")
Layers: TypeAlias = dict[tuple[Var, int], Array]  # For a variable and the axis of its layers.


@dataclasses.dataclass(frozen=True)
class Loop:
    """A scan, and a program's other equations sorted by when they can run."""

    scan: JaxprEqn
    producers: dict[Var, JaxprEqn]  # For the whole program.
    axes: dict[Var, int]  # The values that are made layer by layer, and where their layers lie.
    before: list[JaxprEqn]
    inside: list[JaxprEqn]
    totals: list[JaxprEqn]  # Reductions to a scalar, of which each layer gives a part.
    after: list[JaxprEqn]

    @classmethod
    def around(
        cls,
        scan: JaxprEqn,
        equations: list[JaxprEqn],
        scans: list[JaxprEqn],
        producers: dict[Var, JaxprEqn],
    ) -> "Loop":
        """`scans` are the loops of the model, which keep their order."""
        place, carried = equations.index(scan), len(scan_operands(scan).carry)
        stacked = dict.fromkeys(scan.outvars[carried:], 0)
        loop = cls(scan, producers, stacked, equations[:place], [], [], [])
        late = set(scan.outvars[:carried])
        for equation in equations[place + 1 :]:
            inputs, name = variables(equation.invars), equation.primitive.name
            waits = equation.effects or equation in scans or not late.isdisjoint(inputs)
            if not waits and loop.axes.keys().isdisjoint(inputs):
                loop.before.append(equation)
            elif not waits and (axis := loop.result_axis(equation)) is not None:
                loop.inside.append(equation)
                loop.axes.update(dict.fromkeys(equation.outvars, axis))
            else:
                is_total = not waits and name in REDUCTIONS and not shape_of(equation.outvars[0])
                (loop.totals if is_total else loop.after).append(equation)
                late.update(equation.outvars)
        return loop

    @property
    def length(self) -> int:
        return self.scan.params["length"]

    def result_axis(self, equation: JaxprEqn) -> int | None:
        """Where the layers lie in the result, if it can be made layer by layer."""
        given = [None if isinstance(x, Literal) else self.axes.get(x) for x in equation.invars]
        for axis in range(len(shape_of(equation.outvars[0]))):
            needed = operand_axes(equation, axis, self.length)
            if needed and all(a in (None, b) for a, b in zip(given, needed, strict=True)):
                return None if self._adds_a_whole_gradient(equation, axis) else axis
        return None

    def _adds_a_whole_gradient(self, equation: JaxprEqn, axis: int) -> bool:
        """A weight that has another use gets a second gradient, which may be in memory whole."""
        size = type_of(equation.outvars[0]).size

        def is_whole(atom: Atom, axis: int | None) -> bool:
            if axis is None or isinstance(atom, Literal) or atom not in self.producers:
                return False
            if (axes := self.repeatable(atom, axis)) is None:
                return type_of(atom).size >= size
            return any(map(is_whole, self.producers[atom].invars, axes))

        terms = [var for var in variables(equation.invars) if var not in self.axes]
        return equation.primitive.name == "add_any" and any(is_whole(x, axis) for x in terms)

    def repeatable(self, var: Var, axis: int) -> list[int | None] | None:
        """The axes of its operands, if the loop can compute one layer of `var` again."""
        producer = self.producers.get(var)
        # A product's operands may be activations, which would all be computed again.
        if producer is None or producer.primitive.name == "dot_general":
            return None
        return operand_axes(producer, axis, self.length)

    def needed_whole(self, outputs: Iterable[Atom]) -> list[Var]:
        used = variables([*outputs, *(x for equation in self.after for x in equation.invars)])
        return [var for var in dict.fromkeys(used) if var in self.axes]

    def run(self, known: dict[Var, Array], wanted: Sequence[Var], old: dict[Var, Var]) -> None:
        """Adds the loop's results to `known`. Each `wanted` array overwrites its `old` one."""
        replay.evaluate(self.before, known, replay.bind)
        operands, axes = scan_operands(self.scan), [self.axes[var] for var in wanted]
        constants, start = ([replay.read(x, known) for x in atoms] for atoms in operands[:2])

        def one_layer(state: tuple[list[Array], list[Array]], index: Array) -> tuple[tuple, list]:
            carry, stacks = state
            # Unless the old values are read from the loop's carry, XLA keeps a copy of them.
            triples = zip(wanted, axes, stacks, strict=True)
            carried = {(old[var], axis): stack for var, axis, stack in triples if var in old}
            slicer = functools.partial(_Slicer, self, index, known, carried)

            layer = slicer()
            xs = [layer.of(x, 0)[0] for x in operands.stacked]
            outputs = jaxpr_as_fun(self.scan.params["jaxpr"])(*constants, *carry, *xs)
            carry, ys = outputs[: len(carry)], outputs[len(carry) :]
            new, parts = _stored(lambda: self._after_body(slicer(), ys, wanted), index, stacks)
            return (carry, list(map(functools.partial(_put, index), stacks, new, axes))), parts

        stacks = [known[old[var]] if var in old else _zeros(var) for var in wanted]
        order = {name: self.scan.params[name] for name in ("reverse", "unroll")}
        end, parts = jax.lax.scan(one_layer, (start, stacks), jnp.arange(self.length), **order)
        known.update(zip([*self.scan.outvars[: len(start)], *wanted], sum(end, []), strict=True))
        for total, part in zip(self.totals, parts, strict=True):
            over_layers = total.replace(params={**total.params, "axes": (0,)})
            (known[total.outvars[0]],) = replay.bind(over_layers, [part])

    def _after_body(
        self, layer: "_Slicer", ys: Sequence[Array], wanted: Sequence[Var]
    ) -> tuple[list[Array], list[Array]]:
        """One layer of each wanted array, and its part of each total."""
        for var, y in zip(self.scan.outvars[::-1], ys[::-1], strict=False):
            layer.made[var, 0] = y[None]
        for equation in self.inside:
            layer.make(equation, self.axes[equation.outvars[0]])
        parts = [
            replay.bind(total, [layer.of(x, self.axes[x]) for x in variables(total.invars)])[0]
            for total in self.totals
        ]
        return [layer.of(var, self.axes[var]) for var in wanted], parts


def _stored(compute: Callable[[], Output], index: Array, stacks: list[Array]) -> Output:
    """Has XLA finish these results first. Fused with the writes, they need a copy of each stack."""
    if jax.__version_info__ >= (0, 11) or any(map(is_on_host, stacks)):
        return jax.lax.optimization_barrier(compute())
    # On a CPU, jax 0.10 drops a barrier too early. It keeps a branch, but not with host arrays.
    return jax.lax.cond(index >= 0, compute, lambda: optax.tree.zeros_like(jax.eval_shape(compute)))


def _put(index: Array, stack: Array, layer: Array, axis: int) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(
        stack, layer, index * layer.shape[axis], axis, allow_negative_indices=False
    )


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
    carried: Layers
    made: Layers = dataclasses.field(default_factory=dict)
    returned: list[Array] = dataclasses.field(default_factory=list)  # The last sent to the host.

    def of(self, atom: Atom, axis: int | None) -> Array:
        if axis is None:
            return replay.read(atom, self.known)
        if isinstance(atom, Literal):
            return self._cut(atom.val, axis)
        if (atom, axis) not in self.made:
            if self._can_repeat(atom, axis):  # XLA then drops the whole array.
                self.make(self.loop.producers[atom], axis)
            else:
                whole = self.carried.get((atom, axis), self.known[atom])
                self.made[atom, axis] = self._cut(whole, axis)
        return self.made[atom, axis]

    def _can_repeat(self, var: Var, axis: int) -> bool:
        """The operands of what an earlier loop has made are gone."""
        if self.loop.repeatable(var, axis) is None:
            return False
        return all(x in self.known for x in variables(self.loop.producers[var].invars))

    def make(self, equation: JaxprEqn, axis: int) -> None:
        axes = operand_axes(equation, axis, self.loop.length) or ()
        inputs = list(map(self.of, equation.invars, axes))
        is_fetch = equation.primitive.name == "device_put" and is_on_host(inputs[0])
        if is_fetch and self.returned:  # Or XLA would fetch a layer of every stack at once.
            inputs, _ = jax.lax.optimization_barrier((inputs, self.returned))
        results = on_one_layer(equation, inputs, axis, self.index, self.loop.length)
        if equation.primitive.name == "device_put" and is_on_host(results[0]):
            self.returned = results
        self.made.update(((var, axis), x) for var, x in zip(equation.outvars, results, strict=True))

    def _cut(self, whole: Array, axis: int) -> Array:
        size = whole.shape[axis] // self.loop.length
        return jax.lax.dynamic_slice_in_dim(
            whole, self.index * size, size, axis, allow_negative_indices=False
        )
