"""Sparse hidden layers, refinement, MLP training and pruning, and forward selection."""

import numpy as np
import pytest
from sklearn.datasets import load_digits, make_friedman1
from sklearn.linear_model import LinearRegression
from sklearn.utils.estimator_checks import check_estimator

import sparsedeploy as sd
from sparsedeploy.estimators.pruned_mlp.backprop import BatchSource, MLPWeights, train_weights
from sparsedeploy.estimators.pruned_mlp.distillation import generate_distillation_set
from sparsedeploy.estimators.pruned_mlp.path import MLPHyperparameters, fit_pruning_path
from sparsedeploy.estimators.pruned_mlp.pruning import PRUNING_SIZES
from sparsedeploy.estimators.solver.losses import LogLoss, SquaredLoss
from sparsedeploy.estimators.stepwise import fit_forward_selection_path
from sparsedeploy.network.heads import ClassificationHead
from sparsedeploy.network.layers import compute_softmax
from sparsedeploy.network.model import Network
from sparsedeploy.network.preprocessing.features import Features


def make_xor(n_rows, n_inputs, seed):
    X = np.random.default_rng(seed).normal(size=(n_rows, n_inputs))
    return X, (X[:, 0] * X[:, 1] > 0).astype(int)


def fit_network_path(X, y, hyperparameters, **options):
    targets, classes = np.eye(y.max() + 1)[y], ClassificationHead("y", tuple(range(y.max() + 1)))
    path = fit_pruning_path(X, LogLoss(targets.T, np.ones(len(X))), hyperparameters, **options)
    networks = [sd.compact(Network((pruned.features,), pruned.layers, classes)) for pruned in path]
    return dict(zip(PRUNING_SIZES, networks, strict=True))


@pytest.mark.parametrize("activation", ["relu", "sigmoid", "tanh"])
@pytest.mark.parametrize("is_classification", [True, False])
def test_gradient_matches_finite_differences(activation, is_classification):
    rng = np.random.default_rng(0)
    row, target = rng.normal(size=(1, 4)), np.array([[0.0, 1.0, 0.0]])
    weights = rng.normal(0, 0.7, (5 + 3, 4 + 5)).astype(np.float32)
    weights[:5, 4:] = 0
    mlp_weights = MLPWeights(
        weights, rng.normal(size=8).astype(np.float32), np.ones(4, np.float32), activation
    )

    def compute_loss(index, change):
        perturbed = MLPWeights(
            weights.astype(float), mlp_weights.bias, mlp_weights.gains, activation
        )
        perturbed.weights[index] += change
        hidden, readout = perturbed.convert_to_layers()
        scores = readout(hidden(row))
        return (
            -np.log(compute_softmax(scores)[0, 1])
            if is_classification
            else np.sum((scores - target) ** 2) / 2
        )

    loss = (LogLoss if is_classification else SquaredLoss)(target.T, np.ones(1))
    gradient = train_weights(mlp_weights, BatchSource(row, loss, rng), np.zeros(1))[0]
    for index in zip(*np.nonzero(weights), strict=True):
        expected = (compute_loss(index, 1e-5) - compute_loss(index, -1e-5)) / 2e-5
        assert gradient[index] == pytest.approx(expected, rel=2e-3, abs=2e-4)


def test_rows_are_sampled_in_proportion_to_weights():
    rows = np.arange(3.0)[:, None]
    batches = BatchSource(
        rows, SquaredLoss(rows.T, np.array([1.0, 0.0, 3.0])), np.random.default_rng(0)
    )
    fractions = np.bincount(batches.inputs[0].astype(int)) / batches.inputs.shape[1]
    assert fractions == pytest.approx([0.25, 0, 0.75], abs=0.005)


def test_pruning_path_is_accurate_with_power_of_two_weights():
    X, y = load_digits(return_X_y=True)
    path = fit_network_path(X[::2], y[::2], MLPHyperparameters(48, 1.0, 0.0, 1e-4))
    for size, network in path.items():
        skip_count = network.layers[0].n_linear
        assert network.counts["weights"] - skip_count <= size
        if size <= 600:
            weights = np.concatenate([layer.weights.ravel() for layer in network.layers])
            assert set(np.abs(np.frexp(weights)[0])) <= {0, 0.5}
    small = path[max(size for size in PRUNING_SIZES if size <= 300)]
    assert np.mean(small.predict(X[1::2]) == y[1::2]) > 0.95


def test_max_inputs_retains_interacting_inputs():
    X, y = make_xor(1500, 12, seed=0)
    path = fit_network_path(
        X[:1000], y[:1000], MLPHyperparameters(48, 1.0, 0.0, 1e-4), max_inputs=2
    )
    assert all(len(network.inputs) <= 2 for network in path.values())
    assert path[PRUNING_SIZES[0]].inputs == ["x0", "x1"]
    assert np.mean(path[PRUNING_SIZES[0]].predict(X[1000:]) == y[1000:]) > 0.95


