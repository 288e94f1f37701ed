"""scikit-learn estimators over windows of raw samples, shaped as sktime's and aeon's are."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, clone, is_classifier
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, has_fit_parameter

from sparsedeploy.arrays import Array
from sparsedeploy.errors import require
from sparsedeploy.estimators.linear import LinearClassifier, LinearRegressor
from sparsedeploy.estimators.training_set import TrainingSet
from sparsedeploy.estimators.validation import draw_seed
from sparsedeploy.estimators.windows.preprocessor import fit_window_scaling
from sparsedeploy.estimators.windows.selection import FeatureBudget, FeatureSelector
from sparsedeploy.network.model import Network
from sparsedeploy.network.preprocessing.features import make_default_names
from sparsedeploy.network.preprocessing.windows import check_equal_lengths, impute_windows


class _WindowEstimator(BaseEstimator):
    _linear_type: type  # The default `estimator`.

    def __init__(
        self,
        estimator: Any = None,
        *,
        n_units: int = 32,
        hop: int | None = None,
        max_channels: int | None = None,
        channels: Any = None,
        any_orientation: Any = None,
        random_state: Any = None,
    ) -> None:
        self.estimator = estimator
        self.n_units = n_units
        self.hop = hop
        self.max_channels = max_channels
        self.channels = channels
        self.any_orientation = any_orientation
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.three_d_array = True
        return tags

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Select the window features, and fit the estimator to them.

        Parameters
        ----------
        X : array of shape (n_windows, n_channels, n_samples) or (n_windows, n_samples)
            The windows. A missing sample, NaN, repeats the one before it.
        y : array of shape (n_windows,) or (n_windows, n_responses)
            The label of each window.
        groups : array of shape (n_windows,), optional
            The subject or recording of each window, for the estimator's own cross-validation.
            Pass it whenever windows overlap.

        Returns
        -------
        self
        """
        require(self.n_units >= 1, f"n_units must be at least 1, not {self.n_units}")
        require(
            self.max_channels is None or self.max_channels >= 1,
            f"max_channels must be positive, not {self.max_channels}",
        )
        X = _transpose_to_time_major(X)
        names = make_default_names(X.shape[2]) if self.channels is None else tuple(self.channels)
        require(
            len(names) == X.shape[2],
            f"X has {X.shape[2]} channels, but channels has {len(names)} names",
        )
        training_set = TrainingSet.from_data(
            np.zeros((len(X), 1)), y, is_classification=is_classifier(self)
        )
        X = impute_windows(X, names)
        samples, orientation = X.reshape(-1, len(names)), self.any_orientation
        windows = fit_window_scaling(
            samples, names, X.shape[1], self.hop, any_orientation=orientation
        )
        budget = FeatureBudget(self.n_units, self.max_channels)
        seed = draw_seed(self.random_state)
        selector = FeatureSelector(windows, replace(training_set, X=X, names=names), budget, seed)
        self.windows_ = replace(windows, units=tuple(selector.select_features(budget)))

        model = self._linear_type("l2", "auto", random_state=seed)
        model = model if self.estimator is None else clone(self.estimator)
        fit_options = {"groups": groups} if has_fit_parameter(model, "groups") else {}
        self.estimator_ = model.fit(self._compute_features(X), y, **fit_options)
        return self

    def transform(self, X: Any) -> pd.DataFrame:
        """Compute the window features, with their descriptions as column names."""
        check_is_fitted(self)
        X = _transpose_to_time_major(X)
        expected_shape = len(self.windows_.channels), self.windows_.window
        require(
            X.shape[:0:-1] == expected_shape,
            f"the model takes (channels, samples) of {expected_shape}, but X has {X.shape[:0:-1]}",
        )
        return self._compute_features(self.windows_.select(X))

    def predict(self, X: Any) -> Array:
        """Each window's class or responses."""
        features = self.transform(X)
        return self.estimator_.predict(features)

    def to_network(self) -> Network:
        """The fitted model. As its ONNX graph does, it takes (windows, samples, channels)."""
        check_is_fitted(self)
        require(
            hasattr(self.estimator_, "to_network"),
            f"{type(self.estimator_).__name__} is not an estimator of sparsedeploy's",
        )
        network = self.estimator_.to_network()
        windows = self.windows_.select_outputs(np.isin(self.windows_.unit_names, network.inputs))
        return replace(network, preprocessing=(windows, *network.preprocessing))

    def _compute_features(self, X: Array) -> pd.DataFrame:
        return pd.DataFrame(self.windows_(X), columns=self.windows_.unit_names)


class WindowClassifier(ClassifierMixin, _WindowEstimator):
    """Classifies windows of raw samples from a few selected random window features.

    Parameters
    ----------
    estimator : estimator, default: ``LinearClassifier("l2", "auto")``
        The model that is fitted to the window features.
    n_units : int, default=32
        The number of window features to select.
    hop : int, default: half the window
        The samples between the starts of two windows on the device.
    max_channels : int, optional
        The maximum number of channels that the features may read.
    channels : sequence of str, default: x0, x1, ...
        The channels' names.
    any_orientation : str or sequence of str, optional
        Triples of channels, such as "ax,ay,az", whose common rotation must not change a score.
    random_state : int, RandomState or None, default=None
        Seeds the sampling of candidate features.

    Attributes
    ----------
    windows_ : Windows
        The window features. ``unit_names`` describes them, and ``names`` lists the channels read.
    estimator_ : estimator
        The fitted model.
    classes_ : array of shape (n_classes,)
        The labels, in the order of ``predict_proba``.
    """

    _linear_type = LinearClassifier

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        check_classification_targets(y)
        return super().fit(X, y, groups)

    @property
    def classes_(self) -> Array:
        return self.estimator_.classes_

    def predict_proba(self, X: Any) -> Array:
        """Each window's probability of each class."""
        features = self.transform(X)
        return self.estimator_.predict_proba(features)


class WindowRegressor(RegressorMixin, _WindowEstimator):
    """Predicts one or more responses for each window of raw samples.

    The parameters and attributes are those of `WindowClassifier`, without ``classes_``. The default
    `estimator` is ``LinearRegressor("l2", "auto")``.
    """

    _linear_type = LinearRegressor


def _transpose_to_time_major(X: Any) -> Array:
    """From sktime's order of axes to a device's: (windows, samples, channels)."""
    check_equal_lengths(X, time_axis=-1)
    X = check_array(X, dtype=np.float32, allow_nd=True, ensure_all_finite="allow-nan")
    require(X.ndim <= 3, f"X must be shaped (windows, channels, samples), not {X.shape}")
    return X[:, :, None] if X.ndim == 2 else X.transpose(0, 2, 1)
