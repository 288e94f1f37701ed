"""The settings and the result of an evaluation."""

from dataclasses import asdict, dataclass, field
from typing import Any

from sparsedeploy.errors import require
from sparsedeploy.evaluation.intervals import Scores


@dataclass(frozen=True)
class EvaluationOptions:
    """The keywords of `evaluate` that a task's evaluator reads."""

    prevalence: float | None = None
    device: bool = True

    def __post_init__(self) -> None:
        require(
            self.prevalence is None or 0 < self.prevalence < 1,
            f"--prevalence must be between 0 and 1, exclusive, not {self.prevalence}",
        )


@dataclass
class Evaluation:
    """The result of `evaluate`. A score that the data cannot estimate is absent.

    Attributes
    ----------
    n : int
        The number of labelled rows or windows.
    resampled : str
        What the intervals assume to be independent: groups, recordings, blocks of time or rows.
    scores : dict of Interval
        Each has ``value``, and the limits ``low`` and ``high`` of its 95% confidence interval.
    flagged : dict of Interval
        The fractions of rows that are ``unknown`` and ``out_of_range``. For a classifier, also the
        fraction for which the C returns a status (``device_status``), and for which that status
        replaces the correct class (``device_status_when_correct``).
    positive : str or None
        The class of the sensitivity, the specificity and the predictive values.
    prevalence : float or None
        The fraction of positive rows at which the predictive values hold.
    classes, responses : dict
        The scores of each class, or of each response.
    confusion : list of lists
        Counts, with a row for each observed class and a column for each predicted class.
    device_confusion : list of lists
        The same for the return values of the C, with a last column for any status.
    runs : dict
        For each class of a recording, its runs of consecutive samples: the ``total``, and
        those that no window with their label overlaps (``unrepresented``).
    event_counts : dict
        For an event model: the ``events``, ``missed_events``, ``false_alarms`` and ``hours``.
    calibration : list of dicts
        For each bin of ``predicted`` probability, the ``observed`` frequency and the count ``n``.
    groups : dict
        The size and the scores of each group, without intervals.
    notes : list of str
        Limitations of the scores.
    """

    n: int
    resampled: str
    scores: Scores = field(default_factory=dict)
    flagged: Scores = field(default_factory=dict)
    positive: str | None = None
    prevalence: float | None = None
    classes: dict[str, Scores] = field(default_factory=dict)
    responses: dict[str, Scores] = field(default_factory=dict)
    confusion: list[list[int]] = field(default_factory=list)
    device_confusion: list[list[int]] = field(default_factory=list)
    runs: dict[str, dict[str, int]] = field(default_factory=dict)
    event_counts: dict[str, float] = field(default_factory=dict)
    calibration: list[dict[str, float]] = field(default_factory=list)
    groups: dict[str, dict[str, float]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        """Convert to plain dictionaries, lists and numbers."""
        return asdict(self)
