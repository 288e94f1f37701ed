"""Sparse PLS, its discriminants and the local models, against R and scikit-learn."""

import json
from functools import cache

import numpy as np
import pandas as pd
import pytest
from sklearn.cross_decomposition import PLSRegression
from sklearn.datasets import load_wine
from sklearn.linear_model import LassoLarsIC, LinearRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GroupKFold, KFold, ShuffleSplit, cross_val_predict
from sklearn.utils.estimator_checks import check_estimator
from support import get_shared_path

from sparsedeploy import PLSDA, InputError, SparsePLS, SparsePLSCV, compact
from sparsedeploy.estimators.pls.local_linear import (
    LEAST_SQUARES,
    Lasso,
    LassoBIC,
    Ridge,
    ScikitLearnModel,
)
from sparsedeploy.estimators.pls.local_pls import ChunKeles
from sparsedeploy.estimators.pls.plsda import SparsePLSDA
from sparsedeploy.estimators.scaling import TargetScaler


@cache
def read_shared_table(name):
    return pd.read_csv(get_shared_path(f"data/{name}"))


def load_oracle_cases(oracle):
    for case in json.loads(get_shared_path(f"oracles/{oracle}.json").read_text())["cases"]:
        X = read_shared_table(case["x_file"]).loc[:, case["first_feature"] : case["last_feature"]]
        case["names"] = X.columns
        yield case, X.to_numpy(), read_shared_table(case["y_file"])[case["targets"]].to_numpy()


def assert_matches(case, X, coef, intercept):
    expected = np.array([case["coef"].get(name, [0] * len(coef)) for name in case["names"]]).T
    assert np.array_equal(coef != 0, expected != 0), case["name"]
    np.testing.assert_allclose(coef, expected, rtol=0, atol=1e-6 * np.abs(expected).max())
    np.testing.assert_allclose(X[:5] @ coef.T + intercept, case["pred_first5"], rtol=1e-6)


def make_regression(n_rows=40, n_features=12, n_responses=1, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_features)) * rng.uniform(0.5, 20, n_features) + 5
    Y = X[:, :3] @ rng.normal(size=(3, n_responses)) + rng.normal(size=(n_rows, n_responses))
    return X, Y


def standardize_columns(X):
    return (X - X.mean(axis=0)) / X.std(axis=0)


def test_chun_keles_matches_r():
    for case, X, Y in load_oracle_cases("spls"):
        model = SparsePLS(case["settings"]["K"], case["settings"]["eta"]).fit(X, Y)
        assert_matches(case, X, model.coef_, model.intercept_)
        assert len(compact(model.to_network()).inputs) == case["n_selected"]


def test_le_cao_and_plsda_match_mixomics():
    for case, X, Y in load_oracle_cases("mixomics"):
        settings = case["settings"]
        if case["method"] == "spls":
            keep_counts = {"keep_x": settings["keepX"], "keep_y": settings["keepY"]}
            model = SparsePLS(settings["ncomp"], method="le-cao", **keep_counts).fit(X, Y)
            assert_matches(case, X, model.coef_, model.intercept_)
            continue
        for n_components, labels in enumerate(case["labels_by_ncomp"], 1):
            model = PLSDA(n_components).fit(X, Y[:, 0])
            assert model.predict(X).tolist() == labels
        np.testing.assert_allclose(model.predict_indicators(X[:5]), case["pred_first5"], atol=1e-6)


def test_lasso_and_ridge_match_glmnet():
    for case, X, Y in load_oracle_cases("glmnet"):
        penalty = case["settings"]["lambda"] / Y.std()
        model = Lasso((penalty,)) if case["settings"]["alpha"] else Ridge((penalty,))
        layer = model.fit(standardize_columns(X), standardize_columns(Y))
        coef = layer.weights.T * Y.std() / X.std(axis=0)
        assert_matches(case, X, coef, Y.mean() - coef @ X.mean(axis=0))


def test_bic_lasso_matches_scikit_learn():
    X, Y = map(standardize_columns, make_regression(n_rows=200))
    expected = LassoLarsIC("bic").fit(X, Y[:, 0]).coef_
    np.testing.assert_allclose(LassoBIC().fit(X, Y).weights[:, 0], expected, atol=1e-9)


def test_bic_lasso_recovers_support_of_wide_table():
    X, _ = map(standardize_columns, make_regression(n_rows=60, n_features=300))
    Y = X[:, :3].sum(axis=1, keepdims=True) + np.random.default_rng(1).normal(0, 0.3, (60, 1))
    selected = LassoBIC().fit(X, Y).get_used_inputs()
    assert selected[:3].all() and selected.sum() <= 12


@pytest.mark.parametrize("n_rows", [30, 600])
def test_sample_weights_match_weighted_least_squares(n_rows):
    X, Y = map(standardize_columns, make_regression(n_rows, 5, 2))
    weights = np.random.default_rng(0).uniform(size=n_rows)
    expected = LinearRegression().fit(X, Y, sample_weight=weights).predict(X)
    unweighted = ScikitLearnModel(
        PLSRegression(5), np.zeros(5), np.ones(5), TargetScaler(np.zeros(2), np.ones(2))
    )
    for model in LEAST_SQUARES, ChunKeles((0,), 5, 5), Lasso((0,)), unweighted:
        np.testing.assert_allclose(model.fit(X, Y, weights)(X), expected, atol=1e-6)


