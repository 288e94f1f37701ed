"""Sizes, colours and label escaping for all plots."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from sparsedeploy.arrays import Array
from sparsedeploy.errors import require
from sparsedeploy.network.model import Network

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c8c8c")
BLUE, RED, GREY = COLORS[0], COLORS[1], COLORS[-1]
FIGURE_WIDTH = 4.6  # inches: the text stays legible when the figure shrinks to a phone's width
MAX_POINTS, MAX_PANELS, MAX_NAMES = 2000, 8, 20
MAX_GRID_PANELS = 24
# A recorded number above this magnitude is damaged, and can overflow an axis.
MAX_MAGNITUDE = 1e100


def create_figure(row_count: int = 1, height: float = 3.5, **options: Any) -> tuple[Figure, Any]:
    """A figure and its axes, with the `options` of `subplots`. It is not registered with pyplot."""
    figure = Figure(figsize=(FIGURE_WIDTH, height), layout="constrained")
    panels = figure.subplots(row_count, squeeze=False, **options).ravel()
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_prop_cycle(color=COLORS)
    return figure, panels


def create_panel_grid(panel_count: int, panel_height: float, **options: Any) -> tuple[Figure, Any]:
    """Up to MAX_GRID_PANELS panels: one or two in a column, and more in a wide grid."""
    count = min(panel_count, MAX_GRID_PANELS)
    column_count = 1 if count <= 2 else 2 if count == 4 else 3
    row_count = -(-count // column_count)
    height = max(3.5, 0.5 + panel_height * row_count)
    figure, panels = create_figure(row_count, height, ncols=column_count, **options)
    figure.set_figwidth(FIGURE_WIDTH * min(column_count, 2))
    for axes in panels[count:]:
        axes.remove()
    if count < panel_count:
        figure.suptitle(f"The first {count} of {panel_count:,} panels", size="medium")
    return figure, panels[:count]


def set_log_x_axis(axes: Any) -> None:
    """A logarithmic axis with decimal labels, which avoid loading matplotlib's mathtext parser."""
    axes.set_xscale("log")
    axes.minorticks_off()
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(
        LogLocator(subs=(1,) if high > 100 * low else (1, 2, 5), numticks=6)
    )
    axes.xaxis.set_major_formatter("{x:,g}")


def escape_label(name: str, limit: int = 24) -> str:
    """Truncate `name`, and escape `$` (mathtext) and a leading `_` (omitted from legends)."""
    text = "".join(character if character.isprintable() else " " for character in name[: limit + 1])
    if len(text) > limit:
        text = text[: limit - 1] + "…"
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")


def get_training_entry(network: Network, *keys: str) -> Any:
    """The entry of `network.training` at `keys`. Raises InputError if it is absent or damaged."""
    part: Any = network.training
    for key in keys:
        part = part.get(key)
        require(part, f"this model has no training.{'.'.join(keys)} to plot")
    require_valid_entry(_is_within_limit(part), ".".join(keys))
    return part


def require_valid_entry(condition: object, part: str) -> None:
    require(condition, f"the model file is damaged: training.{part} has invalid values")


def _is_within_limit(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_within_limit, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, int | float) or abs(value) < MAX_MAGNITUDE


def subsample_rows(row_count: int) -> Array:
    """At most MAX_POINTS evenly spaced row indices, which bounds the size of the page."""
    return np.linspace(0, row_count - 1, min(row_count, MAX_POINTS)).astype(int)


def scatter_clusters(axes: Any, x: Array, y: Array, clusters: Array) -> None:
    for cluster in np.unique(clusters):
        style = {"ms": 4 if len(x) > 500 else 9, "color": COLORS[cluster % len(COLORS)]}
        rows = clusters == cluster
        axes.plot(x[rows], y[rows], ".", alpha=0.7, label=f"cluster {cluster}", **style)
    if clusters.any():
        axes.legend(fontsize="small")
