"""Why a step would lose the saving, in terms of the user's weights, model and optimizer."""

from collections.abc import Sequence

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, jaxprs_in_params

from adam_jax.backward.stacks import Use

_CAUSES = {
    "nested": (
        "its scan stands inside another loop, a cond or a shard_map. Move the scan outside. For "
        "microbatches, use optax.MultiSteps"
    ),
    "picked": "the loop picks each layer out by its index. Pass the stack as the scan's input",
    "reworked": (
        "the loss stacks it, reorders it, or does other work on it outside the scan, such as a "
        "penalty that mixes layers. Keep its layers stacked in the params, pass them all to the "
        "scan and move that work inside, or take the usual step"
    ),
    "repeated": (
        "the loss scans it, or parts of it, more than once. Join the batches into one forward "
        "pass if there are two, as in DPO. Otherwise take the usual step"
    ),
}


def of_model(weight: str, uses: Sequence[Use]) -> ValueError:
    others = [use for use in uses if use != "scan"]
    cause = others[0] if others else "repeated" if len(uses) > 1 else "reworked"
    return ValueError(
        f"{weight} is scanned, but cannot be updated in its loop, as {_CAUSES[cause]}."
    )


def of_sliced_stack(weight: str) -> ValueError:
    return ValueError(
        f"The loss takes {weight} apart by index, so all of its gradient would be in memory. Pass "
        "it to jax.lax.scan, or keep its parts in a list in the params, or take the usual step."
    )


def of_optimizer(weight: str, equation: JaxprEqn) -> ValueError:
    return ValueError(
        f"The optimizer cannot update {weight} one layer at a time, as it needs several layers' "
        f"gradients at once{_place_of(equation)}. A matrix decomposition, sorting, random noise or "
        "a callback can. Keep that part of the optimizer from the stack with optax.partition, or "
        "take the usual step."
    )


def of_joined_gradients(equation: JaxprEqn) -> ValueError:
    return ValueError(
        f"The optimizer joins most of the gradients into one array{_place_of(equation)}, so "
        "they would all be in memory. Remove optax.flatten or its like, or take the usual step."
    )


def of_repeated_effect(equation: JaxprEqn) -> ValueError:
    for body in jaxprs_in_params(equation.params):
        if inner := [e for e in body.eqns if e.effects]:
            return of_repeated_effect(inner[0])
    return ValueError(
        "The optimizer needs a total over the gradients, such as their norm, which takes one more "
        f"backward pass. That would repeat a callback or a use of a Ref{_place_of(equation)}. "
        "Return what it reports as aux, or take the usual step."
    )


def _place_of(equation: JaxprEqn) -> str:
    place = source_info_util.summarize(equation.source_info)
    return f", at {place}" if place else ""
