"""`adam-jax paper`: the experiments of Kingma and Ba's section 6, at four scales."""

import dataclasses
import functools
import itertools
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import flax.linen as nn
import numpy as np
import optax

import adam_jax
from adam_jax.hyperparameters import Number
from adam_jax.paper import data, figures, models, regret
from adam_jax.paper.figures import Line, Panel
from adam_jax.paper.search import Curve, Run, as_curve, best_line, remembered, write_json
from adam_jax.paper.training import MakeOptimizer, train


class Size(NamedTuple):
    dataset: str
    epochs: int
    grid: int
    examples: int | None = None  # All of them.


SCALES = ("quick", "real", "large", "paper")
# By scale. A part with three sizes has the paper's at the large scale too.
SIZES = {
    "logistic": (Size("digits", 20, 3), Size("mnist", 45, 5), Size("mnist", 45, 7)),
    "words": (Size("synthetic-words", 20, 3), Size("imdb", 40, 5), Size("imdb", 160, 7)),
    "mlp": (
        Size("digits", 4, 3, 768),
        Size("mnist", 30, 3),
        Size("mnist", 200, 3),
        Size("mnist", 200, 7),
    ),
    "cnn": (
        Size("digits", 4, 3, 256),
        Size("fashion-mnist", 8, 3, 2560),
        Size("fashion-mnist", 15, 3),
        Size("cifar10", 45, 7),
    ),
    "vae": (Size("digits", 10, 3, 512), Size("mnist", 20, 5, 7680), Size("mnist", 100, 9)),
    "regret": (Size("", 10_000, 3), Size("", 100_000, 5), Size("", 1_000_000, 7)),
}
TITLES = {"mnist": "MNIST", "fashion-mnist": "Fashion-MNIST", "cifar10": "CIFAR-10", "imdb": "IMDB"}

# Each optimizer, and the centre of its grid.
OPTIMIZERS: dict[str, tuple[MakeOptimizer, float]] = {
    "Adam": (adam_jax.adam, 1e-3),
    "Adamax": (adam_jax.adamax, 3.16e-3),
    "AdaGrad": (functools.partial(optax.adagrad, initial_accumulator_value=0.0), 1e-2),
    "Nesterov SGD": (functools.partial(adam_jax.sgd, momentum=0.9, nesterov=True), 3.16e-2),
    "RMSProp": (adam_jax.rmsprop, 1e-3),
    "AdaDelta": (optax.adadelta, 1.0),
}


@dataclasses.dataclass
class Study:
    out: Path
    scale: str
    seed: int
    data_dir: Path | None
    best_rates: dict[str, float]  # The first seed searches for them, and later ones reuse them.

    def size(self, part: str) -> Size:
        return SIZES[part][: SCALES.index(self.scale) + 1][-1]

    def load(self, part: str) -> tuple[Size, data.Split, int]:
        size = self.size(part)
        (inputs, labels), _, classes = data.load(size.dataset, self.data_dir)
        return size, data.Split(inputs[: size.examples], labels[: size.examples]), classes

    def runner(
        self,
        label: str,
        model: nn.Module,
        split: data.Split,
        optimizer: MakeOptimizer,
        epochs: int,
        together: bool = False,
        **options: float,
    ) -> Run:
        """Trains at given rates, all in one vmap if `together`, which pays for small models."""

        def run(rates: Sequence[float]) -> list[Curve]:
            rate = rates if len(rates) > 1 else rates[0]
            status = f"{label}, α = {rate}"
            seeded = functools.partial(train, seed=self.seed, label=status)
            _, losses = seeded(model, split, optimizer, rate, epochs, **options)  # type: ignore[arg-type]
            return [as_curve(curve) for curve in losses.mean(-1).reshape(len(rates), epochs)]

        checksums = [zlib.crc32(np.ascontiguousarray(column).data) for column in split]
        description = f"{label} {model} {checksums} {epochs} {self.seed}"
        return remembered(run, self.out / "runs", description, together)

    def compare(
        self,
        title: str,
        model: nn.Module,
        size: Size,
        split: data.Split,
        count: int,
        convex: bool = False,
    ) -> Panel:
        """The first `count` optimizers, each at its best rate, which decays if `convex`."""
        lines = {}
        for name, (optimizer, centre) in itertools.islice(OPTIMIZERS.items(), count):
            if convex:
                centre *= 10 if name == "AdaGrad" else 100
            if convex and name != "AdaGrad":  # AdaGrad's steps shrink as 1/√t by themselves.
                optimizer = functools.partial(_decaying, optimizer)
            label = f"{title}: {name}"
            run = self.runner(label, model, split, optimizer, size.epochs, convex)
            if label in self.best_rates:
                lines[name] = Line(values=run([self.best_rates[label]])[0])
            else:
                lines[name] = best_line(run, centre, size.grid)
                self.best_rates[label] = lines[name]["learning_rate"]
        title += f"\n{TITLES.get(size.dataset, size.dataset)}, {len(split.labels):,} examples"
        axes = {"title": title, "xlabel": "epoch", "ylabel": "training cost", "yscale": "log"}
        return Panel(x=list(range(1, size.epochs + 1)), lines=lines, axes=axes)


