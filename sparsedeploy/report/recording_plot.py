"""A recording's samples over time, above the observed and predicted value of each window."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from sparsedeploy.arrays import Array
from sparsedeploy.errors import InputError, require
from sparsedeploy.network.model import Network
from sparsedeploy.network.segmentation import Segmentation
from sparsedeploy.report.figures import (
    BLUE,
    COLORS,
    FIGURE_WIDTH,
    GREY,
    MAX_NAMES,
    MAX_PANELS,
    MAX_POINTS,
    RED,
    create_figure,
    escape_label,
)


def recording(network: Network, table: Any, y: Any = None, recordings: Any = None) -> Figure:
    """Plot a table's samples over time, above each window's observed and predicted label.

    `y` has a label for each window. `recordings` has a value for each sample, and can mark several
    recordings, which are then drawn end to end.
    """
    if not (windows := network.windows):
        raise InputError("network has no window, so there is no recording to plot")
    segmentation = windows.segment_table(table, recordings=recordings)
    y_true, names = (None, network.outputs) if y is None else network.head.encode_labels(y)
    count = len(segmentation.X)
    require(y is None or len(y) == count, f"y needs a label for each of the {count:,} windows")
    excerpts = np.split(np.arange(count), np.flatnonzero(np.diff(segmentation.segments)) + 1)
    return plot_segments(network, segmentation, y_true, names, excerpts)


def plot_segments(
    network: Network,
    segmentation: Segmentation,
    y_true: Array | None,
    names: list[str],
    excerpts: Sequence[Array],
) -> Figure:
    """Each of `excerpts` holds the indices of consecutive windows of one segment."""
    windows, X, indices = network.windows, segmentation.X, np.concatenate(excerpts)
    assert windows is not None
    frames, offsets = segmentation.frames, segmentation.offsets
    length = windows.window + windows.hop - 1  # includes samples after a segment's last window
    parts = [
        frames[segmentation.segments[part[0]]][offsets[part[0]] : offsets[part[-1]] + length]
        for part in excerpts
    ]
    samples, period = np.concatenate(parts), 1 / (windows.rate or 1)
    edges = np.cumsum([0, *map(len, parts)])
    starts = [
        edge + windows.hop * np.arange(len(part))
        for edge, part in zip(edges, excerpts, strict=False)
    ]
    centers = (np.concatenate(starts) + windows.window / 2) * period

    channels = windows.used_channel_indices[:MAX_PANELS]
    ratios = [1] * len(channels) + [2]
    figure, panels = create_figure(
        len(ratios), 1.9 + 0.5 * len(channels), sharex=True, height_ratios=ratios
    )
    figure.set_figwidth(2 * FIGURE_WIDTH)
    for axes, channel in zip(panels, channels, strict=False):
        axes.plot(*_compute_envelope(samples[:, channel], period), linewidth=0.6, color=BLUE)
        axes.set_ylabel(
            escape_label(windows.channels[channel]), rotation=0, ha="right", va="center"
        )
        axes.tick_params(axis="y", labelsize="x-small")
        for edge in edges[1:-1]:
            axes.axvline(edge * period, color=GREY, linewidth=0.5)

    # The vote depends on earlier windows, so whole segments are decoded before the selection.
    inference = network.infer(X, segmentation.segments)
    y_pred = inference.decisions
    series = {"observed": y_true, "predicted": y_pred}
    rows = {title: values[indices] for title, values in series.items() if values is not None}
    axes, is_unknown = panels[-1], inference.is_unknown[indices]
    if y_pred.ndim == 1:
        _draw_label_strips(axes, rows, is_unknown, names, centers, windows.hop * period)
    else:
        for title, values in rows.items():
            axes.plot(
                centers, values[:, 0], color=GREY if title == "observed" else RED, label=title
            )
        axes.plot(centers[is_unknown], rows["predicted"][is_unknown, 0], "kx", label="unknown")
        axes.set_ylabel(escape_label(names[0]), rotation=0, ha="right", va="center")
        figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize="small")
    figure.align_ylabels()
    axes.set(xlabel="seconds" if windows.rate else "samples", xlim=(0, len(samples) * period))
    return figure


def _compute_envelope(values: Array, period: float) -> tuple[Array, Array]:
    """Decimate to the minimum and the maximum of each block, which preserves every peak."""
    block_starts = np.arange(0, len(values), -(-len(values) // (MAX_POINTS // 2)))
    extremes = [function.reduceat(values, block_starts) for function in (np.minimum, np.maximum)]
    return block_starts.repeat(2) * period, np.column_stack(extremes).ravel()


def _draw_label_strips(
    axes: Any,
    rows: dict[str, Array],
    is_unknown: Array,
    names: list[str],
    centers: Array,
    width: float,
) -> None:
    def draw_bars(row: int, mask: Array, color: Any) -> None:
        bars = [(center - width / 2, width) for center in centers[mask]]
        axes.broken_barh(bars, (row - 0.4, 0.8), color=color, linewidth=0.3)

    palette: Any = [color for color in COLORS if any(to_rgb(color))]  # black marks unknown windows
    if len(names) > len(palette):
        palette = colormaps["tab20"](range(20))
    handles = {}
    for row, codes in enumerate(rows.values()):
        for code in np.unique(codes[codes >= 0]):
            draw_bars(row, codes == code, color := palette[code % len(palette)])
            handles[code] = Patch(color=color, label=escape_label(names[code]))
    draw_bars(len(rows), is_unknown, "black")
    axes.set_yticks(range(len(rows) + 1), [*rows, "unknown"], size="small")
    axes.set_ylim(len(rows) + 0.5, -0.5)
    patches = [handles[code] for code in sorted(handles)][:MAX_NAMES]
    axes.figure.legend(
        handles=patches, loc="outside lower center", ncols=4, frameon=False, fontsize="small"
    )
