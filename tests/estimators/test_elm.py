"""The public interface of the ELM and linear estimators."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import SimpleImputer
from sklearn.metrics import log_loss, recall_score, roc_auc_score
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator
from support import get_shared_path

import sparsedeploy as sd
from sparsedeploy.estimators.folds import make_folds
from sparsedeploy.estimators.linear import LinearClassifier, LinearRegressor
from sparsedeploy.estimators.validation import draw_seed
from sparsedeploy.fixed.quantize import quantize
from sparsedeploy.fixed.simulator import simulate_values

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


def make_regression(n_rows=200, n_features=6, seed=0):
    """Return X, and three noisy responses that equal its first three columns."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_features))
    return X, X[:, :3] + 0.5 * rng.normal(size=(n_rows, 3))


def predict_values(model, X):
    return model.predict_proba(X) if hasattr(model, "classes_") else model.predict(X)


def measure_fixed_point_error(model, X):
    network = sd.compact(model.to_network())
    simulated = simulate_values(quantize(network), network.features.select(X))
    return np.abs(simulated - predict_values(model, X).reshape(len(X), -1)).max()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(
    "model", [sd.ELMClassifier(), sd.ELMRegressor(), LinearClassifier(), LinearRegressor("l2")]
)
def test_scikit_learn_checks(model):
    check_estimator(model)


def test_pipeline_grid_search_and_feature_names():
    X, y = load_iris(return_X_y=True, as_frame=True)
    steps = SimpleImputer().set_output(transform="pandas"), sd.ELMClassifier(30, random_state=0)
    grid = {"elmclassifier__alpha": [1000, 0.01]}
    search = GridSearchCV(make_pipeline(*steps), grid, cv=3).fit(X, y)
    assert search.best_params_ == {"elmclassifier__alpha": 0.01}
    assert search.best_estimator_[-1].to_network().inputs == list(X.columns)
    assert len(search.best_estimator_.get_feature_names_out()) == 30


def test_hidden_weights_have_published_range_and_are_exact_in_int8():
    X, y = make_regression()
    model = sd.ELMClassifier(standardize=False, random_state=0).fit(X, y[:, 0] > 0)
    weights, bias = model.hidden_.weights, model.hidden_.bias
    levels = weights * 1270
    np.testing.assert_allclose(levels, levels.round(), atol=1e-9)
    assert (levels.round().min(), levels.round().max()) == (-127, 127)
    assert 0.7 < np.abs(bias).max() <= 0.75
    np.testing.assert_allclose(model.transform(X), expit(X @ weights + bias))
    logits = model.transform(X) @ model.coef_.T + model.intercept_
    np.testing.assert_allclose(model.predict_proba(X)[:, 1:], expit(logits))


@pytest.mark.parametrize(
    ("activation", "penalty"),
    [("sigmoid", "l1"), ("tanh", "l1"), ("relu", "l1"), ("sigmoid", "l2")],
)
@pytest.mark.parametrize(
    "task", ["two classes", "three classes", "one response", "three responses"]
)
def test_every_variant_compacts_exports_and_verifies(activation, penalty, task, tmp_path):
    X, Y = make_regression()
    X[::7, 1], X[:, 5] = np.nan, 3.3
    is_classification = "class" in task
    y = Y if "three" in task else Y[:, 0]
    if is_classification:
        y = Y.argmax(axis=1) if "three" in task else y > 0
    estimator_class = sd.ELMClassifier if is_classification else sd.ELMRegressor
    model = estimator_class(40, penalty, 0.1, activation=activation, random_state=0).fit(X, y)
    network = sd.compact(model.to_network())
    predict = network.predict_proba if is_classification else network.predict
    np.testing.assert_allclose(predict(X), predict_values(model, X), atol=1e-9)
    assert network.inputs == ["x0", "x1", "x2", "x3", "x4"]
    assert network.counts["units"] == model.coef_.any(axis=0).sum()
    if penalty == "l1":
        assert network.counts["units"] < model.transform(X).any(axis=0).sum()
    assert sd.verify_export(network, tmp_path, X[:50, :5]).failures == []


