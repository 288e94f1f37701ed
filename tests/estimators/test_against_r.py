"""Reference results of R's spls, glmnet and ade4 on a seeded table; see fixtures/r/make.R."""

import numpy as np
import pandas as pd
import pytest
from support import ROOT

import sparsedeploy as sd
from sparsedeploy.estimators.pls.local_linear import Lasso, Ridge


def read_fixture(name):
    return pd.read_csv(ROOT / "tests" / "fixtures" / "r" / f"{name}.csv")


X, Y = (read_fixture("table").filter(like=letter) for letter in "xy")
BLOCKS = {"a": ["x1", "x2", "x3"], "b": range(3, 10)}


def assert_same_coefficients(actual, reference):
    assert np.array_equal(actual != 0, reference != 0)
    np.testing.assert_allclose(actual, reference, rtol=0, atol=1e-6 * np.abs(reference).max())


@pytest.mark.parametrize("case", read_fixture("spls").columns)
def test_sparse_pls_matches_r_spls(case):
    eta, n_components, n_responses = map(float, case.split())
    model = sd.SparsePLS(int(n_components), eta).fit(X, Y.iloc[:, : int(n_responses)])
    assert_same_coefficients(model.coef_.ravel(), read_fixture("spls")[case].dropna())


@pytest.mark.parametrize("case", read_fixture("glmnet").columns)
def test_lasso_and_ridge_with_optional_covariates_match_glmnet(case):
    family, is_lasso, glmnet_lambda, n_covariates = case.split()
    y, expected = Y["y1"], read_fixture("glmnet")[case]
    estimator_class, unit = (
        sd.LinearRegressor,
        y.std(ddof=0),
    )  # glmnet's ridge has the response's unit
    if family == "binomial":
        estimator_class, unit, y = sd.LinearClassifier, 1, y > y.median()
    alpha = float(glmnet_lambda) * len(y)
    model = (
        estimator_class("l1", alpha)
        if is_lasso == "1"
        else estimator_class("l2", alpha / (2 * unit))
    )
    model.fit(X, y, covariates=list(X.columns[45 - int(n_covariates) :]))
    assert_same_coefficients(model.coef_[0], expected)

    if family == "gaussian" and n_covariates == "0":
        local = (Lasso if is_lasso == "1" else Ridge)((float(glmnet_lambda) / unit,))
        layer = local.fit(model.features_(X.to_numpy()), y.to_numpy()[:, None] / unit)
        assert_same_coefficients(layer.weights[:, 0] * unit / model.features_.scale, expected)


@pytest.mark.parametrize("method", ["chun-keles", "le-cao"])
@pytest.mark.parametrize("n_components", [1, 2, 4])
def test_multiblock_pls_matches_ade4(n_components, method):
    model = sd.SparsePLS(n_components, 0, method).fit(X, Y["y1"], blocks=BLOCKS)
    expected = read_fixture("ade4")[str(n_components)]
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-7)
    assert not np.allclose(model.fit(X, Y["y1"]).predict(X), expected, atol=0.01)
