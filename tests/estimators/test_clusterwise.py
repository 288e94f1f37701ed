"""Clusterwise regression: recovery of known clusters, all variants, and degenerate inputs."""

import json
from itertools import product

import numpy as np
import pandas as pd
import pytest
from joblib import parallel_config
from scipy.stats import multivariate_normal, norm
from sklearn.cross_decomposition import PLSRegression
from sklearn.linear_model import Lasso, LinearRegression
from sklearn.metrics import adjusted_rand_score, root_mean_squared_error
from sklearn.tree import DecisionTreeRegressor
from sklearn.utils.estimator_checks import check_estimator
from support import get_shared_path

import sparsedeploy as sd
from sparsedeploy import ClusterwiseRegressor, ClusterwiseSparsePLS, InputError
from sparsedeploy.datasets.clusters import simulate_clusters
from sparsedeploy.estimators.clusterwise.algorithms import ClusteringProblem, iterate_em
from sparsedeploy.estimators.clusterwise.clusterwise import ALGORITHMS, LOCAL_MODELS
from sparsedeploy.estimators.clusterwise.density import ClusterGaussians
from sparsedeploy.estimators.clusterwise.partition import Phase, run_phase
from sparsedeploy.estimators.clusterwise.procedure import ClusterTrial, select_cluster_count

FIXED_SETTINGS = {"gate": "density", "rule": "hard", "n_starts": 2, "random_state": 0}


def make_two_clusters(n_rows=60, n_features=6, n_responses=1, seed=0):
    """The last column determines the cluster, and enters neither local model."""
    rng = np.random.default_rng(seed)
    X, labels = rng.normal(size=(n_rows, n_features)), np.arange(n_rows) % 2
    X[:, -1] += 10 * labels
    signal = np.where(labels, 3 * X[:, 0] + 4, -2 * X[:, 1] - 4)
    Y = np.outer(signal, 100.0 ** np.arange(n_responses))
    return X, np.squeeze(Y + rng.normal(size=Y.shape) * Y.std(axis=0) / 50), labels


@pytest.mark.parametrize("shifted", [True, False])
def test_defaults_recover_published_simulation(shifted):
    X, y, labels = simulate_clusters(shifted=shifted)
    model = ClusterwiseSparsePLS(random_state=0).fit(X, y)
    assert (model.n_clusters_, model.gate_) == (2, "density")
    assert adjusted_rand_score(labels, model.labels_) == 1
    true_coef = np.zeros((2, 500))
    true_coef[0, :30], true_coef[1, 30:60] = 2, -2
    coef = model.coef_[[model.labels_[labels == k][0] for k in (0, 1)], 0]
    assert np.array_equal(coef != 0, true_coef != 0)
    np.testing.assert_allclose(coef, true_coef, atol=0.6)

    network = sd.compact(model.to_network())
    X_new, y_new, _ = simulate_clusters(300, shifted=shifted, seed=1)
    assert root_mean_squared_error(y_new, network.predict(X_new)) < 1.3
    assert len(network.inputs) == 60
    clusters = network.training["clusters"]
    assert clusters["sizes"] == [25, 25]
    assert clusters["history"] == sorted(clusters["history"], reverse=True)
    assert [row["n_clusters"] for row in clusters["table"]] == [1, 2, 3, 4]
    assert clusters["table"][1]["cv_rmse"] == pytest.approx(network.head.rmse[0])


def test_clusters_independent_of_x_are_not_selected():
    X, y, _ = make_two_clusters(n_rows=80)
    model = ClusterwiseSparsePLS(n_starts=2, random_state=0).fit(X[:, :-1], y)
    assert model.table_[1]["fit_rmse"] < model.table_[0]["fit_rmse"] / 2
    assert model.n_clusters_ == 1 and model.to_network().switch is None


