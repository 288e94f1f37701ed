"""The scikit-learn estimator of a named `--model` and its settings, fitted as a path of one."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.utils.validation import has_fit_parameter

from sparsedeploy.errors import InputError, require
from sparsedeploy.estimators.clusterwise.clusterwise import ClusterwiseRegressor
from sparsedeploy.estimators.elm import ELMClassifier, ELMRegressor
from sparsedeploy.estimators.linear import LinearClassifier, LinearRegressor
from sparsedeploy.estimators.pls.plsda import SparsePLSDA
from sparsedeploy.estimators.pls.spls import SparsePLS, SparsePLSCV
from sparsedeploy.estimators.pruned_mlp.estimators import PrunedMLPClassifier, PrunedMLPRegressor
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.task import CLASSIFICATION, REGRESSION
from sparsedeploy.training.fitted_model import FittedModel
from sparsedeploy.training.hyperparameters import HYPERPARAMETERS, get_setting_names
from sparsedeploy.training.search.families import ModelPath, PathProblem

type Settings = Mapping[str, Any]

_ESTIMATOR_TYPES: dict[str, dict[str, Any]] = {
    CLASSIFICATION: {
        "elm": ELMClassifier,
        "mlp": PrunedMLPClassifier,
        "lasso": LinearClassifier,
        "ridge": LinearClassifier,
        "spls": SparsePLSDA,
    },
    REGRESSION: {
        "elm": ELMRegressor,
        "mlp": PrunedMLPRegressor,
        "lasso": LinearRegressor,
        "ridge": LinearRegressor,
        "spls": SparsePLSCV,
        "cw-spls": ClusterwiseRegressor,
    },
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "elm": {"alpha": "auto", "weight_range": "auto"},
    "lasso": {"alpha": "auto", "penalty": "l1"},
    "ridge": {"alpha": "auto", "penalty": "l2"},
    "cw-spls": {"clusters": "auto"},
}


def check_settings(settings: Settings, allowed: Collection[str], description: str) -> None:
    for name, value in settings.items():
        if name not in allowed:
            flag = "no-" * (value is False) + name.replace("_", "-")
            raise InputError(f"--{flag} does not apply to {description}")


def create_estimator(model: str, task_name: str, settings: Settings) -> Any:
    estimator_types = _ESTIMATOR_TYPES[task_name]
    require(
        model in estimator_types,
        f"--model={model} does not apply to a {task_name}; use one of auto, "
        + ", ".join(estimator_types),
    )
    check_settings(settings, get_setting_names(model), f"--model={model}")
    if model == "spls":
        return _create_sparse_pls(estimator_types[model], settings)
    parameters = _DEFAULTS.get(model, {}) | dict(settings)
    if settings.get("hidden") == "sparse":
        check_settings(settings, settings.keys() - {"weight_range"}, "--hidden 'sparse'")
    if settings.get("penalty") == "none":
        check_settings(settings, settings.keys() - {"alpha"}, "--penalty=none")
        parameters |= {"penalty": None, "alpha": 0.0}
    if local := {key: parameters.pop(key) for key in settings if key in get_setting_names("spls")}:
        if settings.get("local", "spls") != "spls":
            check_settings(local, (), f"--local {settings['local']!r}")
        parameters["local"] = _create_sparse_pls(SparsePLSCV, local)
    return estimator_types[model](**_rename_settings(parameters))


def _create_sparse_pls(estimator_type: Any, settings: Settings) -> Any:
    """`estimator_type` tunes whichever of `eta` and `components` is not given."""
    grid: dict[str, Any] = {"etas": (settings["eta"],)} if "eta" in settings else {}
    grid |= {"max_components": settings["components"]} if "components" in settings else {}
    if estimator_type is SparsePLSDA:
        check_settings(settings, {"eta", "components"}, "--model=spls for classes")
        return estimator_type(**grid)
    if (method := settings.get("method", "chun-keles")) == "le-cao":
        check_settings(settings, settings.keys() - {"eta"}, "--method=le-cao")
        require("keep_x" in settings, "--method=le-cao needs --keep-x")
    else:
        require(method == "chun-keles", f"--method must be chun-keles or le-cao, not {method!r}")
        check_settings(settings, {"eta", "components", "method"}, "--method=chun-keles")
        if len(grid) < 2:
            return estimator_type(**{"max_components": "auto", **grid}, scale_y=True, sparsest=True)
    return SparsePLS(**_rename_settings(settings))


def _rename_settings(settings: Settings) -> dict[str, Any]:
    return {HYPERPARAMETERS[key].metadata["parameter"] or key: settings[key] for key in settings}


def fit_estimator(problem: PathProblem, estimator: Any) -> ModelPath:
    training_set, preprocessing = problem.task.training_set, problem.preprocessing
    groups, design = training_set.groups, preprocessing.design
    fit_parameters = {
        name: value
        for name, value in {
            "groups": None if groups is None or np.ptp(groups) == 0 else groups,
            "covariates": preprocessing.unpenalized,
            "blocks": preprocessing.blocks or None,
        }.items()
        if value is not None and has_fit_parameter(estimator, name)
    }
    estimator = clone(estimator)
    if "random_state" in (parameters := estimator.get_params()):
        estimator.set_params(random_state=problem.seed)
    if training_set.balanced:
        estimator.set_params(class_weight="balanced")
    if preprocessing.linear_map is not None and parameters.get("gate") in ("auto", "density"):
        require(
            parameters["gate"] == "auto", "--gate 'density' cannot follow a filter; use 'plsda'"
        )
        estimator.set_params(gate="plsda")
    is_unscaled = parameters.get("standardize") is False and preprocessing.linear_map is None
    features = preprocessing.steps[-1]
    assert isinstance(features, Features)
    if is_unscaled:
        design = design * features.scale + features.center
    y = training_set.targets if training_set.strata is None else training_set.strata
    network = estimator.fit(design, y, **fit_parameters).to_network()
    scaling = network.features
    if is_unscaled:
        center, scale = (scaling.center - features.center) / features.scale, 1 / features.scale
        scaling = replace(scaling, center=center, scale=scale)
    return {0: FittedModel(network.training["model"], network.layers, scaling, network.training)}


def fit_clusterwise(problem: PathProblem, cluster_count: int) -> ModelPath:
    """Fit a clusterwise estimator once, and return it with the soft and with the hard rule."""
    gate = "density" if problem.preprocessing.linear_map is None else "plsda"
    estimator = ClusterwiseRegressor("spls", cluster_count, gate=gate, rule="soft")
    soft = fit_estimator(problem, estimator)[0]
    training = soft.training | {"settings": soft.training["settings"] | {"rule": "hard"}}
    layers: Any = soft.layers
    return {0: soft, 1: replace(soft, layers=(replace(layers[0], rule="hard"),), training=training)}
