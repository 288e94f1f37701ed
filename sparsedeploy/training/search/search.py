"""The entry point of training: build the problem, search the candidates, finalize the best."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from joblib import parallel_config

from sparsedeploy.errors import require
from sparsedeploy.estimators.validation import draw_seed
from sparsedeploy.network.model import Network
from sparsedeploy.parallel import limit_threads
from sparsedeploy.progress import Progress
from sparsedeploy.signatures import expose_keywords
from sparsedeploy.task import ANOMALY
from sparsedeploy.training.adaptation import build_adaptive_family
from sparsedeploy.training.anomaly.fitting import train_anomaly_model
from sparsedeploy.training.finalization import ModelFinalizer
from sparsedeploy.training.model_kinds import PERIODIC, SearchContext, build_families
from sparsedeploy.training.options import (
    SearchKeywords,
    TrainingOptions,
    parse_options,
)
from sparsedeploy.training.periodic import PeriodicSearch, find_conflict
from sparsedeploy.training.problem import TrainingProblem, build_problem
from sparsedeploy.training.search.cross_validation import (
    CrossValidator,
    ModelFamily,
    TransformConfig,
)
from sparsedeploy.training.search.selection import ModelSelector
from sparsedeploy.training.search.splits import SplitPlan
from sparsedeploy.training.search.successive_halving import run_successive_halving
from sparsedeploy.training.tasks import Task, create_task
from sparsedeploy.verification.toolchains import require_compiler


@dataclass(frozen=True, eq=False)
class _Labels:
    y: Any = None


@dataclass(frozen=True, eq=False)
class _SearchArguments(SearchKeywords, _Labels):
    """The arguments of `search` after `X`."""


@expose_keywords(_SearchArguments)
def search(X: Any, y: Any = None, groups: Any = None, **keywords: Any) -> Network:
    """Train, cross-validate and compact the most accurate model within the limits.

    Parameters
    ----------
    X : data frame or array of shape (n_samples, n_features)
        The measurements, with NaN for a missing value. Columns of dtype category are encoded.
        With `window`, a row is a sample and a column is a channel.
    y : array of shape (n_samples,) or (n_samples, n_responses)
        Classes or responses. For ``task="anomaly"``, None means that all rows are normal.
    groups : array of shape (n_samples,), optional
        Rows with the same value stay in one fold.
    max_inputs, max_flash, max_ram, max_cycles : int, optional
        The maximum columns or channels, bytes, bytes and cycles. The last three are worst-case
        measurements of the compiled model as it is returned.
    core, chip : str, optional
        The target that costs refer to: "m4" by default. A chip adds its flash's wait states.
    entry : str, optional
        The C entry point that the limits hold for. By default they hold for all of them.
    encoder : bool, default True
        False is the same as ``entry="predict"``.
    random_state : int, optional
        The same seed gives the same model.
    task : {"classification", "regression", "anomaly"}, optional
        By default, text and a few recurring integers are classes.
    normal : optional
        For ``task="anomaly"``, the label of the rows to fit. Other rows only score the model.
    model : {"auto", "elm", "mlp", "lasso", "ridge", "spls", "cw-spls", "periodic"}
        The kind of model. "auto" compares them all.
    folds : int or list of (training rows, test rows), default 5
        A list must hold out each row once.
    order : array of shape (n_samples,), optional
        The rows' indices in order of time. Without groups, folds are then blocks of time.
    class_weight : {None, "balanced"}
        "balanced" gives rare classes as much weight as common ones.
    missing : list of float
        Sentinels for a missing value, in training and in the saved model.
    transform : str or list of str, optional
        The preprocessors, or "none". By default, those that suit the table are compared.
    log_response : bool, optional
        Whether to model the responses' logarithm. By default it is tried if they are skewed.
    covariates : list of str
        Columns that stay in the model, unpenalised.
    blocks : dict of str to list of str, optional
        The columns of each block of predictors.
    window, hop : int or str, optional
        The samples in a window and between windows, or seconds as in "2s".
    rate : float, optional
        Samples per second.
    recordings : array of shape (n_samples,), optional
        Each sample's recording. No window spans two.
    smooth : int, default 1
        The number of windows in the majority vote on the label.
    any_orientation : str or list of str, optional
        Triples of channels, such as "ax,ay,az", whose common rotation must not change a score.
    pad : bool, default False
        Whether to extend a recording that is shorter than the window.
    events : bool, optional
        True detects each run of a class other than the most frequent as one event, and needs
        `rate`. False classifies windows even if short labelled runs are the majority of none.
    refractory : int or str, optional
        With `events`, the minimum time between two reports, in samples or as in "5s".
    false_alarms_per_hour : float, optional
        With `events`, the target rate of false alarms. `sensitivity` targets the event recall.
    positive, sensitivity, specificity : optional
        The class to detect, and the target true-positive or true-negative rate on new rows.
    adaptive : bool, default False
        Whether to train a classifier that adapts to a user's examples, on a PC or on the device.
    sessions : array of shape (n_samples,), optional
        With `adaptive`, what changes each time that the device is put on. By default, `groups`.
    spare_classes : int, default 0
        With `adaptive`, the number of further classes that a user can teach.
    coverage : float, optional
        For a regression, the probability with which `predict_interval` contains a new response.
    unknown_rate : float, default 0.01
        The novelty detector's false-positive rate. 0 omits the detector.
    progress : callable, optional
        Called with a line of text at each stage.
    n_jobs : int, optional
        Processes to use. By default, ``joblib.parallel_config`` decides.
    alpha, units, eta, components, clusters, ... : optional
        The settings of a named `model` without a budget, which ``sparsedeploy train --help`` lists.

    Returns
    -------
    Network
        ``training["validation"]`` scores the whole search, and ``training["tradeoff"]`` lists
        score against cost.

    Raises
    ------
    BudgetError
        If no model fits.
    """
    progress, n_jobs = keywords.pop("progress", None), keywords.pop("n_jobs", None)
    options = parse_options(groups=groups, **keywords)
    with limit_threads(), parallel_config(n_jobs=n_jobs) if n_jobs else nullcontext():
        if options.data.task == ANOMALY:
            return train_anomaly_model(X, y, options, progress or _emit_warning)
        require(y is not None, f"y is None, which needs --task={ANOMALY}")
        return prepare_search(X, y, options, progress).select_network(options)


def _emit_warning(message: str) -> None:
    """Without a progress callback, notes on the data become warnings, so that they are not lost."""
    warnings.warn(message, skip_file_prefixes=(str(Path(__file__).parents[1]),), stacklevel=2)


@dataclass(frozen=True, eq=False)
class PreparedSearch:
    """One search's data and pipelines. `validator` caches their fits, so budgets can share them."""

    problem: TrainingProblem
    validator: CrossValidator
    plan: SplitPlan
    transforms: Sequence[TransformConfig]
    families: Sequence[ModelFamily]

    def select_network(self, options: TrainingOptions) -> Network:
        """Cross-validate, select within the budget of `options`, and finalize."""
        validator, budget = self.validator, options.budget
        finalists = run_successive_halving(
            validator, self.plan, self.transforms, self.families, budget
        )
        finalizer = ModelFinalizer(self.problem, validator, self.plan.outer, options)
        return ModelSelector(validator, finalists, budget).select_network(finalizer)


