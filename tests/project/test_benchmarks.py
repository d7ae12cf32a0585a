"""That the benchmarks work. Nothing here depends on how long anything takes."""

import json
import sys
import types

import numpy as np
import optax
import pytest

from benchmarks import (
    contenders,
    factored,
    largest,
    master_bits,
    precision,
    problems,
    recipes,
    rows,
    speed,
    whole_step,
)
from benchmarks.llama import Llama


@pytest.mark.slow
def test_speed_benchmark(tmp_path, monkeypatch):
    monkeypatch.setattr(
        sys, "argv", ["speed", "--only", "^tiny .* adamw", "--rounds", "3", "--out", str(tmp_path)]
    )
    speed.main()
    results = json.loads((tmp_path / "speed.json").read_text())["rows"]
    assert {row["interface"] for row in results} == {
        "donated",
        "eager",
        "jit",
        "scan",
        "flax",
        "vmap",
    }
    sizes = {row["contender"]: round(row["state_bytes"] / row["parameters"]) for row in results}
    assert sizes.items() >= {"optax": 8, "auto": 8, "16bit": 4, "8bit": 2}.items()
    assert (tmp_path / "speed.png").exists()
    assert len((tmp_path / "speed.md").read_text().splitlines()) == len(results) + 2


def test_a_contender_that_computes_another_step_is_refused(monkeypatch):
    monkeypatch.setattr(optax, "adamw", lambda rate, weight_decay: optax.adam(rate))
    with pytest.raises(SystemExit, match="away from Optax's step"):
        speed.measure(contenders.Case("tiny", "donated"), 3)


@pytest.mark.slow
def test_rows_benchmark(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["rows", "--size", "1000"])
    monkeypatch.setattr(
        rows, "seconds_per_call", lambda call, repeats: speed.seconds_per_call(call)
    )
    monkeypatch.setattr(rows, "KINDS", ["Zipf"])
    rows.main()
    assert capsys.readouterr().out.count("| Zipf | adam_jax") == 5


@pytest.mark.slow
def test_whole_step_benchmark(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["whole_step", "--only", "float32 auto 128", "--rounds", "1"])
    monkeypatch.setattr(whole_step, "LLAMA_76M", Llama(2, 8, 16, 2, 16))
    whole_step.main()
    assert capsys.readouterr().out.count("| float32 auto 128 |") == 4


@pytest.mark.slow
def test_master_bits_benchmark():
    problem = master_bits.least_squares(None)
    losses = master_bits.final_losses(problem, 1e-3, master_bits.first_weights(problem, "float32"))
    assert losses["float32"] < losses["24 bits, the masters"] < losses["default"] < losses["start"]


@pytest.mark.slow
def test_the_largest_model_is_the_last_that_fits(monkeypatch):
    monkeypatch.setattr(largest, "LLAMA_7B", largest.finetune.Llama(32_000, 8, 8, 1, 1))
    monkeypatch.setattr(largest.finetune, "peak_bytes", lambda step: len_of_stack(step) * 1e9)
    monkeypatch.setattr(largest.os, "sysconf", lambda name: 1e5)
    assert largest.measure(["--batch=1", "--context=4"], 0.35).startswith("3 | ")


def len_of_stack(step):
    return step.out_info[0]["q"].shape[0]


def test_the_search_for_a_rate_ends_between_two_worse_ones():
    assert factored.best_rate(lambda rate, seed: abs(rate - 7), 1.0) == 8


@pytest.mark.parametrize("name", factored.OPTIMIZERS)
def test_each_contender_for_factored_adamw_descends(name):
    examples = (np.ones((4, 3), np.float32),)
    problem = problems.Problem(
        lambda key: np.zeros(3, np.float32),
        lambda w, x: ((w - x) ** 2).mean(),
        examples,
        examples,
        2,
        40,
        0.1,
    )
    assert factored.trainer(problem, factored.OPTIMIZERS[name], factored.Setting())(0.1, 0) < 0.1


@pytest.mark.slow
def test_precision_benchmark():
    errors = precision.errors()
    assert 0 < errors["16bit"] < 0.015 < errors["8bit"] < 0.25


def test_the_precision_benchmark_tries_both_of_rollfasts_roundings(monkeypatch):
    roundings = []

    def adamw8(rate, weight_decay, block_size, stochastic_rounding):
        roundings.append(stochastic_rounding)
        return optax.adam(rate)

    monkeypatch.setitem(sys.modules, "rollfast", types.SimpleNamespace(adamw8=adamw8))
    monkeypatch.setattr(recipes, "installed_peers", lambda: ["rollfast"])
    monkeypatch.setattr(precision, "last_updates", lambda *arguments: np.ones(1))
    assert "rollfast, stochastic" in precision.errors()
    assert sorted(roundings) == [False, True]