def test_published_mice_protein_result_is_reproduced():
    frame = pd.read_csv(get_shared_path("data/mice_protein.csv"))
    frame = frame.drop(columns=frame.columns[frame.isna().sum() > 50]).dropna()
    X, y = frame.filter(regex="_N$"), frame["Genotype"]
    assert X.shape == (1047, 71)
    aucs = []
    for seed in range(10):
        train, test = train_test_split(X.index, train_size=701, random_state=seed)
        model = sd.ELMClassifier(standardize=False, random_state=seed).fit(X.loc[train], y[train])
        aucs.append(roc_auc_score(y[test], model.decision_function(X.loc[test])))
        assert np.count_nonzero(model.coef_) < 250 / 3
    assert np.mean(aucs) >= 0.99


def test_balanced_weights_increase_rare_class_recall():
    X, Y = make_regression(600)
    y = Y[:, 0] > 1.8
    unweighted, balanced = (
        sd.ELMClassifier(alpha=1, class_weight=weight, random_state=0).fit(X, y)
        for weight in (None, "balanced")
    )
    assert (
        recall_score(y, unweighted.predict(X)) < 0.6 < 0.85 < recall_score(y, balanced.predict(X))
    )
    class_weights = {label: len(y) / 2 / np.sum(y == label) for label in (False, True)}
    explicit = sd.ELMClassifier(alpha=1, class_weight=class_weights, random_state=0).fit(X, y)
    np.testing.assert_allclose(explicit.predict_proba(X), balanced.predict_proba(X), atol=1e-8)


def test_separable_classes_without_a_penalty_warn_and_still_quantize():
    X, y = load_breast_cancer(return_X_y=True)
    with pytest.warns(ConvergenceWarning, match="separable"):
        model = sd.ELMClassifier(penalty=None, random_state=0).fit(X, y)
    assert not model.converged_
    assert measure_fixed_point_error(model, X) <= 0.01


@pytest.mark.parametrize("solver", ["newton", "gd"])
def test_reaching_max_iter_warns_and_is_recorded(solver):
    X, Y = make_regression()
    with pytest.warns(ConvergenceWarning, match="after 2 steps"):
        model = sd.ELMClassifier(solver=solver, max_iter=2).fit(X, Y[:, 0] > 0)
    assert model.to_network().training["settings"]["converged"] is False


@pytest.mark.parametrize("penalty", ["l1", "l2", None])
def test_gradient_descent_matches_published_update_and_records_history(penalty):
    X, Y = make_regression()
    y = Y[:, 0] > 0
    fit = {"X": X[:150], "y": y[:150], "validation": (X[150:], y[150:])}
    with pytest.warns(ConvergenceWarning):
        before, after = (
            sd.ELMClassifier(20, penalty, 2.0, solver="gd", max_iter=n, random_state=0).fit(**fit)
            for n in (50, 51)
        )
    H, beta = before.transform(X[:150]), before.coef_[0]
    errors = expit(H @ beta + before.intercept_) - y[:150]
    penalty_gradient = {"l1": np.sign(beta), "l2": 2 * beta, None: 0}[penalty]
    np.testing.assert_allclose(
        after.coef_[0], beta - 0.1 * (errors @ H + 2.0 * penalty_gradient) / 150
    )
    np.testing.assert_allclose(after.intercept_, before.intercept_ - 0.1 * errors.mean())

    penalty_value = {"l1": np.abs(beta).sum(), "l2": beta @ beta, None: 0}[penalty]
    assert {key: values[-1] for key, values in before.history_.items()} == pytest.approx(
        {
            "step": 50,
            "cost": log_loss(y[:150], before.predict_proba(X[:150])) + 2.0 * penalty_value / 150,
            "zeros": np.sum(np.abs(beta) < 0.1),
            "auc": roc_auc_score(y[150:], before.decision_function(X[150:])),
        }
    )


