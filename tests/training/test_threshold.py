"""A threshold reaches its sensitivity or specificity on new rows."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, logit
from scipy.stats import norm

import sparsedeploy as sd
from sparsedeploy.estimators.folds import make_folds
from sparsedeploy.estimators.training_set import TrainingSet
from sparsedeploy.network.layers import Dense
from sparsedeploy.training.fold_models import FoldModels


@pytest.fixture(scope="module")
def network():
    return sd.LinearClassifier("l2", 1.0).fit([[0], [1]], ["fall", "walk"]).to_network()


def simulate_probabilities(rng, n_falls=40, n_others=400):
    """A fall's logit is normal about 1, and any other's about -1."""
    y_true = np.repeat([0, 1], [n_falls, n_others])
    falls = expit(rng.normal(1 - 2 * y_true))
    return y_true, np.c_[falls, 1 - falls]


@pytest.mark.parametrize("rate_name", ["sensitivity", "specificity"])
def test_target_rate_is_met_in_expectation(network, rate_name):
    rng = np.random.default_rng(0)
    heads = [
        sd.set_threshold(network, *simulate_probabilities(rng), **{rate_name: 0.9}).head
        for _ in range(200)
    ]
    cutoffs = logit([head.threshold for head in heads])
    achieved_rates = norm.sf(cutoffs - 1) if rate_name == "sensitivity" else norm.cdf(cutoffs + 1)
    assert {head.positive for head in heads} == {0}  # the rarer
    assert 0.895 <= achieved_rates.mean() <= 0.92


def test_threshold_table_has_empirical_rates_and_no_row_probability(network):
    y_true, probabilities = simulate_probabilities(np.random.default_rng(1))
    thresholded = sd.set_threshold(
        network, y_true, probabilities, positive="Walk", specificity=0.93
    )
    table, walks = thresholded.training["thresholds"], probabilities[:, 1]
    assert thresholded.head.threshold in [row["threshold"] for row in table]
    for row in table:
        assert row["sensitivity"] == (walks[y_true == 1] >= row["threshold"]).mean()
        assert row["specificity"] == pytest.approx((walks[y_true == 0] < row["threshold"]).mean())
        assert row["threshold"] not in walks


def test_separable_classes_get_a_threshold_between_them(network):
    probabilities = np.repeat([[1.0, 0.0], [0.0, 1.0]], 20, axis=0)
    thresholded = sd.set_threshold(
        network, np.repeat([0, 1], 20), probabilities, positive="fall", sensitivity=0.95
    )
    assert thresholded.head.threshold == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sensitivity": 95}, "such as 0.95"),
        ({"specificity": 1}, "above 0 and below 1"),
        ({"sensitivity": 0.99}, "0.99 needs at least 99 rows of 'fall', but there are 40.* 0.975"),
        ({"specificity": 0.999}, "needs at least 999 rows other than 'fall', but there are 400"),
        ({"sensitivity": 0.9, "specificity": 0.9}, "cannot set both"),
        ({"positive": "falls"}, "did you mean 'fall'"),
    ],
)
def test_invalid_option_raises_input_error(network, options, message):
    with pytest.raises(sd.InputError, match=message):
        sd.set_threshold(network, *simulate_probabilities(np.random.default_rng(0)), **options)


@pytest.mark.parametrize(
    ("class_counts", "default_positive", "is_inferred"),
    [
        ({"case": 20, "control": 60}, "case", True),
        ({"case": 40, "control": 40}, "case", False),
        ({"case": 60, "control": 20}, "case", False),
        ({"fall": 60, "no_fall": 20}, "fall", False),
        ({"nodule": 20, "other tissue": 60}, "nodule", True),
        ({"a": 35, "b": 45}, "a", False),
        ({0: 20, 1: 60}, 1, False),
    ],
)
def test_positive_class_is_inferred_only_if_unambiguous(
    class_counts, default_positive, is_inferred
):
    y = np.repeat(list(class_counts), list(class_counts.values()))
    X = np.random.default_rng(0).normal(size=(80, 2)) + (y == default_positive)[:, None]
    options = {"model": "ridge", "alpha": 1, "folds": 2, "unknown_rate": 0, "random_state": 0}
    networks = [sd.search(X, y, **options)]
    if is_inferred:
        networks.append(sd.search(X, y, sensitivity=0.9, **options))
    else:
        with pytest.raises(sd.InputError, match=r"sensitivity=0\.9 needs positive to name"):
            sd.search(X, y, sensitivity=0.9, **options)
    for network in networks:
        assert network.outputs[network.head.positive] == str(default_positive)


def test_fold_probabilities_are_mapped_to_the_final_model_scale():
    """Fold models whose log-odds are affine in the final model's must reproduce it exactly."""
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(60, 3)), np.arange(60) % 2
    final = sd.LinearClassifier("l2", 1.0).fit(X, y).to_network()
    (layer,) = final.layers
    networks = [
        replace(final, layers=(Dense(scale * layer.weights, layer.bias + np.array([0, scale])),))
        for scale in (1e-3, 0.5, 4)
    ]
    fold_models = FoldModels(
        TrainingSet.from_data(X, y, is_classification=True), make_folds(60, 3), networks
    )
    expected = final.predict_proba(X)[:, 1]
    assert fold_models.predictions[:, 1] != pytest.approx(expected, abs=0.1)
    assert fold_models.align_probabilities(final, 1)[:, 1] == pytest.approx(expected)


def simulate_cohort(rng, row_count):
    """30% are cases, shifted by 0.8 in 3 of 10 columns. At a sensitivity of 0.9, the optimal
    specificity is Φ(0.8 √3 - 1.28) = 0.54."""
    is_case = np.arange(row_count) < 0.3 * row_count
    X = rng.normal(size=(row_count, 10))
    X[:, :3] += 0.8 * is_case[:, None]
    return X, is_case


@pytest.mark.parametrize(
    "options",
    [
        {"model": "auto"},
        {"model": "ridge"},
        {"model": "lasso"},
        {"model": "spls"},
        {"model": "elm", "units": 30},
        {"model": "mlp", "units": 8},
        {"model": "lasso", "max_inputs": 3},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_every_model_kind_meets_the_sensitivity_on_new_rows(options):
    """With 30 cases, one model's sensitivity is Beta(28, 3): mean 0.903, standard deviation 0.053.
    The bounds on the mean of 10 are 2.5 standard errors below and 4 above."""
    X_new, is_new_case = simulate_cohort(np.random.default_rng(99), 4000)
    sensitivities, specificities = [], []
    for seed in range(10):
        X, is_case = simulate_cohort(np.random.default_rng(seed), 100)
        network = sd.search(
            X, is_case, sensitivity=0.9, folds=3, unknown_rate=0, random_state=seed, **options
        )
        is_detected = network.predict(X_new)
        sensitivities.append(is_detected[is_new_case].mean())
        specificities.append(1 - is_detected[~is_new_case].mean())
    assert 0.86 < np.mean(sensitivities) < 0.97
    assert np.mean(specificities) > 0.25 and min(specificities) > 0.05
