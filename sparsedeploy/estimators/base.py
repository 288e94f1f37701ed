"""Base classes of the estimators: input validation, prediction and conversion to a Network."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import Tags, compute_class_weight
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_array, check_is_fitted, check_X_y, validate_data

from sparsedeploy.arrays import Array
from sparsedeploy.errors import require
from sparsedeploy.estimators.solver.losses import LogLoss, Loss, SquaredLoss
from sparsedeploy.estimators.validation import validate_parameters, validate_sample_weight
from sparsedeploy.network.heads import ClassificationHead, RegressionHead
from sparsedeploy.network.layers import Dense, Layer, apply_layers, compute_softmax
from sparsedeploy.network.model import Network
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.network.training import Training

MAX_CLASSES = 100
BATCH_ROWS = 512  # The hidden activations of one batch fit in the CPU cache.
_X_CHECKS = {"dtype": np.float64, "ensure_all_finite": "allow-nan"}


def _unwrap_float_frame(X: Any) -> Any:
    """Convert an all-float data frame to an array, avoiding slow per-column validation."""
    return X.to_numpy() if hasattr(X, "columns") and set(X.dtypes) == {np.dtype(float)} else X


def get_target_names(y: Any) -> tuple[str, ...]:
    """Return the names of a data frame or series; otherwise y, or y0, y1, ..."""
    if hasattr(y, "columns"):
        return tuple(map(str, y.columns))
    if getattr(y, "name", None) is not None:
        return (str(y.name),)
    shape = np.asarray(y).shape
    n_responses = shape[1] if len(shape) > 1 else 1
    return ("y",) if n_responses == 1 else tuple(f"y{index}" for index in range(n_responses))


def describe_responses(names: Sequence[str], y: Array, predicted: Array) -> RegressionHead:
    """Record each response's standard deviation and the RMSE of `predicted`."""
    y, predicted = y.reshape(len(y), -1), predicted.reshape(len(y), -1)
    rmse = np.sqrt(np.mean((y - predicted) ** 2, axis=0))
    return RegressionHead(tuple(names), y.std(axis=0), rmse)


