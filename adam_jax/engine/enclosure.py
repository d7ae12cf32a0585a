"""How a chain reaches our optimizers inside Optax's wrappers.

A wrapper is a closure, so the chain cannot look into it. While it calls one, it therefore tells
any transformation of ours that runs there. That takes the chain's format, emits float32, and
leaves the weights to the chain.
"""

import dataclasses
from typing import NamedTuple

import jax
from jax import Array

from adam_jax.storage.formats import StateFormat


class Enclosure(NamedTuple):
    state_format: StateFormat
    surveying: bool = False  # The chain wants only the types of the state, with each `Claimed`.


# Unlike a context variable, this is a part of jit's cache key.
enclosure = jax.make_user_context(default_value=None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Claimed:
    """Marks, in a survey, an array whose dtype one of our optimizers has chosen."""

    array: Array
    has_count: bool = jax.tree.static()  # So it can round by itself.


def is_claimed(node: object) -> bool:
    return isinstance(node, Claimed)
