"""Hypothesis strategies for random optimizers, and for the trees that they train."""

import dataclasses
from random import Random

from hypothesis import strategies as st

from tests.core.random_cases import (
    SCALAR,
    STACK,
    TABLE,
    VECTOR,
    AllBut,
    Case,
    Leaf,
    PerLeaf,
    ours,
    theirs,
)
from tests.core.random_reference import ARRAYS, WITH_8_BITS

# Each is also the name of something in an optimizer's state, or in one of Flax's boxes.
KEYS = ["value", "count", "mu", "nu", "inner_state", "0"]
# A 16-bit weight that is rounded to nearest ignores a step of 3e-4, and a bfloat16 one of 2e-3.
RATES = [2e-3, 3e-4, 1e-2]
OPTIMIZERS = {
    "adam": [{}, {"b1": 0.5, "b2": 0.9, "eps": 0.01}],
    "adamw": [{"weight_decay": 0.3}, {"weight_decay": theirs.linear_schedule(0.5, 0.1, 6)}],
    "sgd": [{}, {"momentum": 0.5}, {"momentum": 0.9, "nesterov": True}],
    "rmsprop": [{}, {"momentum": 0.5}, {"bias_correction": True}, {"centered": True}],
    "nadamw": [{"weight_decay": 0.3}],
    "factored_adamw": [{"weight_decay": 0.3}, {"weight_decay": 0.1, "b2": 0.9, "eps": 0.01}],
    "adamax": [{}],
    "adamaxw": [{"weight_decay": 0.3}],
    "amsgrad": [{"b2": 0.9}],
    "adabelief": [{}],
    "radam": [{"b2": 0.9}],  # Optax's warm-up is inexact in float32 at the default.
    "lion": [{"weight_decay": 0.3}],
    "lamb": [{"weight_decay": 0.3}],
    "lp_adam": [{"p": 2.0, "b2": 0.9}],
    "adagrad": [{"initial_accumulator_value": 1e-3}],
}
# Optax's versions of the others raise an error for a None gradient.
TAKE_NONE = {"sgd", "rmsprop", "adamax", "adamaxw", "adabelief", "radam"}
SKIPPING = {"MultiSteps", "apply_every", "apply_if_finite"}
PARTIAL = {"masked", "partition", "conditionally_mask", "conditionally_transform"}
BRANCHING = {"MultiSteps", "apply_if_finite", "conditionally_mask", "conditionally_transform"}


