"""The novelty detector's false alarms and detections, in float64, ONNX, integers and C."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from compiled import export_c, get_sanitizer_command
from deployed import make_linear_network
from scipy import stats
from scipy.spatial.distance import mahalanobis
from sklearn.metrics import roc_auc_score
from support import require_program

import sparsedeploy as sd
from sparsedeploy.backends.onnx.graph import build_model
from sparsedeploy.datasets.spectra import simulate_spectra
from sparsedeploy.fixed import simulator
from sparsedeploy.fixed.novelty import quantize_novelty_detector
from sparsedeploy.fixed.parameters import QuantizationParameters
from sparsedeploy.fixed.quantize import quantize
from sparsedeploy.network.novelty import NormBound
from sparsedeploy.training.novelty.distance import VARIANCE_FLOOR, Moments, fit_mahalanobis
from sparsedeploy.training.novelty.limits import estimate_exceedance, estimate_upper_quantile
from sparsedeploy.verification import bit_exact, execution
from sparsedeploy.verification.cost import measure_network

CHANNELS = ["ax", "ay", "az", "gx", "gy", "gz"]
FAULTS = {
    "dead": lambda X: 0 * X,
    "noise only": lambda X: np.random.default_rng(0).integers(-1, 2, X.shape),
    "stuck": lambda X: X[:, 7:8] + 0 * X,
    "dead accelerometer": lambda X: X * [0, 0, 0, 1, 1, 1],
    "g for mg": lambda X: X / [1000, 1000, 1000, 1, 1, 1],
    "tenfold": lambda X: X * 10,
}


def replace_detector(network, **changes):
    detector = replace(network.novelty_detector, **changes)
    return replace(network, novelty_detector=detector)


def assert_flagged(network, X):
    assert network.is_unknown(X).mean() >= 0.99
    assert simulator.run_network(quantize(network), X).unknown.mean() >= 0.99


def test_distance_with_all_terms_equals_scipy_mahalanobis():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 4)) @ rng.normal(size=(4, 4)) * [1, 10, 0.1, 1] + 3
    inverse = np.linalg.inv(np.cov(x.T) + VARIANCE_FLOOR * np.diag(x.var(axis=0)))
    expected = [mahalanobis(row, x.mean(axis=0), inverse) ** 2 for row in x[:20]]
    moments = Moments.from_rows(x, np.zeros(len(x)), 1)
    actual = fit_mahalanobis(moments, np.ones(4), (4, 4)).compute_distances(
        x[:20], np.zeros(20, int)
    )
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize("sample_size", [20, 80, 1000])
def test_upper_quantile_is_exceeded_at_its_rate(sample_size):
    samples = np.random.default_rng(0).pareto(4, (1000, sample_size)) + 1
    rates = [estimate_upper_quantile(sample, 0.01) ** -4 for sample in samples]
    assert np.mean(rates) == pytest.approx(0.01, 0.2)


@pytest.mark.parametrize("group_count", [3, 5, 30])
def test_exceedance_matches_the_textbook_prediction_interval(group_count):
    means = np.random.default_rng(0).normal(size=group_count)
    groups, scale = (
        np.arange(group_count).repeat(4),
        means.std(ddof=1) * (1 + 1 / group_count) ** 0.5,
    )
    bound = stats.t.isf(0.01, group_count - 1, means.mean(), scale)
    actual = estimate_exceedance(means[groups, None], 0 * groups, groups, np.array([[bound]]))
    assert actual.item() == pytest.approx(0.01, 1e-3)


def simulate_table(rng, subject_count):
    """A rare class with thrice the variation, and subject effects above the residual noise."""
    groups = np.repeat(np.arange(subject_count), 40)
    y = rng.random(len(groups)) < 0.06
    noise = rng.normal(size=(len(y), 12)) * np.where(y, 3, 1)[:, None]
    return 0.6 * noise + rng.normal(size=(subject_count, 12))[groups] + 4 * y[:, None], y, groups


def measure_false_alarms(subject_count, rate, seed_count):
    """The mean rates on new subjects: overall, in the rare class, and if groups are ignored."""
    rates = []
    for rng in map(np.random.default_rng, range(seed_count)):
        X, y, groups = simulate_table(rng, subject_count)
        X_test, is_rare, _ = simulate_table(rng, 200)
        network = sd.LinearClassifier("l2", 0.01).fit(X, y).to_network()
        flags = sd.guard(network, X, y, groups, rate=rate).is_unknown(X_test)
        ungrouped = sd.guard(network, X, y, rate=rate).is_unknown(X_test)
        rates.append([flags.mean(), flags[is_rare].mean(), ungrouped.mean()])
    return np.mean(rates, axis=0)


def test_rate_holds_for_new_subjects_and_for_a_rare_class():
    overall, rare_class, ungrouped = measure_false_alarms(30, 0.05, 6)
    assert 0.03 < overall < 0.07 < ungrouped and rare_class < 0.1


@pytest.mark.parametrize("subject_count", [3, 5, 10])
def test_rate_holds_for_a_table_of_few_subjects(subject_count):
    overall, _, ungrouped = measure_false_alarms(subject_count, 0.01, 12)
    assert overall <= 0.02 < ungrouped


@pytest.mark.parametrize("options", [{"transform": "snv"}, {"transform": "none", "max_inputs": 6}])
def test_zeroed_and_reversed_spectra_are_unknown_without_extra_inputs(options):
    table = simulate_spectra(160).select_dtypes("number")
    X, y = table.drop(columns="fat").to_numpy(), table["fat"]
    guarded, unguarded = (
        sd.search(X[:100], y[:100], model="lasso", folds=3, random_state=0, **options, **extra)
        for extra in ({}, {"unknown_rate": 0})
    )
    assert guarded.inputs == unguarded.inputs and not unguarded.is_unknown(0 * X).any()
    assert guarded.predict(X) == pytest.approx(unguarded.predict(X))
    assert guarded.is_unknown(X[100:]).mean() <= 0.05
    for faulty in (0 * X, X[:, ::-1]):
        integer_flags = simulator.run_network(
            quantize(guarded), guarded.source.select(faulty)
        ).unknown
        assert guarded.is_unknown(faulty).all() and integer_flags.all()


def segment_motion(network, table):
    """The windows, their activities and their subjects."""
    labels, y = np.unique(table["activity"].to_numpy(str), return_inverse=True)
    windows = network.windows.segment_table(table[CHANNELS], y, table["recording"].to_numpy())
    return np.asarray(windows.X), labels[windows.y], table["subject"].to_numpy()[windows.X.starts]


def train_unguarded_model(training):
    return sd.search(
        *(training[CHANNELS], training["activity"], training["subject"]),
        window=100,
        recordings=training["recording"],
        model="ridge",
        folds=2,
        unknown_rate=0,
        random_state=0,
    )


@pytest.fixture(scope="module")
def motion():
    """A model of 8 subjects without the class `run`, without and with its detector, and the windows
    and labels of 4 other subjects.
    """
    table = sd.simulate_motion(12)
    training = table[(table["subject"] <= 8) & (table["activity"] != "run")]
    unguarded = train_unguarded_model(training)
    X, y, _ = segment_motion(unguarded, table[table["subject"] > 8])
    return unguarded, sd.guard(unguarded, *segment_motion(unguarded, training)), X, y


@pytest.mark.parametrize("fault", FAULTS)
def test_faulty_sensor_is_unknown(motion, fault):
    _, network, X, y = motion
    assert_flagged(network, FAULTS[fault](X[y != "run"]).astype(np.float32))


def test_fourfold_gain_is_unknown(motion):
    _, network, X, y = motion
    assert_flagged(network, 4 * X[y != "run"])


@pytest.mark.parametrize("subject_count", [3, 4, 6, 15])
def test_rate_holds_and_faults_are_detected_for_windows_of_few_subjects(motion, subject_count):
    table, rates = sd.simulate_motion(30, seconds=10, seed=1), []
    X, y, subjects = segment_motion(motion[0], table[table["activity"] != "run"])
    for rng in map(np.random.default_rng, range(5)):
        train = np.isin(subjects, rng.choice(np.unique(subjects), subject_count, replace=False))
        network = sd.guard(motion[0], X[train], y[train], subjects[train])
        rates.append(network.is_unknown(X[~train]).mean())
        for fault in FAULTS.values():
            assert network.is_unknown(fault(X[~train][::8])).mean() >= 0.99
    assert np.mean(rates) <= 0.02


def test_training_subjects_who_wear_the_sensor_alike_do_not_give_tight_limits():
    """Among many features, one has almost no variance between these four subjects, by chance."""
    table = sd.simulate_motion(16, seed=1)
    training = table[table["subject"] <= 4]
    unguarded = train_unguarded_model(training)
    X, y, subjects = segment_motion(unguarded, table)
    train = subjects <= 4
    network = sd.guard(unguarded, X[train], y[train], subjects[train])
    assert network.is_unknown(X[~train]).mean() <= 0.05


def test_small_model_of_two_short_recordings_detects_a_dead_or_rescaled_sensor():
    rng, y = np.random.default_rng(0), np.repeat(["run", "walk"], 1000)
    oscillation = np.where(y == "run", 700, 250) * np.sin(np.arange(2000) / 4)
    X = np.rint(oscillation[:, None] * [1, 0, 0] + rng.normal([0, 200, 1000], 30, (2000, 3)))
    network = sd.search(X, y, window=100, recordings=y, model="lasso", folds=2, random_state=0)
    windows = X.reshape(-1, 100, 3).astype(np.float32)
    assert len(network.inputs) == 1 and not network.is_unknown(windows).any()
    for faulty in (0 * windows, windows / 1000, windows[:, :1] + 0 * windows):
        assert_flagged(network, faulty)


def test_unseen_class_has_higher_novelty_scores(motion):
    unguarded, network, X, y = motion
    x = network.transform(X)
    scores = network.forward(x)
    novelty = network.novelty_detector.compute_novelty_scores(x, scores, scores.argmax(axis=1))
    assert roc_auc_score(y == "run", novelty.clip(max=1e9)) > 0.95
    assert network.is_unknown(X[y != "run"]).mean() < 0.05
    assert network.inputs == unguarded.inputs and (network.predict(X) == unguarded.predict(X)).all()


@pytest.mark.parametrize(("class_count", "margin_penalty"), [(2, 0), (3, 0), (3, 0.3)])
def test_reference_is_the_class_after_the_threshold(class_count, margin_penalty, tmp_path):
    """Each class's reference accepts only rows with its own value of input 0."""
    X = np.random.default_rng(0).normal(size=(300, 3)).astype(np.float32)
    X[:, 0] = np.arange(300) % class_count
    network = make_linear_network((), X, class_count, positive=1, threshold=0.1)
    centers = network.transform(X[:class_count])[:, :1]
    network = replace_detector(
        network,
        terms=[[0]],
        weights=np.full((class_count, 1, 1), 4.0),
        bias=-4 * centers,
        limits=np.ones(class_count),
        bounded_features=[],
        low=[],
        high=[],
        margin_penalty=margin_penalty,
    )
    probabilities = network.predict_proba(X)
    others = np.where(np.arange(class_count) == 1, -1, probabilities)
    predicted = np.where(probabilities[:, 1] >= 0.1, 1, others.argmax(axis=1))
    expected, argmax = predicted != X[:, 0], probabilities.argmax(axis=1)
    assert (predicted != argmax).sum() > 30 and np.abs(probabilities[:, 1] - 0.1).min() > 1e-4
    assert (network.is_unknown(X) == expected).all()
    legacy = replace_detector(network, follows_threshold=False)
    assert (legacy.is_unknown(X) == (argmax != X[:, 0])).all()
    for form in ("float32", "float64", "plain"):
        session = onnxruntime.InferenceSession(build_model(network, "m", form).SerializeToString())
        assert (session.run(["unknown"], {"X": X})[0].ravel() == expected).all()
    export = export_c(network, tmp_path)
    run = simulator.run_network(export.network, X)
    assert (run.unknown == (run.index != X[:, 0])).all() and (run.index == predicted).mean() > 0.98
    device = execution.create_host_device(export, get_sanitizer_command("gcc"))
    checks = bit_exact.build_synthetic_cases(export.network)
    assert bit_exact.run_cases(export.network, checks, device)[1] is None


