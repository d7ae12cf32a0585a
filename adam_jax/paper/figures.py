"""Results as plain data, and the one style in which they are drawn."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

COLOURS = {
    "Adam": "#0072B2",
    "Adamax": "#56B4E9",
    "Adam, uncorrected": "#D55E00",
    "AMSGrad": "#882255",
    "AdaGrad": "#009E73",
    "AdaDelta": "#777777",
    "RMSProp": "#CC79A7",
    "SGD": "#000000",
    "Nesterov SGD": "#E69F00",
    "∝ 1/√T": "#777777",
}
# These often lie on top of Adam, which would otherwise be hidden.
_DASHES = {"Adamax": "--", "AMSGrad": "-.", "∝ 1/√T": ":"}


class Line(TypedDict):
    values: list[float | None]
    spread: NotRequired[tuple[list[float | None], list[float | None]]]  # Lowest and highest seed.
    learning_rate: NotRequired[float]
    at_grid_edge: NotRequired[bool]
    final_by_rate: NotRequired[dict[str, float | None]]
    slope: NotRequired[float]


class Panel(TypedDict):
    x: list[float]
    lines: dict[str, Line]
    axes: dict[str, str]  # Arguments of matplotlib's `Axes.set`: title, labels and scales.


def _legend_entry(name: str, line: Line) -> str:
    name += f", α = {line['learning_rate']:g}" if "learning_rate" in line else ""
    name += f", slope {line['slope']:.2f}" if "slope" in line else ""
    return name + (" (× diverged)" if None in line["values"] else "")


def _plain_ticks(axes: Axes, x: np.ndarray) -> None:
    if x.dtype.kind == "i" and axes.get_xscale() == "linear":
        axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True))
    low, high = axes.get_ylim()
    if axes.get_yscale() == "log" and high < 100 * low:
        few = ticker.MaxNLocator(6) if high < 6 * low else ticker.LogLocator(subs=(1, 2, 5))
        axes.yaxis.set(
            major_locator=few, major_formatter="{x:g}", minor_locator=ticker.NullLocator()
        )


def draw(panels: Sequence[Panel], path: Path | None = None) -> Figure:
    columns = 3 if len(panels) > 4 else min(len(panels), 2)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(5.2 * columns, 3.8 * rows), dpi=100, layout="constrained")
    for number, panel in enumerate(panels, 1):
        axes, x = figure.add_subplot(rows, columns, number), np.array(panel["x"])
        for row, (name, line) in enumerate(panel["lines"].items()):
            values = np.array(line["values"], float)
            (drawn,) = axes.plot(
                x,
                values,
                color=COLOURS.get(name),
                linestyle=_DASHES.get(name, "-"),
                label=_legend_entry(name, line),
                marker="o" if len(x) <= 12 else None,
                markersize=4,
                linewidth=3.5 if name == "Adam" and len(panel["lines"]) > 1 else 1.5,
            )
            if "spread" in line:
                low, high = np.array(line["spread"], float)
                axes.fill_between(x, low, high, color=drawn.get_color(), alpha=0.2, linewidth=0)
            lost = x[np.isnan(values)]
            top, across = np.full(len(lost), 0.97 - 0.05 * row), axes.get_xaxis_transform()
            axes.plot(lost, top, "x", color=drawn.get_color(), transform=across)
        axes.set(**panel["axes"])
        _plain_ticks(axes, x)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        if columns < 3:
            axes.legend(fontsize=9)
    if columns == 3:  # A grid of like panels shares one legend.
        figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    if path is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path)
    return figure
