"""The `adam-jax` command."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from adam_jax.paper.command import main

ROOT = Path(__file__).parents[2]


def accuracy_in(output):
    return float(re.fullmatch(r"test accuracy: (\d\.\d{3})", output.splitlines()[-1])[1])


@pytest.mark.parametrize(
    "options",
    [
        "--optimizer adamax --state-format 8bit --dtype bfloat16 --epochs 15",
        "--optimizer sgd --model logistic --dtype float16 --learning-rate 1 --seed 3",
    ],
)
def test_train(options, tmp_path, capsys):
    main(["train", *options.split(), "--plot", str(tmp_path / "new" / "loss.svg")])
    assert accuracy_in(capsys.readouterr().out) >= 0.95
    assert "batch loss" in (tmp_path / "new" / "loss.svg").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--dataset imdb --model cnn", "Use --model logistic or mlp"),
        ("--dataset mnist --data-dir .", "has no train-images"),
        ("--optimizer rmsprop --state-format 8bit", "Use --state-format 16bit"),
        ("--data-dir .", "--dataset"),
        ("--plot loss.pgf", ".png"),
        ("--learning-rate nan", "positive number"),
        ("--plot loss.txt", ".png"),
        ("--optimizer sgd --learning-rate 1e30 --epochs 2", "diverged"),
    ],
)
def test_errors_take_one_line(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=f"^adam-jax: .*{message}.*$"):
        main(["train", *options.split()])


@pytest.mark.parametrize("options", [f"--seed {10**19}", f"--epochs {10**11}", "--epochs 0"])
def test_numbers_out_of_range(options, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", *options.split()])
    assert "must be from" in capsys.readouterr().err


def test_make_refuses_an_old_python_and_leaves_nothing(tmp_path):
    old = tmp_path / "python"
    fake = "import sys; sys.version_info = (3, 14); exec(sys.argv[2])"
    old.write_text(f'#!/bin/sh\nexec {sys.executable} -c "{fake}" "$@"\n')
    old.chmod(0o755)
    command = ["make", "train", f"PYTHON={old}", f"VENV={tmp_path / 'venv'}"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "needs Python 3.15" in result.stderr and not (tmp_path / "venv").exists()


def test_without_the_extra():
    program = "import sys; sys.modules['flax'] = None; import adam_jax.paper.command as c; c.main()"
    result = subprocess.run(
        [sys.executable, "-c", program, "train"], capture_output=True, text=True
    )
    assert result.returncode == 1
    assert result.stderr.endswith("pip install 'adam-jax[paper]'\n")


@pytest.mark.slow
def test_installs_from_git_and_trains_outside_the_checkout(tmp_path):
    def call(*command, **options):
        return subprocess.run(command, check=True, capture_output=True, text=True, **options)

    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "adam_jax", source / "adam_jax")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    for command in (
        "init",
        "add .",
        "-c user.name=test -c user.email=test@example.com commit -m test",
    ):
        call("git", *command.split(), cwd=source)
    pip, offline = (
        (sys.executable, "-m", "pip"),
        ("--no-deps", "--no-build-isolation", "--no-index"),
    )
    call(*pip, "wheel", *offline, f"git+{source.as_uri()}", cwd=tmp_path)
    call(*pip, "install", *offline, "--target", site, *tmp_path.glob("*.whl"))

    result = call(site / "bin" / "adam-jax", "train", cwd=tmp_path, env={"PYTHONPATH": str(site)})
    assert accuracy_in(result.stdout) >= 0.95
    assert "%|" in result.stderr
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert (site / "adam_jax" / "py.typed").exists()