@dataclasses.dataclass
class Choices:
    """Draws the parts of one optimizer."""

    random: Random
    leaves: tuple = ()
    daring: bool = False  # Whether to draw combinations that the manual does not promise.

    def pick(self, *options):
        return self.random.choice(options)

    def one_in(self, n):
        return self.random.randrange(n) == 0

    def avoids(self, *gradients):
        """Whether to leave out a part that cannot take these kinds of gradient."""
        return not self.daring and any(leaf.gradient in gradients for leaf in self.leaves)

    def tree(self, container):
        keys = [key for key in KEYS if container != "equinox" or key.isidentifier()]
        special, leaves = self.pick("dense", "dense", "dense", "frozen", "rows"), []
        for index in range(self.pick(1, 2, 2, 2, 3)):
            key = keys.pop(keys.index(self.pick(*keys)))
            path = f"{key}/{self.pick(*KEYS)}" if self.one_in(3) else key
            dtype = self.pick("float32", "bfloat16", "bfloat16", "float16")
            gradient = self.pick(special, "dense") if index else special
            shapes = (
                [TABLE]
                if gradient == "rows"
                else [TABLE, STACK, VECTOR, SCALAR][: 3 + (index == 1)]
            )
            leaves.append(Leaf(path, dtype, self.pick(*shapes), gradient))
        return tuple(sorted(leaves))

    def per_leaf(self, *values):
        # Optax calls a function on the gradients, where it would not see a frozen leaf.
        given_as = "tree" if self.avoids("frozen") else self.pick("tree", "tree", "path")
        return PerLeaf(tuple(self.pick(*values) for _ in self.leaves), given_as)

    def mask(self):
        return self.per_leaf(True, False) if self.one_in(2) else None

    def rate(self, factor=1):
        rate = round(self.pick(*RATES) * factor, 6)
        schedules = (theirs.linear_schedule(rate, end, 5) for end in (rate / 4, 0.0))
        return self.pick(rate, rate, *schedules)

    def formats_for(self, call):
        smallest = ["4bit"] * (call.name == "factored_adamw")
        return ["float32", "16bit", *["8bit", "8bit"] * _has_8_bits(call), *smallest]

    def formatted(self, call, one_in=4):
        if call.library == "theirs" or not self.one_in(one_in):
            return call
        return call.with_options(state_format=self.pick(*self.formats_for(call)))

    def named_optimizer(self, library=None):
        library = library or (ours if self.avoids("rows") else self.pick(ours, ours, theirs))
        left_out = {"adagrad"} if library is ours else {"lp_adam", "factored_adamw"}
        left_out |= {"lamb", "factored_adamw"} if self.avoids("rows") else set()
        if library is theirs and self.avoids("frozen"):
            left_out |= OPTIMIZERS.keys() - TAKE_NONE
        names = [*OPTIMIZERS, "adamw", "sgd", "factored_adamw"]
        name = self.pick(*(name for name in names if name not in left_out))
        options = self.pick(*OPTIMIZERS[name])
        if library is theirs:  # Optax's centered moments stay in float32, whatever the format.
            options = {**options, "centered": None}
        if "weight_decay" in options:
            options = {**options, "mask": self.mask()}
        # The gradients are about a twentieth, and these two do not divide by their size.
        rate = self.rate(20 if name in ("sgd", "radam") else 1)
        return self.formatted(getattr(library, name)(rate, **options))

    def stages(self, inherits):
        """Our stages, in the order that makes an optimizer of them."""
        moments, b2 = self.pick(
            (ours.scale_by_adam(0.8, 0.9), None),
            (ours.scale_by_adamax(0.8, 0.9), None),
            (ours.scale_by_moments(0.8, 0.9), 0.9),
            (ours.scale_by_infinity_norm(0.8, 0.9), None),
            (ours.scale_by_lp_norm(2.0, 0.8, 0.9), None),
        )
        stages = [self.formatted(moments)]
        if "adam" not in moments.name:
            stages.append(ours.bias_correction() if inherits else ours.bias_correction(0.8, b2))
        if self.one_in(2):
            stages.append(ours.add_decayed_weights(0.3, mask=self.mask()))
        return [*stages, ours.scale_by_learning_rate(self.rate())]

    def extra(self, *options):
        """One of `options`, or a part that suits either side of an optimizer. It may be wrapped."""
        options += (theirs.scale(0.5), theirs.scale_by_schedule(theirs.linear_schedule(1, 0.5, 4)))
        if not self.avoids("rows"):
            options += (theirs.trace(0.5), theirs.ema(0.5))
        if not self.avoids("rows", "frozen"):
            options += (theirs.apply_every(2), theirs.apply_every(3))
        part = self.pick(*options)
        if self.one_in(6):
            return theirs.masked(part, self.per_leaf(True, False))
        if self.one_in(6) and not self.avoids("rows", "frozen"):
            return theirs.conditionally_transform(part, AllBut(3))
        return part

    def parts(self, depth, inherits):
        """The parts of a chain: one optimizer, and perhaps something on either side."""
        parts = self.stages(inherits) if self.one_in(5) else [self.optimizer(depth)]
        if self.one_in(3):
            clips = theirs.clip_by_global_norm(2.0), theirs.clip(0.1)
            parts.insert(0, self.extra(*clips, ours.add_decayed_weights(0.02)))
        if self.one_in(4):
            parts.append(self.extra(ours.scale_by_learning_rate(0.5, flip_sign=False)))
        return parts

    def optimizer(self, depth):
        kinds = ["named", "inject_hyperparams", "ours.chain", "optax.chain", "masked", "partition"]
        if not self.avoids("rows", "frozen"):
            kinds += ["MultiSteps", *sorted(BRANCHING)]
        return self.of_kind(self.pick("named", "named", *kinds) if depth else "named", depth - 1)

    def of_kind(self, kind, depth):
        match kind:
            case "named":
                return self.named_optimizer()
            case "inject_hyperparams":
                return theirs.inject_hyperparams(self.named_optimizer())
            case "ours.chain":
                chain = self.formatted(ours.chain(*self.parts(depth, inherits=True)), one_in=3)
                misplaced = self.pick({}, {"master_bits": 32}, {"offload": True})
                return chain.with_options(**misplaced) if self.daring else chain
            case "optax.chain":
                return theirs.chain(*self.parts(depth, inherits=False))
            case "masked":
                return theirs.masked(self.optimizer(depth), self.per_leaf(True, True, False))
            case "partition":
                other = self.optimizer(0) if self.one_in(2) else theirs.set_to_zero()
                groups = {"mu": self.optimizer(depth), "count": other}
                return theirs.partition(groups, self.per_leaf("mu", "count"))
            case "MultiSteps":
                return theirs.MultiSteps(self.optimizer(depth), self.pick(2, 3))
            case "apply_if_finite":
                return theirs.apply_if_finite(self.optimizer(depth), 3)
        return getattr(theirs, kind)(self.optimizer(depth), AllBut(3))

    def frozen_by_dtype(self):
        labels = tuple("count" if leaf.dtype == "bfloat16" else "mu" for leaf in self.leaves)
        groups = {"mu": self.optimizer(0), "count": theirs.set_to_zero()}
        return theirs.partition(groups, PerLeaf(labels, "dtype"))

    def averaged(self, parts):
        calls = [call for part in parts for call in part.calls()]
        # Nothing says whether a step counts when only a part of the optimizer has skipped it.
        unclear = any(call.name in PARTIAL and _names(call) & SKIPPING for call in calls)
        if unclear or self.avoids("rows") or not self.one_in(3):
            return parts
        return [*parts, ours.average_weights(0.6, bias_correction=self.pick(None, True))]

    def outermost_chain(self):
        if self.daring and self.one_in(4):
            parts = [self.frozen_by_dtype()]
        elif self.one_in(8) and not self.avoids("rows", "frozen"):
            parts = [self.of_kind("apply_if_finite", depth=1)]
        else:
            parts = self.parts(depth=2, inherits=True)
        return self.formatted(ours.chain(*self.averaged(parts)), one_in=2).with_options(
            master_bits=self.pick(None, None, None, 24, 32),
            offload=(self.one_in(6) and not self.avoids("rows")) or None,
            skip_nonfinite=self.one_in(6) or None,
        )

    def outermost_optax_chain(self):
        """Rounding must come last here, and Optax's parts would work in the weights' dtype."""
        parts = self.stages(inherits=False) if self.one_in(2) else [self.named_optimizer(ours)]
        if self.one_in(2):
            parts.insert(0, ours.add_decayed_weights(0.02))
        return theirs.chain(*(parts if self.daring else self.averaged(parts)))

    def outermost_wrapper(self):
        """One that passes rounded updates on unchanged."""
        inner = self.formatted(ours.chain(*self.parts(depth=0, inherits=True)), one_in=2)
        groups = {"mu": inner, "count": self.named_optimizer(ours)}
        return self.pick(
            theirs.apply_if_finite(inner, 3),
            theirs.MultiSteps(inner, 2),
            theirs.partition(groups, self.per_leaf("mu", "count")),
        )

    def outermost(self):
        others = [lambda: self.named_optimizer(ours), self.outermost_optax_chain]
        if all(leaf.gradient == "dense" for leaf in self.leaves):
            others.append(self.outermost_wrapper)
        return self.pick(*[self.outermost_chain] * 9, *others)()

    def conversion(self, optimizer):
        if optimizer.library == "theirs" or not self.one_in(3):
            return None
        formats = [None, *self.formats_for(optimizer)]
        current = optimizer.options.get("state_format")
        options = {"state_format": self.pick(*(name for name in formats if name != current))}
        return options | ({"master_bits": 32} if optimizer.is_our_chain and self.one_in(3) else {})