def prepare_search(
    X: Any, y: Any, options: TrainingOptions, progress: Callable[[str], None] | None = None
) -> PreparedSearch | PeriodicSearch:
    """Validate the data and the options, and list the pipelines. Nothing is fitted yet."""
    budget = options.budget
    if budget.needs_compiler:
        require_compiler(budget.core)
    problem = build_problem(X, y, options, progress or _emit_warning)
    task = create_task(problem.training_set)
    # Validate the threshold's options before the expensive stage.
    options.threshold.find_positive_class(task.training_set.classes, task.training_set.y_true)
    options.intervals.check_training_set(task.training_set)
    if not isinstance(progress, Progress):
        progress = Progress(progress) if progress else Progress()
    if options.model == PERIODIC:
        return PeriodicSearch(problem, progress)
    transforms = _list_transforms(problem, task, options)
    context = SearchContext(task, budget, options.preprocessing.has_column_roles)
    families = build_families(options.model, options.hyperparameters, context)
    if options.adaptation.adaptive:
        families = [build_adaptive_family(context, options.windows.events)]
    is_slow = all(family.is_slow for family in families) and not budget.limits
    plan = SplitPlan(task.training_set, problem.folds, draw_seed(options.seed), is_slow)
    validator = CrossValidator(task, options.seed, progress)
    prepared = PreparedSearch(problem, validator, plan, transforms, families)
    if options.model == "auto" and not find_conflict(problem, options):
        return PeriodicSearch(problem, progress, prepared.select_network)
    return prepared


def _list_transforms(
    problem: TrainingProblem, task: Task, options: TrainingOptions
) -> list[TransformConfig]:
    """Combine each preprocessor with each candidate transformation of the responses."""
    log_response, is_published = options.preprocessing.log_response, bool(options.hyperparameters)
    # Settings request the method as published, which transforms no response by default.
    log_choices = task.list_log_choices(bool(log_response) if is_published else log_response)
    may_clip = not is_published and task.training_set.has_rare_outliers
    clip_choices = [True, False] if may_clip else [False]
    return [
        TransformConfig(preprocessor, log, clip)
        for clip, log, preprocessor in product(clip_choices, log_choices, problem.preprocessors)
    ]
