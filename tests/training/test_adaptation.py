"""Adaptive models in float64: training, the update, spare classes and the guard."""

from dataclasses import replace

import numpy as np
import pytest
from adaptive import CLASSES, make_user, make_users, train_stream_model, train_table_model
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from support import run_cli

import sparsedeploy as sd
from sparsedeploy.errors import InputError
from sparsedeploy.estimators.discriminant import fit_adapter
from sparsedeploy.estimators.training_set import TrainingSet
from sparsedeploy.network.adaptation import adapt_to_examples, assign_classes
from sparsedeploy.network.adapter import MAX_EXAMPLE_COUNT, Adapter
from sparsedeploy.training.adaptation import predict_adapted


def adapt_to_labels(network, X, y):
    named, class_indices = assign_classes(network, y)
    return adapt_to_examples(named, X, class_indices)


def split_user(seed, **settings):
    """Five examples of each class, and the other rows."""
    X, y = make_user(np.random.default_rng(seed), 40, **settings)
    is_example = y.groupby(y).cumcount() < 5
    return X[is_example], y[is_example], X[~is_example], y[~is_example]


@pytest.mark.parametrize("count", [1, 7, MAX_EXAMPLE_COUNT, 200])
def test_shifts_equal_the_recurrence(count):
    x, adapter = np.random.default_rng(0).normal(size=(count, 3)), Adapter([[1, 2, 3]], 0.6, 2)
    expected = np.zeros(3)
    for number, row in enumerate(x, 1):
        target = 0.6 * (row - [1, 2, 3])
        expected += (target - expected) / (min(number, MAX_EXAMPLE_COUNT) + 2)
    np.testing.assert_allclose(adapter.compute_shifts(x, np.zeros(count, int))[0][0, 0], expected)


def test_without_session_effects_the_discriminant_is_scikit_learns():
    X, y, _ = make_users(1, row_count=400)
    design = ((X - X.mean()) / X.std()).to_numpy()
    rows = TrainingSet.from_data(design, y, np.zeros(len(y)), is_classification=True)
    adapter = fit_adapter(design, np.arange(X.shape[1]), rows.add_sessions(rows.groups))
    expected = LinearDiscriminantAnalysis().fit(design, rows.y_true).predict(design)
    assert np.mean(adapter.build_layer()(design).argmax(axis=1) == expected) > 0.99


def test_cross_validated_scores_hold_for_new_users():
    network, before, after = train_table_model(), [], []
    for seed in range(100, 130):
        X, y, X_test, y_test = split_user(seed)
        before.append(np.mean(network.predict(X_test) == y_test))
        after.append(np.mean(adapt_to_labels(network, X, y).predict(X_test) == y_test))
    scores = [record["score"] for record in network.training["adaptation"]]
    assert network.training["validation"]["score"] < scores[0] < scores[1] < scores[2]
    assert np.mean(after) > np.mean(before) + 0.15
    assert scores[2] == pytest.approx(np.mean(after), abs=0.03)
    assert "accuracy after 3 examples" in repr(network) and "does not help" not in repr(network)


def test_no_row_is_predicted_from_its_own_recording():
    """Only the recordings differ, so examples from the same one would classify every row."""
    random = np.random.default_rng(0)
    recordings = np.arange(800).repeat(6)
    y, sessions = recordings % 2, recordings // 4
    x = random.normal(size=(800, 8))[recordings] + random.normal(0, 0.01, (len(y), 8))
    rows = TrainingSet.from_data(x, y, sessions, is_classification=True).add_sessions(sessions)
    adapter = fit_adapter(x, np.arange(8), rows)
    logits = predict_adapted(adapter, x, replace(rows, recordings=recordings), 5)
    assert np.mean(logits.argmax(axis=1) == y) < 0.58


def test_summary_says_if_adaptation_does_not_help():
    X, y, users = make_users(12, user_deviation=0)
    network = sd.search(X, y, users, adaptive=True, transform="none", random_state=0)
    assert "adaptation does not help" in repr(network)


def test_order_of_examples_does_not_matter():
    network, (X, y, X_test, _) = train_table_model(), split_user(1)
    order = np.random.default_rng(0).permutation(len(y))
    np.testing.assert_allclose(
        adapt_to_labels(network, X, y).scores(X_test),
        adapt_to_labels(network, X.iloc[order], y.iloc[order]).scores(X_test),
        atol=1e-9,
    )


