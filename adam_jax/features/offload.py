"""State in host memory, which a step fetches and returns one leaf after another."""

from collections.abc import Sequence

import jax
import optax

from adam_jax.engine.kernel import Bound, Kernel, Leaf, Result
from adam_jax.storage import placement
from adam_jax.storage.writers import Writer


def on_the_host(state: optax.OptState) -> optax.OptState:
    """Moves a state that was restored to another memory."""
    for leaf in jax.tree.leaves(state):
        if isinstance(leaf, jax.core.Tracer) and leaf.ndim and not placement.on_host(leaf):
            # If such a state is donated, JAX ends the process when the result is on the host.
            raise ValueError(
                "With offload=True, a jitted step needs its state in host memory. Move a restored "
                "one there with adam_jax.convert_state(state, like=optimizer.init(params))."
            )
    return placement.arrays_to_host(state)


def _on_host(state: optax.OptState) -> list[jax.Array]:
    return list(filter(placement.on_host, jax.tree.leaves(state)))


def streamed(kernel: Kernel, earlier: Sequence[Result]) -> Kernel:
    """Fetches the leaf's state if it is on the host, once that of the `earlier` leaves is back."""

    def from_host(stages: Sequence[Bound], writer: Writer, leaf: Leaf) -> Result:
        state = old = leaf.stored, leaf.written
        if not _on_host(state):
            return kernel(stages, writer, leaf)
        if returned := next(filter(None, map(_on_host, reversed(earlier))), None):
            # Without this XLA fetches all leaves at once, and needs all the memory that was saved.
            state, _ = jax.lax.optimization_barrier((state, returned))
        stored, written = placement.fetched(state)
        result = kernel(stages, writer, leaf._replace(stored=stored, written=written))

        def put_back(
            new: optax.OptState, fetched: optax.OptState, old: optax.OptState
        ) -> optax.OptState:
            return jax.tree.map(
                lambda x, same, was: was if x is same else placement.returned(x, was),
                new,
                fetched,
                old,
            )

        return Result(
            result.update,
            put_back(result.stored, stored, old[0]),
            result.written and put_back(result.written, written, old[1]),
        )

    return from_host
