"""The training options. Each is declared once, as a field with its default, and validated here.

`search` documents them. A field added to a record becomes a keyword of `search` and `train`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from sparsedeploy.backends.cores import resolve_core
from sparsedeploy.errors import InputError, format_suggestion, require
from sparsedeploy.estimators.folds import N_FOLDS, Fold
from sparsedeploy.estimators.validation import draw_seed
from sparsedeploy.task import ANOMALY, CLASSIFICATION, REGRESSION
from sparsedeploy.training.adaptation import AdaptationOptions
from sparsedeploy.training.conformal import IntervalOptions
from sparsedeploy.training.events import EventOptions
from sparsedeploy.training.hyperparameters import MODELS, Hyperparameters, ModelName
from sparsedeploy.training.novelty.fitting import check_unknown_rate
from sparsedeploy.training.search.budget import Budget
from sparsedeploy.training.threshold import ThresholdOptions
from sparsedeploy.verification.entries import select_entries


@dataclass(frozen=True, eq=False)
class DataOptions:
    """How `X` and `y` become a training set with cross-validation folds."""

    groups: Any = None
    task: str | None = None
    normal: Any = None
    folds: int | Sequence[Fold] = N_FOLDS
    order: Any = None
    class_weight: str | None = None
    missing: Sequence[float] = ()

    def __post_init__(self) -> None:
        require(
            self.task in (None, CLASSIFICATION, REGRESSION, ANOMALY),
            f"--task must be {CLASSIFICATION}, {REGRESSION} or {ANOMALY}, not {self.task!r}",
        )
        require(
            self.normal is None or self.task == ANOMALY,
            f"--normal {self.normal} needs --task={ANOMALY}",
        )
        require(
            self.class_weight in (None, "balanced"),
            f"--class-weight must be 'balanced', not {self.class_weight!r}",
        )
        require(
            isinstance(self.folds, Integral) or hasattr(self.folds, "__iter__"),
            f"--folds must be an integer or a list of (train, test) indices, not {self.folds!r}",
        )


@dataclass(frozen=True, eq=False)
class PreprocessingOptions:
    """The candidate transformations of the columns and of the responses."""

    transform: str | Sequence[str] | None = None
    log_response: bool | None = None
    covariates: str | Sequence[str] = ()
    blocks: Mapping[str, Sequence[str]] | None = None

    @property
    def has_column_roles(self) -> bool:
        return bool(self.covariates or self.blocks)


@dataclass(frozen=True, eq=False)
class WindowOptions:
    """How recordings are segmented. Without `window`, the input is a table."""

    window: int | str | None = None
    hop: int | str | None = None
    rate: float | None = None
    recordings: Any = None
    smooth: int = 1
    pad: bool = False
    any_orientation: str | Sequence[str | Sequence[str]] | None = None
    events: bool | None = None

    def __post_init__(self) -> None:
        require(
            self.rate is None or (isinstance(self.rate, Real) and 0 < self.rate < math.inf),
            f"--rate must be a positive number of samples per second, not {self.rate!r}",
        )
        require(
            isinstance(self.smooth, Integral), f"--smooth must be an integer, not {self.smooth!r}"
        )
        if self.events and self.window is not None:
            require(self.rate, "--events needs --rate, to count false alarms per hour")
            require(self.smooth == 1, f"--smooth {self.smooth} conflicts with --events")
        if self.window is None:
            require(self.hop is None, f"--hop={self.hop} needs --window")
            require(self.rate is None, f"--rate {self.rate} needs --window")
            require(self.smooth == 1, f"--smooth {self.smooth} needs --window")
            require(self.recordings is None, "recordings needs --window")
            require(not self.pad, "--pad needs --window")
            require(not self.any_orientation, "--any-orientation needs --window")
            require(self.events is None, "--events and --no-events need --window")


@dataclass(frozen=True, eq=False)
class NoveltyOptions:
    """The novelty detector's false-positive rate."""

    unknown_rate: float = 0.01

    def __post_init__(self) -> None:
        check_unknown_rate(self.unknown_rate)


