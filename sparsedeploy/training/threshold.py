"""A classifier's positive class and threshold, from out-of-fold probabilities."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, cast

import numpy as np
from scipy.special import expit, logit

from sparsedeploy.arrays import Array
from sparsedeploy.errors import InputError, format_suggestion, require
from sparsedeploy.names import find_names
from sparsedeploy.network.heads import ClassificationHead, Label
from sparsedeploy.network.model import Network
from sparsedeploy.network.training import Threshold
from sparsedeploy.training.event_timeline import MAX_LOG_ODDS

# The sensitivities and specificities for which the model file lists a threshold.
TABULATED_RATES = (0.8, 0.9, 0.95, 0.98, 0.99)
MAX_MINORITY_RATIO = 0.5  # An inferred positive class's size, relative to the next larger class.
_CONTROL_NAME = re.compile(
    r"(?<![a-z])(controls?|ctrl|ctl|hc|healthy|normal|negative|neg|benign|no|not|false|ok|good|"
    r"well|pass|background|baseline|idle|rest|other|placebo|sham|vehicle|untreated|unaffected|"
    r"absent|wt|wild.?type)(?![a-z])|^non|^(0|-1)(\.0)?$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ThresholdOptions:
    """The class to detect, and its target true-positive or true-negative rate on new rows."""

    positive: Label | None = None
    sensitivity: float | None = None
    specificity: float | None = None

    def __post_init__(self) -> None:
        require(
            self.sensitivity is None or self.specificity is None,
            f"one threshold cannot set both --sensitivity {self.sensitivity} and "
            f"--specificity {self.specificity}",
        )
        for name, rate in self._target_rates.items():
            require(
                isinstance(rate, Real) and 0 < rate < 1,
                f"--{name} must be above 0 and below 1, such as 0.95, not {rate!r}",
            )

    def find_positive_class(self, classes: Sequence[Label] | None, y_true: Array) -> int | None:
        """Return the positive class's index, if there is one, and check the target rate."""
        if classes is None:
            require(
                self == ThresholdOptions(),
                "--positive, --sensitivity and --specificity apply to classes, not to a regression",
            )
            return None
        names, class_counts = list(map(str, classes)), np.bincount(y_true, minlength=len(classes))
        if self.positive is not None:
            index = find_class(self.positive, classes)
        elif self._target_rates:
            [(name, rate)] = self._target_rates.items()
            index, next_index = np.argsort(class_counts)[:2].tolist()
            require(
                class_counts[index] <= MAX_MINORITY_RATIO * class_counts[next_index]
                and not _CONTROL_NAME.search(names[index]),
                f"--{name} {rate} needs --positive to name the class to detect: "
                f"{names[index]!r} has {class_counts[index]:,} rows and {names[next_index]!r} has "
                f"{class_counts[next_index]:,}",
            )
        elif len(classes) == 2:  # Only the metrics depend on it. A tie goes to the second class.
            index = min(
                (1, 0), key=lambda k: (bool(_CONTROL_NAME.search(names[k])), class_counts[k])
            )
        else:
            return None
        for name, rate in self._target_rates.items():
            row_count, description = class_counts[index], f"of {names[index]!r}"
            if name == "specificity":
                row_count, description = len(y_true) - row_count, f"other than {names[index]!r}"
            require(
                row_count >= compute_min_row_count(rate),
                f"--{name} {rate} needs at least {compute_min_row_count(rate):,} rows "
                f"{description}, but there are {row_count:,}, which support at most "
                f"{math.floor(1000 * row_count / (row_count + 1)) / 1000:g}",
            )
        return index

    def fit_threshold(
        self, network: Network, y_true: Array, probabilities: Array, positive_index: int
    ) -> Network:
        """Return `network` with the threshold, and the table `training["thresholds"]`."""
        values, is_positive = probabilities[:, positive_index], y_true == positive_index
        head = replace(cast(ClassificationHead, network.head), positive=positive_index)
        if is_positive.all() or not is_positive.any():
            require(
                not self._target_rates,
                f"a threshold needs held-out rows of {network.outputs[positive_index]!r} and of "
                "another class",
            )
            return replace(network, head=head)
        logits = logit(values).clip(-MAX_LOG_ODDS, MAX_LOG_ODDS)
        positives, negatives = np.sort(logits[is_positive]), np.sort(logits[~is_positive])

        def compute_thresholds(
            sensitivities: Sequence[float], specificities: Sequence[float]
        ) -> list[float]:
            cutoffs = _compute_cutoffs(positives, negatives, sensitivities)
            mirrored = _compute_cutoffs(-negatives[::-1], -positives[::-1], specificities)
            return expit(np.r_[cutoffs, np.negative(mirrored)]).tolist()

        requested = compute_thresholds(
            [self.sensitivity] if self.sensitivity else [],
            [self.specificity] if self.specificity else [],
        )
        table = {}
        for threshold in (*compute_thresholds(TABULATED_RATES, TABULATED_RATES), 0.5, *requested):
            is_detected = values >= threshold
            sensitivity = float(is_detected[is_positive].mean())
            specificity = float(1 - is_detected[~is_positive].mean())
            table[sensitivity, specificity] = Threshold(
                threshold=threshold, sensitivity=sensitivity, specificity=specificity
            )
        training = network.training.copy()
        training["thresholds"] = sorted(table.values(), key=lambda row: row["threshold"])
        head = replace(head, threshold=next(iter(requested), None))
        return replace(network, head=head, training=training)

    @property
    def _target_rates(self) -> dict[str, float]:
        rates = {"sensitivity": self.sensitivity, "specificity": self.specificity}
        return {name: rate for name, rate in rates.items() if rate is not None}