def _decaying(optimizer: MakeOptimizer, rate: Number) -> optax.GradientTransformation:
    return optimizer(regret.inverse_root(rate))


def _logistic(study: Study) -> Iterator[Panel]:
    size, split, classes = study.load("logistic")
    model = models.classifier("logistic", classes, l2=1e-4)
    yield study.compare("Logistic regression", model, size, split, 4, convex=True)
    size, split, classes = study.load("words")
    model = models.classifier("logistic", classes, l2=1e-4, input_dropout=0.5)
    yield study.compare("Logistic regression with dropout", model, size, split, 5, convex=True)


def _mlp(study: Study) -> Iterator[Panel]:
    size, split, classes = study.load("mlp")
    model = models.classifier("mlp", classes, input_dropout=0.2, dropout=0.5)
    yield study.compare("MLP with dropout", model, size, split, 6)


def _cnn(study: Study) -> Iterator[Panel]:
    size, split, classes = study.load("cnn")
    split = split._replace(inputs=data.whitened(split.inputs))
    yield study.compare("CNN", models.classifier("cnn", classes), size, split, 4)
    model = models.classifier("cnn", classes, input_dropout=0.2, dropout=0.5)
    yield study.compare("CNN with dropout", model, size, split, 4)


def _bias_correction(study: Study) -> Iterator[Panel]:
    size, split, _ = study.load("vae")
    rates = [float(f"{rate:.3g}") for rate in np.logspace(-5, -1, size.grid)]
    variants: dict[str, MakeOptimizer] = {
        "Adam": adam_jax.adam,
        "Adam, uncorrected": functools.partial(adam_jax.adam, bias_correction=False),
        "Adamax": adam_jax.adamax,
    }

    @functools.cache
    def curves(name: str, b1: float, b2: float) -> list[Curve]:
        label = f"VAE: {name}, β1 = {b1}, β2 = {b2}"
        return study.runner(
            label, models.Autoencoder(), split, variants[name], size.epochs, b1=b1, b2=b2
        )(rates)

    for epoch, b1, b2 in itertools.product(
        (size.epochs // 10, size.epochs), (0.0, 0.9), (0.99, 0.999, 0.9999)
    ):
        lines = {
            name: Line(values=[c[epoch - 1] for c in curves(name, b1, b2)]) for name in variants
        }
        title = f"β1 = {b1}, β2 = {b2}, epoch {epoch}"
        yield Panel(
            x=rates,
            lines=lines,
            axes={
                "title": title,
                "xlabel": "learning rate α",
                "ylabel": "VAE loss (nats)",
                "xscale": "log",
            },
        )


def _regret(study: Study) -> Iterator[Panel]:
    size = study.size("regret")
    return regret.panels(size.epochs, size.grid, study.seed)


EXPERIMENTS = {
    "logistic": _logistic,
    "mlp": _mlp,
    "cnn": _cnn,
    "bias-correction": _bias_correction,
    "regret": _regret,
}


def _with_spread(by_seed: Sequence[Panel]) -> Panel:
    """The first seed's panel, with each curve replaced by the mean and range of all seeds."""
    for name, line in by_seed[0]["lines"].items():
        curves = np.array([panel["lines"][name]["values"] for panel in by_seed], float)
        line["values"] = as_curve(curves.mean(0))
        line["spread"] = as_curve(curves.min(0)), as_curve(curves.max(0))
    return by_seed[0]


def run(
    name: str,
    out: Path,
    scale: str = "quick",
    seed: int = 0,
    data_dir: Path | None = None,
    seeds: int = 1,
) -> Path:
    """Writes `out/name.json` and `out/name.png`, and returns the figure's path.

    Each finished training run is kept in `out/runs`, so the same call resumes where it was.
    """
    out.mkdir(parents=True, exist_ok=True)
    best_rates: dict[str, float] = {}
    studies = [Study(out, scale, seed + offset, data_dir, best_rates) for offset in range(seeds)]
    panels = []
    for by_seed in zip(*map(EXPERIMENTS[name], studies), strict=True):
        panels.append(_with_spread(by_seed))
        results = {"scale": scale, "seed": seed, "seeds": seeds, "panels": panels}
        write_json(out / f"{name}.json", results)
    figures.draw(panels, out / f"{name}.png")
    return out / f"{name}.png"
