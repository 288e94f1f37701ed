"""The normal rows that an anomaly model is fitted to, and the anomalies that only score it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, cast

import numpy as np
import pandas as pd

from sparsedeploy.arrays import Array
from sparsedeploy.errors import require
from sparsedeploy.estimators.base import get_target_names
from sparsedeploy.estimators.training_set import TrainingSet
from sparsedeploy.estimators.windows.preprocessor import WindowFeaturePreprocessor
from sparsedeploy.names import format_list
from sparsedeploy.network.heads import AnomalyHead
from sparsedeploy.network.preprocessing.windows import Windows
from sparsedeploy.task import REGRESSION
from sparsedeploy.training.options import TrainingOptions
from sparsedeploy.training.problem import TrainingProblem, build_problem

MIN_ROW_COUNT = 10


@dataclass(frozen=True, eq=False)
class AnomalyProblem:
    """`normal` has the normal rows or windows and their folds, and `head` the labels' names.

    `anomalies` is as a network takes it, and `anomaly_folds` holds for each the index of a fold
    that was not fitted to its group.
    """

    normal: TrainingProblem
    head: AnomalyHead
    windows: Windows | None
    anomalies: Any
    anomaly_folds: Array


def build_anomaly_problem(
    X: Any, y: Any, options: TrainingOptions, log: Callable[[str], None]
) -> AnomalyProblem:
    _check_options(options)
    data, windows = options.data, None
    head, y_true = _encode_labels(y, data.normal, len(X))
    is_normal, groups = y_true == 0, data.groups
    if groups is not None:
        require(len(groups) == len(X), f"X has {len(X)} rows, but groups has {len(groups)}")
        groups = np.asarray(groups)
    # The search's segmentation and folds are reused, with a constant response for normal rows.
    data = replace(data, task=REGRESSION, normal=None)
    if options.windows.window is not None:
        options = replace(options, data=data, windows=replace(options.windows, smooth=1))
        problem = build_problem(X, np.where(is_normal, 0, np.nan), options, log)
        windows = cast(WindowFeaturePreprocessor, problem.preprocessors[0]).windows
        samples = TrainingSet.from_data(
            X, y_true, is_classification=False, missing=windows.missing
        ).X
        recordings = options.windows.recordings
        recordings = None if recordings is None else pd.factorize(np.asarray(recordings))[0]
        segmentation = windows.segment_samples(samples.astype("f4"), y_true, recordings, groups)
        anomalies = segmentation.X[segmentation.y == 1]
        anomaly_rows = segmentation.rows[segmentation.y == 1]
    else:
        require(
            isinstance(data.folds, Integral) or is_normal.all(),
            "folds must be an integer if y has rows that are not normal",
        )
        order = data.order
        if order is not None:
            order = (is_normal.cumsum() - 1)[order][is_normal[order]]
        data = replace(data, groups=None if groups is None else groups[is_normal], order=order)
        transform = options.preprocessing.transform or "none"
        preprocessing = replace(options.preprocessing, transform=transform)
        X = X if isinstance(X, pd.DataFrame) else np.asarray(X)
        options = replace(options, data=data, preprocessing=preprocessing)
        problem = build_problem(X[is_normal], np.zeros(is_normal.sum()), options, log)
        anomalies, anomaly_rows = X[y_true == 1], np.flatnonzero(y_true == 1)
    row_count = len(problem.training_set.X)
    require(
        row_count >= MIN_ROW_COUNT,
        f"--task=anomaly needs at least {MIN_ROW_COUNT} normal "
        f"{'windows' if windows else 'rows'}, not {row_count}",
    )

    folds = np.arange(len(anomaly_rows)) % len(problem.folds)
    if groups is not None:
        names = pd.factorize(groups if windows else groups[is_normal], sort=True)[1]
        codes = pd.Index(names).get_indexer(groups[anomaly_rows])
        for index, (_, test) in enumerate(problem.folds):
            folds[np.isin(codes, np.asarray(problem.training_set.groups)[test])] = index
    return AnomalyProblem(problem, head, windows, anomalies, folds)


def _check_options(options: TrainingOptions) -> None:
    is_set = {
        f"--model={options.model}": options.model != "auto",
        **{f"--{name.replace('_', '-')}": True for name in options.hyperparameters},
        "--class-weight": options.data.class_weight,
        "--log-response": options.preprocessing.log_response,
        "--covariate or --block": options.preprocessing.has_column_roles,
        "--spare-classes": options.adaptation.spare_classes,
        "--events": options.windows.events,
        "--positive": options.threshold.positive not in (None, "anomaly"),
        "--sensitivity": options.threshold.sensitivity,
        "--unknown-rate": options.novelty.unknown_rate
        not in (0, type(options.novelty).unknown_rate),
    }
    for option, value in is_set.items():
        require(not value, f"{option} does not apply to --task=anomaly")


def _encode_labels(y: Any, normal: Any, row_count: int) -> tuple[AnomalyHead, Array]:
    """Return a head with the labels' names, and 0 (normal), 1 or -1 (unlabelled) for each row."""
    if y is None:
        require(normal is None, f"--normal {normal} needs --label")
        return AnomalyHead("label"), np.zeros(row_count, dtype=int)
    require(np.size(y) == row_count, f"X has {row_count} rows, but y has the shape {np.shape(y)}")
    labels = list(map(str, pd.DataFrame(y).iloc[:, 0].dropna().unique()))
    if normal is None:
        normal = labels[0] if len(labels) == 1 else AnomalyHead.normal
    head = AnomalyHead(get_target_names(y)[0], normal=str(normal))
    y_true = head.encode_labels(y)[0]
    require(
        0 in y_true,
        f"no row has the label {head.normal!r}; --normal must name one of {format_list(labels, 8)}",
    )
    return head, y_true