@dataclass(frozen=True, eq=False)
class BudgetOptions:
    """The resource limits, and the core and entry point that they refer to."""

    max_inputs: int | None = None
    max_flash: int | None = None
    max_ram: int | None = None
    max_cycles: int | None = None
    core: str | None = None
    chip: str | None = None
    entry: str | None = None
    encoder: bool = True

    def build_budget(self) -> Budget:
        require(
            self.encoder or self.entry in (None, "predict"),
            f"--no-encoder means --entry=predict, which conflicts with --entry={self.entry}",
        )
        limits = self.max_inputs, self.max_flash, self.max_ram, self.max_cycles
        core = resolve_core(self.core, self.chip) or Budget.core
        return Budget(*limits, core, self.chip, self.entry if self.encoder else "predict")


@dataclass(frozen=True, eq=False)
class SearchKeywords(
    Hyperparameters,
    IntervalOptions,
    AdaptationOptions,
    EventOptions,
    NoveltyOptions,
    ThresholdOptions,
    WindowOptions,
    PreprocessingOptions,
    BudgetOptions,
    DataOptions,
):
    """The union of the records. Its constructor only serves as the signature of `train`."""

    model: ModelName = "auto"
    random_state: Any = None
    progress: Callable[[str], None] | None = None
    n_jobs: int | None = None


@dataclass(frozen=True, eq=False)
class TrainingOptions:
    """All options of one search. `hyperparameters` are those of the named `model`."""

    data: DataOptions
    preprocessing: PreprocessingOptions
    windows: WindowOptions
    events: EventOptions
    threshold: ThresholdOptions
    novelty: NoveltyOptions
    intervals: IntervalOptions
    adaptation: AdaptationOptions
    budget: Budget
    model: str
    hyperparameters: Mapping[str, Any]
    seed: int


def parse_options(
    model: str = "auto", random_state: Any = None, **keywords: Any
) -> TrainingOptions:
    """Distribute the keywords of `search` over the records. A value of None selects the default."""
    valid_names = {field.name for field in fields(SearchKeywords)}
    if name := min(keywords.keys() - valid_names, default=None):
        raise InputError(f"unknown keyword argument {name!r}{format_suggestion(name, valid_names)}")
    require(model in MODELS, f"--model must be one of {', '.join(MODELS)}, not {model!r}")
    values = {name: value for name, value in keywords.items() if value is not None}

    def build_record[Record](record_type: type[Record]) -> Record:
        names = values.keys() & record_type.__annotations__
        return record_type(**{name: values.pop(name) for name in names})

    budget_options, windows = build_record(BudgetOptions), build_record(WindowOptions)
    adaptation = build_record(AdaptationOptions)
    adaptation.check_conflicts(model, values)
    budget = budget_options.build_budget()
    select_entries(windows.window is not None, [budget.entry] if budget.entry else None)
    require(
        budget.limits
        or model == "auto"
        or not (budget_options.core or budget.chip or budget.entry),
        "--core, --chip, --entry and --no-encoder apply to a budget or to --model=auto, "
        f"not to --model={model} without a budget",
    )
    # With --events, --sensitivity and --positive refer to events, and not to windows.
    if windows.events:
        require(
            "specificity" not in values, "--events takes --false-alarms-per-hour, not --specificity"
        )
    else:
        require("refractory" not in values, "--refractory needs --events")
        require("false_alarms_per_hour" not in values, "--false-alarms-per-hour needs --events")
    return TrainingOptions(
        events=build_record(EventOptions) if windows.events else EventOptions(),
        data=build_record(DataOptions),
        preprocessing=build_record(PreprocessingOptions),
        windows=windows,
        threshold=build_record(ThresholdOptions),
        novelty=build_record(NoveltyOptions),
        adaptation=adaptation,
        intervals=build_record(IntervalOptions),
        budget=budget,
        model=model,
        hyperparameters=values,
        seed=int(random_state) if isinstance(random_state, Integral) else draw_seed(random_state),
    )
