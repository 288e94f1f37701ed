"""`evaluate`: its scores against scikit-learn's, and its intervals against simulation."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import metrics
from support import run_cli

import sparsedeploy as sd
from sparsedeploy.evaluation.intervals import Jackknife
from sparsedeploy.network.heads import ClassificationHead, RegressionHead
from sparsedeploy.network.layers import Dense
from sparsedeploy.network.model import Network
from sparsedeploy.network.postprocessing import MajorityVote
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.network.preprocessing.window_features import WindowFeature
from sparsedeploy.network.preprocessing.windows import Windows


def build_identity_network(target, **head_fields):
    """A model whose inputs are its logits or responses."""
    width = len(target.outputs)
    features = Features.from_data(np.array([[-9.0] * width, [9.0] * width]), standardize=False)
    layer = Dense(np.eye(width), np.zeros(width))
    return Network((features,), (layer,), replace(target, **head_fields))


def get_values(scores):
    return {key: score.value for key, score in scores.items()}


def simulate_subjects(rng, subject_count, row_count, class_count=2):
    """Rows with a random offset for each subject."""
    groups = np.repeat(np.arange(subject_count), row_count)
    y = rng.choice(class_count, len(groups), p=None if class_count > 2 else [0.7, 0.3])
    offsets = 0.7 * rng.normal(size=(subject_count, class_count))[groups]
    return 2 * np.eye(class_count)[y] + offsets + rng.normal(size=offsets.shape), y, groups


def test_two_classes_are_scored_at_the_saved_threshold():
    X, y, _ = simulate_subjects(np.random.default_rng(0), 300, 1)
    network = build_identity_network(
        ClassificationHead("y", ("ill", "well")), positive=0, threshold=0.2
    )
    result = sd.evaluate(network, X, np.array(["ill", "well"])[y], device=False)
    p, ill = network.predict_proba(X)[:, 0], y == 0
    assert get_values(result.scores) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(ill, p >= 0.2),
            "balanced_accuracy": metrics.balanced_accuracy_score(ill, p >= 0.2),
            "auc": metrics.roc_auc_score(ill, p),
            "sensitivity": metrics.recall_score(ill, p >= 0.2),
            "specificity": metrics.recall_score(~ill, p < 0.2),
            "positive_predictive_value": metrics.precision_score(ill, p >= 0.2),
            "negative_predictive_value": metrics.precision_score(~ill, p < 0.2),
            "brier": metrics.brier_score_loss(ill, p),
        }
    )
    assert result.confusion == metrics.confusion_matrix(y, p < 0.2).tolist()
    wilson = stats.binomtest(int((p[ill] >= 0.2).sum()), int(ill.sum())).proportion_ci(
        0.95, "wilson"
    )
    sensitivity = result.scores["sensitivity"]
    assert (sensitivity.low, sensitivity.high) == pytest.approx(wilson, abs=5e-4)
    sizes, observed = ([row[key] for row in result.calibration] for key in ("n", "observed"))
    assert np.average(observed, weights=sizes) == pytest.approx(ill.mean())
    assert observed[0] == pytest.approx(ill[p < 0.1].mean())


def test_multiclass_and_group_scores_match_scikit_learn():
    X, y, groups = simulate_subjects(np.random.default_rng(1), 6, 40, 3)
    network = build_identity_network(ClassificationHead("y", (0, 1, 2)))
    result, y_pred = sd.evaluate(network, X, y, groups, device=False), X.argmax(axis=1)
    precision, recall, *_ = metrics.precision_recall_fscore_support(y, y_pred, average=None)
    assert [get_values(scores) for scores in result.classes.values()] == [
        pytest.approx({"recall": r, "precision": p}) for r, p in zip(recall, precision, strict=True)
    ]
    auc = metrics.roc_auc_score(y, network.predict_proba(X), multi_class="ovr")
    assert result.scores["auc"].value == pytest.approx(auc)
    assert result.groups["4"]["accuracy"] == (y_pred == y)[groups == 4].mean()
    assert (result.resampled, result.positive) == ("groups", None)


def test_an_unseen_class_is_an_error_and_an_unlabelled_row_is_excluded():
    network = build_identity_network(ClassificationHead("y", ("a", "b")))
    result = sd.evaluate(network, np.eye(2)[[0, 1, 1, 0]], pd.Series(["a", "b", "c", None]))
    assert (result.n, result.scores["accuracy"].value) == (3, pytest.approx(2 / 3))
    assert result.confusion == [[1, 0, 0], [0, 1, 0], [0, 1, 0]]
    assert "as errors: c." in result.notes[-1] and "not scored: 1" in result.notes[0]
    with pytest.raises(sd.InputError, match="are none of the model's"):
        sd.evaluate(network, np.eye(2), ["A", "B"])


@pytest.mark.parametrize("row_count", [1, 2, 5])
def test_a_few_rows_of_one_class_give_plain_json(row_count):
    X = np.tile([1.0, 0.0], (row_count, 1))
    for target, y in (
        (ClassificationHead("y", ("a", "b")), ["a"] * row_count),
        (RegressionHead(("u", "v"), np.ones(2), np.ones(2)), X + 1),
    ):
        result = json.loads(
            json.dumps(sd.evaluate(build_identity_network(target), X, y).to_json(), allow_nan=False)
        )
        assert not {"auc", "r2", "sensitivity"} & result["scores"].keys()


def test_regression_scores_match_scikit_learn_and_scipy():
    rng = np.random.default_rng(2)
    y = rng.normal(size=(80, 2)) * [1, 5] + 1e8
    X = y + rng.normal(0.2, 0.5, y.shape)
    result = sd.evaluate(
        build_identity_network(RegressionHead(("u", "v"), np.ones(2), np.ones(2))), X, y
    )
    assert result.scores["r2"].value == pytest.approx(metrics.r2_score(y, X))
    assert get_values(result.responses["v"]) == pytest.approx(
        {
            "rmse": metrics.root_mean_squared_error(y[:, 1], X[:, 1]),
            "bias": (X - y)[:, 1].mean(),
            "r2": metrics.r2_score(y[:, 1], X[:, 1]),
            "mae": metrics.mean_absolute_error(y[:, 1], X[:, 1]),
            "slope": stats.linregress(X[:, 1], y[:, 1]).slope,
            "sep": stats.tstd((X - y)[:, 1]),
            "rpd": stats.tstd(y[:, 1]) / stats.tstd((X - y)[:, 1]),
        }
    )
    bias, student = result.responses["u"]["bias"], stats.ttest_1samp((X - y)[:, 0], 0)
    assert (bias.low, bias.high) == pytest.approx(student.confidence_interval())


def test_the_auc_without_each_group_is_that_of_the_other_rows():
    rng = np.random.default_rng(3)
    positive, scores, groups = (
        rng.random(60) < 0.4,
        rng.integers(8, size=60),
        rng.integers(5, size=60),
    )
    expected = [
        metrics.roc_auc_score(positive[groups != g], scores[groups != g]) for g in range(-1, 5)
    ]
    assert Jackknife(60, groups).replicate_auc(positive, scores) == pytest.approx(expected)


@pytest.mark.parametrize("design", [(80, 1), (12, 30)], ids=["rows", "subjects"])
@pytest.mark.parametrize("is_classification", [True, False], ids=["classes", "response"])
def test_the_intervals_cover_the_true_score(design, is_classification):
    rng = np.random.default_rng(4)
    target = (
        ClassificationHead("y", (0, 1))
        if is_classification
        else RegressionHead(("y",), np.ones(1), np.ones(1))
    )

    def run_trial(*size):
        X, y, groups = simulate_subjects(rng, *size)
        noisy = (y + X[:, 0] / 8)[:, None]
        options = {"prevalence": 0.1, "device": False} if is_classification else {}
        network = build_identity_network(target)
        return sd.evaluate(network, X if is_classification else noisy, y, groups, **options).scores

    trials = [run_trial(*design) for _ in range(300)]
    for key, population_score in get_values(run_trial(4000, 25)).items():
        covered = np.mean(
            [scores[key].low <= population_score <= scores[key].high for scores in trials]
        )
        assert 0.91 <= covered <= 0.99, key  # 0.95, within three standard errors


def build_alarm_network(smooth=1):
    """Gives "on" for each window of two samples, at 1 Hz, whose sum is positive."""
    unit = WindowFeature("sum", ((0, 0, 1),), 0, 2)
    windows = Windows(("x",), 2, 2, np.ones(1), (unit,), rate=1.0)
    network = build_identity_network(ClassificationHead("y", ("off", "on")), positive=1)
    network = replace(network, postprocessor=MajorityVote(smooth) if smooth > 1 else None)
    features = Features.from_data(np.array([[-2.0], [2.0]]), standardize=False)
    return replace(network, preprocessing=(windows, features), layers=(Dense([[0, 1]], [0, 0]),))


def test_an_unbroken_false_alarm_counts_once_and_smoothing_applies():
    alarms, events = "0110100111" + "1000", "0000000010" + "0000"
    X = np.repeat([[2 * int(digit) - 1] for digit in alarms], 2, axis=0)
    y = np.repeat([["off", "on"][int(digit)] for digit in events], 2)
    recordings = np.repeat(["first", "second"], [20, 8])
    result = sd.evaluate(build_alarm_network(), X, y, recordings=recordings)
    assert (result.n, result.resampled) == (14, "blocks of time")
    assert result.scores["false_alarms_per_hour"].value == pytest.approx(3 / (28 / 3600))
    smoothed = sd.evaluate(build_alarm_network(smooth=3), X, y, recordings=recordings)
    assert smoothed.confusion == [[7, 6], [0, 1]]  # it gives 0011100011 and 1100


def test_an_alarm_that_overhangs_an_event_at_both_ends_is_not_false():
    X = np.repeat([[2 * int(digit) - 1] for digit in "0111111111000110"], 2, axis=0)
    y = np.repeat([["off", "on"][int(digit)] for digit in "0000010000000000"], 2)
    result = sd.evaluate(build_alarm_network(), X, y)
    assert result.scores["false_alarms_per_hour"].value == pytest.approx(1 / (32 / 3600))


def test_runs_that_no_window_represents_are_counted():
    """Windows of two samples, where a tie is "off". The last run is shorter than any window."""
    y = [
        {"0": "off", "1": "on", "-": None}[digit]
        for digit in "00 11 00 10 00 01 00 -1"
        if digit != " "
    ]
    result = sd.evaluate(build_alarm_network(), np.ones((len(y), 1)), y)
    assert result.runs["on"] == {"total": 4, "unrepresented": 3}
    assert any("3 of 4 runs of on" in note for note in result.notes)


def test_predictive_values_follow_bayes_rule_at_the_prevalence():
    network = build_identity_network(ClassificationHead("y", ("well", "ill")), positive=1)
    y_pred, y = np.repeat([1, 0, 1, 0], [18, 2, 4, 16]), np.repeat(["ill", "well"], 20)
    scores = sd.evaluate(network, np.eye(2)[y_pred], y, prevalence=0.01).scores
    assert scores["positive_predictive_value"].value == pytest.approx(9 / (9 + 198))
    assert scores["negative_predictive_value"].value == pytest.approx(792 / (792 + 1))
    perfect = sd.evaluate(network, np.eye(2)[1 * (y == "ill")], y, prevalence=0.01).scores
    assert (
        perfect["positive_predictive_value"].low < 0.1 < perfect["positive_predictive_value"].value
    )


@pytest.mark.parametrize(
    ("target", "prevalence", "message"),
    [
        (ClassificationHead("y", (0, 1)), 1, "between 0 and 1"),
        (ClassificationHead("y", (0, 1, 2)), 0.1, "prevalence=0.1 needs a positive class"),
        (RegressionHead(("y",), np.ones(1), np.ones(1)), 0.1, "prevalence=0.1 needs a classifier"),
    ],
)
def test_an_invalid_prevalence_is_refused(target, prevalence, message):
    X = np.ones((2, len(target.outputs)))
    with pytest.raises(sd.InputError, match=message):
        sd.evaluate(build_identity_network(target), X, [0, 1], prevalence=prevalence)


def test_zero_false_alarms_have_the_poisson_upper_limit():
    result = sd.evaluate(build_alarm_network(), -np.ones((7200, 1)), ["off"] * 7200).scores[
        "false_alarms_per_hour"
    ]
    assert (result.value, result.low, result.high) == pytest.approx((0, 0, -np.log(0.025) / 2))


def test_the_command_reads_labels_in_the_encoding_of_the_model(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    X, y, groups = simulate_subjects(np.random.default_rng(5), 16, 10)
    table = pd.DataFrame(X, columns=["a", "b"]).assign(subject=groups)
    table["dose"] = np.array(["0.50", "1.50"])[y]
    table[:100].to_csv("train.csv", index=False)
    table[100:].to_csv("test.csv", index=False)
    options = ["--label", "dose", "--task", "classification", "--model", "ridge"]
    assert run_cli(capsys, "train", "train.csv", *options)[0] == 0

    status, out, err = run_cli(capsys, "evaluate", "--data", "test.csv", "--json")
    result, network = json.loads(out), sd.load("model.json")
    is_correct = network.predict_proba(table[100:]).argmax(axis=1) == y[100:]
    assert (status, result["n"], list(result["groups"])) == (
        0,
        60,
        list(map(str, range(10, 16))),
    ), err
    accuracy = result["scores"]["accuracy"]
    assert accuracy["low"] < accuracy["value"] == is_correct.mean() < accuracy["high"]
    assert f"{is_correct.mean():.3f}" in run_cli(capsys, "evaluate", "--data", "test.csv")[1]
    assert (
        "optimistically biased" not in err
        and "optimistically biased" in run_cli(capsys, "evaluate", "--data", "train.csv")[2]
    )

    table.drop(columns="dose").to_csv("bare.csv", index=False)
    status, _, err = run_cli(capsys, "evaluate", "--data", "bare.csv")
    assert status == 2 and "'dose'" in err

    table[100:].rename(columns={"dose": "reference"}).to_csv("renamed.csv", index=False)
    options = ["--data", "renamed.csv", "--label", "reference", "--prevalence", "0.05", "--json"]
    renamed = json.loads(run_cli(capsys, "evaluate", *options)[1])
    assert (renamed["scores"]["accuracy"], renamed["prevalence"]) == (accuracy, 0.05)
