"""The `adam-jax` command. It imports the `paper` extra only once the arguments are valid."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from adam_jax.paper import InputError
from adam_jax.storage.formats import STATE_FORMATS
lazy from adam_jax.paper import classifier, experiments

DATASETS = ("digits", "mnist", "fashion-mnist", "cifar10", "imdb")
EXPERIMENTS = ("logistic", "mlp", "cnn", "bias-correction", "regret")
DEFAULT_RATES = {
    **dict.fromkeys(("adam", "adamw", "nadam", "nadamw", "amsgrad", "rmsprop"), 1e-3),
    **{"adabelief": 1e-3, "radam": 1e-3, "lamb": 1e-2, "lion": 1e-4},
    **{"adamax": 2e-3, "adamaxw": 2e-3, "sgd": 0.1},
}


def _parser() -> argparse.ArgumentParser:
    def between(least: int, most: int) -> Callable[[str], int]:
        def integer(text: str) -> int:
            if not least <= int(text) <= most:
                raise argparse.ArgumentTypeError(f"must be from {least:,} to {most:,}, not {text}")
            return int(text)

        return integer

    def experiment(name: str) -> str:
        if name not in EXPERIMENTS:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(EXPERIMENTS)}")
        return name

    common = argparse.ArgumentParser(add_help=False)
    common.add_argument(
        "--seed",
        type=between(-(10**18), 10**18),
        default=0,
        help="for weights, batches and dropout",
    )
    common.add_argument(
        "--data-dir", type=Path, metavar="DIR",
        help="read the publisher's files from DIR or its subfolders, and download nothing",
    )  # fmt: skip
    parser = argparse.ArgumentParser(
        prog="adam-jax", description="Train Flax models with adam_jax."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    train = commands.add_parser("train", parents=[common], help="train one classifier")
    train.add_argument("--dataset", choices=DATASETS, default="digits")
    train.add_argument("--model", choices=("logistic", "mlp", "cnn"), default="mlp")
    train.add_argument("--optimizer", choices=DEFAULT_RATES, default="adam")
    train.add_argument(
        "--learning-rate", type=float, help="default: 0.001 for adam, and one that suits each other"
    )
    train.add_argument(
        "--epochs", type=between(1, 10_000), help="default: 40 for digits, otherwise 2"
    )
    train.add_argument(
        "--state-format",
        choices=[name for name in STATE_FORMATS if name != "4bit"],
        default="auto",
    )
    train.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        default="float32",
        help="of the weights",
    )
    train.add_argument("--plot", type=Path, default=Path("loss.png"), help="default: loss.png")

    paper = commands.add_parser(
        "paper", parents=[common], help="rerun the Adam paper's experiments"
    )
    paper.add_argument(
        "experiments", nargs="*", type=experiment, metavar="EXPERIMENT",
        help=f"any of {', '.join(EXPERIMENTS)}; default: all",
    )  # fmt: skip
    paper.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="for figures and JSON"
    )
    paper.add_argument(
        "--seeds", type=between(1, 100), default=1, metavar="N",
        help="repeat with N seeds, from --seed on, and draw their mean and range",
    )  # fmt: skip
    paper.add_argument(
        "--scale", choices=("quick", "real", "large", "paper"), default="quick",
        help="quick: minutes, no download; real: hours on 2 cores; large: for a GPU; "
        "paper: the paper's own",
    )  # fmt: skip
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    options = vars(_parser().parse_args(arguments))
    if options["data_dir"] and options.get("dataset") == "digits":
        sys.exit("adam-jax: digits needs no files. Say with --dataset what --data-dir holds.")
    if options["data_dir"] and options.get("scale") == "quick":
        sys.exit("adam-jax: the quick scale reads no files. Add --scale real to use --data-dir.")
    trains = options.pop("command") == "train"
    try:
        run: Callable = classifier.train_and_report if trains else experiments.run
    except ModuleNotFoundError as error:
        sys.exit(
            f"adam-jax: {error.name} is missing. Install it with: pip install 'adam-jax[paper]'"
        )
    try:
        if trains:
            if options["learning_rate"] is None:
                options["learning_rate"] = DEFAULT_RATES[options["optimizer"]]
            run(**options)
        else:
            for name in options.pop("experiments") or EXPERIMENTS:
                print(f"{name}: {run(name, **options)}")
    except (InputError, OSError) as error:
        sys.exit(f"adam-jax: {error}")
    except KeyboardInterrupt:
        print("adam-jax: interrupted.", file=sys.stderr)
        sys.exit(130)
