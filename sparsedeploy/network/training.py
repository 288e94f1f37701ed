"""The `training` block of a model file: aggregates that say how a model came about, never rows.

Every key is optional, and every value is plain JSON with finite numbers.
"""

from typing import Any, NotRequired, TypedDict


class Counts(TypedDict):
    inputs: int
    units: int
    weights: int


class RocCurve(TypedDict):
    """A ROC curve on a fixed grid of false-positive rates."""

    label: str
    false_positive_rate: list[float]
    true_positive_rate: list[float]


class EventScores(TypedDict):
    event_count: int
    hours: float
    event_recall: float
    event_precision: float
    false_alarms_per_hour: float
    latency_seconds: float


class Validation(TypedDict, total=False):
    """The whole procedure, cross-validated. `spread` is the standard deviation over folds."""

    metric: str
    score: float
    spread: float
    baseline: float
    folds: int
    split: str
    within_subjects: bool
    few_groups: bool
    other_scores: dict[str, float]
    recall: dict[str, float]
    confusion: list[list[int]]
    roc: list[RocCurve]
    events: EventScores


class PenaltyPath(TypedDict):
    """Cross-validated loss, its standard error and the units alive, for each penalty tried."""

    metric: str
    alphas: list[float]
    scores: list[float]
    errors: list[float]
    units: list[int]
    chosen: float


class ClusterCount(TypedDict):
    """One row of the table against K, with the best gate and rule at that K."""

    n_clusters: int
    fit_rmse: float
    cv_rmse: float
    cv_error: float
    gate: str
    rule: str


class Transfer(TypedDict):
    """`method` is "reference", "labels" or "batch", and `corrections` has each one's weight.

    The errors are each output's RMSE on the standards, which are held out for `errors_after`.
    """

    method: str
    sample_count: int
    corrections: dict[str, float]
    errors_before: NotRequired[list[float]]
    errors_after: NotRequired[list[float]]


class Clusters(TypedDict, total=False):
    labels: list[int]  # Of the training rows. `save` omits them.
    sizes: list[int]
    history: list[float]
    table: list[ClusterCount]


class TradeoffRow(TypedDict, total=False):
    """One point of the trade-off between score and cost."""

    model: str
    score: float
    error: float
    inputs: int
    weights: int
    flash: int
    ram: int
    cycles: int
    fits: bool
    chosen: bool


class Tradeoff(TypedDict):
    metric: str
    core: str
    measured: bool
    candidates: list[TradeoffRow]


class Threshold(TypedDict):
    threshold: float
    sensitivity: NotRequired[float]
    specificity: NotRequired[float]
    event_recall: NotRequired[float]
    false_alarms_per_hour: NotRequired[float]


class Resampling(TypedDict, total=False):
    """The share of `fits` on other rows that select each input, and the clusters' stability."""

    fits: int
    selected: dict[str, float]
    selected_by_cluster: list[dict[str, float]]
    stability: list[float]


class GuardRecord(TypedDict):
    """`rate` is the requested fraction of unknown rows, and `held_out_rate` the cross-validated."""

    rate: float
    held_out_rate: NotRequired[float]


class Training(TypedDict, total=False):
    """`transform` names the preprocessor, and `blocks` gives each block's relative importance."""

    model: str
    transform: str
    settings: dict[str, Any]
    assumptions: list[str]
    n_samples: int
    before: Counts
    removed_inputs: list[str]
    validation: Validation
    adaptation: list[Validation]  # The scores after increasing numbers of examples of each class.
    class_priors: list[float]
    transfer: Transfer
    path: PenaltyPath
    clusters: Clusters
    tradeoff: Tradeoff
    blocks: dict[str, float]
    thresholds: list[Threshold]
    resampling: Resampling
    guard: GuardRecord
