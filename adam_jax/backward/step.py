"""`step_in_backward` traces the usual step, and moves each layer's update into its loop."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array

from adam_jax import replay, trees
from adam_jax.backward import frameworks, running
from adam_jax.backward.rewriting import Plan, Rewritten, rewritten
from adam_jax.backward.usual import Optimizer
from adam_jax.hyperparameters import Number
from adam_jax.storage import derivatives


def step_in_backward(
    loss: Callable, tx: Optimizer, *, max_norm: Number | None = None, has_aux: bool = False
) -> "Step":
    """Makes a training step that never holds the gradients of all layers at once.

    Each layer is updated as soon as the backward pass has its gradient. If `tx` needs a total
    over the gradients, as clipping does, an earlier backward pass measures it. The result is the
    usual step's, with the same model and the same kind of state. Jit it, and donate those two:

        step = jax.jit(adam_jax.step_in_backward(loss, tx), donate_argnums=(0, 1))
        params, state, value, grad_norm = step(params, state, batch)

    The params and the state may also be an Equinox model and its state, or an NNX model and its
    `nnx.Optimizer`. `grad_norm` is the global norm of the gradients that `tx` reads, as it gets
    them. It is an error if a scanned weight cannot be updated in its loop. Before it is jitted,
    the step has a method `plan`, which takes the same arguments and says what it will do.

    Args:
        loss: A function of the params, and of the step's arguments after the state.
        tx: Any optimizer, ours or Optax's. If it takes extra arguments, `value` is the loss.
        max_norm: Short for clipping to this global norm before `tx`, and for skipping a step whose
            norm is not finite. With a loss scale or `MultiSteps`, clip inside `tx` instead.
        has_aux: `loss` returns a pair, and so `value` is one.
    """
    if not isinstance(max_norm, jax.core.Tracer | None) and (
        callable(max_norm) or not max_norm > 0
    ):
        raise ValueError(f"max_norm must be above 0, or None for no clipping, but got {max_norm}.")
    return Step(loss, tx, max_norm, has_aux)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Step:
    loss: Callable
    tx: Optimizer
    max_norm: Number | None
    has_aux: bool

    __name__ = "step"

    def __call__(
        self, params: optax.Params, state: optax.OptState, /, *args: object, **kwargs: object
    ) -> tuple[optax.Params, optax.OptState, Array | tuple, Array]:
        problem, program, loss_results = self._rewritten(params, state, (args, kwargs))
        inputs = jax.tree.leaves((problem.params, problem.state))
        # Opening the calls has dropped their custom derivatives, those of our rounding among them.
        zero = derivatives.refuse(
            "Cannot differentiate through step_in_backward. Take the usual step.",
            (inputs, program.constants),
        )
        # The backward pass starts from this 1, so that the refusal is part of every gradient.
        stepped, of_loss, (norm,) = running.run(program, inputs, 1 + zero)
        value, aux = loss_results(of_loss)
        params, state, aux = problem.finish(*program.rebuilt(stepped), aux)
        return params, state, (value, aux) if self.has_aux else value, norm

    def plan(
        self, params: optax.Params, state: optax.OptState, /, *args: object, **kwargs: object
    ) -> Plan:
        """What the step would do with these arguments, whose arrays may be `ShapeDtypeStruct`s."""
        leaves, structure = jax.tree.flatten((params, state, (args, kwargs)))

        def planned(arrays: dict[int, Array]) -> Plan:
            given = jax.tree.unflatten(structure, trees.with_items(leaves, arrays))
            problem, program, _ = self._rewritten(*given)
            # Some causes of a refusal, such as a sharding, show only now.
            running.run(program, jax.tree.leaves((problem.params, problem.state)), jnp.ones([]))
            return program.plan

        arrays = {place: leaf for place, leaf in enumerate(leaves) if hasattr(leaf, "dtype")}
        return replay.trace(planned, arrays)[1]([])

    def _rewritten(
        self, params: optax.Params, state: optax.OptState, arguments: tuple
    ) -> tuple[frameworks.Problem, Rewritten, Callable]:
        if jax.sharding.get_abstract_mesh().manual_axes:
            raise ValueError(
                "Inside shard_map or pmap, step_in_backward would see only one device's gradients. "
                "Call it under jit, with sharded arrays."
            )
        problem = frameworks.unpacked(self._value_and_aux, self.tx, params, state, arguments)
        loss, loss_results = replay.trace(problem.loss, problem.params)
        program = rewritten(loss, self.tx, self.max_norm, problem.params, problem.state)
        return problem, program, loss_results

    def _value_and_aux(self, params: optax.Params, arguments: tuple) -> tuple[Array, object]:
        args, kwargs = arguments
        result = self.loss(params, *args, **kwargs)
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if is_pair != bool(self.has_aux):
            raise TypeError(
                "loss must return a scalar, or with has_aux=True, a scalar and its aux."
            )
        value, aux = result if is_pair else (result, None)
        kind = jax.typeof(value) if isinstance(value, Array | float) else None
        if kind is None or kind.shape or not jnp.issubdtype(kind.dtype, jnp.floating):
            raise TypeError(f"loss must return a real scalar, but got {kind or type(value)}.")
        value = jnp.asarray(value)
        return value, aux