def set_threshold(
    network: Network,
    truth: Any,
    probabilities: Any,
    *,
    positive: Label | None = None,
    sensitivity: float | None = None,
    specificity: float | None = None,
) -> Network:
    """Set the probability from which a classifier predicts its positive class.

    Parameters
    ----------
    network : Network
        The classifier.
    truth : array of shape (n_samples,)
        The class of each held-out row, as an index into ``network.outputs``.
    probabilities : array of shape (n_samples, n_classes)
        The predictions for those rows, by a model that was not trained on them.
    positive : class label, optional
        The class to detect. A target rate requires it, unless the smallest class has at most half
        the rows of the next and is not named like a control.
    sensitivity, specificity : float, optional
        The expected true-positive or true-negative rate on new rows. A rate r needs r / (1 - r)
        rows of the class. With neither, the most probable class is predicted.

    Returns
    -------
    Network
        A copy with the threshold, and a table of alternatives in ``training["thresholds"]``.
    """
    require(
        network.event_detector is None,
        "an event model's threshold is tuned with its detector; train it again with --sensitivity "
        "or --false-alarms-per-hour",
    )
    options = ThresholdOptions(positive, sensitivity, specificity)
    classes = getattr(network.head, "labels", None)
    y_true, probabilities = np.asarray(truth), np.asarray(probabilities, dtype=np.float64)
    if classes is not None:
        require(
            y_true.dtype.kind in "iub" and np.isin(y_true, range(len(classes))).all(),
            f"truth must hold indices into network.outputs, from 0 to {len(classes) - 1}",
        )
        require(
            probabilities.shape == (len(y_true), len(classes)),
            f"probabilities has the shape {probabilities.shape}, not {len(y_true), len(classes)}",
        )
    if (positive_index := options.find_positive_class(classes, y_true)) is None:
        return network
    return options.fit_threshold(network, y_true, probabilities, positive_index)


def find_class(label: Label, classes: Sequence[Label]) -> int:
    if label in classes:
        return list(classes).index(label)
    names = list(map(str, classes))
    [index] = find_names("the label", [str(label)], names)
    if index is None:
        hint = format_suggestion(str(label), names) or f"; the classes are {', '.join(names[:20])}"
        raise InputError(f"there is no class {str(label)!r} for --positive{hint}")
    return index


def compute_min_row_count(rate: float) -> int:
    """A new value exceeds the minimum of n with probability n / (n + 1), so n >= r / (1 - r)."""
    return max(math.ceil(round(rate / (1 - rate), 6)), 1)


def _compute_cutoffs(values: Array, opposite_values: Array, rates: Sequence[float]) -> list[float]:
    """For each rate that the sorted `values` support, a cutoff that a new one exceeds so often.

    A new value is below the k-th smallest of n with probability k / (n + 1). The cutoff is halfway
    from that order statistic to the next lower of `opposite_values`, so that it misclassifies no
    more of those and equals no row's value.
    """
    cutoffs = []
    for rate in rates:
        if len(values) >= compute_min_row_count(rate):
            quantile = values[max(int(round((1 - rate) * (len(values) + 1), 9)), 1) - 1]
            lower = opposite_values[opposite_values < quantile]
            cutoffs.append(float(quantile + (lower[-1] if len(lower) else quantile - 1)) / 2)
    return cutoffs
