"""The PLS plots draw the model's numbers, and keep column names as text."""

from io import BytesIO

import numpy as np
import pytest
from sklearn.datasets import load_wine

import sparsedeploy as sd
from sparsedeploy.datasets.clusters import simulate_clusters
from sparsedeploy.report import pls_plots

X, y = load_wine(return_X_y=True, as_frame=True)


def test_score_plot_has_one_series_for_each_label():
    model = sd.PLSDA(3).fit(X, y)
    [axes] = pls_plots.plot_scores(model, y, (3, 1)).axes
    for label in range(3):
        expected = model.transform(X[y == label])[:, [2, 0]]
        np.testing.assert_allclose(axes.lines[label].get_xydata(), expected)


def test_ellipse_covers_95_percent_of_gaussian_rows():
    rows = np.random.default_rng(0).normal(size=(4000, 5))
    model = sd.SparsePLS(2, 0).fit(rows[:, 1:], rows[:, 0])
    [ellipse] = pls_plots.plot_scores(model).axes[0].patches
    radii = np.linalg.norm(2 * model.x_scores_ / [ellipse.width, ellipse.height], axis=1)
    assert np.mean(radii < 1) == pytest.approx(0.95, abs=0.01)


def test_correlation_circle_shows_pearson_correlations():
    model = sd.SparsePLS(2, method="le-cao", keep_x=3).fit(X, y)
    inputs, responses = pls_plots.plot_correlation_circle(model).axes[0].lines[:2]
    expected = np.corrcoef(np.c_[X.loc[:, model.support_], y, model.x_scores_].T)[:-2, -2:]
    np.testing.assert_allclose(np.r_[inputs.get_xydata(), responses.get_xydata()], expected)


def test_loading_plot_names_its_bars():
    model = sd.SparsePLS(2, method="le-cao", keep_x=3).fit(X, y)
    for weights, values in (True, model.x_weights_), (False, model.x_loadings_):
        [axes] = pls_plots.plot_loadings(model, 2, weights=weights).axes
        bars = zip(axes.get_yticklabels(), axes.patches, strict=True)
        expected = {name[:12]: v for name, v in zip(X.columns, values[:, 1], strict=True) if v}
        assert {label.get_text()[:12]: bar.get_width() for label, bar in bars} == expected


def test_cluster_score_plot_groups_rows_by_cluster():
    rows, response, _ = simulate_clusters()
    model = sd.ClusterwiseSparsePLS(2, "density", "hard", 0).fit(rows, response)
    [axes] = pls_plots.plot_cluster_scores(model, rows, response).axes
    first, second = sorted((line.get_xdata() for line in axes.lines[:2]), key=np.mean)
    assert len(first) == len(second) == 25
    assert first.max() < second.min()


def test_names_are_not_parsed_as_mathematics():
    labels = y.map(r"$\bad{}$".format)
    model = sd.PLSDA().fit(X.add_prefix(r"$\bad$"), labels)
    figures = pls_plots.plot_scores(model, labels), pls_plots.plot_loadings(model)
    for figure in (*figures, pls_plots.plot_correlation_circle(model)):
        figure.savefig(image := BytesIO(), format="png", dpi=30)
        assert image.getvalue().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"components": (0, 1)}, "component 0 does not exist"),
        ({"components": (1, 3)}, "the model has 2"),
        ({"labels": [1, 2]}, r"expected \(178,\)"),
        ({"labels": range(178)}, "178 distinct values"),
        ({"model": sd.PLSDA()}, "fitted PLS estimator"),
    ],
)
def test_invalid_arguments_raise_input_error(arguments, message):
    with pytest.raises(sd.InputError, match=message):
        pls_plots.plot_scores(**{"model": sd.PLSDA().fit(X, y)} | arguments)
