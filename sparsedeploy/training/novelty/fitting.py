"""Adding a novelty detector to a network, calibrated to a false alarm rate on new groups."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.errors import require
from sparsedeploy.estimators.folds import N_FOLDS, Fold, make_folds
from sparsedeploy.network.compaction import compact, select_retained_inputs
from sparsedeploy.network.layers import Dense, compute_softmax
from sparsedeploy.network.model import Network
from sparsedeploy.network.novelty import NoveltyDetector, compute_hinge_losses, compute_margins
from sparsedeploy.network.training import GuardRecord
from sparsedeploy.task import ANOMALY
from sparsedeploy.training.novelty.bounds import BOUND_RATE_FRACTION, BoundSelector
from sparsedeploy.training.novelty.distance import Moments, fit_mahalanobis
from sparsedeploy.training.novelty.limits import CalibrationSet, calibrate_limits, has_group_effect
from sparsedeploy.training.novelty.window_features import (
    CycleBudget,
    add_monitor_features,
    get_cycles,
    select_features,
)

# These bound the fitting time. At the default rate, 200 of the rows are above the limit.
MAX_ROW_COUNT, MAX_FEATURE_COUNT, MAX_VALUE_COUNT = 20_000, 96, 2**24
# (residual count, terms per residual). A larger shape hardly detects an unseen class better.
DEFAULT_SHAPE, MINIMAL_SHAPE = (12, 3), (3, 2)
TABLE_BOUND_COUNT = 2
MARGIN_QUANTILE = 0.8  # Margins above this quantile of the training margins get no penalty.
# The minimum weight of faults that a bound detects, if selected before and after the distance.
MAJOR_GAIN, MINOR_GAIN = 0.3, 0.01
RANGE_CHECK_CYCLE_FRACTION = 0.05  # Of the budget, reserved for the bounds after the distance.


def check_unknown_rate(rate: float) -> None:
    require(0 <= rate <= 0.5, f"--unknown-rate is {rate}; expected a fraction from 0 to 0.5")


def guard(network: Network, X: Any, y: Any, groups: Any = None, *, rate: float = 0.01) -> Network:
    """Compact a network and add a novelty detector, which flags rows that are unlike `X`.

    Parameters
    ----------
    network : Network
        A trained model, with its threshold if it is to have one. An existing detector is replaced.
    X : data frame or array
        The training rows, or windows, as ``network.predict`` takes them.
    y : array of shape (n_samples,) or (n_samples, n_responses)
        Their labels.
    groups : array of shape (n_samples,), optional
        The subject or recording of each row. The rate then holds for new groups.
    rate : float, default 0.01
        The false alarm rate: the fraction of ordinary rows to flag. With 0, there is no detector.

    Returns
    -------
    Network
        A copy whose ``is_unknown``, ONNX graph and C code flag such rows.
    """
    require(network.head.task != ANOMALY, "network is an anomaly model, which takes no guard")
    require(not network.rate_tracker, "network is a periodic model, whose guard is its confidence")
    compacted = compact(_remove_detector(network))
    X, y_true = select_retained_inputs(network, compacted, X), network.head.encode_labels(y)[0]
    require(len(y_true) == len(X), f"X has {len(X)} rows, but y has {len(y_true)}")
    if groups is not None:
        groups = np.asarray(groups)
        require(len(groups) == len(X), f"X has {len(X)} rows, but groups has {len(groups)}")
    if class_count := network.head.class_count:
        count = np.isin(y_true, range(class_count), invert=True).sum()
        require(not count, f"y has {count} values that are not among the classes {network.outputs}")
    folds = make_folds(len(X), N_FOLDS, groups=groups)
    return add_novelty_detector(compacted, X, y_true, folds, rate, groups=groups)


def add_novelty_detector(
    network: Network,
    X: Array,
    y_true: Array,
    folds: Sequence[Fold],
    rate: float = 0.01,
    *,
    groups: Array | None = None,
    is_minimal: bool = False,
) -> Network:
    """For a compacted network, with `y_true` as class indices. `is_minimal` saves flash."""
    check_unknown_rate(rate)
    network = _remove_detector(network)
    if rate == 0 or not network.inputs:
        return network
    max_row_count = np.clip(MAX_VALUE_COUNT // X[0].size, MAX_ROW_COUNT // 10, MAX_ROW_COUNT)
    rows = np.sort(np.random.default_rng(0).permutation(len(X))[:max_row_count])
    X = X[rows] if len(rows) < len(X) else X
    extended, class_count = add_monitor_features(network, X), network.head.class_count
    x = extended.transform(X)
    classes = y_true[rows] if class_count else np.zeros(len(x), dtype=int)
    splits = [(np.isin(rows, train), np.isin(rows, test)) for train, test in folds]
    splits = [(train, test) for train, test in splits if train.any() and test.any()]
    groups = groups[rows] if groups is not None and has_group_effect(groups[rows]) else None
    data = CalibrationSet(x, classes, max(class_count, 1), groups, splits)
    if network.adapter:
        extended = replace(extended, adapter=network.adapter.extend_features(x, classes))

    shape = MINIMAL_SHAPE if is_minimal else DEFAULT_SHAPE
    if extended.windows:
        budget = CycleBudget.for_network(network, extended)
        reserved = RANGE_CHECK_CYCLE_FRACTION * budget.cycles
        selector = BoundSelector(extended, X, data, np.arange(x.shape[1]), rate)
        residual_cycles = get_cycles("novelty_residual") + get_cycles("novelty_term")
        selector.select_bounds(budget, MAJOR_GAIN, residual_cycles)
        if is_minimal:  # The code of one more window feature takes more flash than the distance.
            budget.feature_cycles[budget.feature_cycles > 0] = np.inf
        moments = Moments.from_rows(x, classes, data.class_count)
        priorities = select_features(extended.windows, moments, budget, reserved, shape)
        # With two classes or a threshold, a small margin is ordinary.
        has_margin = class_count > 2 and network.head.threshold is None and not is_minimal
        distance_rate = rate * (1 - BOUND_RATE_FRACTION)  # The many bounds have the remainder.
    else:
        budget = CycleBudget(np.zeros(x.shape[1]), TABLE_BOUND_COUNT * get_cycles("novelty_bound"))
        priorities = _compute_priorities(network, x)
        features = np.sort(np.argsort(-priorities, kind="stable")[:MAX_FEATURE_COUNT])
        selector = BoundSelector(network, X, data, features, rate)
        priorities *= np.isin(np.arange(x.shape[1]), features)
        # The detector takes no more bytes than the model, down to the minimal residual count.
        model_bytes = 2 * network.counts["weights"] + 10 * network.features.n_inputs
        residual_count = model_bytes // (2 * (shape[1] + 1) * data.class_count)
        shape = int(np.clip(residual_count, MINIMAL_SHAPE[0], shape[0])), shape[1]
        has_margin, distance_rate = False, rate  # Training margins are optimistically biased.
    detector = _fit_distance(extended, data, priorities, shape, distance_rate, has_margin)

    # The remaining bounds are for the faults that the distance misses.
    faulty, extended = selector.faults.features, replace(extended, novelty_detector=detector)
    selector.undetected *= ~extended.detect_novelty(faulty, extended.forward(faulty))
    selector.select_bounds(budget, MAJOR_GAIN if is_minimal else MINOR_GAIN)
    detector = selector.add_bounds(detector)
    training = extended.training | {"guard": GuardRecord(rate=rate)}
    return compact(replace(extended, novelty_detector=detector, training=training))


def _fit_distance(
    network: Network,
    data: CalibrationSet,
    priorities: Array,
    shape: tuple[int, int],
    rate: float,
    has_margin: bool,
) -> NoveltyDetector:
    """Fit the distance on the features of positive priority, and its limits on held-out rows."""
    features, scores = np.flatnonzero(priorities), network.forward(data.x)
    x, predicted = data.x[:, features], data.classes
    if data.class_count > 1:
        predicted = network.head.decide_rows(compute_softmax(scores))

    def fit_subset(rows: Array | slice) -> NoveltyDetector:
        moments = Moments.from_rows(x[rows], data.classes[rows], data.class_count)
        detector = fit_mahalanobis(moments, priorities[features], shape)
        return replace(detector, terms=features[detector.terms])

    detector, distances, hinge_losses = fit_subset(slice(None)), *np.zeros((2, len(x)))
    for train, test in data.splits:
        distances[test] = fit_subset(train).compute_distances(data.x[test], predicted[test])
    if has_margin:
        margin = float(np.quantile(compute_margins(scores), MARGIN_QUANTILE)) or 1.0
        detector = replace(detector, margin=margin)
        hinge_losses = compute_hinge_losses(scores, margin)
    limits, penalty = calibrate_limits(data, distances, predicted, hinge_losses, rate)
    return replace(detector, limits=limits, margin_penalty=penalty)


def _remove_detector(network: Network) -> Network:
    training = network.training.copy()
    training.pop("guard", None)
    return replace(network, novelty_detector=None, training=training)


def _compute_priorities(network: Network, x: Array) -> Array:
    """Each table feature's priority, which grows with its influence on the first layer.

    A binary feature has priority 0 unless all are binary: its rarer value would exhaust the rate.
    """
    layers = network.switch.experts if network.switch else network.layers[:1]
    weights = np.hstack([layer.weights for layer in layers if isinstance(layer, Dense)])
    influence = np.linalg.norm(weights, axis=1) * x.std(axis=0)
    # The small exponent lets the variance ratio dominate the ranking.
    priorities = (influence / (influence.max() or 1) + 0.01) ** 0.1
    is_binary = ((x == x.min(axis=0)) | (x == x.max(axis=0))).all(axis=0)
    return priorities if is_binary.all() else priorities * ~is_binary
