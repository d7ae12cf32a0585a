"""Runs examples/finetune.py with each optimizer, on the same IMDB reviews, and draws the curves."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.problems import shuffled_reviews

EXAMPLE = Path(__file__).parents[1] / "examples" / "finetune.py"
SHORT_RUN = "--steps 150 --batch 1 --held-out 16 --max-norm 0 --save-every 150"
# The example's options, and the style of the line.
CONTENDERS = {
    "Optax, float32": ("--optimizer optax --dtype float32 --usual-step", "k:"),
    "Optax, bfloat16": ("--optimizer optax --usual-step", "C1"),
    "adamw, bfloat16": ("", "C0"),
    'adamw, bfloat16, "8bit"': ("--state-format 8bit", "C2"),
    'factored_adamw, bfloat16, "4bit"': ("--optimizer factored_adamw --state-format 4bit", "C4"),
}


def losses_of(text: str, options: list[str]) -> list[tuple[int, float]]:
    with tempfile.TemporaryDirectory() as name:
        (path := Path(name) / "text").write_text(text, encoding="utf-8")
        subprocess.run(
            [sys.executable, EXAMPLE, "--text", path, "--out", name, *options], check=True
        )
        return json.loads((Path(name) / "loss.json").read_text())


def chart(results: dict[str, list[tuple[int, float]]], path: Path) -> None:
    figure = Figure(figsize=(8, 4), dpi=100, layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="held-out loss")
    for name, losses in results.items():
        style = CONTENDERS[name][1]
        axes.plot(*np.transpose(losses), style, label=name, zorder=2 + (":" in style))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to the example.")
    parser.add_argument("--data-dir", type=Path, help="holds imdb/; default: download")
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--only", default="", help='a regex on names like "Optax, float32"')
    own, rest = parser.parse_known_args()
    text = "\n\n".join(shuffled_reviews(own.data_dir)[0][:5000])
    own.out.mkdir(parents=True, exist_ok=True)

    results = {}
    for name, (choice, _) in CONTENDERS.items():
        if re.search(own.only, name):
            results[name] = losses_of(text, [*SHORT_RUN.split(), *choice.split(), *rest])
            (own.out / "finetuning.json").write_text(json.dumps(results) + "\n")
    chart(results, own.out / "finetuning.png")
    falls = {name: losses[0][1] - losses[-1][1] for name, losses in results.items()}
    print("| Optimizer | Loss | Share of the first one's fall |")
    for name, fall in falls.items():
        print(f"| {name} | {results[name][-1][1]:.4f} | {fall / next(iter(falls.values())):.1%} |")


if __name__ == "__main__":
    main()
