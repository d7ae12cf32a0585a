"""`adam-jax train`: one classifier, one optimizer, and its accuracy on held-out data."""

import functools
from pathlib import Path

import jax
import numpy as np
import optax
from matplotlib.backend_bases import FigureCanvasBase

import adam_jax
from adam_jax.paper import InputError, data, figures, models
from adam_jax.paper.search import as_curve
from adam_jax.paper.training import MakeOptimizer, train


def accuracy(model: models.Classifier, params: optax.Params, split: data.Split) -> float:
    predict = jax.jit(lambda params, inputs: model.apply(params, inputs).argmax(-1))  # type: ignore[union-attr]
    chunks = [split.inputs[start : start + 500] for start in range(0, len(split.inputs), 500)]
    return float(np.mean(np.concatenate([predict(params, x) for x in chunks]) == split.labels))


def _optimizer(name: str, learning_rate: float, state_format: str) -> MakeOptimizer:
    make = getattr(adam_jax, name)
    if not 0 < learning_rate < np.inf:
        raise InputError(f"--learning-rate must be a positive number, but got {learning_rate}.")
    try:
        make(learning_rate, state_format=state_format)
    except ValueError as error:
        raise InputError(f"{name} has no such format. Use --state-format 16bit.") from error
    return functools.partial(make, state_format=state_format)


def train_and_report(
    *,
    dataset: str,
    model: str,
    optimizer: str,
    learning_rate: float,
    epochs: int | None,
    state_format: str,
    dtype: str,
    seed: int,
    data_dir: Path | None,
    plot: Path,
) -> None:
    make_optimizer = _optimizer(optimizer, learning_rate, state_format)
    if (model, dataset) == ("cnn", "imdb"):
        raise InputError("The cnn needs images, and imdb is text. Use --model logistic or mlp.")
    kinds = FigureCanvasBase.get_supported_filetypes().keys() - {"pgf"}  # That one needs TeX.
    if plot.suffix[1:].lower() not in kinds:
        raise InputError(f"Cannot draw into {plot}. Give --plot a .png, .svg or .pdf name.")
    loaded = data.load(dataset, data_dir)
    network = models.classifier(model, loaded.classes)
    epochs = epochs or (40 if dataset == "digits" else 2)
    params, losses = train(
        network, loaded.train, make_optimizer, learning_rate, epochs, seed=seed, dtype=dtype
    )

    name = next((name for name in figures.COLOURS if name.lower() == optimizer), optimizer)
    panel = figures.Panel(
        x=(np.arange(1, losses.size + 1) / losses.shape[1]).tolist(),
        lines={name: {"values": as_curve(losses.ravel()), "learning_rate": learning_rate}},
        axes={
            "title": f"{model} on {dataset}",
            "xlabel": "epoch",
            "ylabel": "batch loss",
            "yscale": "log",
        },
    )
    figures.draw([panel], plot)
    print(f"loss plot: {plot}")
    if not np.isfinite(losses[-1, -1]):
        raise InputError("Training diverged. Try a lower --learning-rate.")
    print(f"training loss: {losses[-1].mean():.4g}")
    print(f"test accuracy: {accuracy(network, params, loaded.test):.3f}")
