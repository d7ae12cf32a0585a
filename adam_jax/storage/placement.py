"""Where arrays live: on which devices, and in their memory or the host's."""

import jax
import jax.numpy as jnp
import optax
from jax import Array


def is_on_host(leaf: object) -> bool:
    return isinstance(leaf, Array) and jax.typeof(leaf).memory_space == jax.memory.Space.Host


def fetched(tree: optax.Params) -> optax.Params:
    """`tree` in device memory."""
    return jax.tree.map(
        lambda x: jax.device_put(x, jax.memory.Space.Device) if is_on_host(x) else x, tree
    )


def to_host(leaf: Array) -> Array:
    return jax.device_put(leaf, jax.memory.Space.Host)


def arrays_to_host(tree: optax.Params) -> optax.Params:
    """Counts and other scalars stay on the device."""
    return jax.tree.map(lambda x: to_host(x) if jnp.ndim(x) and not is_on_host(x) else x, tree)


def returned(new: optax.Params, old: optax.Params) -> optax.Params:
    """`new`, in the memory that `old` came from."""
    if not any(map(is_on_host, jax.tree.leaves(old))):
        return new
    return jax.tree.map(lambda x, was: to_host(x) if is_on_host(was) else x, new, old)


def chosen(condition: Array | None, new: optax.Params, old: optax.Params) -> optax.Params:
    """`old` if `condition` is False, and otherwise `new`, in whichever memory each array is."""
    if condition is None:
        return new

    def choose(x: Array, was: Array) -> Array:
        return x if x is was else returned(jnp.where(condition, *fetched((x, was))), was)

    return jax.tree.map(choose, new, old)


def sharded_like(weight: Array, value: Array) -> Array:
    """`value` in the weight's shape, with the sharding that XLA will find for the weight.

    Under jit, `full_like` would not depend on the weight, and would lose its sharding. XLA finds
    that these comparisons are false only after it has spread shardings, and then drops the weight.
    """
    # With the CPU's comparison a GPU loses the sharding, and with the other a CPU keeps the weight.
    never = jax.lax.platform_dependent(
        weight.real,
        cpu=lambda x: x.astype(jnp.uint8) < 0,
        default=lambda x: (x != 0).astype(jnp.int32) < (x != 0).astype(jnp.int32),
    )
    # With `value` in both branches, a GPU would drop the comparison early, and lose the sharding.
    return jnp.where(never, jnp.logical_not(value).astype(value.dtype), value)


def state_for(weight: Array, value: Array, offload: bool) -> Array:
    """A new array of state, full of `value`, where the weight's state belongs."""
    array = sharded_like(fetched(weight), value)
    return to_host(array) if offload or is_on_host(weight) else array


def placed_like(array: Array, like: Array | jax.ShapeDtypeStruct) -> Array:
    """`array` where `like` is, if `like` was put somewhere on purpose."""
    if isinstance(like, jax.core.Tracer):
        return to_host(array) if is_on_host(like) else array
    sharding = getattr(like, "sharding", None)
    abstract = isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)
    if sharding is None or abstract or not getattr(like, "committed", True):
        return array
    if is_on_host(like):
        # An array that Orbax restored to the host has a type that does not say so until it moves.
        return to_host(jax.device_put(array, sharding.with_memory_kind("device")))
    return jax.device_put(array, sharding)


def apart_on_a_cpu[Tree](tree: Tree) -> Tree:
    """The same arrays. On a CPU, XLA fuses nothing across this, and sees each as a new one."""
    return jax.lax.platform_dependent(tree, cpu=jax.lax.optimization_barrier, default=lambda x: x)
