"""A notation for training runs. A `Case` prints as the code that makes it again."""

import dataclasses
import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import traverse_util

import adam_jax

STEPS = 8
FROZEN_STEPS = (2, 3)
NON_FINITE_STEP = 4
# Large leaves cost no more to compile than small ones, and their rounding noise averages out.
TABLE, STACK, VECTOR, SCALAR = (64, 64), (1, 128, 128), (4096,), ()


@dataclasses.dataclass(frozen=True, repr=False)
class Call:
    """A call that has not been made yet, such as `ours.adam(0.1)` or `theirs.clip(1.0)`."""

    library: str
    name: str
    args: tuple
    options: dict

    def __repr__(self):
        options = (f"{key}={value!r}" for key, value in self.options.items())
        return f"{self.library}.{self.name}({', '.join([*map(repr, self.args), *options])})"

    def with_options(self, **options):
        """None stands for an option's default, which is left out."""
        given = {key: x for key, x in (self.options | options).items() if x is not None}
        return dataclasses.replace(self, options=given)

    @property
    def is_our_chain(self):
        return (self.library, self.name) == ("ours", "chain")

    def calls(self):
        """This call and all those inside it."""
        yield self
        for argument in jax.tree.leaves((self.args, self.options)):
            if isinstance(argument, Call):
                yield from argument.calls()


@dataclasses.dataclass(frozen=True)
class Library:
    name: str

    def __getattr__(self, function):
        if function.startswith("_"):
            raise AttributeError(function)
        return lambda *args, **options: Call(self.name, function, args, {}).with_options(**options)


ours, theirs = Library("ours"), Library("theirs")


@dataclasses.dataclass(frozen=True)
class PerLeaf:
    """A mask or labels, given as a "tree", or as a function of each leaf's "path" or "dtype"."""

    values: tuple
    given_as: str = "tree"


@dataclasses.dataclass(frozen=True)
class AllBut:
    """A condition that fails on one step in each `period`."""

    period: int

    def __call__(self, step):
        return step % self.period != 1


class Leaf(NamedTuple):
    path: str
    dtype: str
    shape: tuple
    gradient: str = "dense"  # Or "rows", or "frozen", which is None on FROZEN_STEPS.


class Model(eqx.Module):
    count: object = None
    inner_state: object = None
    mu: object = None
    nu: object = None
    value: object = None


class Batch(NamedTuple):
    """One step's inputs, with an entry for each leaf."""

    grads: list
    rows: list


@dataclasses.dataclass(frozen=True, repr=False)
class Case:
    optimizer: Call
    leaves: tuple  # Sorted by path, which is the order in which JAX flattens them.
    container: str = "dict"
    jit: bool = True
    non_finite: str | None = None  # What the first leaf's gradient holds on NON_FINITE_STEP.
    convert_to: dict | None = None  # Options that the outermost part takes on at the checkpoint.

    def __repr__(self):
        return "Case(\n" + "".join(f"    {k}={v!r},\n" for k, v in vars(self).items()) + ")"

    def converted(self):
        return dataclasses.replace(self, optimizer=self.optimizer.with_options(**self.convert_to))

    def tree(self, values):
        """The case's container, with one value for each leaf."""
        box = outer = lambda x: x
        if self.container == "nnx":
            from flax import nnx

            box, outer = nnx.Param, nnx.State
        places = {leaf.path: box(0) for leaf in self.leaves}
        nested = traverse_util.unflatten_dict(places, sep="/")
        skeleton = Model(**nested) if self.container == "equinox" else outer(nested)
        return jax.tree.unflatten(jax.tree.structure(skeleton), values)

    def weights(self):
        random = np.random.default_rng(0)
        return [_signed(random.uniform(1.25, 1.5, x.shape), x.dtype) for x in self.leaves]

    def batches(self):
        random = np.random.default_rng(1)
        for step in range(STEPS):
            grads, rows = [], []
            for leaf in self.leaves:
                ids = self._ids(random) if leaf.gradient == "rows" else None
                shape = leaf.shape if ids is None else (len(ids), *leaf.shape[1:])
                # The size changes from step to step, so that wrong moments give wrong steps.
                g = _signed(random.uniform(0.025, 0.075, shape) * 2 ** (step % 3 - 1), leaf.dtype)
                if self.non_finite and step == NON_FINITE_STEP and not grads:
                    g.flat[0] = float(self.non_finite)
                grads.append(None if leaf.gradient == "frozen" and step in FROZEN_STEPS else g)
                rows.append(ids)
            yield Batch(grads, rows)

    def _ids(self, random):
        # A plain optax.chain does not add up repeated rows. The last rows are never read.
        repeats = (self.optimizer.library, self.optimizer.name) != ("theirs", "chain")
        return np.int32([*random.choice(TABLE[0] - 8, 31, replace=repeats), -1])

    def make(self):
        """The optimizer under test."""
        return self._made(self.optimizer)

    def _made(self, value):
        if isinstance(value, PerLeaf):
            return self._per_leaf(value)
        if not isinstance(value, Call):
            return value
        injects = value.name == "inject_hyperparams"
        call = value.args[0] if injects else value
        function = getattr({"ours": adam_jax, "theirs": optax}[call.library], call.name)
        if injects:
            function = optax.inject_hyperparams(function, call.options.keys() & {"mask"})
        args, options = jax.tree.map(self._made, (call.args, call.options))
        return function(*args, **options)

    def _per_leaf(self, given):
        tree = self.tree(given.values)
        if given.given_as == "path":
            by_path = dict(jax.tree.leaves_with_path(tree))
            return functools.partial(jax.tree.map_with_path, lambda path, _: by_path[path])
        if given.given_as == "dtype":
            by_dtype = dict(zip((leaf.dtype for leaf in self.leaves), given.values, strict=True))
            return functools.partial(jax.tree.map, lambda x: by_dtype.get(x.dtype.name, "mu"))
        return tree


def _signed(sizes, dtype):
    """Gradients share their weight's sign, as a sum that cancels would magnify rounding errors."""
    signs = (-1) ** np.arange(np.size(sizes)).reshape(np.shape(sizes))
    return np.array(signs * sizes, jnp.dtype(dtype))
