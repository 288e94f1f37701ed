"""Plots of a fitted PLS or clusterwise estimator. Components are numbered from 1."""

from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Ellipse

from sparsedeploy.arrays import Array
from sparsedeploy.errors import require
from sparsedeploy.report.figures import BLUE, GREY, MAX_NAMES, RED, create_figure, escape_label

if TYPE_CHECKING:
    from sparsedeploy.estimators.clusterwise.clusterwise import ClusterwiseRegressor
    from sparsedeploy.estimators.pls.decomposition import PLSDecomposition

ELLIPSE_COVERAGE = 0.95
MAX_GROUPS = 16  # Distinct combinations of colour and marker.
MAX_ANNOTATIONS = 12
LABEL_WIDTH, LABEL_HEIGHT = 0.5, 0.09  # In correlation units; closer labels would overlap.


def plot_scores(
    model: PLSDecomposition, labels: Any = None, components: tuple[int, int] = (1, 2)
) -> Figure:
    """Plot the training rows on two components, grouped by `labels`, with the 95% T² ellipse."""
    indices = _get_component_indices(model, *components)
    scores, n_rows = model.x_scores_[:, indices], len(model.x_scores_)
    figure, [axes] = create_figure(height=4)
    groups = np.zeros(n_rows) if labels is None else np.asarray(labels)
    require(groups.shape == (n_rows,), f"labels has shape {groups.shape}; expected ({n_rows},)")
    names, codes = np.unique(groups.astype(str), return_inverse=True)
    require(
        len(names) <= MAX_GROUPS,
        f"labels has {len(names)} distinct values; the maximum is {MAX_GROUPS}",
    )
    for code, name in enumerate(names):
        style = {"marker": "os^"[code % 3], "markersize": 2 if n_rows > 500 else 5, "alpha": 0.7}
        axes.plot(*scores[codes == code].T, linestyle="", label=escape_label(name), **style)
    if labels is not None:
        figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize="small")
    if n_rows > 3:
        # For a training row, n T² / (n - 1)² follows Beta(1, (n - 3) / 2).
        limit = (n_rows - 1) ** 2 / n_rows * (1 - (1 - ELLIPSE_COVERAGE) ** (2 / (n_rows - 3)))
        width, height = 2 * np.sqrt(limit * model.explained_variance_[indices])
        axes.add_patch(Ellipse((0, 0), width, height, fill=False, color=GREY, linestyle="--"))
    _label_component_axes(axes, model, indices)
    return figure


def plot_loadings(model: PLSDecomposition, component: int = 1, *, weights: bool = False) -> Figure:
    """Plot a component's `x_loadings_` or, with `weights`, its sparse `x_weights_`.

    Up to MAX_NAMES non-zero values are named bars; more are drawn against the column index.
    """
    [index] = _get_component_indices(model, component)
    values = (model.x_weights_ if weights else model.x_loadings_)[:, index]
    title = f"{'weight' if weights else 'loading'} on component {component}"
    columns = np.flatnonzero(values)
    if len(columns) > MAX_NAMES:
        figure, [axes] = create_figure()
        axes.vlines(columns, 0, values[columns], color=BLUE, linewidth=0.8)
        axes.axhline(0, color=GREY, linewidth=0.5)
        axes.set(xlabel="input column", ylabel=title, xlim=(-1, len(values)))
        return figure
    columns = columns[np.argsort(np.abs(values[columns]))]
    figure, [axes] = create_figure(height=1.2 + 0.19 * len(columns))
    colors = [RED if value > 0 else BLUE for value in values[columns]]
    axes.barh(range(len(columns)), values[columns], color=colors)
    names = [escape_label(model.features_.names[column], 24) for column in columns]
    axes.set_yticks(range(len(columns)), names, size="small")
    axes.set(xlabel=title)
    return figure


def plot_correlation_circle(
    model: PLSDecomposition, components: tuple[int, int] = (1, 2)
) -> Figure:
    """Plot the correlations of the selected inputs and the responses with two components."""
    indices = _get_component_indices(model, *components)
    score_deviations = np.sqrt(model.explained_variance_[indices])
    selected = np.flatnonzero(model.x_weights_[:, indices].any(axis=1))
    inputs = model.x_loadings_[np.ix_(selected, indices)] * score_deviations
    responses = model.y_loadings_[:, indices] * score_deviations
    figure, [axes] = create_figure(height=4.7)
    for radius in (0.5, 1):
        axes.add_patch(Circle((0, 0), radius, fill=False, color=GREY, linewidth=0.8))
    axes.plot(*inputs.T, ".", color=BLUE, alpha=0.7, label="selected inputs")
    axes.plot(
        *responses.T, "^", color=RED, label="classes" if hasattr(model, "classes_") else "responses"
    )
    order = np.argsort(-np.linalg.norm(inputs, axis=1))
    names = [*getattr(model, "classes_", model.target_names_)]
    names += [model.features_.names[column] for column in selected[order]]
    _annotate_points(axes, np.vstack([responses, inputs[order]]), names, len(responses))
    axes.set(xlim=(-1.15, 1.15), ylim=(-1.15, 1.15), aspect="equal")
    figure.legend(loc="outside upper center", ncols=2, frameon=False, fontsize="small")
    _label_component_axes(axes, model, indices)
    return figure


def plot_cluster_scores(model: ClusterwiseRegressor, X: Any, y: Any) -> Figure:
    """Plot the training rows by cluster, on the first two components of one PLS of all rows."""
    from sparsedeploy.estimators.pls.spls import SparsePLS  # Importing scikit-learn is slow.

    require(hasattr(model, "labels_"), f"model is {model!r}; expected a fitted clusterwise model")
    require(
        len(X) == len(model.labels_),
        f"X has {len(X)} rows; expected the {len(model.labels_)} training rows",
    )
    labels = [f"cluster {label}" for label in model.labels_]
    return plot_scores(SparsePLS(2, method="le-cao").fit(X, y), labels)


def _get_component_indices(model: PLSDecomposition, *components: int) -> list[int]:
    require(
        hasattr(model, "x_scores_"),
        f"model is a {type(model).__name__}; expected a fitted PLS estimator",
    )
    rank = np.count_nonzero(model.explained_variance_)
    for component in components:
        require(
            isinstance(component, Integral) and 1 <= component <= rank,
            f"component {component!r} does not exist; the model has {rank}, numbered from 1",
        )
    return [component - 1 for component in components]


def _label_component_axes(axes: Any, model: PLSDecomposition, indices: list[int]) -> None:
    xlabel, ylabel = (
        f"component {index + 1} ({model.explained_variance_ratio_[index]:.1%} of X variance)"
        for index in indices
    )
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.axhline(0, color=GREY, linewidth=0.5, zorder=0)
    axes.axvline(0, color=GREY, linewidth=0.5, zorder=0)


def _annotate_points(axes: Any, points: Array, names: list[Any], n_responses: int) -> None:
    """Name the first MAX_ANNOTATIONS points whose labels overlap no earlier label."""
    annotated: list[int] = []
    for index, (point, name) in enumerate(zip(points, names, strict=True)):
        overlaps = (np.abs(points[annotated] - point) < (LABEL_WIDTH, LABEL_HEIGHT)).all(axis=1)
        if len(annotated) < MAX_ANNOTATIONS and not overlaps.any():
            annotated.append(index)
            style = {"color": RED if index < n_responses else "black", "size": "x-small"}
            axes.text(point[0], point[1] + 0.035, escape_label(str(name), 14), ha="center", **style)
