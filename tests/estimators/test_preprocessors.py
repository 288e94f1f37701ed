"""Preprocessors: which are proposed, what they compute, and the invariances of the models."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import savgol_filter
from scipy.stats import zscore
from sklearn.datasets import load_digits
from sklearn.metrics import r2_score, roc_auc_score

import sparsedeploy as sd
from sparsedeploy.estimators.preprocessors.outliers import find_inlier_range
from sparsedeploy.estimators.preprocessors.proposals import (
    describe_extreme_values,
    propose_preprocessors,
)
from sparsedeploy.estimators.training_set import TrainingSet


def make_counts(n_rows, effect=0.0, deeper=1, depth=1500, seed=0):
    """One class is sequenced four times deeper. The first four markers differ by `effect`."""
    baseline = np.r_[2, 2, 2, 2, np.random.default_rng(0).normal(0, 1.5, 196)]
    rng, y = np.random.default_rng(seed), np.arange(n_rows) % 2
    logs = baseline + rng.normal(0, 0.5, (n_rows, 200))
    logs[:, :4] += effect * y[:, None] * [1, 1, -1, 1]
    fractions = np.exp(logs) / np.exp(logs).sum(axis=1, keepdims=True)
    return rng.poisson(fractions * depth * np.where(y == deeper, 4, 1)[:, None]), y


def make_spectra(n_rows, seed=0):
    """Three bands under scatter. The response is the first band's height."""
    rng = np.random.default_rng(seed)
    heights, axis = rng.uniform(0.5, 1.5, (n_rows, 3)), np.arange(60)
    clean = heights @ np.exp(-np.square((axis - np.c_[[15, 30, 45]]) / 6))
    X = clean * rng.uniform(0.7, 1.3, (n_rows, 1)) + rng.normal(size=(n_rows, 1))
    frame = pd.DataFrame(
        X + rng.normal(0, 1e-3, X.shape), columns=[f"nm{900 + 2 * k}" for k in axis]
    )
    return frame, heights[:, 0]


def propose_for_table(X, y=None, **options):
    training_set = TrainingSet.from_data(
        X, np.arange(len(X)) % 2 if y is None else y, is_classification=y is None
    )
    return training_set, propose_preprocessors(training_set, **options)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda rng: rng.normal(size=(80, 30)), [""]),
        (lambda rng: rng.lognormal(size=(80, 30)), ["logarithms", ""]),
        (lambda rng: rng.normal(512, 20, (80, 30)).round(), [""]),
        (lambda rng: rng.integers(0, 256, (80, 30)), [""]),
        (lambda rng: rng.integers(1, 6, (80, 30)), [""]),
        (lambda rng: rng.poisson(rng.uniform(20, 200, (80, 1)), (80, 14)), [""]),
    ],
    ids=["normal", "intensities", "converter", "pixels", "ratings", "activity"],
)
def test_proposals_match_table_type(make, expected):
    assert [
        candidate.name for candidate in propose_for_table(make(np.random.default_rng(0)))[1]
    ] == expected


def test_counts_sorted_by_abundance_are_always_normalized():
    X = make_counts(60, depth=200_000)[0]
    for table in X, X[:, np.argsort(X.sum(axis=0))], make_counts(60, depth=300)[0]:
        assert all(candidate.counts.all() for candidate in propose_for_table(table)[1])
    assert propose_for_table(load_digits().data)[1][0].counts is None


def test_estimated_and_incomplete_counts_are_detected():
    X = np.hstack([make_counts(40, seed=seed)[0] for seed in range(3)]).astype(float)
    X[:, ::2] *= 0.93
    X[3, 5] = np.nan
    training_set, (preprocessor, *_) = propose_for_table(X)
    (pipeline,) = preprocessor.fit(training_set, 0)
    assert preprocessor.counts.all() and not np.allclose(
        pipeline.design, pipeline(X)
    )  # reads were dropped


def test_depth_independent_column_is_not_normalized():
    X = make_counts(100)[0]
    X = X * np.random.default_rng(0).integers(1, 6, (100, 1))
    ages = np.random.default_rng(1).integers(30, 70, 100)
    assert propose_for_table(np.column_stack([X, ages]))[1][0].counts.tolist() == [True] * 200 + [
        False
    ]


@pytest.mark.parametrize("model", ["lasso", "ridge"])
def test_sequencing_depth_does_not_leak_through_zeros(model):
    network = sd.search(*make_counts(100), model=model, random_state=0)
    X, y = make_counts(600, seed=1)
    assert abs(roc_auc_score(y, network.predict_proba(X)[:, 1]) - 0.5) < 0.12


