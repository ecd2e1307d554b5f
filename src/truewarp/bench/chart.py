"""The page's chart: a dot for every row of an operator or a rollout, on one panel for each device."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from truewarp.bench.results import Results, Row

_FASTER, _SLOWER = "#1f6fb4", "#d9631e"


def _lines(device: Results) -> dict[str, list[Row]]:
    """Return the rows that have a peer, by the line of the chart that shows them."""
    lines: dict[str, list[Row]] = {}
    for row in device.rows:
        if row.peers and row.group != "generate":
            phases = [word for word in ("prefill", "decode") if word in row.shape.split()]
            lines.setdefault(", ".join([row.group, *phases]), []).append(row)
    return lines


def has_rows(devices: Sequence[Results]) -> bool:
    return any(map(_lines, devices))


def fingerprint(devices: Sequence[Results]) -> str:
    """Stored in the image, whose pixels vary with matplotlib's version, to tell whether it is current."""
    return hashlib.sha256(repr(list(devices)).encode()).hexdigest()


def _panel(axes: Any, device: Results) -> None:
    groups = _lines(device)
    for level, rows in enumerate(groups.values()):
        ratios = [row.ratio for row in rows]
        # Spreading a line's dots keeps equal ratios from hiding each other.
        heights = [level + 0.6 * ((index + 0.5) / len(rows) - 0.5) for index in range(len(rows))]
        colours = [_FASTER if ratio >= 1 else _SLOWER for ratio in ratios]
        axes.scatter(ratios, heights, c=colours, s=22, alpha=0.85, linewidths=0, zorder=3)
        axes.axhspan(level - 0.5, level + 0.5, color="0.96" if level % 2 else "white", linewidth=0)
    peers = [", ".join(sorted({row.fastest_peer for row in rows})) for rows in groups.values()]
    axes.set_yticks(range(len(groups)), list(groups))
    axes.set_ylim(len(groups) - 0.5, -0.5)
    beside = axes.secondary_yaxis("right")
    beside.set_yticks(range(len(groups)), peers, color="0.4", fontsize=8)
    beside.tick_params(length=0)
    beside.spines[:].set_visible(False)

    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}x")
    axes.axvline(1, color="0.2", linewidth=1)
    axes.grid(axis="x", color="0.88")
    axes.tick_params(length=0, labelbottom=True)
    axes.spines[:].set_visible(False)
    axes.set_title(device.device, loc="left", fontweight="bold", parse_math=False)


def draw(devices: Sequence[Results], path: Path) -> None:
    from matplotlib.figure import Figure

    shown = [device for device in devices if _lines(device)]
    lines = [len(_lines(device)) + 2 for device in shown]
    figure = Figure(figsize=(9, 0.5 + 0.3 * sum(lines)), layout="constrained")
    panels = figure.subplots(len(shown), squeeze=False, sharex=True, height_ratios=lines)[:, 0]
    for axes, device in zip(panels, shown, strict=True):
        _panel(axes, device)
    low, high = panels[-1].get_xlim()
    panels[-1].set_xlim(min(low, 0.45), max(high, 2.2))
    panels[-1].set_xlabel(
        "The fastest peer's time over truewarp's, one dot a shape. Right of 1x, truewarp is faster."
    )
    figure.savefig(path, dpi=130, metadata={"Description": fingerprint(devices)})
