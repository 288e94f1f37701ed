"""Fitting an anomaly model: a whitening layer and its modes, and thresholds from held-out rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.errors import BudgetError
from sparsedeploy.estimators.auc import compute_auc
from sparsedeploy.fixed.calibrate import calibrate
from sparsedeploy.network.adaptation import subtract_centers
from sparsedeploy.network.adapter import Adapter
from sparsedeploy.network.calibration import HEADROOMS, MIN_HEADROOM
from sparsedeploy.network.compaction import compact
from sparsedeploy.network.heads import AnomalyHead
from sparsedeploy.network.influence import trace_feature_origins
from sparsedeploy.network.layers import Dense
from sparsedeploy.network.model import Network
from sparsedeploy.network.postprocessing import MajorityVote
from sparsedeploy.network.training import Tradeoff, TradeoffRow, Training, Validation
from sparsedeploy.training.anomaly.data import AnomalyProblem, build_anomaly_problem
from sparsedeploy.training.anomaly.features import Candidates, build_candidates
from sparsedeploy.training.anomaly.mixture import (
    BULK_QUANTILE,
    Mixture,
    fit_mixtures,
    select_mode_count,
)
from sparsedeploy.training.novelty.distance import Moments, fit_mahalanobis
from sparsedeploy.training.novelty.limits import estimate_limit
from sparsedeploy.training.options import TrainingOptions
from sparsedeploy.training.scores import compute_roc_curve
from sparsedeploy.training.search.selection import ESTIMATE_MARGIN

MODEL_NAME = "Mahalanobis distance"
DEFAULT_SPECIFICITY = 0.99
MAX_ROW_COUNT = 8192  # Of a mixture's fit, to bound its running time. The threshold uses all rows.
# Above this many features, each residual is conditional on only SPARSE_TERM_COUNT - 1 others.
MAX_DENSE_FEATURES, SPARSE_TERM_COUNT = 64, 4
# With fewer groups, Student's t makes the prediction bound too wide to detect anything.
MIN_GROUP_COUNT = 5
BASELINE_ROW_COUNT = 16  # The examples of a baseline that the baseline threshold assumes.
MIN_THRESHOLD = 0.1  # For rows that are all alike, so that the integer score can resolve it.
MAX_SPAN = 2048  # Of a valid range, in standard deviations, so that each has 32 of 2**16 counts.
SIZE_RATIO = 0.75  # Of successive feature counts, in the search for one that fits a budget.


def train_anomaly_model(
    X: Any, y: Any, options: TrainingOptions, log: Callable[[str], None]
) -> Network:
    """Return the model with the most features that fits the budget."""
    problem, budget = build_anomaly_problem(X, y, options, log), options.budget
    candidates = build_candidates(problem, budget, options.seed)
    count, rows = candidates.max_count, np.arange(len(problem.normal.training_set.X))
    while True:
        path = ModePath.fit(candidates, rows, count)
        usage = budget.estimate_usage(path.build_network(problem.head, 1))
        if count == 1 or budget.compute_utilization(usage) <= ESTIMATE_MARGIN:
            network = _finalize_network(path, problem, count, options)
            usage = budget.measure_usage(network) if budget.needs_compiler else usage
            if budget.compute_utilization(usage) <= 1:
                break
            if count == 1:
                raise BudgetError(budget.describe_excess(usage))
        count = int(SIZE_RATIO * count)

    for assumption in network.training["assumptions"]:
        log(f"Note: {assumption}")
    if not budget.needs_compiler:
        return network
    costs: Any = {name: round(value) for name, value in usage._asdict().items()}
    validation = network.training["validation"]
    row: TradeoffRow = costs | {"model": MODEL_NAME, "score": validation["score"], "chosen": True}
    tradeoff = Tradeoff(
        metric=validation["metric"], core=budget.target, measured=True, candidates=[row]
    )
    return replace(network, training=network.training | {"tradeoff": tradeoff})


@dataclass(frozen=True, eq=False)
class ModePath:
    """The indices of the `selected` candidates, and their `mixtures` of 1, 2, ... modes."""

    candidates: Candidates
    selected: Array
    mixtures: list[Mixture]

    @classmethod
    def fit(cls, candidates: Candidates, rows: Array, count: int) -> ModePath:
        selected = candidates.select_features(rows, count)
        rows = np.random.default_rng(0).permutation(rows)[:MAX_ROW_COUNT]
        x = candidates.compute_features(rows, selected)
        return cls(candidates, selected, fit_mixtures(x, candidates.get_min_variances(selected)))

    def build_network(self, head: AnomalyHead, mode_count: int) -> Network:
        """Output i whitens feature i, and the outputs are 0 at the mean of the largest mode."""
        mixture, selected = self.mixtures[:mode_count][-1], self.selected
        mixture = replace(mixture, scale=mixture.fine_scale)
        means, whitening = mixture.means[np.argsort(-mixture.weights)], mixture.whitening
        if len(selected) > MAX_DENSE_FEATURES:
            whitening = _fit_sparse_whitening(mixture)
        steps = self.candidates.build_steps(selected, mixture)
        weights = np.zeros((steps[-1].n_outputs, len(selected)))
        weights[selected] = whitening
        centers = ((means - means[0]) @ whitening).tolist() if len(means) > 1 else []
        head = replace(head, sources=("",) * len(selected), centers=tuple(map(tuple, centers)))
        network = compact(Network(steps, (Dense(weights, -means[0] @ whitening),), head))
        sources = tuple(origin.inputs[0] for origin in trace_feature_origins(network))
        return replace(
            network, head=replace(head, sources=sources), adapter=Adapter(means[:1], 1.0)
        )


def _fit_sparse_whitening(mixture: Mixture) -> Array:
    """The guard's sparse inverse Cholesky factor, as a square matrix."""
    count, correlation = len(mixture.scale), mixture.correlation
    moments = Moments(mixture.scale, np.zeros((1, count)), correlation[None], *[correlation] * 2)
    detector = fit_mahalanobis(moments, np.ones(count), (count, SPARSE_TERM_COUNT))
    weights = np.zeros((count, count))
    np.add.at(weights, (detector.terms, detector.terms[:, :1]), detector.weights[0])
    return weights


