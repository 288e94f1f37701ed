"""Training with --adaptive: discriminants that are compared by their score after adaptation."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from sparsedeploy.arrays import Array
from sparsedeploy.errors import require
from sparsedeploy.estimators.discriminant import build_session_filter, fit_adapter, replace_gain
from sparsedeploy.estimators.preprocessors.base import FittedPreprocessor
from sparsedeploy.estimators.training_set import TrainingSet
from sparsedeploy.estimators.windows.gains import ClassContrasts, IncrementalFits
from sparsedeploy.network.adapter import THRESHOLD_MESSAGE, Adapter, rank_rows
from sparsedeploy.network.layers import compute_softmax
from sparsedeploy.network.model import Network
from sparsedeploy.network.training import Validation
from sparsedeploy.training.fitted_model import ABSENT_CLASS_LOGIT, FittedModel
from sparsedeploy.training.fold_models import FoldModels
from sparsedeploy.training.model_kinds import SearchContext
from sparsedeploy.training.novelty.distance import MIN_ROW_COUNT
from sparsedeploy.training.search.cross_validation import ModelFamily
from sparsedeploy.training.tasks import Task

MODEL_NAME = "adaptive discriminant"
EXAMPLE_COUNTS = (1, 3, 5)  # Of each class. The last is the one by which models are selected.
GAINS = (0.0, 0.25, 0.5, 0.65, 0.8, 1.0)
FEATURE_COUNTS, BUDGET_FEATURE_COUNTS = (4, 8, 32), (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
MAX_SPARE_CLASSES = 64


@dataclass(frozen=True, eq=False)
class AdaptationOptions:
    """`sessions` has each row's session, which is by default its group."""

    adaptive: bool = False
    sessions: Any = None
    spare_classes: int = 0

    def __post_init__(self) -> None:
        count = self.spare_classes
        require(
            isinstance(count, Integral) and 0 <= count <= MAX_SPARE_CLASSES,
            f"--spare-classes must be an integer from 0 to {MAX_SPARE_CLASSES}, not {count!r}",
        )
        require(self.adaptive or not count, f"--spare-classes {count} needs --adaptive")
        require(self.adaptive or self.sessions is None, "sessions needs --adaptive")

    def check_conflicts(self, model: str, keywords: Mapping[str, Any]) -> None:
        """Refuse the values of other options that do not apply to an adaptive model."""
        if self.adaptive:
            require(model == "auto", f"--adaptive trains a discriminant, not --model={model}")
            require(not keywords.keys() & {"sensitivity", "specificity"}, THRESHOLD_MESSAGE)
            require(
                keywords.get("groups") is not None or self.sessions is not None,
                "--adaptive needs --group or --session, to identify the users",
            )

    def get_groups(self, groups: Any) -> Any:
        return self.sessions if groups is None else groups

    def get_sessions(self, groups: Any) -> Any:
        return groups if self.adaptive and self.sessions is None else self.sessions


@dataclass(frozen=True, eq=False)
class AdaptiveModel(FittedModel):
    def predict_held_out(self, design: Array, held_out: TrainingSet) -> Array:
        assert self.adapter
        if not len(design):
            return self(design)
        return predict_adapted(self.adapter, design, held_out, EXAMPLE_COUNTS[-1])

    def expand_outputs(self, mask: Array) -> FittedModel:
        if mask.all():
            return self
        adapter = self.adapter
        assert adapter and adapter.discriminant
        means = np.tile(adapter.means.mean(axis=0), (len(mask), 1))
        intercepts = np.full(len(mask), ABSENT_CLASS_LOGIT)
        means[mask], intercepts[mask] = adapter.means, adapter.discriminant.intercepts
        discriminant = replace(adapter.discriminant, intercepts=intercepts)
        return _build_model(replace(adapter, means=means, discriminant=discriminant))


def build_adaptive_family(context: SearchContext, events: bool | None) -> ModelFamily:
    require(not events, THRESHOLD_MESSAGE)
    training_set = context.task.training_set
    require(training_set.classes, "--adaptive applies to classes, not to a regression")
    require(not context.has_column_roles, "--covariate and --block do not apply with --adaptive")
    for label, count in zip(
        training_set.classes or (), np.bincount(training_set.y_true), strict=True
    ):
        require(
            count >= MIN_ROW_COUNT,
            f"--adaptive saves each class's mean, which needs {MIN_ROW_COUNT} rows; "
            f"{label!r} has {count}",
        )
    rows = pd.DataFrame({"session": training_set.sessions, "class": training_set.y_true})
    require(
        (rows.value_counts() > 1).groupby("session").sum().max() > 1,
        "--adaptive needs sessions with several rows each of two or more classes; "
        "no value of --session or --group has them",
    )
    counts = BUDGET_FEATURE_COUNTS if context.budget.needs_compiler else FEATURE_COUNTS
    feasible_counts = sorted({min(count, context.max_columns or count) for count in counts})
    return ModelFamily(MODEL_NAME, partial(_fit_path, feasible_counts), is_fast=True)


