"""The speed benchmark's table and chart."""

from pathlib import Path

HEADER = (
    "| Tree | Interface | Optimizer | Weights | Contender | ms | Spread | × Optax "
    "| Share of x += y's bandwidth | State bytes | Temporary bytes |\n" + "|---" * 11 + "|"
)
# rollfast is left out, as its bar would dwarf the others.
LABELS = {
    "optax": "optax.adamw",
    "torch": "PyTorch, fused",
    "flashoptim_jax": "flashoptim-jax, no master bits",
    "auto": "adam_jax, default",
    "16bit": 'adam_jax, "16bit"',
    "8bit": 'adam_jax, "8bit"',
}


def table_row(row: dict) -> str:
    cells = [
        *(row[key] for key in ("tree", "interface", "optimizer", "dtype", "contender")),
        f"{row['seconds'] * 1e3:.4g}",
        f"{row['spread']:.0%}",
        f"{row['speedup']:.2f}",
        "" if row["share_of_bandwidth"] is None else f"{row['share_of_bandwidth']:.0%}",
        f"{row['state_bytes']:,}",
        "" if row["temporary_bytes"] is None else f"{row['temporary_bytes']:,}",
    ]
    return f"| {' | '.join(cells)} |"


def chart(rows: list[dict], machine: dict, path: Path) -> None:
    """Time and state size of a donated AdamW step, on the 25M tree or else the last one run."""
    from matplotlib.figure import Figure

    rows = [
        r
        for r in rows
        if (r["interface"], r["optimizer"]) == ("donated", "adamw") and r["contender"] in LABELS
    ]
    if not rows:
        return
    tree = "25M" if any(row["tree"] == "25M" for row in rows) else rows[-1]["tree"]
    first_of_each = {(r["dtype"], r["contender"]): r for r in reversed(rows) if r["tree"] == tree}
    rows = [row for row in rows if row in first_of_each.values()]
    names = [f"{row['dtype']} weights: {LABELS[row['contender']]}" for row in rows]
    colours = [
        "#0072B2" if "adam_jax" in name else "#777777" if "optax" in name else "#E69F00"
        for name in names
    ]

    figure = Figure(figsize=(10, 4.6), dpi=100, layout="constrained")
    times, sizes = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    bars = times.barh(names, [row["seconds"] * 1e3 for row in rows], color=colours)
    times.bar_label(bars, [f"{row['speedup']:.1f}×" for row in rows], padding=3)
    times.set(xlabel="ms per step, and the speed-up over Optax")
    times.invert_yaxis()
    bars = sizes.barh(
        names, [row["state_bytes"] / row["parameters"] for row in rows], color=colours
    )
    sizes.bar_label(bars, fmt="%.0f", padding=3)
    sizes.set(xlabel="bytes of state per parameter")
    for axes in (times, sizes):
        axes.margins(x=0.1)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(
        f"One AdamW step on {tree} parameters ({machine['device']}, jax {machine['jax']})"
    )
    figure.savefig(path)
