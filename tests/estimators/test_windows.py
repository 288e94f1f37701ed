"""The selection of window features, and the estimators over windows."""

import pickle

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.model_selection import cross_val_score

import sparsedeploy as sd
from sparsedeploy.costs import CYCLES, RAM, price_operations
from sparsedeploy.estimators.training_set import TrainingSet
from sparsedeploy.estimators.windows import gains, selection
from sparsedeploy.estimators.windows.costs import estimate_feature_costs
from sparsedeploy.estimators.windows.preprocessor import fit_window_scaling
from sparsedeploy.estimators.windows.selection import CYCLE_PRICE, FeatureBudget, FeatureSelector
from sparsedeploy.network.preprocessing.window_features import compute_history_lengths


@pytest.fixture(autouse=True)
def limit_candidates(monkeypatch):
    monkeypatch.setattr(selection, "CANDIDATE_COUNT", 400)
    monkeypatch.setattr(selection, "MUTATION_COUNT", 100)


def make_tones(n=240, seed=0):
    """In sktime's shape. Only the third channel has the tone, whose frequency is the class."""
    random = np.random.default_rng(seed)
    frequency, amplitude = random.integers(0, 3, n), random.uniform(1, 2, n)
    X = random.normal(0, 0.1, (n, 4, 48))
    phase = np.outer(0.3 * (1 + frequency), np.arange(48)) + random.uniform(0, 7, (n, 1))
    X[:, 2] += amplitude[:, None] * np.sin(phase)
    return X, np.array(["low", "middle", "high"])[frequency], amplitude


def test_gains_are_those_of_refitting_by_least_squares():
    random = np.random.default_rng(0)
    values = random.normal(size=(6, 6)) @ random.normal(size=(6, 500))
    y = values[:3].T @ random.normal(size=(3, 1)) + random.normal(0, 3, (500, 1))
    contrasts = gains.ResponseContrasts(values[:3], y)
    contrasts.add(values[3:])
    fits = gains.IncrementalFits(contrasts, 2)
    fits.add(4)
    fits.add(1)

    def compute_loss(selected):
        correlations = np.corrcoef(values[selected], y.T)
        among, with_y = correlations[:-1, :-1], correlations[-1, :-1]
        ridge = np.diag(contrasts.ridge[0, selected])
        return np.sqrt(1 - with_y @ np.linalg.solve(among + ridge, with_y))

    expected = [compute_loss([4, 1]) - compute_loss([4, 1, other]) for other in (0, 2, 3, 5)]
    np.testing.assert_allclose(fits.compute_gains()[[0, 2, 3, 5]], expected, atol=1e-5)


def test_every_one_of_many_classes_is_in_some_contrast():
    values = np.random.default_rng(0).normal(size=(10, 400))
    values[:, ::40] += 50  # class 0 is far from all the others
    class_weights = gains.ClassContrasts(values, np.eye(40)[np.arange(400) % 40]).stratum_weights
    assert len(class_weights) <= gains.MAX_PAIRS + 40
    assert (class_weights.max(axis=0) > 10 * class_weights.min()).all()


def test_the_classifier_finds_the_channel_and_becomes_the_same_network():
    X, y, _ = make_tones()
    model = sd.WindowClassifier(n_units=6, max_channels=1, channels=list("abcd"), random_state=0)
    model = pickle.loads(pickle.dumps(clone(model).fit(X, y)))
    new, y_true, _ = make_tones(seed=1)
    assert model.windows_.names == ("c",) and model.score(new, y_true) > 0.97
    network = model.to_network()
    assert network.outputs == list(model.classes_) and network.windows.hop == 24
    probabilities = network.predict_proba(new.transpose(0, 2, 1))
    np.testing.assert_allclose(probabilities, model.predict_proba(new), atol=1e-9)
    with pytest.raises(ValueError, match=r"takes \(channels, samples\) of \(4, 48\)"):
        model.predict(new.transpose(0, 2, 1))


def test_the_regressor_takes_one_channel_with_missing_samples():
    X, _, amplitude = make_tones()
    X[::3, 2, 5] = np.nan
    model = sd.WindowRegressor(n_units=6, random_state=0)
    assert cross_val_score(model, X[:, 2], amplitude, cv=2).min() > 0.95


def select_tone_features(budget):
    X, y, _ = make_tones(90)
    X, names = X.transpose(0, 2, 1), tuple("abcd")
    classes, y_true = np.unique(y, return_inverse=True)
    windows = fit_window_scaling(X.reshape(-1, 4), names, 48, None)
    training_set = TrainingSet(X, names, y_true, tuple(classes), ("y",))
    return windows, FeatureSelector(windows, training_set, budget, seed=0).select_features(budget)


def test_cycle_price_makes_an_easy_task_cheaper_and_prunes_features():
    counts, cycles = [], []
    for price in (0, CYCLE_PRICE, 100 * CYCLE_PRICE, 1e9):
        windows, features = select_tone_features(FeatureBudget(32, cycle_price=price))
        counts.append(len(features))
        cycles.append(estimate_feature_costs(features, windows, "dsp")[:, CYCLES].sum())
    assert cycles == sorted(set(cycles), reverse=True)
    assert counts[0] == 32 > counts[2] > counts[3] == 1


@pytest.mark.parametrize("limit", [{"cycles": 700}, {"flash": 1200}, {"ram": 120}])
def test_selected_features_use_the_budget_without_exceeding_it(limit):
    budget = FeatureBudget(40, **limit)
    windows, features = select_tone_features(budget)
    cost = price_operations({"stream_call": 1}, "dsp")
    cost += estimate_feature_costs(features, windows, "dsp", 2).sum(axis=0)
    cost[RAM] += 2 * compute_history_lengths(features, 4).sum()
    assert 0.7 < max(cost / budget.limits) <= 1


@pytest.mark.parametrize(
    ("values", "scale"),
    [
        ([-32768, 32767], 1),
        ([0.981, -3.204], 1000),
        ([0.5, 21.5], 10),
        ([0.123456, 9.80665], 1000),
        ([0.0001234, -0.0000077], 1e7),
        ([1000, 8_000_001], 0.002),
    ],
)
def test_count_scale_preserves_decimals_and_headroom(values, scale):
    assert fit_window_scaling(np.float32(values)[:, None], ["a"], 4, None).counts_per_unit == [
        scale
    ]


@pytest.mark.parametrize("glitch", [[], [0], [9e6, -1]])
@pytest.mark.parametrize(("mean", "deviation"), [(101_325, 5), (0, 0.1), (-4000, 0.5), (8e6, 300)])
def test_counts_resolve_a_channel_despite_an_offset_or_a_glitch(mean, deviation, glitch):
    samples = np.float32([*np.random.default_rng(0).normal(mean, deviation, 1000), *glitch])[
        :, None
    ]
    windows = fit_window_scaling(samples, ["a"], 4, None)
    restored = windows.convert_to_samples(windows.convert_to_counts(samples))
    assert np.abs(restored - samples)[:1000].max() < deviation / 20
    assert (windows.count_offsets == 0) == (mean == 0)
    counts = np.arange(-(2**15), 2**15)[:, None]
    assert np.array_equal(windows.convert_to_counts(windows.convert_to_samples(counts)), counts)


def test_windows_of_unequal_lengths_are_refused():
    X = [np.zeros((2, 40 + index)) for index in range(20)]
    with pytest.raises(sd.InputError, match="one length, but those of X have 40 to 59 samples"):
        sd.WindowClassifier().fit(X, np.arange(20) % 2)
