"""Finds, for each value of a new state, the one in an old state that means the same."""

import collections
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
from jax import Array

from adam_jax.checkpoints.entries import ACCUMULATED, Entry
from adam_jax.storage.formats import MOMENTS_8BIT, NORM_8BIT, VARIANCE_16BIT

# What two values must share besides their names, from the most to the least, and whether several
# that share it may be paired in order.
_LIKENESSES: list[tuple[Callable[[Entry], Hashable], bool]] = [
    (lambda entry: (entry.declared, entry.scope), True),
    (lambda entry: (entry.declared, entry.labels), True),
    (lambda entry: entry.declared, False),
    (lambda entry: entry.scope, True),
    (lambda entry: entry.labels, True),
    (lambda entry: None, False),
]


def difference(detail: str) -> ValueError:
    return ValueError(f"`state` and `like` must differ in format alone. {detail}.")


def _ambiguous(target: Entry, sources: list[Entry]) -> ValueError:
    return difference(
        f"{target.label} could continue any of {', '.join(s.label for s in sources[:4])}, or none. "
        "Convert the parts of the state one by one, or set it in `like` and name it in `reset`"
    )


def _key(entry: Entry) -> Hashable:
    return entry.kind, entry.name


def _grouped(entries: list[Entry], key: Callable[[Entry], Hashable]) -> dict[Hashable, list[Entry]]:
    groups = collections.defaultdict(list)
    for entry in entries:
        groups[key(entry)].append(entry)
    return groups


def pairs(sources: list[Entry], targets: list[Entry]) -> dict[Entry, Entry]:
    """Maps targets to sources. Order decides only among parts that are alike in all else."""
    found: dict[Entry, Entry] = {}
    for likeness, in_order in _LIKENESSES:

        def key(entry: Entry, likeness: Callable[[Entry], Hashable] = likeness) -> Hashable:
            # A bare count, such as a schedule's, may run at another speed in another wrapper.
            is_bare_count = entry.role == "steps" and not entry.kind
            return _key(entry), likeness(entry), is_bare_count and entry.scope

        taken = set(found.values())
        old = _grouped([source for source in sources if source not in taken], key)
        for name, new in _grouped([t for t in targets if t not in found], key).items():
            if len(old[name]) == len(new) and (in_order or len(new) == 1):
                found.update(zip(new, old[name], strict=True))
    return found


def check_same_meaning(source: Entry, target: Entry) -> None:
    if {source.packed, target.packed} == {MOMENTS_8BIT, NORM_8BIT}:
        raise difference(f"At {target.label}, one is Adam's and the other Adamax's")
    if source.declared and target.declared and source.declared != target.declared:
        raise difference(
            f"At {target.label}, a {source.declared} cannot become a {target.declared}, as they "
            "belong to different optimizers. To change the optimizer, start from its `init`"
        )


def check_unambiguous(target: Entry, unused: list[Entry]) -> None:
    if rivals := [source for source in unused if _key(source) == _key(target)]:
        raise _ambiguous(target, rivals)


def run_step(
    target: Entry, sources: list[Entry], targets: list[Entry], paired: dict[Entry, Entry]
) -> Array | None:
    """The value for a count that `state` lacks, or None if it must start afresh."""
    # A restored checkpoint has no types, so a count may be known only from the one that it becomes.
    known = {source for new, source in paired.items() if new.role == "steps"}
    counts = [source for source in sources if source.role == "steps" or source in known]
    rounding = [source for source in sources if source.role == "rounding"]
    if target.role == "rounding":  # Any value will do, but noise should not be used twice.
        return jnp.max(jnp.array([source.value() for source in rounding or counts] or 0))

    moments = target if _counts_for_arrays(target) else None
    if target.name == ("step",):  # A bias correction counts the steps of the moments before it.
        moments = next(filter(_counts_for_arrays, reversed(targets[: targets.index(target)])), None)
    if moments in paired:
        return paired[moments].value()
    if moments and not any(e.part == moments.part for e in paired):
        return None

    def depth(entry: Entry) -> int:
        return entry.scope.count(ACCUMULATED)

    # Outside `MultiSteps` a count runs faster than inside.
    accumulates = any(map(depth, sources)) and any(map(depth, targets))
    alike = [source for source in counts if not accumulates or depth(source) == depth(target)]
    nearest = [source for source in alike if source.scope == target.scope] or alike
    # This layout has a count even if the optimizer has no use for one.
    if any(e.part == target.part and e.packed == VARIANCE_16BIT for e in targets):
        return (nearest or counts)[0].value() if counts else jnp.int32(0)
    if counts and not (nearest and are_known_equal([source.value() for source in nearest])):
        raise _ambiguous(target, nearest or counts)
    if nearest or rounding:
        return (nearest or rounding)[0].value()
    if others := [source for source in sources if _may_be_count(source)]:
        raise _ambiguous(target, others)
    return None


def _counts_for_arrays(entry: Entry) -> bool:
    """Whether this is the count of a state such as Adam's, which new arrays would start at 0."""
    return entry.role == "steps" and entry.name == ("count",) and bool(entry.kind - {"hyperparams"})


def are_known_equal(counts: list[Array]) -> bool:
    if len(counts) > 1 and any(isinstance(count, jax.core.Tracer) for count in counts):
        raise difference("A new count needs the run's step, so call convert_state outside jit")
    return all(count == counts[0] for count in counts[1:])


def _may_be_count(entry: Entry) -> bool:
    scalar = len(entry.name) == 1 and not jnp.ndim(entry.array)
    return scalar and jnp.issubdtype(jnp.result_type(entry.array), jnp.integer)
