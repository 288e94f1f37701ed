"""The model families that each value of `--model` searches."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sparsedeploy.estimators.pruned_mlp.path import LINEAR_PRESET, MLP_PRESETS
from sparsedeploy.estimators.pruned_mlp.pruning import PRUNING_SIZES
from sparsedeploy.task import CLASSIFICATION, REGRESSION
from sparsedeploy.training import named_models
from sparsedeploy.training.search import families
from sparsedeploy.training.search.budget import Budget
from sparsedeploy.training.search.cross_validation import ModelFamily
from sparsedeploy.training.tasks import Task

PERIODIC = "periodic"  # It reads windows and not a design matrix, so it has a search of its own.
PRUNED_LINEAR = "pruned linear"  # The name under "auto" of an MLP with no hidden unit left.
# The cost of an input, in weights: its load alone, or with its encoding.
INPUT_LOAD_COST, INPUT_ENCODING_COST = 0.5, 8.0
MIN_MLP_ROWS = 120  # With fewer, the gain of a trained hidden layer is within the noise.
MIN_SPLIT_LASSO_COLUMNS = 101  # From here, a subset of the columns is likely to be redundant.
MAX_DENSE_INPUTS = 2000  # More inputs saturate the ELM's dense units.
# Above this many rows times (classes - 1), the ELM's Newton steps take longer than a better MLP.
MAX_ELM_LOGITS = 10_000
MAX_PLSDA_CLASSES = 20  # The logistic link's weight count is quadratic in the class count.
RFE_INPUT_COUNTS = (96, 64, 48, 32, 24, 16, 12, 10, 8, 6, 5, 4, 3, 2, 1)
WINDOW_WEIGHT_COUNTS = PRUNING_SIZES[10:32:3]  # From 240 down, so that a model takes a few KB.
_WINDOW_MLP_PRESETS = {CLASSIFICATION: MLP_PRESETS[3], REGRESSION: MLP_PRESETS[1]}
_SPARSE_PLS_VARIANTS: dict[str, list[dict[str, Any]]] = {
    CLASSIFICATION: [{}, {"etas": (0.9, 0.95, 0.99)}],
    REGRESSION: [{"sparsest": False}, {"sparsest": True}],
}


@dataclass(frozen=True)
class SearchContext:
    """What the choice of families depends on. Column roles are covariates and blocks."""

    task: Task
    budget: Budget
    has_column_roles: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """(rows, columns), or (windows, window, channels)."""
        return self.task.training_set.X.shape

    @property
    def max_columns(self) -> int | None:
        """For windows, `max_inputs` counts channels, and the preprocessor enforces it."""
        return self.budget.inputs if len(self.shape) == 2 else None

    def build_family(
        self, name: str, fit: Callable[..., families.ModelPath], *arguments: Any, **traits: bool
    ) -> ModelFamily:
        """Return the family that calls `fit(problem, *arguments)`."""
        fit_path = partial(families.fit_path, fit, arguments, self.max_columns)
        return ModelFamily(name, fit_path, **traits)


def build_families(
    model: str, settings: named_models.Settings, context: SearchContext
) -> list[ModelFamily]:
    """A named kind without a budget gives one family of one model."""
    if model == "auto" or context.budget.limits:
        description = "--model=auto" if model == "auto" else "a search under a budget"
        named_models.check_settings(settings, (), description)
    if model == "auto":
        return (_build_table_families if len(context.shape) == 2 else _build_window_families)(
            context
        )
    estimator = named_models.create_estimator(model, context.task.name, settings)
    if context.budget.limits:
        return _FAMILY_BUILDERS[model](context)
    traits = {"is_slow": model in ("elm", "mlp", "cw-spls"), "is_single_model": True}
    return [context.build_family(model, named_models.fit_estimator, estimator, **traits)]


def _build_table_families(context: SearchContext) -> list[ModelFamily]:
    """Fewer rows get fewer families, because they cannot rank many."""
    (row_count, column_count), budget = context.shape, context.budget
    class_count = context.task.head.class_count
    result = [_build_ridge_families(context)[0], _build_lasso_families(context)[0]]
    if column_count >= MIN_SPLIT_LASSO_COLUMNS and not budget.limits:
        result.append(context.build_family("split lasso", families.fit_split_lasso, is_slow=True))
    if budget.limits or (class_count - 1) * row_count <= MAX_ELM_LOGITS:
        dense_elm, sparse_elm = _build_elm_families(context)
        if column_count <= MAX_DENSE_INPUTS:
            result.append(dense_elm)
        if column_count <= MAX_DENSE_INPUTS or row_count >= MIN_MLP_ROWS:
            result.append(replace(sparse_elm, must_win_screening=not budget.limits))
    if budget.needs_compiler:
        result.append(replace(_build_mlp_family(context, LINEAR_PRESET), name=PRUNED_LINEAR))
    if row_count >= MIN_MLP_ROWS:
        result += _build_mlp_families(context, PRUNED_LINEAR)
    if not class_count:
        stepwise = context.build_family("stepwise linear", families.fit_stepwise)
        return [*result, stepwise, *_build_clusterwise_families(context, must_win_screening=True)]
    if context.has_column_roles:
        return result + _build_sparse_pls_families(context)
    if class_count <= MAX_PLSDA_CLASSES and not budget.limits:
        result.append(context.build_family("pls", families.fit_plsda))
    return result


def _build_window_families(context: SearchContext) -> list[ModelFamily]:
    """Window features are already nonlinear, and small models generalize best to new subjects."""
    result, needs_compiler = _build_ridge_families(context)[:1], context.budget.needs_compiler
    if context.task.head.class_count:
        result.append(context.build_family("lda", families.fit_lda, is_fast=True))
    presets = {PRUNED_LINEAR: LINEAR_PRESET} if needs_compiler else {}
    if context.shape[0] >= MIN_MLP_ROWS:
        presets["mlp"] = _WINDOW_MLP_PRESETS[context.task.name]
    pruning = {"sizes": WINDOW_WEIGHT_COUNTS if needs_compiler else WINDOW_WEIGHT_COUNTS[:1]}
    return result + [
        context.build_family(name, families.fit_mlp, preset, pruning, PRUNED_LINEAR)
        for name, preset in presets.items()
    ]


def _build_ridge_families(context: SearchContext) -> list[ModelFamily]:
    """The first uses as many inputs as are allowed, and a second offers fewer."""
    limit, fit = context.max_columns or context.shape[-1], families.fit_rfe_ridge
    arguments: Any = (fit, [limit]) if limit < context.shape[-1] else (families.fit_ridge,)
    result = [context.build_family("ridge", *arguments, is_fast=True)]
    if (counts := [k for k in RFE_INPUT_COUNTS if k < limit]) and context.budget.needs_compiler:
        result.append(context.build_family("ridge", fit, counts))
    return result


def _build_lasso_families(context: SearchContext) -> list[ModelFamily]:
    fits = families.fit_lasso, families.fit_relaxed_lasso
    return [context.build_family("lasso", fit) for fit in fits]


def _build_elm_families(context: SearchContext) -> list[ModelFamily]:
    is_slow = context.shape[-1] > context.shape[0] or context.task.head.class_count > 0
    return [
        context.build_family("elm", families.fit_elm, "dense", is_slow=is_slow),
        context.build_family("sparse elm", families.fit_elm, "sparse", is_slow=True),
    ]


def _build_mlp_family(
    context: SearchContext, preset: Any, linear_name: str = PRUNED_LINEAR
) -> ModelFamily:
    price = INPUT_LOAD_COST if context.budget.entry == "predict" else INPUT_ENCODING_COST
    pruning = {"input_price": price} if context.budget.limits else {"sizes": PRUNING_SIZES[:15:4]}
    return context.build_family("mlp", families.fit_mlp, preset, pruning, linear_name, is_slow=True)


def _build_mlp_families(context: SearchContext, linear_name: str = "mlp") -> list[ModelFamily]:
    """A budget gets every hyperparameter set, because each is the best at some size."""
    presets = MLP_PRESETS if context.budget.limits else (MLP_PRESETS[0], MLP_PRESETS[-1])
    return [_build_mlp_family(context, preset, linear_name) for preset in presets]


def _build_sparse_pls_families(context: SearchContext) -> list[ModelFamily]:
    if context.task.name == REGRESSION and not context.has_column_roles:
        return [context.build_family("spls", families.fit_sparse_pls)]
    estimators = (
        named_models.create_estimator("spls", context.task.name, {}).set_params(**parameters)
        for parameters in _SPARSE_PLS_VARIANTS[context.task.name]
    )
    return [context.build_family("spls", named_models.fit_estimator, item) for item in estimators]


def _build_clusterwise_families(context: SearchContext, **traits: bool) -> list[ModelFamily]:
    """Sparse PLS is included as the case of one cluster."""
    return [
        context.build_family("cw-spls", named_models.fit_clusterwise, count, is_slow=True, **traits)
        for count in ((2,) if context.shape[0] < MIN_MLP_ROWS else (2, 3))
    ] + _build_sparse_pls_families(context)


_FAMILY_BUILDERS: dict[str, Callable[[SearchContext], list[ModelFamily]]] = {
    "elm": _build_elm_families,
    "mlp": _build_mlp_families,
    "lasso": _build_lasso_families,
    "ridge": _build_ridge_families,
    "spls": _build_sparse_pls_families,
    "cw-spls": _build_clusterwise_families,
}