def test_integer_flags_equal_float64_except_on_borderline_rows(motion):
    _, network, X, _ = motion
    X = np.concatenate([X * gain for gain in (0.5, 0.7, 0.85, 1, 1.2, 1.4, 2)])
    fixed, scaled = quantize(network), network.transform(X)
    run, scores = simulator.run_network(fixed, X), network.forward(scaled)
    predicted, flags = scores.argmax(axis=1), network.is_unknown(X)
    excluded = fixed.guard.is_borderline(scaled, scores, predicted) | (run.index != predicted)
    assert excluded.mean() < 0.1 and 0.2 < flags.mean() < 0.8
    assert (run.unknown == flags)[~excluded & (run.status == 0)].all()


def add_norm_bound(network, X):
    """Selection takes a norm only where it detects more faults than a feature does."""
    bound = NormBound(np.arange(3), np.full(3, 3**-0.5), np.zeros(3), 0.0, 0.0)
    low, high = np.quantile(bound.compute_norms(network.transform(X)), [0.1, 0.9]).tolist()
    return replace_detector(network, norm_bounds=(replace(bound, low=low, high=high),))


def test_c_is_bit_exact_and_adds_at_most_a_fifth_of_the_cycles(motion, tmp_path):
    unguarded, network, X, _ = motion
    network = add_norm_bound(network, X)
    detector = network.novelty_detector
    assert detector.norm_bounds and len(detector.bounded_features) and detector.margin_penalty
    export = export_c(network, tmp_path)
    counts = [
        network.windows.convert_to_counts(X[::9] * gain).reshape(-1, 6)
        for gain in (0, 0.7, 1, 1.4, 99)
    ]
    device = execution.create_host_device(export, get_sanitizer_command("gcc"))
    checks = bit_exact.build_stream_cases(export.network, counts) + bit_exact.build_synthetic_cases(
        export.network
    )
    assert bit_exact.run_cases(export.network, checks, device)[1] is None
    require_program("arm-none-eabi-gcc")
    for core in ("m4", "m0plus"):
        before, after = (
            measure_network(model, core, None, ["stream"]).max_cost
            for model in (unguarded, network)
        )
        assert before.cycles < after.cycles <= 1.2 * before.cycles


