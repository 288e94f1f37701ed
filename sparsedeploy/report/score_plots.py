"""Plots of a model's predictive performance. `plots` exports the public ones."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from sparsedeploy.arrays import Array
from sparsedeploy.errors import require
from sparsedeploy.evaluation.dataset import build_evaluation_set
from sparsedeploy.evaluation.evaluation import predict_evaluation_set
from sparsedeploy.evaluation.intervals import NORMAL_QUANTILE
from sparsedeploy.evaluation.predictions import Predictions
from sparsedeploy.evaluation.result import Evaluation
from sparsedeploy.formatting import format_number
from sparsedeploy.network.model import Network
from sparsedeploy.network.training import RocCurve
from sparsedeploy.report.evaluation_tables import get_title, rank_groups
from sparsedeploy.report.figures import (
    BLUE,
    COLORS,
    GREY,
    MAX_NAMES,
    MAX_POINTS,
    RED,
    create_figure,
    create_panel_grid,
    escape_label,
    get_training_entry,
    require_valid_entry,
    scatter_clusters,
    subsample_rows,
)
from sparsedeploy.training.scores import compute_confusion_matrix


def roc(network: Network, curves: Sequence[RocCurve] | None = None) -> Figure:
    """Plot `curves`, by default the cross-validated ROC of the positive class or of each class."""
    curves = get_training_entry(network, "validation", "roc") if curves is None else curves
    figure, [axes] = create_figure()
    axes.plot([0, 1], [0, 1], ":", color=GREY)
    has_legend = len(curves) <= len(COLORS)
    for curve in curves:
        rates = [0, *curve["false_positive_rate"]], [0, *curve["true_positive_rate"]]
        require_valid_entry(len(rates[0]) == len(rates[1]), "validation.roc")
        axes.plot(*rates, label=escape_label(curve["label"]), color=None if has_legend else BLUE)
    if has_legend:
        axes.legend(loc="lower right", frameon=False, fontsize="small")
    axes.set(xlabel="false-positive rate", ylabel="true-positive rate")
    return figure


def confusion(network: Network, counts: Any = None, names: Sequence[str] = ()) -> Figure:
    """Plot `counts`, by default the cross-validated ones. An extra column counts C statuses."""
    names, widths = names or network.outputs, {0, 1}
    if counts is None:
        counts, widths = get_training_entry(network, "validation", "confusion"), {0}
    is_consistent = (
        len(counts) == len(names) and {len(row) - len(names) for row in counts} <= widths
    )
    require_valid_entry(is_consistent, "validation.confusion")
    counts = np.array(counts, dtype=np.float64)
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    figure, [axes] = create_figure(height=3.5 + 0.04 * min(len(names), MAX_NAMES))
    axes.pcolormesh(fractions, cmap="Blues", vmin=0, vmax=1, rasterized=len(names) > MAX_NAMES)
    axes.axvline(len(names), color=GREY, linewidth=0.8 * (counts.shape[1] > len(names)))
    if len(names) <= MAX_NAMES:
        labels = [*(escape_label(name, 20) for name in names), "(status)"][: counts.shape[1]]
        ticks, style = np.arange(len(labels)) + 0.5, dict[str, Any](size="small")
        axes.set_yticks(ticks[: len(names)], labels[: len(names)], **style)
        if len(labels) * max(map(len, labels)) > 40:
            style |= {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        axes.set_xticks(ticks, labels, **style)
        style = {"ha": "center", "va": "center", "size": min(10, 60 / len(labels))}
        for row, column in np.argwhere(counts):
            color = "white" if fractions[row, column] > 0.6 else "black"
            text = f"{counts[row, column]:.0f}"
            axes.text(ticks[column], ticks[row], text, color=color, in_layout=False, **style)
    axes.invert_yaxis()
    unit = "windows" if network.windows else "rows"
    axes.set_title(f"{counts.trace():,.0f} of {counts.sum():,.0f} {unit} correct", size="medium")
    axes.set(xlabel="predicted", ylabel="observed")
    return figure


def predicted_against_observed(network: Network, X: Any, y: Any) -> Figure:
    """Plot the labelled rows. For a classifier, this is their confusion matrix."""
    predictions = predict_evaluation_set(network, build_evaluation_set(network, X, y))
    if predictions.y_pred.ndim > 1:
        return draw_predictions(predictions)
    names = predictions.data.names
    counts = compute_confusion_matrix(predictions.y_true, predictions.y_pred, len(names))
    return confusion(network, counts, names)


def plot_residuals(network: Network, X: Any, y: Any) -> Figure:
    """Plot a regression's residuals, observed minus predicted, against its predictions."""
    return draw_residuals(predict_evaluation_set(network, build_evaluation_set(network, X, y)))


