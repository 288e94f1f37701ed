"""PLS scores, loadings and diagnostics, against scikit-learn, mixOmics and their definitions."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from sklearn.cross_decomposition import PLSRegression
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score
from support import get_shared_path

import sparsedeploy as sd

ATTRIBUTES = ["x_weights_", "x_rotations_", "x_scores_", "x_loadings_", "y_loadings_"]


def make_regression(n_responses=1, n_rows=50, n_features=12, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_features)) + rng.normal(size=(n_rows, 1))
    Y = X[:, :4] @ rng.normal(size=(4, n_responses)) + rng.normal(size=(n_rows, n_responses))
    return X * rng.uniform(0.5, 20, n_features) + 5, Y * 10.0 ** np.arange(n_responses)


def assert_matches_scikit_learn(model, X, Y):
    """scikit-learn's power iteration stops at a squared change of `tol`, hence 1e-6."""
    n_components = model.x_scores_.shape[1]
    reference = PLSRegression(n_components, tol=1e-20, max_iter=10_000).fit(X, Y)
    for name in ATTRIBUTES:
        np.testing.assert_allclose(getattr(model, name), getattr(reference, name), atol=1e-6)
    X_new = X[::-1] * 1.1
    scores = reference.transform(X_new)
    np.testing.assert_allclose(model.transform(X_new), scores, atol=1e-6)
    origin, precision = np.zeros((1, n_components)), np.linalg.inv(np.cov(reference.x_scores_.T))
    distances = cdist(scores, origin, "mahalanobis", VI=precision)[:, 0]
    np.testing.assert_allclose(model.compute_hotelling_t2(X_new), distances**2, rtol=1e-6)
    residuals = (X_new - reference.inverse_transform(scores)) / X.std(axis=0, ddof=1)
    np.testing.assert_allclose(model.compute_q_residuals(X_new), (residuals**2).sum(1), rtol=1e-6)

    x_ratios, y_ratios = (
        [
            LinearRegression().fit(t[:, None], table).score(t[:, None], table)
            for t in reference.x_scores_.T
        ]
        for table in (X, Y)
    )
    np.testing.assert_allclose(model.explained_variance_ratio_, x_ratios, atol=1e-6)
    np.testing.assert_allclose(model.y_explained_variance_ratio_, y_ratios, atol=1e-6)
    vip = np.sqrt(X.shape[1] * np.average(reference.x_weights_**2, axis=1, weights=y_ratios))
    np.testing.assert_allclose(model.vip_, vip, atol=1e-6)


@pytest.mark.parametrize("n_features", [12, 200])
@pytest.mark.parametrize(
    ("model", "n_responses"),
    [(sd.SparsePLS(4, 0), 1), (sd.SparsePLSCV([0]), 1), (sd.SparsePLS(3, method="le-cao"), 3)],
)
def test_dense_regression_matches_scikit_learn(model, n_responses, n_features):
    X, Y = make_regression(n_responses, n_features=n_features, seed=1)
    assert_matches_scikit_learn(model.fit(X, Y), X, Y)


@pytest.mark.parametrize(("model", "n_classes"), [(sd.PLSDA(3), 3), (sd.SparsePLSDA([0]), 2)])
def test_dense_discriminant_matches_scikit_learn(model, n_classes):
    X, Y = make_regression(n_classes, n_rows=150)
    y = (Y / Y.std(axis=0)).argmax(axis=1)
    assert_matches_scikit_learn(model.fit(X, y), X, np.eye(n_classes)[y])


@pytest.mark.parametrize("roles", [{}, {"covariates": [0, 7]}, {"blocks": {"a": range(3)}}])
@pytest.mark.parametrize(
    "model", [sd.SparsePLS(3, 0.6), sd.SparsePLSCV(), sd.SparsePLS(3, method="le-cao", keep_x=2)]
)
def test_sparse_predictions_are_least_squares_on_the_scores(model, roles):
    X, Y = make_regression(2)
    X[::7, 1] = np.nan
    scores = model.fit(X, Y, **roles).transform(X)
    np.testing.assert_allclose(scores, model.x_scores_, atol=1e-10)
    np.testing.assert_allclose(np.cov(scores.T), np.diag(model.explained_variance_), atol=1e-10)
    design = np.column_stack([scores, X[:, roles.get("covariates", [])]])
    np.testing.assert_allclose(model.predict(X), LinearRegression().fit(design, Y).predict(design))
    assert not model.vip_[~model.support_].any()
    assert np.mean(model.vip_**2) == pytest.approx(1)
    if "covariates" not in roles:
        assert model.y_explained_variance_ratio_.sum() == pytest.approx(
            r2_score(Y, model.predict(X))
        )


@pytest.mark.parametrize("method", ["chun-keles", "le-cao"])
def test_components_beyond_the_rank_are_zero(method):
    X, Y = make_regression(n_features=4)
    X = np.column_stack([X, X, np.ones(len(X))])
    model = sd.SparsePLS(7, 0, method).fit(X, Y)
    assert np.count_nonzero(model.explained_variance_) == 4
    assert model.explained_variance_ratio_.sum() == pytest.approx(1)
    assert model.compute_hotelling_t2(X).sum() == pytest.approx(4 * (len(X) - 1))
    np.testing.assert_allclose(model.compute_q_residuals(X), 0, atol=1e-12)


def test_sparse_weights_match_mixomics():
    cases = json.loads(get_shared_path("oracles/mixomics.json").read_text())["cases"]
    for case in (case for case in cases if case["method"] == "spls"):
        X = pd.read_csv(get_shared_path(f"data/{case['x_file']}"))
        X = X.loc[:, case["first_feature"] : case["last_feature"]]
        Y, settings = pd.read_csv(get_shared_path(f"data/{case['y_file']}")), case["settings"]
        model = sd.SparsePLS(settings["ncomp"], 0, "le-cao", settings["keepX"], settings["keepY"])
        model.fit(X, Y[case["targets"]])
        expected = [
            [part["x_loadings"].get(name, 0) for part in case["components"]] for name in X.columns
        ]
        np.testing.assert_allclose(model.x_weights_, expected, atol=1e-6)
