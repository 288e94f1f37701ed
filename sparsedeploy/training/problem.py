"""The first stage of training: the training set, its folds and the candidate preprocessors.

Tables and recordings differ only here. The later stages take a `TrainingProblem`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, cast

from sparsedeploy.arrays import Array
from sparsedeploy.errors import require
from sparsedeploy.estimators.folds import Fold
from sparsedeploy.estimators.preprocessors.base import Preprocessor
from sparsedeploy.estimators.preprocessors.proposals import (
    describe_extreme_values,
    propose_preprocessors,
)
from sparsedeploy.estimators.training_set import TrainingSet
from sparsedeploy.estimators.validation import draw_seed
from sparsedeploy.network.model import Network
from sparsedeploy.task import CLASSIFICATION, infer_task
from sparsedeploy.training import windows
from sparsedeploy.training.events import EventTuner
from sparsedeploy.training.options import TrainingOptions
from sparsedeploy.training.table_folds import check_classes, describe_groups, make_table_folds


@dataclass(frozen=True, eq=False)
class TrainingProblem:
    """`score_sequence` gives the scores that depend on the rows' order in time, from the
    out-of-fold predictions of all rows."""

    training_set: TrainingSet
    folds: Sequence[Fold]
    split_description: str
    preprocessors: Sequence[Preprocessor]
    score_sequence: Callable[[Array, Network], dict[str, float]] = lambda *_: {}
    event_tuner: EventTuner | None = None
    windowed: windows.WindowedTrainingSet | None = None


def build_problem(
    X: Any, y: Any, options: TrainingOptions, log: Callable[[str], None]
) -> TrainingProblem:
    data = options.data
    task_name = data.task or infer_task(y)
    require(
        task_name == CLASSIFICATION or not data.class_weight,
        f"--class-weight does not apply to a {task_name}",
    )
    arguments = {
        "groups": options.adaptation.get_groups(data.groups),
        "is_classification": task_name == CLASSIFICATION,
        "balanced": bool(data.class_weight),
        "missing": tuple(data.missing),
    }
    build = _build_table_problem if options.windows.window is None else _build_window_problem
    return build(X, y, arguments, options, log)


def _build_table_problem(
    X: Any, y: Any, arguments: dict[str, Any], options: TrainingOptions, log: Callable[[str], None]
) -> TrainingProblem:
    training_set = TrainingSet.from_data(X, y, **arguments)
    training_set = training_set.add_sessions(options.adaptation.get_sessions(options.data.groups))
    check_classes(training_set, log)
    training_set, folds, split_description = make_table_folds(
        training_set, options.data.folds, options.data.order, draw_seed(options.seed)
    )
    for note in describe_extreme_values(training_set):
        log(f"Note: {note}")
    transform = options.preprocessing.transform
    preprocessors = propose_preprocessors(
        training_set,
        transforms=_to_list(transform) if transform else None,
        covariates=_to_list(options.preprocessing.covariates),
        blocks=options.preprocessing.blocks or {},
        raw_only=bool(options.hyperparameters),  # They request the method as published.
        prefer_raw=options.budget.entry == "predict",  # The firmware would have to preprocess.
    )
    return TrainingProblem(training_set, folds, split_description, preprocessors)


def _build_window_problem(
    X: Any, y: Any, arguments: dict[str, Any], options: TrainingOptions, log: Callable[[str], None]
) -> TrainingProblem:
    window_options, budget, fold_count = options.windows, options.budget, options.data.folds
    require(
        not (options.preprocessing.transform or options.preprocessing.has_column_roles),
        "--transform, --covariate and --block apply to tables, not with --window",
    )
    windows.check_smooth(window_options.smooth, arguments["is_classification"])
    require(isinstance(fold_count, Integral), "with --window, --folds must be an integer")
    windowed = windows.build_windowed_training_set(
        X,
        y,
        window=cast(int | str, window_options.window),
        hop=window_options.hop,
        rate=window_options.rate,
        recordings=window_options.recordings,
        sessions=options.adaptation.get_sessions(options.data.groups),
        pad=window_options.pad,
        any_orientation=window_options.any_orientation,
        events=window_options.events,
        n_folds=cast(int, fold_count),
        seed=draw_seed(options.seed),
        **arguments,
    )
    for note in windowed.notes:
        log(f"Note: {note}")
    check_classes(windowed.training_set, log)
    return TrainingProblem(
        windowed.training_set,
        windowed.folds,
        windowed.split or describe_groups(windowed.training_set),
        windows.build_window_preprocessors(
            windowed, core=budget.core, entry=budget.entry, **budget.arguments
        ),
        partial(windows.compute_smoothed_scores, windowed),
        EventTuner(windowed, windowed.timeline, options.events) if windowed.timeline else None,
        windowed,
    )


def _to_list(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
