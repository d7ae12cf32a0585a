"""The loss and its backward pass, as one flat program."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Effect, Jaxpr, JaxprEqn, Var, jaxpr_as_fun, jaxprs_in_params, subjaxprs

from adam_jax.backward.axes import SUMS, holds_matrices
from adam_jax.backward.program import Program, body_of, replaced
from adam_jax.replay import Atom, size_of, variables
from adam_jax.trees import with_items


class Model(Program):
    """The loss, differentiated with respect to the `trained` places among the weights.

    Attributes:
        seed: The cotangent of the loss, from which a backward pass starts.
        results: The value of the loss, and then the arrays of its `aux`.
        gradients: For each trained place.
    """

    def __init__(self, loss: Jaxpr, weights: list[Var], trained: list[int]) -> None:
        super().__init__()
        self._may_be_stacks = set(filter(holds_matrices, weights))

        def differentiated(seed: Array, *weights: Array) -> tuple:
            def of_trained(chosen: dict[int, Array]) -> tuple[Array, list[Array]]:
                value, *aux = jaxpr_as_fun(loss)(*with_items(weights, chosen))
                return value, aux

            value, backward, aux = jax.vjp(
                of_trained, {place: weights[place] for place in trained}, has_aux=True
            )
            return value, aux, backward(seed)

        self.seed = Var(loss.out_avals[0])
        outputs = self.apply(differentiated, self.seed, *weights)
        self.results = outputs[: len(loss.outvars)]
        self.gradients: dict[int, Var] = {}
        taken = {self.seed}
        for place, gradient in zip(trained, outputs[len(loss.outvars) :], strict=True):
            if not isinstance(gradient, Var) or gradient in taken:  # Each needs a name of its own.
                gradient, *_ = variables(self.apply(jnp.copy, gradient))
            self.gradients[place] = gradient
            taken.add(gradient)

    def add(self, equation: JaxprEqn, inputs: list[Atom]) -> Sequence[Atom]:
        name, settings = equation.primitive.name, equation.params
        if name == "remat2" and _has_scan(body_of(equation)):
            # The barrier is what keeps XLA from reusing the forward pass, as a checkpoint must.
            is_kept_apart = settings["differentiated"] and settings["prevent_cse"]
            return self.call(body_of(equation), self._barrier(inputs) if is_kept_apart else inputs)
        if name == "optimization_barrier":
            return self._barrier(inputs)
        return super().add(equation, inputs)

    def append(self, equation: JaxprEqn, inputs: list[Atom]) -> Sequence[Atom]:
        if hidden := _effects_on_constants(equation):
            equation = equation.replace(effects=equation.effects | hidden)
        results = super().append(equation, inputs)
        if equation.primitive.name not in (*SUMS, "scan"):  # These make activations.
            sizes = {size_of(var) for var in self._may_be_stacks.intersection(variables(inputs))}
            self._may_be_stacks.update(x for x in variables(results) if size_of(x) in sizes)
        return results

    def _barrier(self, inputs: list[Atom]) -> list[Atom]:
        """A barrier on all but stacks, which a loop must read from the buffer it overwrites."""
        held = [
            var
            for var in dict.fromkeys(variables(inputs))
            if isinstance(var.aval, ShapedArray) and var not in self._may_be_stacks
        ]
        copies = dict(zip(held, self.barrier(held), strict=True))
        return replaced(inputs, copies)

    def split(self) -> tuple[list[JaxprEqn], list[JaxprEqn]]:
        """The forward pass, and the backward pass, which is all that depends on the seed.

        An effect may depend on an earlier one, as a `Ref`'s read does on its write.
        """
        reached, forward, backward, has_effects = {self.seed}, [], [], False
        for equation in self.equations:
            follows_effect = has_effects and equation.effects
            if follows_effect or not reached.isdisjoint(variables(equation.invars)):
                backward.append(equation)
                reached.update(equation.outvars)
                has_effects |= bool(equation.effects)
            else:
                forward.append(equation)
        return forward, backward


def _effects_on_constants(equation: JaxprEqn) -> set[Effect]:
    """JAX does not list them for a `Ref` that a custom derivative in a loop has closed over."""
    effects: set[Effect] = set()
    for body in jaxprs_in_params(equation.params):
        if any(isinstance(constant, jax.Ref) for constant in body.consts):
            effects |= body.effects
        effects = effects.union(*map(_effects_on_constants, body.eqns))
    return effects


def _has_scan(jaxpr: Jaxpr) -> bool:
    found = any(equation.primitive.name == "scan" for equation in jaxpr.eqns)
    return found or any(map(_has_scan, subjaxprs(jaxpr)))
