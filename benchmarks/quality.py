"""Trains real models with each state format and weight dtype, beside Optax."""

import argparse
import functools
import itertools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import adam_jax
from adam_jax.paper import data, models
from adam_jax.paper.classifier import accuracy
from adam_jax.paper.training import train
from benchmarks import precision
from benchmarks.problems import words_of_reviews
from benchmarks.workloads import Transformer

WORDS, CONTEXT, BATCH = 2000, 32, 16
EVERY_FORMAT = [
    *itertools.product(["float32"], ["optax", "16bit", "8bit"]),
    *itertools.product(["bfloat16"], ["optax", "auto", "8bit"]),
]
# Each setting, and the weights and states that are tried in it.
SETTINGS = {
    "defaults": ({}, EVERY_FORMAT),
    **{
        label: (setting, [("float32", "optax"), ("float32", "8bit")])
        for label, setting in precision.SETTINGS.items()
        if setting.keys() & {"b1", "b2", "spike"}
    },
}


@functools.cache
def optimizer(name: str, steps: int, spike=1.0, **betas):
    shape = optax.warmup_cosine_decay_schedule(0.0, 1.0, steps // 20, steps, 0.1)
    library, options = (optax, {}) if name == "optax" else (adam_jax, {"state_format": name})

    def make(rate):
        adamw = library.adamw(lambda t: rate * shape(t), weight_decay=0.01, **betas, **options)
        spiking = optax.scale_by_schedule(lambda t: jnp.where(t == steps // 10, spike, 1.0))
        return optax.chain(spiking, adamw)

    return make


def language_model(data_dir: Path | None, steps: int):
    """Word-level, on shuffled reviews. Gives the loss on reviews that it has not seen."""
    training, held_out = (
        np.concatenate(texts)[: rows * (CONTEXT + 1)].reshape(rows, -1)
        for texts, rows in zip(
            words_of_reviews(data_dir, WORDS), (steps * BATCH, 4096), strict=True
        )
    )
    model = Transformer(64, 2, WORDS)
    loss = jax.jit(functools.partial(model.apply, method="loss"))

    def run(name, setting, **options):
        params, _ = train(
            model,
            [training],
            optimizer(name, steps, **setting),
            3e-3,
            1,
            batch_size=BATCH,
            **options,
        )
        return float(np.mean([loss(params, rows) for rows in np.split(held_out, 16)]))

    return run


def mlp(data_dir: Path | None, epochs: int = 2):
    """The paper's MLP on MNIST. Gives the test accuracy."""
    mnist, model = data.load("mnist", data_dir), models.classifier("mlp", 10)
    steps = epochs * (len(mnist.train.labels) // 128)

    def run(name, setting, **options):
        params, _ = train(
            model, mnist.train, optimizer(name, steps, **setting), 1e-3, epochs, **options
        )
        return accuracy(model, params, mnist.test)

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, help="holds mnist/ and imdb/; default: download")
    parser.add_argument("--steps", type=int, default=2500, help="of the language model")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--only", default="", help="a regex on the settings")
    options = parser.parse_args()
    tasks = {
        "loss": language_model(options.data_dir, options.steps),
        "accuracy": mlp(options.data_dir),
    }

    rows = []
    print("| Setting | Weights | State | Loss | Against Optax in float32 | MLP accuracy |")
    for label, (setting, contenders) in SETTINGS.items():
        for dtype, name in contenders if re.search(options.only, label) else ():
            row = {"setting": label, "weights": dtype, "state": name}
            for task, run in tasks.items():
                row[task] = [run(name, setting, dtype=dtype, seed=s) for s in range(options.seeds)]
            rows.append(row)
            baseline = next(other for other in rows if other["setting"] == label)
            gaps = np.divide(row["loss"], baseline["loss"]) - 1
            print(
                f"| {label} | {dtype} | {name} | {np.mean(row['loss']):.4f} | {gaps.mean():+.2%} "
                f"({gaps.min():+.2%} to {gaps.max():+.2%}) | {np.mean(row['accuracy']):.2%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