def plot_bland_altman(network: Network, X: Any, y: Any) -> Figure:
    """Plot predicted minus observed against their mean, with the 95% limits of agreement."""
    return draw_agreement(predict_evaluation_set(network, build_evaluation_set(network, X, y)))


def draw_predictions(predictions: Predictions) -> Figure:
    def draw_panel(axes: Any, y_true: Array, y_pred: Array) -> tuple[Array, Array]:
        center = np.median(y_pred)
        axes.axline((center, center), slope=1, linestyle=":", color=GREY)
        axes.set(xlabel="observed", ylabel="predicted")
        return y_true, y_pred

    return _plot_each_response(predictions, draw_panel)


def draw_residuals(predictions: Predictions) -> Figure:
    def draw_panel(axes: Any, y_true: Array, y_pred: Array) -> tuple[Array, Array]:
        axes.axhline(0, linestyle=":", color=GREY)
        axes.set(xlabel="predicted", ylabel="observed − predicted")
        return y_pred, y_true - y_pred

    return _plot_each_response(predictions, draw_panel)


def draw_agreement(predictions: Predictions) -> Figure:
    def draw_panel(axes: Any, y_true: Array, y_pred: Array) -> tuple[Array, Array]:
        errors = y_pred - y_true
        half_width = NORMAL_QUANTILE * errors.std(ddof=min(1, len(errors) - 1))
        low, bias, high = errors.mean() + np.array([-half_width, 0, half_width])
        axes.axhline(bias, color=RED, linewidth=1, label=f"bias {format_number(bias)}")
        axes.axhline(low, color=RED, linestyle="--", linewidth=1)
        label = f"limits {format_number(low)} and {format_number(high)}"
        axes.axhline(high, color=RED, linestyle="--", linewidth=1, label=label)
        axes.margins(y=0.25)  # reserves space for the legend
        axes.legend(fontsize="small", loc="upper left", ncols=2, frameon=False)
        axes.set(xlabel="mean of predicted and observed", ylabel="predicted − observed")
        return (y_true + y_pred) / 2, errors

    return _plot_each_response(predictions, draw_panel)


def _plot_each_response(
    predictions: Predictions, draw_panel: Callable[[Any, Array, Array], tuple[Array, Array]]
) -> Figure:
    """`draw_panel` draws one response's reference lines, and returns the points to scatter."""
    y_true, y_pred, names = predictions.y_true, predictions.y_pred, predictions.data.names
    require(y_pred.ndim > 1, "network is a classifier, but this plot needs a regression")
    rows, (figure, panels) = (
        subsample_rows(len(y_true)),
        create_panel_grid(len(names), panel_height=2.4),
    )
    for index, axes in enumerate(panels):
        x, y = draw_panel(axes, y_true[:, index], y_pred[:, index])
        scatter_clusters(axes, x[rows], y[rows], predictions.clusters[rows])
        axes.set_title(escape_label(names[index], 36), size="medium")
        axes.locator_params(nbins=5)
    return figure


def calibration(evaluation: Evaluation) -> Figure:
    """Plot observed frequency against predicted probability. A point's area shows its rows."""
    require(evaluation.calibration, "evaluation has no calibration, which needs a classifier")
    predicted, observed, sizes = (
        np.array([row[key] for row in evaluation.calibration])
        for key in ("predicted", "observed", "n")
    )
    figure, [axes] = create_figure()
    axes.plot([0, 1], [0, 1], ":", color=GREY)
    axes.scatter(
        predicted, observed, 6 + 300 * sizes / sizes.max(), color=BLUE, alpha=0.7, clip_on=False
    )
    axes.set(xlabel="predicted probability", ylabel="observed frequency")
    return figure


def groups(evaluation: Evaluation) -> Figure:
    """Plot each group's accuracy or RMSE, from the worst, with a line at that of all rows."""
    require(evaluation.groups, "evaluation has no groups to plot")
    key, names = rank_groups(evaluation)
    figure, [axes] = create_figure()
    scores = [evaluation.groups[name][key] for name in names]
    axes.plot(scores, "o", ms=5, rasterized=len(scores) > MAX_POINTS)
    axes.axhline(evaluation.scores[key].value, linestyle=":", color=GREY)
    if len(names) <= 2 * MAX_NAMES:
        axes.set_xticks(
            range(len(names)), list(map(escape_label, names)), rotation=90, size="x-small"
        )
    axes.set(xlabel="group", ylabel=get_title(key))
    return figure