def test_gradient_descent_converges_on_well_conditioned_problem():
    X, Y = make_regression()
    settings = {"penalty": "l2", "alpha": 20, "weight_range": 1, "random_state": 0}
    descended = sd.ELMRegressor(50, solver="gd", **settings).fit(X, Y)
    assert descended.converged_
    exact = sd.ELMRegressor(50, **settings).fit(X, Y)
    np.testing.assert_allclose(descended.predict(X), exact.predict(X), atol=1e-2)


def test_auto_path_equals_refitting_each_fold_from_raw_rows():
    X, Y = make_regression(120)
    X[::3, 0], X[5, 1], groups = np.nan, 50, np.arange(120) // 4
    model = sd.ELMRegressor(40, alpha="auto", random_state=0).fit(X, Y[:, 0], groups=groups)
    path = model.to_network().training["path"]
    folds = make_folds(120, 5, groups=groups, seed=draw_seed(0))
    for alpha, score in list(zip(path["alphas"], path["scores"], strict=True))[::4]:
        errors = []
        for train, test in folds:
            refit = sd.ELMRegressor(40, alpha=alpha * len(train) / 120, random_state=0)
            predicted = refit.fit(X[train], Y[train, 0]).predict(X[test])
            errors.append(np.mean((predicted - Y[test, 0]) ** 2))
        assert score == pytest.approx(np.mean(errors), rel=1e-2)

    scores, units = np.array(path["scores"]), np.array(path["units"])
    admissible = scores <= scores.min() + path["errors"][scores.argmin()]
    selected = path["alphas"].index(model.alpha_)
    assert admissible[selected]
    assert units[selected] == units[admissible].min()


def test_grouped_alpha_selection_prevents_replicate_leakage():
    rng = np.random.default_rng(0)
    groups = np.arange(240) // 8
    X, y = rng.normal(size=(30, 20))[groups] + 0.05 * rng.normal(size=(240, 20)), groups % 2
    model = sd.ELMClassifier(60, alpha="auto", random_state=0)
    assert min(model.fit(X, y).path_["scores"]) < 0.1
    assert min(model.fit(X, y, groups=groups).path_["scores"]) > 0.8


@pytest.mark.parametrize(("weight_range", "min_accuracy"), [(0.1, 0.6), ("auto", 0.95)])
def test_auto_alpha_continues_after_plateau_and_remains_quantizable(weight_range, min_accuracy):
    X = np.random.default_rng(0).normal(size=(800, 2))
    y = X.prod(axis=1) > 0
    model = sd.ELMClassifier(alpha="auto", weight_range=weight_range, random_state=0)
    assert model.fit(X[:400], y[:400]).score(X[400:], y[400:]) > min_accuracy
    assert measure_fixed_point_error(model, X[:400]) <= 0.01


def test_auto_lasso_recovers_support_for_any_response_scale():
    X, Y = make_regression(100, 1000)
    model = LinearRegressor(alpha="auto", random_state=0).fit(X, Y * [1e4, 1, 1e-4])
    selected_inputs = sd.compact(model.to_network()).inputs
    assert selected_inputs[:3] == ["x0", "x1", "x2"]
    assert len(selected_inputs) < 10
    assert model.score(X, Y * [1e4, 1, 1e-4]) > 0.6


@pytest.mark.filterwarnings("ignore:The least populated class")
def test_auto_alpha_accepts_class_absent_from_a_fold():
    X, Y = make_regression(60)
    y = np.where(Y[:, 0] > 0, "high", "low")
    y[0] = "odd"
    model = sd.ELMClassifier(30, alpha="auto", random_state=0).fit(X, y)
    assert model.predict_proba(X).shape == (60, 3)
    assert model.score(X, y) > 0.75


