"""Blocks of predictors, and covariates."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import KFold, cross_val_predict

import sparsedeploy as sd

CLINICAL = {"clinical": [0, 1, 2]}


def make_genes_and_markers(n_rows, seed):
    """Three clinical markers, and 600 genes that share a factor which partly predicts y."""
    rng = np.random.default_rng(seed)
    X, factor = rng.normal(size=(n_rows, 603)), rng.normal(size=n_rows)
    X[:, 3:] += factor[:, None] * np.linspace(0, 1, 600)
    return X, X[:, :3].sum(axis=1) + factor + rng.normal(0, 0.3, n_rows)


@pytest.mark.parametrize(
    "model", [sd.SparsePLSCV(), sd.SparsePLS(3, method="le-cao", keep_x=100)], ids=repr
)
def test_block_weighting_prevents_large_block_from_dominating(model):
    training, test = make_genes_and_markers(40, 0), make_genes_and_markers(500, 1)
    score_without_blocks = model.fit(*training).score(*test)
    assert model.fit(*training, blocks=CLINICAL).score(*test) > max(0.8, score_without_blocks + 0.1)


def test_block_importance_equals_variance_of_partial_prediction():
    X, y = make_genes_and_markers(60, 0)
    model = sd.SparsePLS(2, 0.5).fit(X, y, blocks=CLINICAL)
    parts = np.array(
        [np.var(X[:, block] @ model.coef_[0, block]) for block in (slice(3), slice(3, None))]
    )
    expected = dict(zip(["clinical", "other"], parts / parts.sum(), strict=True))
    assert model.to_network().training["blocks"] == pytest.approx(expected)


def test_clusters_are_recovered_from_small_block():
    X, _ = make_genes_and_markers(400, 2)
    second = np.arange(400) % 2
    X[:, 2] += 8 * second
    y = np.where(second, 3 * X[:, 0] + 4, -2 * X[:, 1] - 4)
    model = sd.ClusterwiseSparsePLS(2, "density", "hard", 0, n_starts=2)
    assert model.fit(X[:80], y[:80], blocks=CLINICAL).score(X[80:], y[80:]) > 0.9
    assert model.block_importances_["clinical"] > 0.9


def test_a_covariate_in_pls_is_fitted_by_least_squares_in_each_fold():
    X, y = make_genes_and_markers(40, 3)
    X, folds = X[:, :30], KFold(4)
    model = sd.SparsePLSCV([0.6], 1, folds).fit(X, y, covariates=[5, 6])
    on_covariates = LinearRegression().fit(X[:, 5:7], np.column_stack([X, y]))
    residuals = np.column_stack([X, y]) - on_covariates.predict(X[:, 5:7])
    others = np.delete(np.arange(30), [5, 6])
    residual_model = sd.SparsePLS(1, 0.6).fit(residuals[:, others], residuals[:, -1])
    np.testing.assert_allclose(
        y - model.predict(X), residuals[:, -1] - residual_model.predict(residuals[:, others])
    )
    held_out = cross_val_predict(residual_model, X, y, cv=folds, params={"covariates": [5, 6]})
    assert model.target_.rmse[0] == pytest.approx(np.sqrt(np.mean((held_out - y) ** 2)))


@pytest.mark.parametrize(
    "model",
    [
        sd.LinearRegressor(alpha="auto"),
        sd.LinearRegressor("l2", "auto"),
        sd.ELMRegressor(30, alpha="auto"),
        sd.ELMRegressor(30, alpha=50, hidden="sparse"),
        sd.ClusterwiseRegressor("lasso", 1),
    ],
    ids=repr,
)
def test_the_residuals_are_orthogonal_to_a_covariate(model):
    X, y = make_genes_and_markers(50, 4)
    X = pd.DataFrame(X[:, :80]).add_prefix("c")
    residuals = y - model.set_params(random_state=0).fit(X, y, covariates="c1").predict(X)
    assert abs(residuals @ X["c1"]) < 1e-4 < abs(residuals @ X["c0"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"blocks": {"a": [0, 1], "b": [1]}}, "'x1' is in two blocks"),
        ({"blocks": {"a": ["age"]}}, "block 'a' names columns that the data lacks"),
        ({"covariates": [603]}, "covariates names columns"),
    ],
)
def test_invalid_columns_raise_input_error(arguments, message):
    with pytest.raises(sd.InputError, match=message):
        sd.SparsePLS().fit(*make_genes_and_markers(10, 0), **arguments)
