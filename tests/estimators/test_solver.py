"""The solver, against the optimality conditions and other libraries' optima."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn.linear_model import LinearRegression, LogisticRegression, MultiTaskLasso, Ridge
from sklearn.metrics import log_loss
from support import get_shared_path

from sparsedeploy import InputError
from sparsedeploy.estimators.linear import LinearClassifier, LinearRegressor
from sparsedeploy.estimators.solver.losses import LogLoss, SquaredLoss
from sparsedeploy.estimators.solver.newton import Solver
from sparsedeploy.estimators.solver.paths import fit_l2_path
from sparsedeploy.estimators.solver.penalties import L1
from sparsedeploy.estimators.solver.problem import PenalizedProblem


def make_collinear_design(rng, n_rows, n_units, n_outputs):
    """Return nearly collinear activations, with a duplicate and a constant, and responses."""
    X = rng.normal(size=(n_rows, 6))
    design = expit(X @ rng.uniform(-0.3, 0.3, (6, n_units)) + rng.uniform(-1, 1, n_units))
    design[:, 1], design[:, 2] = design[:, 0], 0.3
    return design, X @ rng.normal(size=(6, n_outputs)) + rng.normal(size=(n_rows, n_outputs))


def make_classification(n_classes, n_rows=200, n_units=20):
    design, signal = make_collinear_design(np.random.default_rng(0), n_rows, n_units, n_classes)
    return design, signal.argmax(axis=1)


def compute_objective(model, X, y, penalty):
    return log_loss(y, model.predict_proba(X), normalize=False) + penalty(model.coef_)


@pytest.mark.parametrize("seed", range(60))
def test_optimality_conditions_hold(seed):
    rng = np.random.default_rng(seed)
    is_classification, sparse = seed % 2, seed % 3
    n_rows, n_units, n_outputs = rng.choice([25, 300]), rng.choice([5, 60]), rng.integers(1, 4)
    design, signal = make_collinear_design(rng, n_rows, n_units, n_outputs + is_classification)
    weights, covariates = rng.uniform(0.1, 3, n_rows), np.zeros(n_units, dtype=bool)
    if seed % 5 < 2:
        design[:, -1], covariates[-1] = rng.normal(size=n_rows), True
    alpha = 10 ** rng.uniform(-3, 0)
    targets = pd.get_dummies(signal.argmax(axis=1)).to_numpy(float) if is_classification else signal
    loss = (LogLoss if is_classification else SquaredLoss)(targets.T, weights)
    problem = PenalizedProblem(design, loss, "l1" if sparse else "l2", covariates)
    solution = problem.solve(alpha, tol=1e-12)
    assert solution.converged

    readout = problem.build_readout(solution)
    predicted = softmax(readout(design), axis=1) if is_classification else readout(design)
    free_logits = slice(1 if is_classification and targets.shape[1] == 2 else 0, None)
    errors, coef = (
        ((predicted - targets) * weights[:, None])[:, free_logits],
        readout.weights[:, free_logits],
    )
    scaled_gradient = -design.T @ errors / alpha
    np.testing.assert_allclose(errors.sum(axis=0), 0, atol=1e-6)
    np.testing.assert_allclose(scaled_gradient[covariates], 0, atol=1e-4)
    scaled_gradient, coef = scaled_gradient[~covariates], coef[~covariates]
    if sparse:
        norms = np.linalg.norm(coef, axis=1)
        active = norms > 0
        np.testing.assert_allclose(
            scaled_gradient[active], coef[active] / norms[active, None], atol=1e-4
        )
        assert np.linalg.norm(scaled_gradient, axis=1).max() <= 1 + 1e-4
    else:
        np.testing.assert_allclose(scaled_gradient, 2 * coef, atol=1e-4)


def test_l1_objective_matches_scikit_learn():
    X, y = make_classification(2)
    X -= X.mean(axis=0)
    model = LinearClassifier(alpha=0.1, standardize=False).fit(X, y)
    reference = LogisticRegression(alpha=0.1, l1_ratio=1, solver="newton-cd", tol=1e-9)
    reference.set_params(max_iter=10_000).fit(X, y)
    objectives = [
        compute_objective(m, X, y, lambda b: 0.1 * np.abs(b).sum()) for m in (model, reference)
    ]
    assert objectives[0] == pytest.approx(objectives[1], rel=1e-7)
    assert 0 < np.count_nonzero(model.coef_) < 12


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize(("n_rows", "n_units"), [(200, 20), (30, 80)])
def test_l2_probabilities_match_scikit_learn(n_classes, n_rows, n_units):
    X, y = make_classification(n_classes, n_rows, n_units)
    model = LinearClassifier("l2", 0.05, standardize=False).fit(X, y)
    reference = LogisticRegression(alpha=0.1, solver="newton-cg", tol=1e-10).fit(X, y)
    np.testing.assert_allclose(model.coef_, reference.coef_, atol=1e-5)
    np.testing.assert_allclose(model.predict_proba(X), reference.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_unpenalised_optimum_matches_scikit_learn(n_classes):
    X, y = make_classification(n_classes, n_units=8)
    model = LinearClassifier(None).fit(X, y)
    reference = LogisticRegression(alpha=0, solver="newton-cg", tol=1e-10).fit(X, y)
    assert model.converged_
    np.testing.assert_allclose(model.predict_proba(X), reference.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize("n_features", [10, 120])
@pytest.mark.parametrize(
    ("penalty", "reference"),
    [
        ("l1", MultiTaskLasso(4 / 40, tol=1e-12, max_iter=100_000)),
        ("l2", Ridge(2 * 4)),
        (None, LinearRegression()),
    ],
)
def test_regression_matches_scikit_learn(penalty, reference, n_features):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, n_features))
    y = X[:, :4] @ rng.normal(size=(4, 3)) + rng.normal(size=(40, 3)) + 100
    model = LinearRegressor(penalty, 4, standardize=False).fit(X, y)
    np.testing.assert_allclose(model.coef_, reference.fit(X, y).coef_, atol=1e-6)
    np.testing.assert_allclose(model.intercept_, reference.intercept_, atol=1e-6)
    assert ((model.coef_ == 0) == (reference.coef_ == 0)).all()


def test_lasso_and_ridge_match_glmnet():
    for case in json.loads(get_shared_path("oracles/glmnet.json").read_text())["cases"]:
        X = pd.read_csv(get_shared_path(f"data/{case['x_file']}"))
        X = X.loc[:, case["first_feature"] : case["last_feature"]]
        y = pd.read_csv(get_shared_path(f"data/{case['y_file']}"))[case["targets"][0]]
        alpha = case["settings"]["lambda"] * len(y)
        lasso = case["settings"]["alpha"] == 1
        settings = ("l1", alpha) if lasso else ("l2", alpha / (2 * y.std(ddof=0)))
        model = LinearRegressor(*settings).fit(X, y)
        expected = np.array([case["coef"].get(name, [0])[0] for name in X.columns])
        coef = model.coef_[0]
        np.testing.assert_allclose(coef, expected, atol=1e-6 * np.abs(expected).max())
        assert np.count_nonzero(coef) == np.count_nonzero(expected)


def test_warm_started_path_starts_empty_and_matches_cold_starts():
    X, y = make_classification(3)
    solver = Solver(X, LogLoss(np.eye(3)[:, y], np.ones(len(y))), L1())
    alphas = solver.alpha_max * np.array([1, 0.99, 0.1, 0.01, 0.5])
    solutions = list(solver.solve_path(alphas))
    assert not solutions[0].coef.any()
    assert solutions[1].coef.any()
    for alpha, solution in zip(alphas, solutions, strict=True):
        assert solution.objective == pytest.approx(solver.solve(alpha).objective, rel=1e-9)


def test_oversized_hessian_of_collinear_units_is_refused():
    X, y = make_classification(2, 310, 300)[0], np.arange(310) % 50
    with pytest.raises(InputError, match="12,000 weights"):
        LinearClassifier("l2", 1e-9).fit(X, y)


@pytest.mark.parametrize("penalty", ["l1", "l2"])
@pytest.mark.parametrize(("n_classes", "n_features"), [(30, 40), (4, 1500)])
def test_large_multinomial_fit_is_optimal_without_a_large_hessian(
    penalty, n_classes, n_features, monkeypatch
):
    monkeypatch.setattr("sparsedeploy.estimators.solver.newton.MAX_UNKNOWNS", 700)
    rng = np.random.default_rng(0)
    y = np.arange(300) % n_classes
    X = rng.normal(size=(300, n_features)) + 0.3 * rng.normal(size=(n_classes, n_features))[y]
    model = LinearClassifier(penalty, 5, standardize=False).fit(X, y, covariates=[0])
    errors = model.predict_proba(X) - np.eye(n_classes)[y]
    np.testing.assert_allclose(errors.T @ np.c_[X[:, 0], np.ones(300)], 0, atol=1e-4)
    gradient, coef = -errors.T @ X[:, 1:] / 5, model.coef_[:, 1:]
    norms = np.linalg.norm(coef, axis=0)
    active = norms > 0
    expected = coef[:, active] / norms[active] if penalty == "l1" else 2 * coef
    np.testing.assert_allclose(gradient[:, active], expected, atol=1e-4)
    assert np.linalg.norm(gradient[:, ~active], axis=0).max(initial=0) <= 1 + 1e-4


def test_ridge_path_of_many_classes_does_not_shrink_covariates():
    rng = np.random.default_rng(0)
    y = np.arange(400) % 10
    X = rng.normal(size=(400, 150))
    X[:, 0] += y / 5
    loss, covariates = LogLoss(np.eye(10)[:, y], np.ones(400)), np.arange(150) == 0
    (layer,) = fit_l2_path(X, loss, np.array([100.0]), covariates)
    expected = LogisticRegression(alpha=0).fit(X[:, :1], y).predict_proba(X[:, :1])
    np.testing.assert_allclose(softmax(layer(X), axis=1), expected, atol=0.02)