@pytest.mark.parametrize("penalty", ["l1", "l2", None])
def test_constant_inputs_or_response_give_a_constant(penalty):
    X, Y = make_regression()
    model = sd.ELMRegressor(30, penalty, "auto", random_state=0)
    np.testing.assert_allclose(model.fit(X * 0 + 0.3, Y[:, 0]).predict(X), Y[:, 0].mean())
    assert sd.compact(model.to_network()).inputs == []
    assert not model.fit(X, np.full(len(X), 0.3)).coef_.any()


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"penalty": "L1"}, {}, "penalty must be"),
        ({"alpha": -1}, {}, "alpha must be"),
        ({"n_hidden": 0}, {}, "n_hidden"),
        ({"activation": "logistic"}, {}, "sigmoid, tanh, relu"),
        ({"class_weight": "equal"}, {}, "class_weight"),
        ({}, {"y": np.zeros(200)}, "one class"),
        ({}, {"y": np.arange(200) % 101}, "101 classes"),
        ({}, {"sample_weight": -np.ones(200)}, "negative"),
        ({}, {"groups": [1, 2]}, "groups"),
        ({"alpha": "auto"}, {"groups": np.arange(200) % 2}, "too few rows or groups"),
    ],
)
@pytest.mark.filterwarnings("ignore:The number of unique classes")
def test_invalid_arguments_raise_input_error(settings, arguments, message):
    with pytest.raises(sd.InputError, match=message):
        sd.ELMClassifier(**settings).fit(
            make_regression()[0], **{"y": np.arange(200) % 2} | arguments
        )


def test_grouped_auto_alpha_does_not_select_null_model():
    frame = pd.read_csv(get_shared_path("data/mice_protein.csv"))
    X, y = frame.filter(regex="_N$").to_numpy(), frame["Genotype"].to_numpy(str)
    mouse = frame["MouseID"].str.split("_").str[0].to_numpy(str)
    for train, test in make_folds(len(y), 5, classes=y, groups=mouse):
        model = sd.ELMClassifier(alpha="auto", random_state=0)
        model.fit(X[train], y[train], groups=mouse[train])
        assert roc_auc_score(y[test], model.decision_function(X[test])) > 0.6


@pytest.mark.parametrize("estimator_class", [sd.LinearRegressor, sd.ELMRegressor])
@pytest.mark.parametrize("settings", [{}, {"penalty": "l2"}, {"alpha": "auto"}])
def test_default_penalty_is_invariant_to_response_scale(estimator_class, settings):
    X, Y = make_regression()
    model = estimator_class(**settings, random_state=0)
    for y, unit in (Y[:, 0], 1e-3), (Y[:, 0], 1e6), (Y, np.array([1e-3, 1, 1e4])):
        expected = model.fit(X, y).predict(X)
        np.testing.assert_allclose(model.fit(X, y * unit).predict(X) / unit, expected, atol=1e-4)
        assert model.score(X, y * unit) > 0.7


@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_linear_coefficients_apply_to_raw_inputs(n_classes):
    X, Y = make_regression()
    X = X * [1, 10, 100, 0.1, 5, 1] + 50
    y = Y[:, :n_classes].argmax(axis=1) if n_classes else Y
    model = (LinearClassifier if n_classes else LinearRegressor)().fit(X, y)
    expected = model.decision_function(X) if n_classes else model.predict(X)
    np.testing.assert_allclose(np.squeeze(X @ model.coef_.T + model.intercept_), expected)


def test_auto_ridge_does_not_shrink_probabilities_to_the_prior():
    slopes = []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        y = rng.random(4100) < 0.3
        X = rng.normal(size=(4100, 10)) + 0.8 * y[:, None] * (np.arange(10) < 3)
        model = LinearClassifier("l2", "auto", random_state=0).fit(X[:100], y[:100])
        slopes.append(np.polyfit(model.predict_proba(X[100:])[:, 1], y[100:], 1)[0])
    assert 2 / 3 < np.median(slopes) < 3 / 2  # A calibrated model has a slope of 1.
    assert max(slopes) < 3


def test_auto_lasso_excludes_alphas_with_calibration_slope_above_two():
    rng = np.random.default_rng(0)
    y = rng.random(5000) < 0.3
    X = rng.normal(size=(5000, 5)) + 1.5 * y[:, None] * (np.arange(5) == 0)
    for train in np.arange(2000).reshape(10, 200):
        model = LinearClassifier("l1", "auto", random_state=0).fit(X[train], y[train])
        assert 0.5 < np.polyfit(model.predict_proba(X[2000:])[:, 1], y[2000:], 1)[0] < 2