def _cross_validate(
    candidates: Candidates, problem: AnomalyProblem, count: int
) -> tuple[int, Array, Array, Array]:
    """Return the mode count, and held-out scores: of the normal rows, of those that follow their
    group's baseline (NaN for the others) after adaptation, and of the labelled anomalies.
    """
    training_set, folds = problem.normal.training_set, problem.normal.folds
    groups = training_set.groups
    paths = [ModePath.fit(candidates, train, count) for train, _ in folds]
    held_out = [
        candidates.compute_features(test, fold_path.selected)
        for fold_path, (_, test) in zip(paths, folds, strict=True)
    ]
    mode_count = select_mode_count([fold_path.mixtures for fold_path in paths], held_out)
    scores, adapted_scores = np.full((2, len(training_set.X)), np.nan)
    anomaly_scores = np.zeros(len(problem.anomalies))
    for index, (_, test) in enumerate(folds):
        model = paths[index].build_network(problem.head, mode_count)
        outputs = model.forward(held_out[index])
        scores[test] = model.head.decode_values(outputs)[:, 0]
        for group in np.unique(groups[test]) if groups is not None else ():
            rows = np.flatnonzero(np.asarray(groups)[test] == group)
            baseline, later = rows[:BASELINE_ROW_COUNT], rows[BASELINE_ROW_COUNT:]
            shift = model.forward(subtract_centers(model, held_out[index][baseline])).mean(axis=0)
            adapted_scores[test[later]] = model.head.decode_values(outputs[later] - shift)[:, 0]
        if (is_held_out := problem.anomaly_folds == index).any():
            anomaly_scores[is_held_out] = model.get_anomaly_scores(problem.anomalies[is_held_out])
    return mode_count, scores, adapted_scores, anomaly_scores


