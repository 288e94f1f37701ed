"""The training set, checked once and shared by all preprocessors and model families."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from sparsedeploy.arrays import Array
from sparsedeploy.errors import InputError, require
from sparsedeploy.estimators.base import compute_balanced_weights, get_target_names
from sparsedeploy.estimators.preprocessors.outliers import find_inlier_range, winsorize_residuals
from sparsedeploy.estimators.solver.losses import LogLoss, Loss, SquaredLoss
from sparsedeploy.network.heads import Label
from sparsedeploy.network.model import Network
from sparsedeploy.network.preprocessing.features import make_default_names

# Extreme values in a larger fraction of the rows are a second mode, which a model must fit.
MAX_EXTREME_FRACTION = 0.05
_ROW_FIELDS = ("X", "y_true", "groups", "sessions", "recordings")


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """`X` is (rows, columns), or (windows, window, channels); `names` go with its last axis.

    A missing value is NaN, and `missing` are the sentinels that the model must remember. A column
    named in `levels` holds each level's index. `y_true` is each row's index into `classes` or, with
    no classes, its responses in their own units. Rows of one of the `groups` share a fold.
    `sessions` are nested in the groups, and only adaptive models have them. `recordings` has a
    value for each window.
    With `clip_responses`, models are fitted to `responses` whose outlying residuals are clipped.
    """

    X: Array
    names: tuple[str, ...]
    y_true: Array
    classes: tuple[Label, ...] | None
    target_names: tuple[str, ...]
    groups: Array | None = None
    balanced: bool = False
    log_response: bool = False
    levels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    missing: tuple[float, ...] = ()
    clip_responses: bool = False
    sessions: Array | None = None
    recordings: Array | None = None

    @classmethod
    def from_data(
        cls,
        X: Any,
        y: Any,
        groups: Any = None,
        *,
        is_classification: bool,
        balanced: bool = False,
        missing: tuple[float, ...] = (),
    ) -> TrainingSet:
        rows, names, levels = _validate_rows(X, missing)
        labels = pd.DataFrame(y).infer_objects()
        require(len(labels) == len(rows), f"X has {len(rows)} rows, but y has {len(labels)}")
        require(not labels.isna().any(axis=None), "y has missing values; leave those rows out")
        if groups is not None:
            require(
                np.shape(groups) == (len(rows),),
                f"groups needs one value for each row: {len(rows)}, not shape {np.shape(groups)}",
            )
            require(not pd.isna(groups).any(), "groups has missing values")
            groups = pd.factorize(np.asarray(groups), sort=True)[0]
        if is_classification:
            require(
                labels.shape[1] == 1, f"classes must be in a single column; y is {labels.shape}"
            )
            unique, y_true = np.unique(np.asarray(labels.iloc[:, 0]), return_inverse=True)
            require(len(unique) > 1, "y has only one class; a classifier needs two")
            classes = tuple(unique.tolist())
        else:
            require(all(t.kind in "iuf" for t in labels.dtypes), "responses must be numbers")
            y_true, classes = np.ascontiguousarray(labels, dtype=np.float64), None
            require(np.isfinite(y_true).all(), "y holds an infinity")
        outputs = get_target_names(y)
        return cls(rows, names, y_true, classes, outputs, groups, balanced, False, levels, missing)

    @property
    def is_classification(self) -> bool:
        return self.classes is not None

    @cached_property
    def targets(self) -> Array:
        """The values that a model is fitted to: one-hot classes, responses or their logarithms."""
        if self.classes is not None:
            return np.eye(len(self.classes))[self.y_true]
        return np.log(self.responses) if self.log_response else self.responses

    @cached_property
    def loss(self) -> Loss:
        """The task's loss on the standardized `targets`, under `weights`."""
        loss_type = SquaredLoss if self.classes is None else LogLoss
        return loss_type(self.targets.T.copy(), self.weights).standardize_targets()

    @property
    def strata(self) -> Array | None:
        """Each row's class index, by which folds are stratified; None for responses."""
        return None if self.classes is None else self.y_true

    @cached_property
    def responses(self) -> Array:
        return winsorize_residuals(self.X, self.y_true) if self.clip_responses else self.y_true

    @cached_property
    def clipped_responses(self) -> Array:
        """The responses, winsorized at the inlier range of these rows."""
        return np.clip(self.y_true, *find_inlier_range(self.y_true))

    @cached_property
    def huber_delta(self) -> Array:
        """For each target, the residual beyond which the loss that selects models is linear.

        It is a response's inlier range if a few rows hold extreme values, and else infinite.
        """
        if self.is_classification or self.X.ndim > 2:
            return np.full(self.targets.shape[1], np.inf)
        low, high = find_inlier_range(self.X)
        has_extreme_input = ((low > self.X) | (high < self.X)).any(axis=1)
        is_extreme = self.y_true != self.clipped_responses
        # Many extreme inputs are a property of the table, and must not hide an extreme response.
        counts = np.where(is_extreme.any(axis=0), is_extreme.sum(axis=0), has_extreme_input.sum())
        is_rare = (counts > 0) & (counts <= max(2, MAX_EXTREME_FRACTION * len(self.X)))
        ranges = np.ptp(self.clipped_responses, axis=0)
        return np.where(is_rare & (ranges > 0), ranges, np.inf)

    @property
    def has_rare_outliers(self) -> bool:
        return bool(np.isfinite(self.huber_delta).any())

    @cached_property
    def weights(self) -> Array:
        equal = np.ones(len(self.X))
        return compute_balanced_weights(self.targets, equal) if self.balanced else equal

    def select_rows(self, rows: Array) -> TrainingSet:
        arrays = {name: getattr(self, name) for name in _ROW_FIELDS}
        return replace(self, **{name: a[rows] for name, a in arrays.items() if a is not None})

    def add_sessions(self, sessions: Any) -> TrainingSet:
        """Number each pair of a group and one of `sessions`, unless that is None."""
        if sessions is None:
            return self
        require(
            np.shape(sessions) == (len(self.X),) and not pd.isna(sessions).any(),
            f"sessions needs a value for each of the {len(self.X)} rows",
        )
        codes = pd.factorize(np.asarray(sessions))[0] * len(self.X) + np.asarray(self.groups)
        return replace(self, sessions=pd.factorize(codes)[0])

    def select_inputs(self, network: Network) -> Array:
        """Return the columns or channels that `network` takes."""
        return self.X[..., [self._column_indices[name] for name in network.inputs]]

    @cached_property
    def _column_indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}