def test_dense_pls_matches_scikit_learn_on_spectra():
    corn = read_shared_table("corn_m5.csv")
    X, y = (
        corn.select_dtypes("number").drop(columns=["moisture", "oil", "protein", "starch"]),
        corn["oil"],
    )
    expected = PLSRegression(15).fit(X, y).coef_
    actual = SparsePLS(15, eta=0).fit(X, y).coef_
    np.testing.assert_allclose(actual, expected, atol=1e-6 * np.abs(expected).max())
    assert SparsePLSCV(max_components="auto").fit(X, y).n_components_ > 5


@pytest.mark.parametrize("shape", [(30, 80, 1), (30, 20, 3), (400, 6, 2)])
def test_batched_cross_validation_equals_per_fold_refit(shape):
    X, Y = make_regression(*shape)
    X[1:, 4] = 2  # constant in the fold that holds out the first row
    etas, folds = [0.5, 0.1, 0.9], KFold(4, shuffle=True, random_state=0)
    search = SparsePLSCV(etas, 3, folds).fit(X, Y)
    expected = np.empty((3, 3))
    for row, column in np.ndindex(3, 3):
        predicted = cross_val_predict(SparsePLS(column + 1, etas[row]), X, Y, cv=folds)
        expected[row, column] = np.mean((predicted - Y) ** 2)
    np.testing.assert_allclose(search.mse_path_, expected, rtol=1e-7)
    selected_error = expected[etas.index(search.eta_), search.n_components_ - 1]
    assert selected_error == pytest.approx(expected.min())
    np.testing.assert_allclose(
        search.coef_, SparsePLS(search.n_components_, search.eta_).fit(X, Y).coef_
    )


def test_groups_give_grouped_folds():
    X, Y = make_regression()
    groups = np.arange(40) % 4
    expected = SparsePLSCV(cv=GroupKFold(4)).fit(X, Y, groups=groups).mse_path_
    np.testing.assert_allclose(SparsePLSCV().fit(X, Y, groups=groups).mse_path_, expected)


@pytest.mark.parametrize("method", ["chun-keles", "le-cao"])
@pytest.mark.parametrize("n_rows", [4, 40, 400])
def test_components_beyond_the_rank_give_least_squares(method, n_rows):
    X, Y = make_regression(n_rows, 4, 2)
    X = np.column_stack([X, X, np.full(n_rows, 0.1)])
    model = SparsePLS(30, eta=0, method=method).fit(X, Y)
    np.testing.assert_allclose(model.predict(X), LinearRegression().fit(X, Y).predict(X), atol=1e-4)
    np.testing.assert_allclose(model.coef_[:, :4], model.coef_[:, 4:8], atol=1e-6)
    assert not model.support_[-1]


def test_le_cao_selects_one_of_two_duplicate_columns():
    X, Y = make_regression()
    assert SparsePLS(1, method="le-cao", keep_x=1).fit(np.hstack([X, X]), Y).support_.sum() == 1


@pytest.mark.parametrize("model", [SparsePLS(), SparsePLS(method="le-cao"), SparsePLSCV()])
def test_constant_responses_and_constant_tables_give_constant_models(model):
    X, Y = make_regression()
    assert not model.fit(X, np.full(40, 0.3)).coef_.any() and (model.predict(X) == 0.3).all()
    assert not model.fit(np.ones_like(X), Y).coef_.any()
    np.testing.assert_allclose(model.predict(X), Y.mean())


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (SparsePLS(eta=1), r"eta must be in \[0, 1\)"),
        (SparsePLS(0), "n_components must be"),
        (SparsePLS(method="nipals"), "method must be"),
        (SparsePLS(keep_x=3), "need method='le-cao'"),
        (SparsePLS(3, method="le-cao", keep_x=[3, 3]), "one number for each component"),
        (SparsePLSCV(cv=ShuffleSplit(3)), "hold out each row once"),
    ],
)
def test_invalid_hyperparameters_raise_input_error(model, message):
    with pytest.raises(InputError, match=message):
        model.fit(*make_regression())


def test_sparse_plsda_does_not_mask_intermediate_class():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(690, 200)), np.arange(690) % 3
    X[:, :5] += 3 * y[:, None]
    model = SparsePLSDA().fit(X[:90], y[:90])
    assert model.support_[:5].all() and model.support_.sum() <= 20
    assert model.score(X[90:], y[90:]) > 0.95
    assert log_loss(y[90:], model.predict_proba(X[90:])) < 0.15


def test_balanced_weights_favour_the_rare_class():
    rng = np.random.default_rng(0)
    y = np.arange(400) % 10 == 0
    X = rng.normal(size=(400, 4)) + y[:, None] * 0.7
    unweighted_model, balanced = (SparsePLSDA(class_weight=w).fit(X, y) for w in (None, "balanced"))
    assert balanced.predict(X[y]).mean() > unweighted_model.predict(X[y]).mean() + 0.3


@pytest.mark.parametrize("model", [PLSDA(), SparsePLSDA()])
def test_plsda_network_matches_estimator(model):
    X, y = load_wine(return_X_y=True, as_frame=True)
    X.iloc[::7, 0] = np.nan
    network = compact(model.fit(X, y).to_network())
    np.testing.assert_allclose(network.predict_proba(X), model.predict_proba(X), atol=1e-12)
    assert not network.layers[0].weights[:, 0].any()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(
    "model",
    [SparsePLS(), SparsePLS(method="le-cao"), SparsePLSCV(), PLSDA(), SparsePLSDA()],
    ids=repr,
)
def test_scikit_learn_checks(model):
    check_estimator(model)