def test_improvement_in_single_fold_does_not_increase_cluster_count():
    fold = np.arange(100) % 5
    noise = np.random.default_rng(0).normal(size=(100, 1))
    larger = ClusterTrial(3, "density", "hard", noise, fold, 0)
    for corrupted, expected in [(fold == 0, 2), (fold < 4, 3)]:
        smaller = ClusterTrial(2, "density", "hard", noise + 10 * corrupted[:, None], fold, 0)
        assert select_cluster_count([smaller, larger], None).n_clusters == expected


@pytest.mark.parametrize(("local_model", "algorithm"), [*product(LOCAL_MODELS, ALGORITHMS)])
def test_every_local_model_and_algorithm_recovers_two_clusters(local_model, algorithm):
    X, Y, labels = make_two_clusters(n_responses=2 if algorithm == "batch" else 1)
    model = ClusterwiseRegressor(local_model, 2, algorithm, **FIXED_SETTINGS).fit(X, Y)
    # Near the models' intersection, y is uninformative.
    identifiable = np.abs(3 * X[:, 0] + 2 * X[:, 1] + 8) > 1
    assert adjusted_rand_score(labels[identifiable], model.labels_[identifiable]) == 1
    assert model.score(*make_two_clusters(n_responses=Y.ndim, seed=1)[:2]) > 0.99


@pytest.mark.parametrize(
    ("estimator", "algorithm"),
    [
        (sd.LinearRegressor("l2", 0.01), "batch"),
        (Lasso(0.01), "stochastic"),
        (PLSRegression(4), "em"),
        (sd.SparsePLS(3, 0.2), "batch"),
    ],
)
def test_local_estimator_matches_standalone_fit_on_cluster(estimator, algorithm):
    X, y, labels = make_two_clusters()
    X *= np.arange(1, 7)
    model = ClusterwiseRegressor(estimator, 2, algorithm, **FIXED_SETTINGS).fit(X, y)
    member_mask = labels == labels[model.labels_ == 0][0]
    expected = estimator.fit(X[member_mask], y[member_mask]).predict(X)
    np.testing.assert_allclose(X @ model.coef_[0, 0] + model.intercept_[0], expected, atol=1e-6)


def compute_rss(X, y, labels):
    parts = [(np.c_[X, np.ones(len(X))][labels == k], y[labels == k]) for k in (0, 1)]
    return sum(np.linalg.lstsq(*part)[1][0] for part in parts)


def test_in_sample_algorithms_converge_to_local_optima():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(40, 2)), rng.normal(size=40)
    batch = ClusterwiseRegressor("ols", 2, "batch", in_sample=True, **FIXED_SETTINGS).fit(X, y)
    residuals = y[:, None] - X @ batch.coef_[:, 0].T - batch.intercept_[:, 0]
    assert np.array_equal(np.abs(residuals).argmin(axis=1), batch.labels_)

    stochastic = ClusterwiseRegressor("ols", 2, in_sample=True, **FIXED_SETTINGS).fit(X, y)
    final_rss = compute_rss(X, y, stochastic.labels_)
    assert stochastic.history_[-1] * y.var() == pytest.approx(final_rss)
    assert all(
        compute_rss(X, y, stochastic.labels_ ^ move) > final_rss for move in np.eye(40, dtype=int)
    )