def _names(call):
    return {inner.name for inner in call.calls()}


def _has_8_bits(call):
    """A chain refuses "8bit" for a direct part of ours that lacks it and has no other format."""
    if call.is_our_chain:
        return all("state_format" in part.options or _has_8_bits(part) for part in call.args)
    return call.library == "theirs" or call.name in WITH_8_BITS or call.name not in ARRAYS


def cases(containers):
    # Left to make each choice, Hypothesis fills half of a sample with near copies, each of which
    # must be compiled. So it draws only a seed. It mixes constants from the library's source into
    # its integers, but not into bools, so these give the same sample after the library has changed.
    seeds = st.lists(st.booleans(), min_size=64, max_size=64).filter(any).map(bytes)
    return seeds.map(lambda seed: _case(Random(seed), containers))


def _case(random, containers):
    choose = Choices(random)
    container = choose.pick(*containers)
    choose = Choices(random, choose.tree(container), daring=choose.one_in(10))
    optimizer = choose.outermost()
    first = optimizer.args[0] if optimizer.is_our_chain else optimizer
    skips = first.name == "apply_if_finite" or "skip_nonfinite" in optimizer.options
    return Case(
        optimizer,
        choose.leaves,
        container,
        # Without jit, Optax compiles its branches again on every step.
        jit=not choose.one_in(16 if _names(optimizer) & BRANCHING else 3),
        non_finite=choose.pick("nan", "inf") if skips else None,
        convert_to=choose.conversion(optimizer),
    )
