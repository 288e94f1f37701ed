"""An immutable network builder that folds each affine operation into an adjacent layer."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from sparsedeploy.arrays import Array
from sparsedeploy.errors import InputError, require
from sparsedeploy.estimators.base import describe_responses, get_target_names
from sparsedeploy.network.heads import ClassificationHead, RegressionHead
from sparsedeploy.network.layers import Activation, Dense, apply_layers
from sparsedeploy.network.model import Network
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.network.training import Training

MAX_CHECK_ROW_COUNT = 1000


@dataclass(frozen=True, eq=False)
class Chain:
    """`layers(features(x)) * gain + shift`. The next layer absorbs `gain` and `shift`."""

    features: Features
    layers: tuple[Dense, ...] = ()
    gain: Array | float = 1.0
    shift: Array | float = 0.0

    @property
    def width(self) -> int:
        return self.layers[-1].n_outputs if self.layers else self.features.n_outputs

    @property
    def is_folded(self) -> bool:
        return bool(np.all(self.gain == 1) and not np.any(self.shift))

    @property
    def has_linear_output(self) -> bool:
        return bool(self.layers) and self.layers[-1].activation == "identity"

    def __call__(self, X: Array) -> Array:
        return apply_layers(self.layers, self.features(X)) * self.gain + self.shift

    def append_affine(self, gain: Any, shift: Any) -> Chain:
        """Append `x * gain + shift`, for scalars or vectors."""
        gain, shift = (np.asarray(values, np.float64).ravel() for values in (gain, shift))
        for values in (gain, shift):
            if len(values) > 1:
                self._require_width(len(values))
            require(np.isfinite(values).all(), "a scale or offset is NaN or infinite")
        gain, shift = self.gain * gain, self.shift * gain + shift
        if self.has_linear_output:
            *layers, last = self.layers
            folded = Dense(last.weights * gain, last.bias * gain + shift)
            return Chain(self.features, (*layers, folded))
        if self.layers or (gain <= 0).any():
            return Chain(self.features, self.layers, gain, shift)
        scale = self.features.scale / gain
        center = self.features.center - shift * scale
        return Chain(replace(self.features, center=center, scale=scale))

    def append_dense(self, weights: Any, bias: Any = 0.0) -> Chain:
        """Append `x @ weights + bias`. Two linear layers are merged unless that adds weights."""
        weights = np.asarray(weights, np.float64)
        self._require_width(len(weights))
        bias = np.ravel(bias) + np.broadcast_to(self.shift, self.width) @ weights
        layers, layer = self.layers, Dense(weights * np.reshape(self.gain, (-1, 1)), bias)
        if self.has_linear_output:
            last = layers[-1]
            merged = Dense(last.weights @ layer.weights, layer(last.bias[None])[0])
            if merged.n_weights <= last.n_weights + layer.n_weights:
                layers, layer = layers[:-1], merged
        return Chain(self.features, (*layers, layer))

    def append_activation(self, activation: Activation) -> Chain:
        *layers, last = self.ensure_linear_output().layers
        return Chain(self.features, (*layers, replace(last, activation=activation)))

    def select_outputs(self, indices: Array) -> Chain:
        """Keep only the outputs at `indices`."""
        require(
            ((indices >= -self.width) & (indices < self.width)).all(),
            f"the indices {indices.tolist()} are out of range for {self.width} columns",
        )
        if not (self.layers and self.is_folded):
            return self.append_dense(np.eye(self.width)[:, indices])
        *layers, last = self.layers
        last = replace(last, weights=last.weights[:, indices], bias=last.bias[indices])
        return Chain(self.features, (*layers, last))

    def ensure_linear_output(self) -> Chain:
        """An equivalent chain whose last layer is linear."""
        return self if self.has_linear_output else self.append_dense(np.eye(self.width))

    def expand_binary_logit(self) -> Chain:
        """Turn a single logit z into the two logits (0, z)."""
        *layers, last = self.ensure_linear_output().layers
        if last.n_outputs == 1:
            last = Dense(np.pad(last.weights, [(0, 0), (1, 0)]), np.pad(last.bias, (1, 0)))
        return Chain(self.features, (*layers, last))

    def append_imputer(self, fill: Any) -> Chain:
        """Append the replacement of NaN by `fill`."""
        require(
            not self.layers and self.is_folded,
            "missing values must be imputed before the first layer",
        )
        self._require_width(np.size(fill) if np.size(fill) > 1 else self.width)
        raw = np.ravel(fill) * self.features.scale + self.features.center
        return Chain(replace(self.features, fill=raw))

    def build_network(self, model: str, rows: Array, y: Any, labels: Any = None) -> Network:
        """A classifier if `labels` is given, and otherwise a regression with its RMSE on `rows`."""
        head: ClassificationHead | RegressionHead
        if labels is None:
            head = self._build_regression_head(rows, y)
        else:
            head = ClassificationHead("y" if y is None else get_target_names(y)[0], tuple(labels))
        training = Training(model=model, n_samples=len(rows))
        return Network((self.features,), self.ensure_linear_output().layers, head, training)

    def _build_regression_head(self, rows: Array, y: Any) -> RegressionHead:
        predicted = self(rows)
        y = predicted if y is None else y
        observed = np.asarray(y, np.float64)
        require(
            len(observed) == len(rows) and observed.size == predicted.size,
            f"y has the shape {observed.shape}, but the predictions have {predicted.shape}",
        )
        return describe_responses(get_target_names(y), observed, predicted)

    def _require_width(self, width: int) -> None:
        require(width == self.width, f"it takes {width} columns, but is given {self.width}")


def start_chain(X: Any, fitted_names: Any = None) -> tuple[Chain, Array]:
    """The identity chain, and `X` as a float64 array in the column order of `fitted_names`."""
    names = fitted_names
    if hasattr(X, "columns") and all(isinstance(column, str) for column in X.columns):
        names = X.columns if names is None else names
        missing = [name for name in names if name not in X.columns]
        require(not missing, f"X lacks columns that the model was fitted on: {missing[:5]}")
        X = X[list(names)]
    try:
        rows = pd.DataFrame(X).to_numpy(np.float64, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise InputError(f"X must be a table of numbers: {error}") from None
    require(rows.size, f"X has the empty shape {rows.shape}")
    require(not np.isinf(rows).any(), f"X has {np.isinf(rows).sum()} infinite values")
    if names is not None:
        require(len(names) == rows.shape[1], f"X has {rows.shape[1]} columns, not {len(names)}")
    features = Features.from_data(rows, None if names is None else list(names), standardize=False)
    return Chain(features), rows


def sample_rows(rows: Array) -> Array:
    """The rows on which a converted model is compared with the original."""
    return rows[:: 1 + len(rows) // MAX_CHECK_ROW_COUNT]
