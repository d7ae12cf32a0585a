"""Runs examples/finetune_gpt2.py with each optimizer, on the same batches, and draws the curves."""

import argparse
import json
import re
import time
from pathlib import Path

import jax
import numpy as np
import optax
from matplotlib.figure import Figure

from benchmarks.contenders import size_in_bytes
from examples import finetune_gpt2 as example

CONTENDERS = {
    "Optax, float32": ("--optimizer optax --dtype float32", "k:"),
    "Optax, bfloat16": ("--optimizer optax", "C1"),
    "adam_jax, bfloat16": ("", "C0"),
    'adam_jax, bfloat16, "8bit"': ("--state-format 8bit", "C2"),
    'adam_jax, bfloat16, "8bit", 24 master bits': ("--state-format 8bit --master-bits 24", "C4"),
}
RATES = (1e-5, 5e-5)


def measure(options, graph, weights, rows, held_out) -> dict:
    tx = example.make_optimizer(options)
    params, state = example.start(tx, weights, options)
    train, evaluate = example.make_steps(graph, tx, master=bool(options.master_bits))
    train = train.lower(params, state, rows[: options.batch]).compile()
    losses, seconds = {0: float(evaluate(params, state, held_out))}, []
    for steps in np.array_split(np.arange(1, options.steps + 1), min(12, options.steps)):
        batches = [batch for step in steps for batch in example.batches(rows, step, options)]
        begin = time.perf_counter()
        for batch in batches:
            params, state = train(params, state, batch)
        jax.block_until_ready(params)
        seconds.append((time.perf_counter() - begin) / len(steps))
        losses[int(steps[-1])] = float(evaluate(params, state, held_out))
    memory = train.memory_analysis()
    return {
        "steps": list(losses),
        "losses": list(losses.values()),
        "bytes_per_parameter": size_in_bytes((params, state)) / optax.tree.size(params),
        "peak_bytes": memory.argument_size_in_bytes + memory.temp_size_in_bytes,
        "seconds_per_step": np.median(seconds),
    }


def chart(results: list[dict], path: Path) -> None:
    figure = Figure(figsize=(10, 4.6), dpi=100, layout="constrained")
    for axes, rate in zip(figure.subplots(1, 2, sharey=True), RATES, strict=True):
        for run in (run for run in results if run["rate"] == rate):
            style = CONTENDERS[run["name"]][1]
            label = f"{run['name']}: {run['bytes_per_parameter']:.0f} bytes"
            axes.plot(run["steps"], run["losses"], style, label=label, zorder=2 + (":" in style))
        axes.set(title=f"Learning rate {rate:g}", xlabel="step")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("held-out loss of distilgpt2")
    title = "Optimizer and weights: bytes for each parameter, state included"
    lines = axes.get_legend_handles_labels()
    figure.legend(*lines, loc="outside lower center", ncols=3, title=title, frameon=False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to the example.")
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument(
        "--round-start", action="store_true", help="round the checkpoint to bfloat16"
    )
    parser.add_argument("--only", default="", help='a regex on names like "1e-05 Optax, float32"')
    own, rest = parser.parse_known_args()
    shared = ["--batch", "16", "--accumulate", "1", *rest]
    folder = example.find_model(example.parse(shared).model)
    data = example.load_sequences(folder, example.parse(shared))
    graph, weights = example.load_model(folder)
    if own.round_start:
        weights = optax.tree.cast(optax.tree.cast(weights, "bfloat16"), "float32")

    results = []
    own.out.mkdir(parents=True, exist_ok=True)
    print(jax.devices()[0].device_kind, "jax", jax.__version__)
    print("| Rate | Optimizer | Loss | Share of float32's fall | Bytes | Peak, GB | ms |")
    for rate in RATES:
        for name, (choice, _) in CONTENDERS.items():
            if not re.search(own.only, f"{rate:g} {name}"):
                continue
            options = example.parse([*shared, *choice.split(), "--learning-rate", str(rate)])
            run = {"name": name, "rate": rate, **measure(options, graph, weights, *data)}
            results.append(run)
            baseline = next(other for other in results if other["rate"] == rate)["losses"]
            share = (baseline[0] - run["losses"][-1]) / (baseline[0] - baseline[-1])
            print(
                f"| {rate:g} | {name} | {run['losses'][-1]:.4f} | {share:.1%} "
                f"| {run['bytes_per_parameter']:.0f} | {run['peak_bytes'] / 1e9:.2f} "
                f"| {run['seconds_per_step'] * 1e3:.1f} |",
                flush=True,
            )
            (own.out / "finetuning.json").write_text(json.dumps(results) + "\n")
    chart(results, own.out / "finetuning.png")


if __name__ == "__main__":
    main()