def test_panel_uses_only_its_markers_and_is_invariant_to_depth():
    network = sd.search(*make_counts(100, 1.0, depth=20_000), model="lasso", random_state=0)
    assert {"x0", "x1", "x2", "x3"} <= set(network.inputs) and len(network.inputs) < 30
    X, y = make_counts(400, 1.0, deeper=0, depth=20_000, seed=1)
    assert roc_auc_score(y, network.predict_proba(X)[:, 1]) > 0.97
    np.testing.assert_allclose(network.scores(X * 37), network.scores(X), atol=1e-9)


@pytest.mark.parametrize(
    ("name", "order"), [("smooth", 0), ("derivative", 1), ("second-derivative", 2)]
)
def test_snv_and_a_filter_agree_with_scipy_and_fold_into_the_weights(name, order):
    def apply_reference_filter(frame):
        channels = zscore(frame.filter(like="nm").to_numpy(), axis=1, ddof=1)
        return np.column_stack([savgol_filter(channels, 9, 2, order), frame["celsius"]])

    (X, y), (new, _) = make_spectra(50), make_spectra(20, seed=1)
    X["celsius"], new["celsius"] = 20 + y, 21.0
    options = {"model": "spls", "eta": 0.5, "components": 3}
    network = sd.search(X, y, transform=["snv", f"{name}:9"], **options)
    expected = (
        sd.SparsePLS(3, 0.5).fit(apply_reference_filter(X), y).predict(apply_reference_filter(new))
    )
    np.testing.assert_allclose(network.predict(new), expected, atol=1e-8)
    assert len(network.layers) == 1 and len(network.preprocessing) == 3


def test_spectra_are_proposed_raw_and_scatter_corrected():
    names = [candidate.name for candidate in propose_for_table(*make_spectra(40))[1]]
    assert names[0] == "" and "SNV, second derivative over 7 channels" in names


def test_logarithms_match_numpy_and_accept_zeros():
    X = np.random.default_rng(0).lognormal(size=(40, 4))
    X[:, 3] += 101325
    X[:, 1] -= 1
    X[0, 2] = 0
    training_set, (preprocessor,) = propose_for_table(X, transforms=["log"])
    expected = X.copy()
    expected[0, 2] = X[1:, 2].min() / 2
    expected[:, ::2] = np.log(expected[:, ::2])
    np.testing.assert_allclose(preprocessor.fit(training_set, 0)[0].design, zscore(expected))


def test_a_category_is_encoded_kept_as_a_covariate_and_flagged_if_unseen():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(90, 3)), columns=list("abc"))
    X["site"] = pd.Categorical(rng.choice(["Lyon", "Oslo", "Rome"], 90, p=[0.2, 0.2, 0.6]))
    y = X["a"] + X["site"].map({"Lyon": 2, "Oslo": -1, "Rome": 0}).astype(float)
    network = sd.search(X, y, model="lasso", alpha=1e4, covariates=["site"])
    assert network.inputs == ["site"]
    new = pd.DataFrame({"site": ["Lyon", "Oslo", "Rome", None, "Bern"]})
    means = y.groupby(X["site"], observed=True).mean().to_numpy()
    np.testing.assert_allclose(network.predict(new), means[[0, 1, 2, 2, 2]], atol=1e-3)
    assert network.is_out_of_range(new).tolist() == [False] * 4 + [True]


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        (["svn"], "did you mean 'snv'"),
        (["derivative", "snv"], "in the order snv, derivative"),
        (["derivative:8"], "odd number"),
        (["snv:5"], "take a window"),
        (["smooth,derivative"], "only one of"),
        (["none", "snv"], "no other step"),
        (["log-ratio"], "'nm900' has a negative value"),
        (["log"], "suits no column"),
    ],
)
def test_invalid_transforms_raise_input_error(transforms, message):
    with pytest.raises(sd.InputError, match=message):
        propose_for_table(*make_spectra(20), transforms=transforms)


def make_linear_table(seed):
    X = np.random.default_rng(seed).normal(size=(150, 5))
    return X, X[:, :3].sum(axis=1)


@pytest.mark.parametrize("model", ["lasso", "ridge", "spls", "elm", "mlp"])
@pytest.mark.parametrize(("rows", "value"), [([7], 65535), ([7], -40), ([7, 8, 90], -999.9)])
def test_outlier_is_reported_and_clipped(model, rows, value):
    (X, y), notes = make_linear_table(0), []
    X[rows, 1] = value
    network = sd.search(X, y, model=model, random_state=0, progress=notes.append)
    assert any(f"'x1' is {value} in sample 8" in note for note in notes)
    assert any("clips extreme values" in text for text in network.training["assumptions"])
    assert network.source.missing == () and network.training["n_samples"] == 150
    X, y = make_linear_table(1)
    assert r2_score(y, network.predict(X)) > 0.97


@pytest.mark.parametrize(("column", "row_count"), [(1, 150), (4, 150), (4, 250)])
def test_an_extreme_cell_does_not_inflate_the_reported_error(column, row_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 5))
    y = X[:, :3].sum(axis=1) + rng.normal(0, 0.3, row_count)
    X[7, column] = 65535
    network = sd.search(X, y, model="ridge", random_state=0, progress=lambda _: None)
    assert network.training["validation"]["score"] < 0.5