def _validate_rows(
    X: Any, missing: tuple[float, ...]
) -> tuple[Array, tuple[str, ...], dict[str, tuple[str, ...]]]:
    require(
        np.ndim(X) == 2 and 0 not in np.shape(X),
        f"X needs rows and columns, but its shape is {np.shape(X)}",
    )
    named = hasattr(X, "columns") and any(isinstance(column, str) for column in X.columns)
    names = tuple(map(str, X.columns)) if named else make_default_names(np.shape(X)[1])
    repeated = [name for name, count in Counter(names).items() if count > 1]
    require(not repeated, f"two columns of X have the same name: {repeated[:5]}")
    frame, levels = pd.DataFrame(X).set_axis(names, axis=1), {}
    for name in frame.select_dtypes(["category"]):
        column = frame[name].cat.remove_unused_categories()
        levels[name] = tuple(map(str, column.cat.categories))
        frame[name] = column.cat.codes.where(column.notna())
    try:
        rows = frame.to_numpy(np.float64, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise InputError(f"X must hold numbers, or columns of dtype category: {error}") from None
    infinite = np.isinf(rows).any(axis=0)
    require(not infinite.any(), f"column {names[infinite.argmax()]!r} holds an infinity")
    if missing:
        rows = np.where(np.isin(rows, missing) & ~np.isin(names, list(levels)), np.nan, rows)
    # A fixed memory layout gives the same rounding in every process.
    return np.ascontiguousarray(rows), names, levels