class NetworkEstimator(BaseEstimator):
    """A scikit-learn estimator and dataclass that imputes medians and converts to a Network.

    A subclass's `fit` calls `_prepare_fit` and `_build_loss`, and sets `layers_` and `target_`.
    """

    _y_checks: ClassVar[dict[str, Any]] = {}
    features_: Features
    layers_: Sequence[Layer]
    target_: ClassificationHead | RegressionHead
    block_importances_: dict[str, float]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def to_network(self) -> Network:
        """Return the fitted model as a `Network`, which can be compacted, saved and exported."""
        check_is_fitted(self)
        return self._build_network(self.layers_)

    def _build_network(self, layers: Sequence[Layer]) -> Network:
        scalar_types = str | int | float | bool | None
        parameters = self.get_params(deep=False).items()
        settings = {name: value for name, value in parameters if isinstance(value, scalar_types)}
        settings.pop("n_jobs", None)  # The fitted model does not depend on n_jobs.
        record = self._build_training_record()
        record["settings"] = settings | record.get("settings", {})
        if getattr(self, "block_importances_", None):
            record["blocks"] = self.block_importances_
        record["n_samples"] = self.n_samples_
        return Network((self.features_,), tuple(layers), self.target_, record)

    def _build_training_record(self) -> Training:
        """Return the model's name and fitted hyperparameters, for the model file."""
        raise NotImplementedError

    def _build_loss(self, y: Array, sample_weight: Any = None) -> Loss:
        """Validate and encode the targets."""
        raise NotImplementedError

    def _fit_head(self, rows: Array, loss: Loss) -> None:
        """Complete `target_` from the standardised training rows and their unscaled loss."""

    def _prepare_fit(
        self, X: Any, y: Any, *, standardize: bool = True, min_rows: int = 1
    ) -> tuple[Array, Array]:
        """Validate the arguments, fit `features_`, and return the imputed, scaled X, and y."""
        validate_parameters(self)
        self.target_names_ = get_target_names(y)
        validate_data(self, X, y, skip_check_array=True)
        checks = _X_CHECKS | self._y_checks | {"ensure_min_samples": min_rows}
        X, y = check_X_y(_unwrap_float_frame(X), y, estimator=self, **checks)
        self.n_samples_, self.n_features_in_ = X.shape
        names = getattr(self, "feature_names_in_", None)
        self.features_ = Features.from_data(X, names, standardize=standardize)
        return self.features_.standardize(X), y

    def _standardize_inputs(self, X: Any) -> Array:
        check_is_fitted(self)
        checked = check_array(_unwrap_float_frame(X), estimator=self, **_X_CHECKS)
        validate_data(self, X, reset=False, skip_check_array=True)
        return self.features_.standardize(checked)

    def _convert_to_data_units(self, layer: Dense) -> tuple[Array, Array]:
        """Return the coefficients (outputs, features) and intercepts of `layer` on raw inputs."""
        coef = layer.weights.T / self.features_.scale
        return coef, layer.bias - coef @ self.features_.center

    def _compute_outputs(self, rows: Array) -> Array:
        """Return the logits or responses of standardised rows."""
        batches = np.array_split(rows, 1 + len(rows) // BATCH_ROWS)
        return np.concatenate([apply_layers(self.layers_, batch) for batch in batches])


class NetworkClassifier(ClassifierMixin, NetworkEstimator):
    def decision_function(self, X: Any) -> Array:
        """Return the second class's logit or, with more than two classes, all logits."""
        logits = self._compute_outputs(self._standardize_inputs(X))
        return logits[:, 1] if len(self.classes_) == 2 else logits

    def predict_proba(self, X: Any) -> Array:
        """Return each class's probability, in the order of `classes_`."""
        return compute_softmax(self._compute_outputs(self._standardize_inputs(X)))

    def predict(self, X: Any) -> Array:
        """Return each row's most probable class."""
        class_indices = self._compute_outputs(self._standardize_inputs(X)).argmax(axis=1)
        return self.classes_[class_indices]

    def _build_loss(self, y: Array, sample_weight: Any = None) -> LogLoss:
        """Return the loss of one-hot targets, under the sample weights times the class weights."""
        check_classification_targets(y)
        self.classes_ = unique_labels(y)
        count = len(self.classes_)
        require(count > 1, f"y has only one class, {y[0]}; the minimum is 2")
        require(count <= MAX_CLASSES, f"y has {count} classes; the maximum is {MAX_CLASSES}")
        self.target_ = ClassificationHead(self.target_names_[0], tuple(self.classes_))
        targets = (self.classes_[:, None] == y).astype(np.float64)
        weights = validate_sample_weight(sample_weight, len(y))
        class_weight = getattr(self, "class_weight", None)
        if class_weight == "balanced":
            return LogLoss(targets, compute_balanced_weights(targets.T, weights))
        require(
            isinstance(class_weight, dict | None),
            f"class_weight must be 'balanced', a dict or None, not {class_weight!r}",
        )
        class_weights = compute_class_weight(class_weight, classes=self.classes_, y=y)
        require((class_weights > 0).all(), f"class_weight must be positive, not {class_weight!r}")
        return LogLoss(targets, weights * (class_weights @ targets))


def compute_balanced_weights(one_hot: Array, weights: Array) -> Array:
    """Rescale `weights` so that all present classes have equal totals, preserving the sum."""
    class_totals = weights @ one_hot
    return weights * weights.sum() / (np.count_nonzero(class_totals) * (one_hot @ class_totals))


class NetworkRegressor(MultiOutputMixin, RegressorMixin, NetworkEstimator):
    _y_checks: ClassVar[dict[str, Any]] = {"multi_output": True, "y_numeric": True}

    def predict(self, X: Any) -> Array:
        """Return the responses, as a vector if `fit` received a vector."""
        responses = self._compute_outputs(self._standardize_inputs(X))
        return responses[:, 0] if self._is_vector else responses

    def _build_loss(self, y: Array, sample_weight: Any = None) -> SquaredLoss:
        self._is_vector = y.ndim == 1
        targets = np.ascontiguousarray(y.reshape(len(y), -1).T, dtype=np.float64)
        return SquaredLoss(targets, validate_sample_weight(sample_weight, len(y)))

    def _fit_head(self, rows: Array, loss: Loss) -> None:
        fitted = self._compute_outputs(rows)
        self.target_ = describe_responses(self.target_names_, loss.targets.T, fitted)