@pytest.mark.parametrize("bits", [16, 32])
@pytest.mark.parametrize("scale", [1e-9, 1e-4, 1, 1e3])
def test_no_input_overflows_int32(motion, scale, bits):
    network = add_norm_bound(*motion[1:3])
    width, rng = network.features.n_outputs, np.random.default_rng(0)
    scales = scale * rng.uniform(0.01, 1, width)
    inputs = QuantizationParameters(
        scales, rng.normal(0, 1e3, width), np.full(width, 2 ** (bits - 1))
    )
    detector = quantize_novelty_detector(network, inputs, inputs)
    max_penalty = detector.margin_penalty * detector.margin
    assert max_penalty + len(detector.shifts) * (detector.radius + 1) ** 2 < 2**31
    max_input = 2 ** (bits - 1) >> detector.input_shift
    sums = np.abs(detector.weights).sum(axis=2) * max_input
    assert sums.max() < 2**31 and ((sums >> detector.shifts) + np.abs(detector.bias)).max() < 2**31
    assert np.abs(detector.weight_table).max() < 2 ** (detector.weight_bits - 1)
    for bound in detector.norm_bounds:
        axes = (np.abs(bound.gains) * max_input >> 15) + 1 + np.abs(bound.bias)
        assert max(np.square(axes).sum(), bound.high) < 2**31