def test_em_matches_flexmix_on_tone():
    """flexmix inflates each variance by n / (n - 2), so it stops just short of the maximum."""
    tone = pd.read_csv(get_shared_path("data/tone.csv"))
    X, Y = tone[["stretchratio"]].to_numpy(), tone[["tuned"]].to_numpy()
    broad, narrow = json.loads(get_shared_path("oracles/flexmix.json").read_text())["cases"]
    problem = ClusteringProblem(X, Y, LOCAL_MODELS["ols"], 2, np.zeros(150, int), in_sample=True)
    starts = np.abs(Y - 2)[:, 0] > 0.15, np.abs(Y - X)[:, 0] < 0.01
    for case, start in zip((broad, narrow), starts, strict=True):
        state = run_phase(problem, Phase(iterate_em, 500), start.astype(int), 0)
        lines = [problem.fit_cluster(weights) for weights in state.weights]
        np.testing.assert_allclose([line.weights[0, 0] for line in lines], case["slope"], atol=2e-3)
        np.testing.assert_allclose([line.bias[0] for line in lines], case["intercept"], atol=2e-3)
        np.testing.assert_allclose(state.weights.mean(axis=1), case["proportion"], atol=3e-3)
        log_likelihood = -150 / 2 * (np.log(2 * np.pi * state.criterion / 150) + 1)
        assert case["loglik"] < log_likelihood < case["loglik"] + 0.02

        # From flexmix's own memberships, the M step gives its lines exactly.
        joint = case["proportion"] * norm.pdf(
            Y, X * case["slope"] + case["intercept"], case["sigma"]
        )
        fitted = [problem.fit_cluster(weights)(X)[:5, 0] for weights in joint.T / joint.sum(axis=1)]
        np.testing.assert_allclose(np.transpose(fitted), case["pred_first5"], atol=1e-6)

    model = ClusterwiseRegressor(LinearRegression(), 2, "em", **FIXED_SETTINGS).fit(X, Y)
    assert any(np.allclose(model.coef_.ravel(), c["slope"], atol=2e-3) for c in (broad, narrow))


def test_fitted_density_approximates_true_gaussian():
    rng = np.random.default_rng(0)
    covariance = np.eye(12)
    covariance[:6, :6] = 0.8 + 0.2 * np.eye(6)
    distribution = multivariate_normal(np.arange(12), covariance, seed=rng)
    X, all_rows = distribution.rvs(5000), np.ones((1, 5000), dtype=bool)
    scores = ClusterGaussians.fit(X, all_rows, all_rows).compute_log_densities(X, 0)[
        0
    ] - 6 * np.log(2 * np.pi)
    assert abs(np.mean(distribution.logpdf(X) - scores)) < 0.15


@pytest.mark.parametrize(("gate", "rule"), [*product(["plsda", "density"], ["hard", "soft"])])
def test_saved_network_matches_estimator(gate, rule, tmp_path):
    X, Y, _ = make_two_clusters(n_responses=2)
    X[::9, 2] = np.nan
    model = ClusterwiseRegressor("lasso", 2, "batch", gate, rule, random_state=0).fit(X, Y)
    sd.save(sd.compact(model.to_network()), tmp_path / "model.json")
    network = sd.load(tmp_path / "model.json")
    assert model.score(X, Y) > 0.95
    np.testing.assert_allclose(network.predict(X), model.predict(X))
    assert np.array_equal(network.predict_cluster(X), model.predict_cluster(X))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"gate": "neighbours"}, "training rows"),
        ({"rule": "random"}, "cannot be saved or exported"),
    ],
)
def test_neighbours_gate_and_random_rule_predict_but_do_not_export(options, reason):
    X, y, _ = make_two_clusters()
    model = ClusterwiseSparsePLS(2, **FIXED_SETTINGS | options).fit(X, y)
    assert model.score(*make_two_clusters(seed=1)[:2]) > 0.95
    with pytest.raises(InputError, match=reason):
        model.to_network()


def test_random_rule_samples_from_gate_probabilities():
    X, y, _ = make_two_clusters()
    model = ClusterwiseSparsePLS(2, **FIXED_SETTINGS | {"gate": "plsda", "rule": "random"}).fit(
        X, y
    )
    rows = np.tile([0, 0, 0, 0, 0, 5.3], (4000, 1))
    upper = model.predict_cluster_proba(rows[:1])[0, model.intercept_.argmax()]
    assert 0.1 < upper < 0.9
    assert np.mean(model.predict(rows) > 0) == pytest.approx(upper, abs=0.03)


def test_linear_gate_recovers_boundary_on_tall_table():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 5))
    y = np.where(X[:, 0] + X[:, 1] > 0.5, X[:, 2], -2 * X[:, 3]) + rng.normal(0, 0.1, 6000)
    model = ClusterwiseSparsePLS(2, "plsda", "hard", 0).fit(X[:4000], y[:4000])
    assert root_mean_squared_error(y[4000:], model.predict(X[4000:])) < 0.2


