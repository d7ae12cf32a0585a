"""A user's stage, in each way that Python 3.15 lets its annotations be written."""

import sys
import textwrap
import types

import numpy as np
import pytest

import adam_jax
from tests.helpers import run

STAGE = """
import typing
from typing import Annotated, ClassVar
import adam_jax

{before}
class Leaky(adam_jax.Stage):
    {fields}
    slots = {{"mu": adam_jax.Mean("beta")}}

    def update(self, g: OnlyForTypeCheckers, old, at) -> OnlyForTypeCheckers:
        return self.gain * at.keep(mu=self.beta.average(old.mu, g)).mu
{after}
"""
PLAIN = "beta: adam_jax.Decay; gain: adam_jax.Scalar"
ALIASES = "type Beta = adam_jax.Decay; type Rate = adam_jax.Scalar"
WAYS = {
    "plain": ("", PLAIN, ""),
    "aliases": (ALIASES, "beta: Beta; gain: Rate", ""),
    "aliases below the class": ("", "beta: Beta; gain: Rate", ALIASES),
    "aliases in the class": ("", f"{ALIASES}; beta: Beta; gain: Rate", ""),
    "an alias of an alias": (f"{ALIASES}; type Gain = Rate", "beta: Beta | None; gain: Gain", ""),
    "with a note": (ALIASES, "beta: Beta; gain: Annotated[Rate, 'of the output']", ""),
    "in quotes": ("", "beta: 'Beta'; gain: 'Rate'", ALIASES),
    "its own name": ("", f"{PLAIN}; presets: ClassVar[dict[str, Leaky]] = {{}}", ""),
    "an unknown name elsewhere": ("", f"{PLAIN}; log: ClassVar[OnlyForTypeCheckers]", ""),
    "a lazy import": ("lazy from adam_jax import Decay, Scalar", "beta: Decay; gain: Scalar", ""),
}


@pytest.fixture
def defined(monkeypatch):
    def stage_in(source):
        monkeypatch.setitem(sys.modules, "mine", module := types.ModuleType("mine"))
        exec(source, vars(module))
        return module.Leaky

    return stage_in


def source_of(before, fields, after):
    return STAGE.format(before=before, fields=fields, after=after)


def assert_works(stage):
    updates, _, _ = run(adam_jax.chain(stage(0.5, 3.0)), np.float32([4, 4]))
    np.testing.assert_allclose(updates, [6, 9])
    with pytest.raises(ValueError, match=r"gain must be in \[0, inf\)"):
        stage(0.5, -1.0)
    with pytest.raises(ValueError, match=r"beta must be in \[0, 1\)"):
        stage(1.0, 3.0)


@pytest.mark.parametrize("first_line", ["", "from __future__ import annotations"])
@pytest.mark.parametrize("way", WAYS)
def test_a_stage_and_its_heir_in_another_module(way, first_line, defined):
    stage = defined(first_line + source_of(*WAYS[way]))
    assert_works(type("Heir", (stage,), {}))
    assert_works(stage)


def test_a_stage_and_its_aliases_inside_a_function(defined):
    body = textwrap.indent(source_of(*WAYS["aliases below the class"]), "    ")
    assert_works(defined(f"def make():{body}    return Leaky\nLeaky = make()"))


def test_a_generic_stage(defined):
    stage = defined(source_of(*WAYS["plain"]).replace("Leaky(", "Leaky[T]("))
    assert_works(types.new_class("Heir", (stage[int],)))


def test_a_default_does_not_hide_a_name_of_the_module(defined):
    fields = "beta: 'opt.Decay'; gain: 'opt.Scalar'; opt: str = 'a'"
    assert_works(defined(source_of("import adam_jax as opt", fields, "")))


@pytest.mark.parametrize("kind", ["Rate", "'adam_jax.Rate'"])
def test_a_field_whose_type_is_never_defined(kind, defined):
    stage = defined(source_of("", f"beta: adam_jax.Decay; gain: {kind}", ""))
    with pytest.raises(TypeError, match="Leaky annotates gain with Rate, which is not defined"):
        stage(0.5, 3.0)
