"""State in host memory, which a step fetches and returns one leaf after another."""

from collections.abc import Sequence

import jax
import optax

from adam_jax.engine.kernel import Kernel, Leaf, Result, StageAtStep
from adam_jax.storage import placement
from adam_jax.storage.writers import Writer


def moved_to_host(state: optax.OptState) -> optax.OptState:
    """Moves a state that was restored to another memory."""
    for leaf in jax.tree.leaves(state):
        if isinstance(leaf, jax.core.Tracer) and leaf.ndim and not placement.is_on_host(leaf):
            # If such a state is donated, JAX ends the process when the result is on the host.
            raise ValueError(
                "With offload=True, a jitted step must know that its state is in host memory. Pass "
                "a restored one through adam_jax.convert_state(state, like=optimizer.init(params))."
            )
    return placement.arrays_to_host(state)


def host_arrays(state: optax.OptState) -> list[jax.Array]:
    return list(filter(placement.is_on_host, jax.tree.leaves(state)))


def streamed(kernel: Kernel, after: list[jax.Array]) -> Kernel:
    """Fetches the leaf's state if it is on the host, once the arrays `after` are back there."""

    def from_host(stages: Sequence[StageAtStep], writer: Writer, leaf: Leaf) -> Result:
        state = leaf.stored, leaf.writer_state
        if not host_arrays(state):
            return kernel(stages, writer, leaf)
        if after:
            # Without this XLA fetches all leaves at once, and needs all the memory that was saved.
            state, _ = jax.lax.optimization_barrier((state, after))
        stored, writer_state = placement.fetched(state)
        new = kernel(stages, writer, leaf._replace(stored=stored, writer_state=writer_state))
        return Result(
            new.update,
            jax.tree.map(_put_back, new.stored, stored, leaf.stored),
            new.writer_state
            and jax.tree.map(_put_back, new.writer_state, writer_state, leaf.writer_state),
        )

    return from_host


def _put_back(new: jax.Array, fetched: jax.Array, old: jax.Array) -> jax.Array:
    """An array that has not changed then makes neither trip."""
    return old if new is fetched else placement.returned(new, old)