def test_result_is_independent_of_n_jobs():
    X, y, _ = make_two_clusters(n_rows=40)
    serial = ClusterwiseSparsePLS(3, n_starts=4, random_state=0).fit(X, y)
    with parallel_config("threading"):
        parallel = ClusterwiseSparsePLS(3, n_starts=4, random_state=0, n_jobs=3).fit(X, y)
    assert np.array_equal(serial.coef_, parallel.coef_) and serial.table_ == parallel.table_


def test_grouped_cross_validation_prevents_replicate_leakage():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(12), 3)
    X, y = rng.normal(size=(12, 40))[groups], rng.normal(size=12)[groups]
    model = ClusterwiseRegressor("ols", 2, n_starts=1, random_state=0)
    assert model.fit(X, y).table_[0]["cv_rmse"] < 0.5 * y.std()
    assert all(row["cv_rmse"] > 0.8 * y.std() for row in model.fit(X, y, groups).table_)


def generate_degenerate_tables():
    X, y, labels = make_two_clusters(n_rows=24)
    yield np.column_stack([X, X[:, 0], np.ones(24), labels * X[:, 1], np.eye(24)[0]]), y, 2
    yield X, np.full(24, 0.3), 2
    yield X, labels * y, 2
    yield np.ones_like(X), y, 2
    yield X, X[:, 0], 3  # A single exact model, which tends to empty the other clusters.
    yield X, y, 8


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("local_model", "algorithm"),
    [("spls", "stochastic"), ("spls-le-cao", "batch"), ("lasso-bic", "em"), ("ols", "em")],
)
def test_degenerate_tables_give_nonempty_clusters_and_finite_models(local_model, algorithm):
    for (X, y, n_clusters), gate in zip(
        generate_degenerate_tables(), ["density", "plsda"] * 3, strict=True
    ):
        model = ClusterwiseRegressor(
            local_model, n_clusters, algorithm, **FIXED_SETTINGS | {"gate": gate}
        )
        model.fit(X, y, groups=np.arange(24) % 2)
        assert np.bincount(model.labels_, minlength=n_clusters).min() >= 3
        assert np.abs(model.to_network().predict(X)).max() <= 10 * np.abs(y).max()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (ClusterwiseSparsePLS(30), "n_clusters=30 needs at least 90 rows; X has 60"),
        (ClusterwiseSparsePLS(0), "n_clusters must be"),
        (ClusterwiseSparsePLS(gate="forest"), "gate must be one of auto, plsda"),
        (ClusterwiseRegressor("svm"), "local_model must be one of"),
        (ClusterwiseRegressor(sd.SparsePLS(0)), "n_components must be an integer of at least 1"),
        (ClusterwiseRegressor(DecisionTreeRegressor()), "must be linear"),
        (ClusterwiseRegressor(PLSRegression(6), 15, **FIXED_SETTINGS), "cannot fit a cluster of"),
    ],
)
def test_invalid_hyperparameters_raise_input_error(model, message):
    with pytest.raises(InputError, match=message):
        model.fit(*make_two_clusters()[:2])


def test_missing_responses_and_oversized_in_sample_fit_are_refused():
    X, y, _ = make_two_clusters(n_rows=2001)
    with pytest.raises(InputError, match="at most 2000 rows"):
        ClusterwiseSparsePLS(in_sample=True).fit(X, y)
    y[3] = np.nan
    with pytest.raises(ValueError, match="y contains NaN"):
        ClusterwiseSparsePLS().fit(X, y)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(
    "model",
    [
        ClusterwiseSparsePLS(2, **FIXED_SETTINGS),
        ClusterwiseRegressor("ridge", 2, "batch", **FIXED_SETTINGS),
    ],
)
def test_scikit_learn_checks(model):
    check_estimator(model)
