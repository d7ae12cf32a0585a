"""Makes the state of `factored_adamw` from Adam's moments."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from adam_jax.checkpoints import matching
from adam_jax.checkpoints.entries import FACTORED, Entry
from adam_jax.checkpoints.matching import difference
from adam_jax.hyperparameters import Decay, Number
from adam_jax.storage.dtypes import widen
from adam_jax.storage.fixed_point import stored_m
from adam_jax.storage.formats import NORM_8BIT
from adam_jax.storage.pooling import mean_to

_EPS = 1e-8  # The state does not say. It matters only for gradients that are about this small.


def from_adam(
    sources: list[Entry], targets: list[Entry], paired: dict[Entry, Entry]
) -> tuple[dict[Entry, Entry], set[Entry]]:
    """The values that Adam's `sources` give to factored `targets`, and the sources used."""
    factored = {(target.part, target.name): target for target in targets if target.kind == FACTORED}
    moments = _adams_moments(sources, [m for m in factored.values() if m.is_fixed_point], paired)
    counts = {source.part: source for source in sources if source.name == ("count",)}

    made: dict[Entry, Entry] = {}
    for m, (mu, nu) in moments.items():
        count = made.setdefault(factored[m.part, ("count",)], counts[mu.part])
        if not matching.are_known_equal([count.value(), counts[mu.part].value()]):
            raise difference(f"{count.label} and {counts[mu.part].label} would have to become one")
        b2 = _b2(factored[m.part, ("v_rate",)], mu, sources)
        c2 = b2.at(jnp.float32(count.value())).correction
        for field in "m", "v", "v_row", "v_col":
            if target := factored.get((m.part, (field, *m.name[1:]))):
                made[target] = dataclasses.replace(target, array=_factored(target, mu, nu, c2))
    return made, {source for pair in moments.values() for source in pair}


def check_same_means(target: Entry, paired: dict[Entry, Entry]) -> None:
    """For a target with no source. If its weight's m went on with a v of zero, steps would jump."""
    if target.kind == FACTORED and any(
        (other.part, other.name) == (target.part, ("m", *target.name[1:])) for other in paired
    ):
        raise difference(
            f"`state` has no {target.label}, as it factors that weight in another way. Keep "
            "`factored` as it was, or name the weight in `reset`"
        )


def _adams_moments(
    sources: list[Entry], ms: list[Entry], paired: dict[Entry, Entry]
) -> dict[Entry, tuple[Entry, Entry]]:
    """For each m that has no source, the mu and nu that Adam's state would continue there."""

    def as_adam(m: Entry, slot: str) -> Entry:
        kind, name = frozenset({"mu", "nu"}), (slot, *m.name[1:])
        return dataclasses.replace(m, kind=kind, declared="ScaleByAdamState", name=name)

    stand_ins = {m: (as_adam(m, "mu"), as_adam(m, "nu")) for m in ms if m not in paired}
    taken = set(paired.values())
    found = matching.pairs(
        [source for source in sources if source not in taken],
        [stand_in for pair in stand_ins.values() for stand_in in pair],
    )
    for stand_in, source in found.items():
        matching.check_same_meaning(source, stand_in)
        if source.packed == NORM_8BIT:
            raise difference(f"{source.label} is Adamax's, which cannot be factored")
    return {
        m: (found[mu], found[nu]) for m, (mu, nu) in stand_ins.items() if found.keys() >= {mu, nu}
    }


def _b2(v_rate: Entry, mu: Entry, sources: list[Entry]) -> Decay:
    if isinstance(v_rate.array, jax.ShapeDtypeStruct):
        raise ValueError("Factoring needs b2, which `like` holds. Pass optimizer.init(params).")
    for source in sources:  # Under `inject_hyperparams`, the run goes on with its own b2.
        is_b2 = source.name == ("hyperparams", "b2") and mu.part[: len(source.part)] == source.part
        if is_b2 and abs(1 - source.value() - v_rate.array) > 1e-6:
            raise difference(f"{source.label} is {source.value():g}. Make `like` with that b2")
    return Decay(v_rate.array)


def _factored(target: Entry, mu: Entry, nu: Entry, c2: Number) -> Array:
    shape, v = target.array.shape, widen(nu.value())
    if target.array.dtype == bool:  # The leaf is not optimized.
        return target.array
    if len(shape) != v.ndim or any(a not in (1, b) for a, b in zip(shape, v.shape, strict=True)):
        raise difference(f"{nu.label} has the shape {v.shape}. Resize it in a call of its own")
    v = jnp.minimum(v, jnp.finfo(v.dtype).max / 4)  # Optax's may have overflowed.
    if not target.is_fixed_point:
        return mean_to(shape, v)
    root_v = jnp.sqrt(v / jnp.where(c2 > 0, c2, 1))
    return stored_m(widen(mu.value()) / (root_v + _EPS), target.array.dtype)