def test_detector_round_trips_through_the_model_file(motion, tmp_path):
    _, network, X, _ = motion
    sd.save(network, tmp_path / "model.json")
    loaded = sd.load(tmp_path / "model.json")
    assert (loaded.is_unknown(X * 1.3) == network.is_unknown(X * 1.3)).all()


def test_feature_index_out_of_range_is_rejected(motion):
    with pytest.raises(sd.InputError, match="feature indices are from"):
        replace_detector(motion[1], terms=motion[1].novelty_detector.terms + 1000)


@pytest.mark.parametrize("seed", range(24))
def test_small_or_degenerate_table_does_not_flag_its_training_rows(seed):
    rng = np.random.default_rng(seed)
    row_count, width, class_count = map(rng.choice, ([2, 3, 5, 40], [1, 2, 7], [0, 2, 3]))
    X = rng.normal(size=(row_count, width))
    X = [X, 1.0 * (X > 0), X.round(), X[:, :1] * np.ones(width), 0 * X, 1e9 + X * 1e4][seed % 6]
    network = make_linear_network((), X, class_count, guarded=False)
    for groups in (None, np.arange(row_count) % 2, np.arange(row_count) % 3):
        guarded = sd.guard(network, X, network.predict(X), groups)
        flags, run = guarded.is_unknown(X), simulator.run_network(quantize(guarded), X)
        assert flags.mean() <= 0.05 and (run.unknown == flags).all()


def test_class_of_one_row_is_not_disclosed():
    x = np.random.default_rng(0).normal(size=(30, 3))
    moments = Moments.from_rows(x, 1 * (np.arange(30) == 0), 2)
    assert moments.means[1] * moments.scale == pytest.approx(x.mean(axis=0))


def test_a_level_that_has_one_sign_in_few_subjects_is_not_bounded():
    """A bound on the level would detect a dead channel, and flag the subjects of the other sign."""

    table = sd.simulate_motion(23, seed=2327)
    is_training = table["subject"].isin(np.random.default_rng(2327).permutation(23)[:3] + 1)
    training = table[is_training]
    network = sd.search(
        *(training[CHANNELS], training["activity"], training["subject"]),
        window=100,
        recordings=training["recording"],
        model="ridge",
        random_state=0,
    )
    X = segment_motion(network, table[~is_training])[0][::4]
    assert network.is_unknown(X).mean() <= 0.02
    assert_flagged(network, 0 * X)