def test_teaching_one_class_does_not_harm_the_others():
    network, changes = train_table_model(), []
    for seed in range(40):
        (X, y, X_test, y_test), adapted_class = split_user(seed), CLASSES[seed % len(CLASSES)]
        adapted = adapt_to_labels(network, X[y == adapted_class], y[y == adapted_class])
        change = 1.0 * (adapted.predict(X_test) == y_test) - (network.predict(X_test) == y_test)
        changes.append([change.mean(), change[y_test != adapted_class].mean()])
    overall, others = np.mean(changes, axis=0)
    assert overall > 0.02 and others > -0.02


def test_a_spare_class_is_predicted_only_after_an_example():
    network = train_table_model()
    X, y, X_test, y_test = split_user(2, new_class="new")
    assert network.outputs == [*CLASSES, "spare_1", "spare_2"]
    is_new = y_test == "new"
    anything = X_test * np.random.default_rng(0).normal(0, 5, X_test.shape)
    assert set(adapt_to_labels(network, X[y != "new"], y[y != "new"]).predict(anything)) <= set(
        CLASSES
    )
    adapted = adapt_to_labels(network, X, y)
    assert adapted.outputs == [*CLASSES, "new", "spare_2"] and adapted.adapter is None
    assert np.mean(adapted.predict(X_test) == y_test) > 0.9
    assert network.is_unknown(X_test[is_new]).mean() > 0.9
    assert adapted.is_unknown(X_test[is_new]).mean() < 0.05
    with pytest.raises(InputError, match="room for 2"):
        assign_classes(network, ["x", "y", "z"])


def test_the_guard_follows_a_distant_user():
    network, (X, y, X_test, _) = train_table_model(), split_user(3, user_deviation=7)
    adapted = adapt_to_labels(network, X, y)
    assert network.is_unknown(X_test).mean() > 0.7 and adapted.is_unknown(X_test).mean() < 0.05
    assert adapted.is_unknown(X_test + 30).all()


def test_windows_adapt_and_survive_the_model_file(tmp_path):
    network, tables = train_stream_model()
    sd.save(network, tmp_path / "model.json")
    network = sd.load(tmp_path / "model.json")

    def cut_windows(table):
        labels, y = np.unique(table["gesture"].to_numpy(str), return_inverse=True)
        segmentation = network.windows.segment_table(table, y, table["recording"])
        return np.asarray(segmentation.X), labels[segmentation.y].tolist()

    X_test, y_test = cut_windows(tables["gestures_test"])
    adapted = adapt_to_labels(network, *cut_windows(tables["gestures_examples"]))
    assert np.mean(adapted.predict(X_test) == y_test) > 0.95


def test_a_class_that_a_fold_lacks_and_integer_labels():
    X, y, users = make_users(6)
    y = y.map(CLASSES.index).where((users != 0) | (y != "a"), 7)
    with pytest.warns(UserWarning, match="only one group"):
        network = sd.search(X, y, users, adaptive=True, spare_classes=1, transform="none")
    assert network.head.labels == (0, 1, 2, 3, 7, 8)


def test_sessions_are_read_from_the_command_line(tmp_path, capsys):
    """Each subject's sessions differ as users do, so only examples of the same session help."""
    X, y, sessions = make_users(24)
    X.assign(y=y, subject=sessions // 4, day=sessions % 4).to_csv(tmp_path / "t.csv", index=False)
    command = ["train", tmp_path / "t.csv", "--label", "y", "--group", "subject", "--adaptive"]
    scores = []
    for option in ("--session", "--drop"):
        output = tmp_path / f"{option[2:]}.json"
        assert run_cli(capsys, *command, option, "day", "--transform", "none", "-o", output)[0] == 0
        scores.append(sd.load(output).training["adaptation"][-1]["score"])
    assert scores[0] > scores[1] + 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sensitivity": 0.9, "positive": "a"}, "threshold"),
        ({"model": "mlp"}, "discriminant"),
        ({"groups": None}, "identify the users"),
        ({"groups": np.arange(360)}, "several rows"),
        ({"sessions": [1, 2]}, "each of the 360 rows"),
        ({"spare_classes": -1}, "from 0 to 64"),
        ({"adaptive": False, "spare_classes": 1}, "needs"),
        ({"y": np.linspace(0, 1, 360)}, "not to a regression"),
    ],
)
def test_invalid_options_are_refused(options, message):
    X, y, users = make_users(3)
    with pytest.raises(InputError, match=message):
        sd.search(**{"X": X, "y": y, "groups": users, "adaptive": True} | options)


def test_a_threshold_cannot_be_added_later():
    network = train_table_model()
    with pytest.raises(InputError, match="threshold"):
        replace(network, head=replace(network.head, positive=0, threshold=0.3))