def test_distillation_targets_match_true_labels():
    X, y = make_xor(600, 2, seed=1)
    rows, loss = generate_distillation_set(
        X, LogLoss(np.eye(2)[:, y], np.ones(600)), np.random.default_rng(0)
    )
    targets = loss.targets.T
    assert len(rows) > 10 * len(X)
    assert targets.sum(axis=1) == pytest.approx(1)
    assert np.mean(targets.argmax(axis=1) == (rows[:, 0] * rows[:, 1] > 0)) > 0.9


def test_forward_selection_matches_exhaustive_greedy_search():
    rng = np.random.default_rng(2)
    X = rng.normal(size=(40, 8)) @ rng.normal(size=(8, 8))
    X = Features.from_data(X).standardize(X)
    Y = X @ rng.normal(size=(8, 2)) + rng.normal(size=(40, 2))
    Y -= Y.mean(axis=0)

    def fit_least_squares(columns):
        return LinearRegression().fit(X[:, columns], Y).predict(X[:, columns])

    selected = []
    for fit in fit_forward_selection_path(X, Y, range(1, 5)):
        selected.append(
            min(range(8), key=lambda j: np.sum((fit_least_squares([*selected, j]) - Y) ** 2))
        )
        assert fit(X) == pytest.approx(fit_least_squares(selected))


def test_forward_selection_stops_at_the_rank():
    x = np.linspace(-1, 1, 9)[:, None]
    (fit,) = fit_forward_selection_path(np.hstack([x, x, 0 * x]), 2 * x, [3])
    assert fit.weights[:, 0] == pytest.approx([2, 0, 0])


def test_sparse_units_have_few_unit_weights_and_learn_an_interaction():
    X, y = make_xor(900, 8, seed=3)
    model = sd.ELMClassifier(100, alpha=1.0, hidden="sparse", random_state=0).fit(X[:600], y[:600])
    assert set(np.unique(model.hidden_.weights)) == {-1, 0, 1}
    assert np.count_nonzero(model.hidden_.weights, axis=0).max() <= 4
    assert model.score(X[600:], y[600:]) > 0.9


@pytest.mark.parametrize("refine", [False, True])
def test_sparse_elm_selects_few_inputs_of_wide_table(refine):
    rng = np.random.default_rng(4)
    y = np.arange(260) % 2
    X = rng.normal(size=(260, 2000))
    X[:, :6] += 1.8 * y[:, None]
    model = sd.ELMClassifier(hidden="sparse", refine=refine, random_state=0).fit(X[:60], y[:60])
    assert len(sd.compact(model.to_network()).inputs) <= 30
    assert model.score(X[60:], y[60:]) > 0.9


@pytest.mark.parametrize("activation", ["sigmoid", "relu"])
def test_refining_a_regression_prunes_it_and_keeps_its_accuracy(activation):
    X, y = make_friedman1(1200, noise=0.5, random_state=0)
    y = 1000 + 50 * y
    models = [
        sd.ELMRegressor(
            alpha=50, hidden="sparse", activation=activation, refine=refine, random_state=0
        ).fit(X[:800], y[:800])
        for refine in (False, True)
    ]
    strict, refined = (sd.compact(model.to_network()) for model in models)
    assert refined.counts["weights"] < strict.counts["weights"] / 2
    assert refined.predict(X) == pytest.approx(models[1].predict(X))
    assert models[1].score(X[800:], y[800:]) > max(0.95, models[0].score(X[800:], y[800:]) - 0.01)


def test_refining_a_model_without_units_leaves_it_constant():
    X, y = make_xor(50, 3, seed=5)
    model = sd.ELMClassifier(alpha=1e6, hidden="sparse", refine=True, random_state=0).fit(X, y)
    assert sd.compact(model.to_network()).inputs == []


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("estimator_class", [sd.PrunedMLPClassifier, sd.PrunedMLPRegressor])
def test_pruned_mlp_passes_scikit_learn_checks(estimator_class):
    check_estimator(estimator_class(8))


def test_pruned_mlp_respects_limits_and_retains_covariate():
    X, y = make_friedman1(900, noise=0.5, random_state=0)
    model = sd.PrunedMLPRegressor(max_weights=60, max_inputs=6, random_state=0)
    network = sd.compact(model.fit(X[:600], y[:600] / 1000, covariates=[9]).to_network())
    assert network.training["model"] == "mlp"
    assert network.inputs == ["x0", "x1", "x2", "x3", "x4", "x9"]
    assert network.counts["weights"] - network.layers[0].n_linear <= 60
    assert network.predict(X) == pytest.approx(model.predict(X))
    assert model.score(X[600:], y[600:] / 1000) > 0.93


def test_input_screening_is_independent_of_the_responses_units():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(50, 300))
    Y, units = X[:, :2] + rng.normal(size=(50, 2)), np.array([1, 1000])
    model = sd.ELMRegressor(20, hidden="sparse", random_state=0)
    expected = model.fit(X, Y).predict(X) * units
    np.testing.assert_allclose(model.fit(X, Y * units).predict(X), expected, rtol=1e-5)