def _finalize_network(
    path: ModePath, problem: AnomalyProblem, count: int, options: TrainingOptions
) -> Network:
    """Set the mode count, the thresholds and the score, and then calibrate the fixed point."""
    mode_count, scores, adapted_scores, anomalies = _cross_validate(path.candidates, problem, count)
    training_set, groups = problem.normal.training_set, problem.normal.training_set.groups
    specificity, assumptions = options.threshold.specificity or DEFAULT_SPECIFICITY, []
    threshold, outlier_count = _estimate_threshold(scores, groups, 1 - specificity)
    baseline_threshold = threshold
    if groups is not None and (has_baseline := np.isfinite(adapted_scores)).mean() > 0.5:
        baseline_threshold, _ = _estimate_threshold(
            adapted_scores[has_baseline], groups[has_baseline], 1 - specificity
        )
    if outlier_count:
        assumptions.append(
            f"{outlier_count:,} of the {len(scores):,} normal rows are far from the others and "
            "form no mode, so the threshold does not allow for them."
        )
    if options.data.groups is not None and len(np.unique(np.asarray(groups))) < MIN_GROUP_COUNT:
        assumptions.append(
            f"With fewer than {MIN_GROUP_COUNT} groups, the specificity of {specificity:g} holds "
            "only for conditions between those of these groups."
        )
    network = path.build_network(problem.head, mode_count)
    mode_count = min(mode_count, len(path.mixtures))
    training = network.training | Training(
        model=MODEL_NAME + f" from {mode_count} modes" * (mode_count > 1),
        n_samples=len(scores),
        settings={"specificity": specificity, **options.budget.settings},
        assumptions=assumptions,
        validation=_summarize_scores(problem, scores, anomalies, threshold),
    )
    if name := problem.normal.preprocessors[-1].name:
        training["transform"] = name
    assert isinstance(network.head, AnomalyHead)
    window_count = options.windows.smooth
    network = replace(
        network,
        head=replace(network.head, threshold=threshold, baseline_threshold=baseline_threshold),
        training=training,
        postprocessor=MajorityVote(window_count) if window_count != 1 else None,
    )
    if network.windows:  # The ranges of its features allow for any samples already.
        return calibrate(network, training_set.X)
    # Anomalies lie far outside the training range, but the adapter's shifts have only 16 bits.
    features, weights = network.features, network.dense_layers[0].weights
    spans = (features.high - features.low) / features.scale * np.linalg.norm(weights, axis=1)
    headroom = max((h for h in HEADROOMS if h * spans.max() <= MAX_SPAN), default=MIN_HEADROOM)
    return calibrate(network, training_set.select_inputs(network), min_headroom=headroom)


def _estimate_threshold(scores: Array, groups: Array | None, rate: float) -> tuple[float, int]:
    """Return the score that a new group's normal rows exceed at `rate`, and the outlier count.

    The outliers lie where a Pareto tail of index 2, the heaviest of a finite variance, would leave
    a fraction rate / 2 of the rows. They count towards `rate`, but the other rows keep half of it.
    """
    ratio = (2 * (1 - BULK_QUANTILE) / min(rate, 1 - DEFAULT_SPECIFICITY)) ** 0.5
    scores = scores.clip(MIN_THRESHOLD)
    is_inlier = scores <= ratio * np.quantile(scores, BULK_QUANTILE)
    rate = max(rate - np.mean(~is_inlier), rate / 2)
    if groups is not None:
        groups = groups[is_inlier] if len(np.unique(groups)) >= MIN_GROUP_COUNT else None
    squares = np.square(scores[is_inlier])
    limit = estimate_limit(squares, rate, np.zeros(len(squares)), groups)
    return limit**0.5, int(np.sum(~is_inlier))


def _summarize_scores(
    problem: AnomalyProblem, scores: Array, anomaly_scores: Array, threshold: float
) -> Validation:
    """The specificity on held-out normal rows and, if there are labelled anomalies, the AUC."""
    folds, specificity = problem.normal.folds, float(np.mean(scores < threshold))
    validation = Validation(folds=len(folds), split=problem.normal.split_description)
    if not len(anomaly_scores):
        return validation | Validation(metric="specificity", score=specificity)
    is_anomaly = np.arange(len(scores) + len(anomaly_scores)) >= len(scores)
    pooled, sensitivity = np.r_[scores, anomaly_scores], float(np.mean(anomaly_scores >= threshold))
    return validation | Validation(
        metric="AUC",
        score=compute_auc(is_anomaly, pooled),
        baseline=0.5,
        other_scores={"sensitivity": sensitivity, "specificity": specificity},
        roc=[compute_roc_curve("anomaly", is_anomaly, pooled)],
    )
