"""Models trained with scikit-learn, as Networks."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_classifier
from sklearn.cross_decomposition import PLSRegression
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.impute import SimpleImputer
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler
from sklearn.utils.validation import check_is_fitted

from sparsedeploy.errors import InputError, require
from sparsedeploy.importers.chain import Chain, sample_rows, start_chain
from sparsedeploy.network.layers import compute_softmax
from sparsedeploy.network.model import Network

SUPPORTED = (
    "it takes SimpleImputer, scalers, PCA, TruncatedSVD and LinearDiscriminantAnalysis, and then a "
    "linear regression, a logistic regression, LDA, PLSRegression or a multi-layer perceptron"
)
TOLERANCE = 1e-5  # Relative to the largest prediction. A model fitted in float32 meets it.


def from_sklearn(pipeline: Any, X: Any, y: Any = None) -> Network:
    """Convert a fitted scikit-learn model. A step that cannot be converted is refused by name.

    Parameters
    ----------
    pipeline : fitted estimator, Pipeline, GridSearchCV or RandomizedSearchCV
        Any of SimpleImputer, StandardScaler, MinMaxScaler, MaxAbsScaler, RobustScaler, PCA,
        TruncatedSVD and LinearDiscriminantAnalysis, followed by a linear or logistic regression,
        LinearDiscriminantAnalysis, PLSRegression or a multi-layer perceptron.
    X : array or data frame of shape (n_samples, n_features)
        The training rows, which give the inputs' names, ranges and fill values.
    y : array, series or data frame, default=None
        It gives the outputs' names, and a regression's RMSE. Without it the RMSE is 0, which makes
        the export's default tolerance the strictest.

    Returns
    -------
    network : Network
    """
    steps = list(_flatten_steps(pipeline))
    require(steps, f"from_sklearn was given no model: {SUPPORTED}")
    *transformers, model = steps
    chain, rows = start_chain(X, getattr(steps[0], "feature_names_in_", None))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "X does not have valid feature names")
            for step in transformers:
                chain = _append_transformer(chain, step)
            chain, labels = _append_checked_model(chain, step := model, sample_rows(rows))
    except (ValueError, AttributeError) as error:  # These include InputError and NotFittedError.
        raise InputError(f"from_sklearn cannot convert {type(step).__name__}: {error}") from None
    return chain.build_network(type(model).__name__, rows, y, labels)


def _flatten_steps(model: Any) -> Iterator[Any]:
    """Yield the steps of nested pipelines, with each search replaced by its `best_estimator_`."""
    if isinstance(model, Pipeline):
        for _, step in model.steps:
            yield from _flatten_steps(step)
    elif type(model).__module__.startswith("sklearn.model_selection"):
        require(
            hasattr(model, "best_estimator_"),
            f"from_sklearn cannot convert {type(model).__name__}: it has no best_estimator_; "
            "has it been fitted, with refit?",
        )
        yield from _flatten_steps(model.best_estimator_)
    elif model not in (None, "passthrough"):
        yield model


def _append_transformer(chain: Chain, step: Any) -> Chain:
    is_scaler = type(step) in (StandardScaler, RobustScaler, MaxAbsScaler, MinMaxScaler)
    is_lda = type(step) is LinearDiscriminantAnalysis
    require(is_scaler or is_lda or type(step) in (SimpleImputer, PCA, TruncatedSVD), SUPPORTED)
    require(not getattr(step, "clip", False), "clip=True is not supported")
    check_is_fitted(step)
    if type(step) is SimpleImputer:
        fill = step.statistics_.astype(np.float64)
        require(
            pd.isna(step.missing_values) and not step.add_indicator and np.isfinite(fill).all(),
            f"expected missing_values=nan, add_indicator=False and no empty column: {step!r}",
        )
        return chain.append_imputer(fill)
    bias = np.asarray(step.transform(np.zeros((1, chain.width))))[0]
    if is_scaler:
        scale = np.asarray(1 if step.scale_ is None else step.scale_, np.float64)
        return chain.append_affine(scale if type(step) is MinMaxScaler else 1 / scale, bias)
    weights = step.scalings_ if is_lda else step.components_.T
    if getattr(step, "whiten", False):
        weights = weights / np.sqrt(step.explained_variance_).clip(np.finfo(weights.dtype).eps)
    return chain.append_dense(weights[:, : len(bias)], bias)


def _append_checked_model(chain: Chain, model: Any, rows: np.ndarray) -> tuple[Chain, Any]:
    """Return the chain and the class labels, if any, after a check of the link function.

    An MLP names its link. A linear model's shows only in its predictions: Poisson regression has a
    logarithmic link, and one-versus-rest classifiers have no softmax.
    """
    is_mlp, inputs = type(model) in (MLPClassifier, MLPRegressor), chain(rows)
    is_linear = type(model).__module__.startswith("sklearn.linear_model")
    is_linear |= type(model) in (PLSRegression, LinearDiscriminantAnalysis)
    require(is_mlp or is_linear, SUPPORTED)
    check_is_fitted(model)
    if is_mlp:
        activation: Any = "sigmoid" if model.activation == "logistic" else model.activation
        for weights, bias in zip(model.coefs_[:-1], model.intercepts_, strict=False):
            chain = chain.append_dense(weights, bias).append_activation(activation)
        chain = chain.append_dense(model.coefs_[-1], model.intercepts_[-1])
    else:  # The intercept_ of PLSRegression omits the centring of X, so evaluate the model at 0.
        chain = chain.append_dense(np.atleast_2d(model.coef_).T)
        compute_scores = getattr(model, "decision_function", model.predict)
        chain = chain.append_affine(1, compute_scores(np.zeros_like(inputs[:1])))
    labels, link, actual, method = None, "identity", chain(rows), "predict"
    if is_classifier(model):
        labels, link = model.classes_, "logistic" if chain.width == 1 else "softmax"
        chain = chain.expand_binary_logit()
        actual, method = compute_softmax(chain(rows)), "predict_proba"
    expected = actual if is_mlp else getattr(model, method)(inputs).reshape(len(rows), -1)
    require(
        getattr(model, "out_activation_", link) == link
        and np.abs(actual - expected).max() <= TOLERANCE * np.abs(expected).max(),
        "its outputs are neither linear responses nor the softmax of exclusive classes",
    )
    return chain, labels
