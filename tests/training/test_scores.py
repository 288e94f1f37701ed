"""Scores of out-of-fold predictions, against scikit-learn's metrics."""

import json

import numpy as np
import pytest
from sklearn import metrics

from sparsedeploy.estimators.auc import compute_auc
from sparsedeploy.estimators.folds import make_folds
from sparsedeploy.estimators.training_set import TrainingSet
from sparsedeploy.training.scores import ROC_GRID
from sparsedeploy.training.tasks import create_task


def build_task(y, **options):
    return create_task(TrainingSet.from_data(np.zeros((len(y), 1)), y, **options))


def simulate_probabilities(codes, rng):
    scores = np.exp(np.eye(codes.max() + 1)[codes] + rng.normal(size=(len(codes), codes.max() + 1)))
    return scores / scores.sum(axis=1, keepdims=True)


@pytest.mark.parametrize("seed", range(10))
def test_auc_counts_ties_as_scikit_learn_does(seed):
    rng = np.random.default_rng(seed)
    positive, scores = rng.permutation(40) < 3 + 3 * seed, rng.integers(2 + seed, size=40)
    assert compute_auc(positive, scores) == pytest.approx(metrics.roc_auc_score(positive, scores))


def test_two_classes_get_the_auc_of_each_fold_and_one_curve():
    rng = np.random.default_rng(0)
    codes = (rng.random(2000) < 0.3).astype(int)
    predictions, folds = simulate_probabilities(codes, rng), make_folds(2000, 5, classes=codes)
    task = build_task(np.array(["no", "yes"])[codes], is_classification=True)
    validation = task.summarize_predictions(predictions, folds)

    aucs = [metrics.roc_auc_score(codes[test], predictions[test, 1]) for _, test in folds]
    assert (validation["metric"], validation["baseline"]) == ("AUC", 0.5)
    assert [validation["score"], validation["spread"]] == pytest.approx(
        [np.mean(aucs), np.std(aucs, ddof=1)]
    )
    [curve] = validation["roc"]
    assert (curve["label"], curve["false_positive_rate"]) == ("yes", ROC_GRID.tolist())
    area = metrics.auc(ROC_GRID, curve["true_positive_rate"])
    assert area == pytest.approx(metrics.roc_auc_score(codes, predictions[:, 1]), abs=0.003)


def test_many_classes_get_accuracy_against_the_largest_class():
    rng = np.random.default_rng(1)
    codes = np.repeat([0, 1, 2], [60, 30, 10])
    predictions, folds = simulate_probabilities(codes, rng), make_folds(100, 5, classes=codes)
    y_pred = predictions.argmax(axis=1)

    validation = build_task(codes, is_classification=True).summarize_predictions(predictions, folds)
    assert (validation["score"], validation["baseline"]) == (
        metrics.accuracy_score(codes, y_pred),
        0.6,
    )
    assert validation["confusion"] == metrics.confusion_matrix(codes, y_pred).tolist()
    balanced = build_task(codes, is_classification=True, balanced=True).summarize_predictions(
        predictions, folds
    )
    assert balanced["score"] == pytest.approx(metrics.balanced_accuracy_score(codes, y_pred))
    assert balanced["baseline"] == 1 / 3


def test_folds_of_a_single_class_are_pooled():
    codes, groups = np.repeat([0, 1, 0, 1], 10), np.repeat(np.arange(4), 10)
    predictions = simulate_probabilities(codes, np.random.default_rng(2))
    folds = make_folds(40, 4, groups=groups)
    validation = build_task(codes, is_classification=True).summarize_predictions(predictions, folds)
    assert validation["score"] == pytest.approx(metrics.roc_auc_score(codes, predictions[:, 1]))
    json.dumps(validation, allow_nan=False)


def test_responses_count_equally_whatever_their_units():
    rng = np.random.default_rng(3)
    y = rng.normal(size=(200, 2)) * [1, 1000]
    predictions, folds = y + rng.normal(size=y.shape) * [0.5, 10], make_folds(200, 5)
    validation = build_task(y, is_classification=False).summarize_predictions(predictions, folds)
    assert validation["other_scores"]["R²"] == pytest.approx(metrics.r2_score(y, predictions))
    assert validation["score"] == pytest.approx(np.sqrt(1 - metrics.r2_score(y, predictions)))
    assert 1 < validation["baseline"] < 1.05

    single_response = build_task(y[:, 1], is_classification=False).summarize_predictions(
        predictions[:, 1:], folds
    )
    assert single_response["score"] == pytest.approx(
        metrics.root_mean_squared_error(y[:, 1], predictions[:, 1])
    )
