"""The training loop, the grid search and the paper's experiments."""

import json
import math

import jax
import numpy as np
import optax
import pytest

import adam_jax
from adam_jax.paper import command, data, experiments, models, regret, search, training


def test_a_vmapped_grid_matches_single_runs_and_survives_divergence():
    model, digits = (
        models.classifier("logistic", 10, l2=0.1, input_dropout=0.5),
        data.load("digits").train,
    )
    _, together = training.train(model, digits, adam_jax.sgd, [0.1, 1e6], 2)
    _, alone = training.train(model, digits, optax.sgd, 0.1, 2)
    np.testing.assert_allclose(together[0], alone, rtol=1e-4)
    assert search.as_curve(together[1].mean(-1))[-1] is None


def test_the_cnn_is_the_papers():
    shapes = jax.eval_shape(
        models.classifier("cnn", 10).init, jax.random.key(0), np.ones((1, 32, 32, 3))
    )
    kernels = [layer["kernel"].shape for layer in shapes["params"].values()]
    assert kernels == [(5, 5, 3, 64), (5, 5, 64, 64), (5, 5, 64, 128), (2048, 1000), (1000, 10)]


@pytest.mark.parametrize(("best", "tried"), [(1e-3, 3), (0.1, 7), (1e-5, 7)])
def test_the_grid_widens_past_its_best_point(best, tried):
    def run(rates):
        return [[abs(math.log(rate / best)) if rate < 20 * best else None] for rate in rates]

    line = search.best_line(run, 1e-3, 3)
    assert (line["learning_rate"], len(line["final_by_rate"]), line["at_grid_edge"]) == (
        best,
        tried,
        False,
    )


def test_the_grid_stops_widening_and_says_so():
    assert search.best_line(lambda rates: [[None] for _ in rates], 1e-3, 3)["at_grid_edge"]


def test_an_interrupted_experiment_keeps_its_runs(tmp_path, monkeypatch):
    calls = []

    def train(model, split, optimizer, rate, epochs, **options):
        calls.append((options["label"], options["seed"]))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return None, np.full((epochs, 2), 1 + abs(math.log(rate / 1e-2)))

    monkeypatch.setattr(experiments, "train", train)
    arguments = ["paper", "mlp", "--out", str(tmp_path)]
    with pytest.raises(SystemExit, match="130"):
        command.main(arguments)
    command.main(arguments)
    assert len(set(calls)) == len(calls) - 1
    next((tmp_path / "runs").iterdir()).write_text("")
    command.main(arguments)
    assert calls.pop() in calls
    command.main([*arguments, "--seed", "1"])
    assert len(set(calls)) == len(calls) - 1 == 2 * [seed for _, seed in calls].count(1)


def test_later_seeds_reuse_the_best_rate_and_give_a_spread(tmp_path, monkeypatch):
    calls = []

    def train(model, split, optimizer, rate, epochs, seed, label):
        calls.append((seed, rate))
        return None, np.full((epochs, 2), 1 + abs(math.log(rate / 1e-2)) + seed**2)

    monkeypatch.setattr(experiments, "train", train)
    command.main(["paper", "mlp", "--seeds", "3", "--out", str(tmp_path)])
    line = json.loads((tmp_path / "mlp.json").read_text())["panels"][0]["lines"]["Adam"]
    assert {rate for seed, rate in calls if seed} == {0.01}
    np.testing.assert_allclose(
        [curve[-1] for curve in (line["values"], *line["spread"])], [8 / 3, 1, 5], 1e-5
    )


@pytest.mark.parametrize(
    ("name", "panels"), [("logistic", 2), ("mlp", 1), ("cnn", 2), ("bias-correction", 12)]
)
@pytest.mark.slow
def test_each_experiment_writes_numbers_and_a_figure(name, panels, tmp_path, monkeypatch):
    monkeypatch.setitem(models.ARCHITECTURES, "mlp", {"widths": (8,)})
    monkeypatch.setitem(models.ARCHITECTURES, "cnn", {"channels": (2,)})
    monkeypatch.setitem(experiments.SIZES, "vae", [experiments.Size("digits", 10, 2, 64)])
    command.main(["paper", name, "--out", str(tmp_path)])
    results = json.loads((tmp_path / f"{name}.json").read_text())["panels"]
    assert len(results) == panels
    for panel in results:
        assert {"Adam", "Adamax"} < panel["lines"].keys()
        assert all(len(line["values"]) == len(panel["x"]) for line in panel["lines"].values())
    first, last = results[0]["lines"]["Adam"]["values"], results[-1]["lines"]["Adam"]["values"]
    assert last[0] < first[0] if name == "bias-correction" else first[-1] < first[0]
    assert (tmp_path / f"{name}.png").stat().st_size > 10_000


@pytest.mark.parametrize("name", regret.PROBLEMS)
def test_the_best_fixed_point_is_the_best(name):
    loss, best_point = regret.PROBLEMS[name]
    targets = np.random.default_rng(0).uniform(-1, 1.5, (51, 1))
    by_search = loss(np.linspace(-1, 1, 2001), targets).sum(0).min()
    assert by_search - 0.01 < loss(best_point(targets), targets).sum() <= by_search + 1e-9


def test_regret_falls_and_the_counterexample_holds(tmp_path):
    command.main(["paper", "regret", "--out", str(tmp_path)])
    *convex, counterexample = json.loads((tmp_path / "regret.json").read_text())["panels"]
    assert [panel["lines"]["Adam"]["slope"] < -0.4 for panel in convex] == [True] * 3
    ends = [counterexample["lines"][name]["values"][-1] for name in ("Adam", "AMSGrad")]
    np.testing.assert_allclose(ends, [1, -1], atol=0.01)
