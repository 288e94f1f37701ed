"""The values of `--model`, and the settings of each. The command line derives its options here."""

# `_declare_field` returns a dataclass field.

from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args

ModelName = Literal["auto", "elm", "mlp", "lasso", "ridge", "spls", "cw-spls", "periodic"]
MODELS = get_args(ModelName)
_PENALIZED, _PLS = ("elm", "lasso", "ridge"), ("spls", "cw-spls")


def _declare_field(text: str, *models: str, parameter: str | None = None) -> Any:
    """`parameter` is the estimators' name for the setting, if that differs."""
    return field(default=None, metadata={"help": text, "models": models, "parameter": parameter})


@dataclass(frozen=True, eq=False)
class Hyperparameters:
    """The settings of a named model without a budget."""

    alpha: float | Literal["auto"] | None = _declare_field(
        "the penalty's strength (auto).", *_PENALIZED
    )
    standardize: bool | None = _declare_field("whether to scale the inputs (yes).", *_PENALIZED)
    units: int | None = _declare_field(
        "hidden units to start from.", "elm", "mlp", parameter="n_hidden"
    )
    penalty: Literal["l1", "l2", "none"] | None = _declare_field("the penalty (l1).", "elm")
    activation: Literal["sigmoid", "tanh", "relu"] | None = _declare_field(
        "the activation function (sigmoid).", "elm"
    )
    hidden: Literal["dense", "sparse"] | None = _declare_field(
        "a sparse unit has few inputs (dense).", "elm"
    )
    weight_range: float | Literal["auto"] | None = _declare_field(
        "the maximum magnitude of a dense hidden weight (auto).", "elm"
    )
    refine: bool | None = _declare_field(
        "whether to train and prune the remaining weights (no).", "elm"
    )
    solver: Literal["newton", "gd"] | None = _declare_field(
        "gd is gradient descent (newton).", "elm"
    )
    steps: int | None = _declare_field("maximum solver iterations.", "elm", parameter="max_iter")
    eta: float | None = _declare_field("sparsity, from 0 to under 1 (tuned).", *_PLS)
    components: int | None = _declare_field(
        "maximum number of components (tuned).", *_PLS, parameter="n_components"
    )
    method: Literal["chun-keles", "le-cao"] | None = _declare_field(
        "which sparse PLS (chun-keles).", *_PLS
    )
    keep_x: int | None = _declare_field("for le-cao, inputs in each component.", *_PLS)
    keep_y: int | None = _declare_field("for le-cao, responses in each component (all).", *_PLS)
    clusters: int | Literal["auto"] | None = _declare_field(
        "the number of clusters (auto).", "cw-spls", parameter="n_clusters"
    )
    local: Literal["spls", "spls-le-cao", "pls", "lasso", "lasso-bic", "ridge", "ols"] | None = (
        _declare_field("each cluster's model (spls).", "cw-spls", parameter="local_model")
    )
    algorithm: Literal["stochastic", "batch", "em"] | None = _declare_field(
        "the clustering algorithm (stochastic).", "cw-spls"
    )
    in_sample: bool | None = _declare_field(
        "the published criterion, not out of fold (no).", "cw-spls"
    )
    gate: Literal["auto", "plsda", "density"] | None = _declare_field(
        "how a new row is assigned to a cluster (auto).", "cw-spls"
    )
    rule: Literal["auto", "hard", "soft"] | None = _declare_field(
        "one cluster's model, or a mixture (auto).", "cw-spls"
    )


HYPERPARAMETERS = {item.name: item for item in fields(Hyperparameters)}


def get_setting_names(model: str) -> set[str]:
    return {name for name, item in HYPERPARAMETERS.items() if model in item.metadata["models"]}
