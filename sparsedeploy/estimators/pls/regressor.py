"""The response scaling of the PLS and clusterwise regressors."""

from typing import Any

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.base import NetworkRegressor, describe_responses
from sparsedeploy.estimators.scaling import TargetScaler, compute_weighted_moments


class ScaledResponseRegressor(NetworkRegressor):
    """A regressor whose linear models are fitted on centred and scaled responses."""

    def _prepare_regression(self, X: Any, y: Any, *, scale_y: bool) -> tuple[Array, Array]:
        X, y = self._prepare_fit(X, y, min_rows=2)
        Y = self._build_loss(y).targets.T.copy()
        mean, std = compute_weighted_moments(Y)
        self._target_scaler = TargetScaler(mean, std if scale_y else np.full_like(std, std.max()))
        return X, self._target_scaler.transform(Y)

    @property
    def _error_unit(self) -> float:
        """The factor from scaled errors to response units; 1 if the responses' scales differ."""
        return 1.0 if np.ptp(self._target_scaler.scale) else float(self._target_scaler.scale[0])

    def _describe_target(self, Y: Array, predicted: Array) -> None:
        scale = self._target_scaler.scale
        self.target_ = describe_responses(self.target_names_, Y * scale, predicted * scale)
