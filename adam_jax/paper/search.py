"""The grid search, and the record of finished runs that lets an experiment resume."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from adam_jax.paper.figures import Line

type Curve = list[float | None]  # None where a run has diverged.
type Run = Callable[[Sequence[float]], list[Curve]]  # A curve for each learning rate.

_MOST_WIDENINGS = 6


def as_curve(values: Iterable[float]) -> Curve:
    return [float(f"{value:.6g}") if math.isfinite(value) else None for value in values]


def write_json(path: Path, contents: object) -> None:
    """Replaces the file in one move, so that an interruption cannot leave half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(contents, allow_nan=False) + "\n")
    draft.replace(path)


def remembered(run: Run, folder: Path, description: str, together: bool) -> Run:
    """`run`, with each result kept in `folder` under everything that decides it."""

    def file(rate: float) -> Path:
        return folder / f"{hashlib.sha256(f'{description} {rate}'.encode()).hexdigest()[:16]}.run"

    def is_saved(rate: float) -> bool:
        try:
            curve = json.loads(file(rate).read_text())
        except (FileNotFoundError, ValueError):  # A full disk or a crash can leave part of one.
            return False
        return isinstance(curve, list) and bool(curve)

    def recall(rates: Sequence[float]) -> list[Curve]:
        to_do = [rate for rate in rates if not is_saved(rate)]
        for group in [to_do] if together and to_do else [[rate] for rate in to_do]:
            for rate, curve in zip(group, run(group), strict=True):
                write_json(file(rate), curve)
        return [json.loads(file(rate).read_text()) for rate in rates]

    return recall


def best_line(run: Run, centre: float, size: int) -> Line:
    """The curve that ends lowest, on a grid of half decades widened until that is inside it."""

    def rate(index: int) -> float:
        return float(f"{10 ** ((round(2 * math.log10(centre)) + index) / 2):.3g}")

    def score(index: int) -> float:
        final = curves[index][-1]
        return math.inf if final is None else final

    indices = range(-(size // 2), size - size // 2)
    curves = dict(zip(indices, run([rate(index) for index in indices]), strict=True))
    while True:
        best = min(sorted(curves), key=score)
        beyond = {min(curves): best - 1, max(curves): best + 1}.get(best)
        if beyond is None or len(curves) == size + _MOST_WIDENINGS:
            break
        (curves[beyond],) = run([rate(beyond)])
    return Line(
        values=curves[best],
        learning_rate=rate(best),
        at_grid_edge=beyond is not None,
        final_by_rate={str(rate(index)): curves[index][-1] for index in sorted(curves)},
    )