def _fit_path(
    feature_counts: list[int], task: Task, preprocessing: FittedPreprocessor, _seed: int
) -> dict[Any, FittedModel]:
    """Select features forwards, and return a model for each count of them and each gain."""
    training_set, design = task.training_set, preprocessing.design
    require(
        preprocessing.linear_map is None,
        "--adaptive cannot follow a --transform that combines columns, such as a derivative",
    )
    contrasts = ClassContrasts(build_session_filter(training_set)(design.T), training_set.targets)
    fits, is_available = IncrementalFits(contrasts, feature_counts[-1]), np.ptp(design, axis=0) > 0
    require(is_available.any(), "every column is constant, so there is nothing to adapt")
    while is_available.any() and len(fits.selected) < feature_counts[-1]:
        fits.add(int(np.where(is_available, fits.compute_gains(), -np.inf).argmax()))
        is_available[fits.selected] = False
    models: dict[Any, FittedModel] = {}
    for count in feature_counts:
        adapter = fit_adapter(design, np.sort(fits.selected[:count]), training_set)
        models |= {(count, gain): _build_model(replace_gain(adapter, gain)) for gain in GAINS}
        if count >= design.shape[1]:
            break
    return models


def _build_model(adapter: Adapter) -> FittedModel:
    return AdaptiveModel(MODEL_NAME, (adapter.build_layer(),), adapter=adapter)


def predict_adapted(adapter: Adapter, x: Array, rows: TrainingSet, example_count: int) -> Array:
    """Return each row's logits after `example_count` examples of each class from its session.

    The rows of one class and session form two parts: the first recording and the others, or the
    two halves if there is one recording. Each part is predicted from examples of the other, which
    are the first rows of the first part and the last rows of the second.
    """
    assert adapter.discriminant
    adapter = adapter.take_features(
        mask := np.isin(range(x.shape[1]), adapter.discriminant.features)
    )
    x, classes, sessions = x[:, mask], rows.y_true, pd.factorize(rows.sessions)[0]
    cells = pd.factorize(sessions * len(adapter.means) + classes)[0]
    ranks, sizes = rank_rows(cells), np.bincount(cells)[cells]
    is_second = 2 * ranks >= sizes
    if rows.recordings is not None:
        is_later = rows.recordings != rows.recordings[ranks == 0][cells]
        is_second = np.where(np.bincount(cells, is_later)[cells] > 0, is_later, is_second)
    is_example = np.where(is_second, sizes - 1 - ranks, ranks) < example_count
    parts = 2 * sessions + is_second
    weights, bias = adapter.compute_readout(
        *adapter.compute_shifts(
            x[is_example], classes[is_example], parts[is_example], 2 * sessions.max() + 2
        )
    )
    return np.einsum("nkf,nf->nk", weights[parts ^ 1], x) + bias[parts ^ 1]


def record_adaptation(network: Network, task: Task, fold_models: FoldModels) -> Network:
    """Record the cross-validated score after each of EXAMPLE_COUNTS."""
    if not (network.adapter and network.adapter.discriminant):
        return network
    tests, records = [test for _, test in fold_models.folds], []
    predictions: dict[int, list[Array]] = {count: [] for count in EXAMPLE_COUNTS}
    for model, test in zip(fold_models.networks, tests, strict=True):
        rows = task.training_set.select_rows(test)
        x = model.transform(rows.select_inputs(model))
        for count, by_fold in predictions.items():  # A fold with one class has no adapter.
            adapter = model.adapter
            logits = predict_adapted(adapter, x, rows, count) if adapter else model.forward(x)
            by_fold.append(compute_softmax(logits))
    for count, by_fold in predictions.items():
        score, fold_scores = task.score_folds(tests, by_fold)
        metric = f"{task.metric} after {count} example{'s' * (count > 1)}"
        records.append(Validation(metric=metric, score=score, folds=len(tests)))
        if len(fold_scores) > 1:
            records[-1]["spread"] = float(fold_scores.std(ddof=1))
    return replace(network, training=network.training | {"adaptation": records})
