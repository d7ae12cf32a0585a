"""That the benchmarks work. Nothing here depends on how long anything takes."""

import json
import sys

import optax
import pytest

from benchmarks import contenders, speed


def test_speed_benchmark(tmp_path, monkeypatch):
    monkeypatch.setattr(
        sys, "argv", ["speed", "--only", "^tiny", "--rounds", "3", "--out", str(tmp_path)]
    )
    speed.main()
    rows = json.loads((tmp_path / "speed.json").read_text())["rows"]
    assert {row["interface"] for row in rows} == {"donated", "eager", "jit", "scan", "flax", "vmap"}
    sizes = {row["contender"]: round(row["state_bytes"] / row["parameters"]) for row in rows}
    assert sizes.items() >= {"optax": 8, "auto": 8, "16bit": 4, "8bit": 2}.items()
    assert (tmp_path / "speed.png").exists()
    assert len((tmp_path / "speed.md").read_text().splitlines()) == len(rows) + 2


def test_a_contender_that_computes_another_step_is_refused(monkeypatch):
    monkeypatch.setattr(optax, "adamw", lambda rate, weight_decay: optax.adam(rate))
    with pytest.raises(SystemExit, match="away from Optax's step"):
        speed.measure(contenders.Case("tiny", "donated"), 3)
