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
from adam_jax.storage.fixed_point import POOLED, SETTINGS, stored_m
from adam_jax.storage.formats import NORM_8BIT
from adam_jax.storage.pooling import capped, mean_to
from adam_jax.trees import Names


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
        v_rate, eps = (factored[m.part, (name,)].array for name in SETTINGS)
        _check_settings(v_rate, eps, mu, sources)
        c2 = Decay(v_rate).at(jnp.float32(count.value())).correction
        for field in "m", *POOLED:
            if target := factored.get((m.part, (field, *m.name[1:]))):
                made[target] = dataclasses.replace(target, array=_factored(target, mu, nu, c2, eps))
    return made, {source for pair in moments.values() for source in pair}


def check_same_means(target: Entry, paired: dict[Entry, Entry]) -> None:
    """For a target with no source. If its weight's m went on with a v of zero, steps would jump."""
    if target.kind == FACTORED and any(
        (other.part, other.name) == (target.part, ("m", *target.name[1:])) for other in paired
    ):
        raise difference(
            f"`state` has no {target.label}, as it factors that weight in another way, which "
            "depends on its shape and on `factored`. To start it anew, use `reset` and drop=True"
        )


def check_not_unfactored(missing: list[Entry], lost: list[Entry]) -> None:
    weights = {entry.name[1:] for entry in lost if entry.is_fixed_point}
    for entry in missing:
        if entry.name[0] == "mu" and entry.name[1:] in weights:
            raise difference(
                f"factored state cannot give Adam's {entry.label}. Pass add=True and drop=True to "
                "start the moments anew"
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


def _check_settings(v_rate: Array, eps: Array, mu: Entry, sources: list[Entry]) -> None:
    if isinstance(v_rate, jax.ShapeDtypeStruct):
        raise ValueError("Factoring needs b2, which `like` holds. Pass optimizer.init(params).")
    # Under `inject_hyperparams`, the run goes on with its own values.
    expected: dict[Names, Array] = {("hyperparams", "b2"): 1 - v_rate, ("hyperparams", "eps"): eps}
    for source in sources:
        is_around = source.name in expected and mu.part[: len(source.part)] == source.part
        if is_around and not jnp.isclose(source.value(), expected[source.name], 1e-6, 0):
            raise difference(f"{source.label} is {source.value():g}. Make `like` with that value")


def _factored(target: Entry, mu: Entry, nu: Entry, c2: Number, eps: Number) -> Array:
    shape, v = target.array.shape, widen(nu.value())
    if target.array.dtype == bool:  # The leaf is not optimized.
        return target.array
    if len(shape) != v.ndim or any(a not in (1, b) for a, b in zip(shape, v.shape, strict=True)):
        raise difference(f"{nu.label} has the shape {v.shape}. Resize it in a call of its own")
    v = capped(v)  # Optax's may have overflowed.
    if not target.is_fixed_point:
        return mean_to(shape, v)
    root_v = jnp.sqrt(v / jnp.where(c2 > 0, c2, 1))
    return stored_m(
        widen(mu.value()) / jnp.maximum(root_v + eps, jnp.finfo(v.dtype).tiny), target.array.dtype
    )
