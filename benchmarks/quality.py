"""Trains real models with each state format and weight dtype, beside Optax."""

import argparse
import collections
import functools
import itertools
import re
from pathlib import Path

import jax
import numpy as np
import optax

import adam_jax
from adam_jax.paper import data, models
from adam_jax.paper.classifier import accuracy
from adam_jax.paper.search import remembered, write_json
from adam_jax.paper.training import train
from benchmarks.workloads import Transformer

WORDS, CONTEXT, BATCH = 2000, 32, 16
B2S = (0.999, 0.95)
CONTENDERS = [
    *itertools.product(["float32"], ["optax", "auto", "16bit", "8bit"]),
    *itertools.product(["bfloat16"], ["optax", "auto", "float32", "16bit", "8bit"]),
]


@functools.cache
def optimizer(name: str, steps: int):
    shape = optax.warmup_cosine_decay_schedule(0.0, 1.0, steps // 20, steps, 0.1)

    def make(rate, b2):
        def schedule(count):
            return rate * shape(count)

        if name == "optax":
            return optax.adamw(schedule, b2=b2, weight_decay=0.01)
        return adam_jax.adamw(schedule, b2=b2, weight_decay=0.01, state_format=name)

    # b2 stays a Python float, as users pass it: Optax's bfloat16 results depend on that.
    return {b2: functools.partial(make, b2=b2) for b2 in B2S}


def language_model(data_dir: Path | None, steps: int):
    """Word-level, on shuffled reviews. Gives the loss on reviews that it has not seen."""
    splits = [
        np.random.default_rng(0).permutation(split.inputs) for split in data.reviews(data_dir)
    ]
    texts = [re.findall(r"[a-z']+|[.,!?]", " ".join(split).lower()) for split in splits]
    common = collections.Counter(texts[0]).most_common(WORDS - 1)
    index = {word: number for number, (word, _) in enumerate(common, 1)}
    training, held_out = (
        np.array([index.get(word, 0) for word in text[: rows * (CONTEXT + 1)]]).reshape(rows, -1)
        for text, rows in zip(texts, (steps * BATCH, 4096), strict=True)
    )
    model = Transformer(64, 2, WORDS)
    loss = jax.jit(functools.partial(model.apply, method="loss"))

    def run(name, b2, **options):
        params, _ = train(
            model, [training], optimizer(name, steps)[b2], 3e-3, 1, batch_size=BATCH, **options
        )
        return [float(np.mean([loss(params, rows) for rows in np.split(held_out, 16)]))]

    return run


def mlp(data_dir: Path | None, epochs: int = 2):
    """The paper's MLP on MNIST. Gives the test accuracy."""
    mnist, model = data.load("mnist", data_dir), models.classifier("mlp", 10)
    steps = epochs * (len(mnist.train.labels) // 128)

    def run(name, b2, **options):
        params, _ = train(model, mnist.train, optimizer(name, steps)[b2], 1e-3, epochs, **options)
        return [accuracy(model, params, mnist.test)]

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, help="holds mnist/ and imdb/; default: download")
    parser.add_argument("--steps", type=int, default=2500, help="of the language model")
    parser.add_argument("--out", type=Path, default=Path("results"))
    options = parser.parse_args()
    tasks = {
        "loss": language_model(options.data_dir, options.steps),
        "accuracy": mlp(options.data_dir),
    }

    rows = []
    print("| Weights | State | b2 | Loss | vs Optax float32 | Accuracy |\n" + "|---" * 6 + "|")
    for b2, (dtype, name) in itertools.product(B2S, CONTENDERS):
        row = {"weights": dtype, "state": name, "b2": b2}
        for task, run in tasks.items():

            def seeds(chosen, run=functools.partial(run, name, b2, dtype=dtype)):  # noqa: B008
                return [run(seed=seed) for seed in chosen]

            key = f"{task} {dtype} {name} {b2} {options.steps} {options.data_dir}"
            row[task] = [
                value for (value,) in remembered(seeds, options.out / "runs", key, False)(range(3))
            ]
        rows.append(row)
        baseline = next(other for other in rows if other["b2"] == b2)
        gaps = np.divide(row["loss"], baseline["loss"]) - 1
        print(
            f"| {dtype} | {name} | {b2} | {np.mean(row['loss']):.4f} | {gaps.mean():+.2%} ± "
            f"{gaps.std(ddof=1):.2%} | {np.mean(row['accuracy']):.2%} |",
            flush=True,
        )
        write_json(options.out / "quality.json", rows)


if __name__ == "__main__":
    main()