def test_clip_limits_are_fitted_to_the_training_rows_of_a_fold():
    X, y = make_linear_table(0)
    X[140, 1] = 65535
    training_set, (clipping, plain) = propose_for_table(X, y)
    assert clipping.unclipped is plain
    (pipeline,) = clipping.fit(training_set.select_rows(np.arange(50)), 0)
    expected = X.copy()
    expected[:, 1] = np.minimum(X[:, 1], X[:50, 1].max())
    expected = (expected - X[:50].mean(axis=0)) / X[:50].std(axis=0)
    np.testing.assert_allclose(pipeline(X), expected, atol=1e-12)
    assert [
        candidate.name for candidate in propose_preprocessors(training_set, transforms=["none"])
    ] == [""]


def test_a_saturated_reading_keeps_its_class():
    x = np.random.default_rng(0).uniform(400, 900, (120, 1))
    x[:2] = 4095
    network = sd.search(x, np.where(x[:, 0] > 700, "alarm", "ok"), model="lasso", random_state=0)
    assert network.predict([[500], [4094], [4095]]).tolist() == ["ok", "alarm", "alarm"]


def test_informative_extremes_are_not_clipped():
    rng = np.random.default_rng(0)
    y = np.r_[rng.uniform(1, 5, 58), 20, 22]
    X = y[:, None] * [1, 0.5] + rng.normal(0, 0.05, (60, 2))
    network = sd.search(X, y, model="ridge", random_state=0)
    assert network.training["n_samples"] == 60 and not network.training.get("assumptions")
    np.testing.assert_allclose(network.predict([[21, 10.5]]), 21, atol=0.2)


@pytest.mark.parametrize("model", ["lasso", "ridge", "spls"])
@pytest.mark.parametrize("value", [9999, -60])
def test_an_extreme_response_is_scored_but_does_not_bias_the_fit(model, value):
    (X, y), notes = make_linear_table(0), []
    error, y[9] = abs(value - y[9]), value
    network = sd.search(X, y, model=model, random_state=0, progress=notes.append)
    assert any(f"'y' is {value} in sample 10" in note for note in notes)
    assert network.training["validation"]["score"] == pytest.approx(error / 150**0.5, rel=0.02)
    X, y = make_linear_table(1)
    assert r2_score(y, network.predict(X)) > 0.97


def test_extreme_values_do_not_mask_each_other():
    X = make_linear_table(0)[0]
    X[[3, 4, 5, 6], 0] = np.nan
    expected = np.nanmin(X, axis=0), np.nanmax(X, axis=0)
    X[[3, 4, 5], 0] = 1e6, 300, -500
    np.testing.assert_array_equal(find_inlier_range(X), expected)


def test_only_true_outlier_is_reported_in_wide_skewed_table():
    X = np.random.default_rng(0).lognormal(size=(60, 3000))
    X[4, 7] = 65535
    (sentence,) = describe_extreme_values(propose_for_table(X)[0])
    assert sentence.startswith("'x7' is 65535 in sample 5,")


def test_long_tails_and_rare_flags_are_not_extreme():
    rng = np.random.default_rng(0)
    ages = np.r_[99, rng.integers(20, 70, 199)]
    X = np.column_stack([np.arange(200) == 3, ages, rng.lognormal(0, 1.5, (200, 40))])
    training_set, candidates = propose_for_table(X)
    assert not describe_extreme_values(training_set)
    assert all(candidate.clipped is None for candidate in candidates)


@pytest.mark.parametrize(("rating_count", "measurement_count"), [(20, 1), (120, 12), (0, 16)])
def test_ratings_and_clinical_integers_are_not_counts(rating_count, measurement_count):
    rng = np.random.default_rng(0)
    ratings = rng.binomial(3, rng.uniform(0.2, 0.8, (300, 1)), (300, rating_count))
    means = np.geomspace(30, 400, measurement_count)
    measurements = (means * rng.lognormal(0, 0.4, (300, measurement_count))).round()
    candidates = propose_for_table(np.hstack([ratings, measurements]))[1]
    assert all(candidate.counts is None for candidate in candidates)


@pytest.mark.parametrize("dtype", [int, float, str, "category"])
@pytest.mark.parametrize("column", ["dose", 0])
def test_numeric_levels_are_matched_by_value_in_any_dtype(dtype, column):
    X = pd.DataFrame({column: pd.Categorical(np.arange(30) % 3 + 1)})
    y = np.array([10.0, -5.0, 2.0])[np.arange(30) % 3]
    network = sd.search(X, y, task="regression", model="ridge", alpha=1e-9)
    np.testing.assert_allclose(network.predict(X.astype(int).astype(dtype)), y, atol=1e-4)
