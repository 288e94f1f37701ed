"""The float64 predictions for some rows, and the comparison of other implementations with them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.fixed import tolerance
from sparsedeploy.network.model import Network


@dataclass(frozen=True)
class StageResult:
    """The result of one implementation. `error` is that of the output nearest to its tolerance.

    `label_agreement` and `unknown_agreement` are the fractions of rows with float64's class or
    cluster, and with its novelty flag. `is_bit_exact` is whether compiled C matched the simulator.
    """

    name: str
    error: float | None = None
    tolerance: float | None = None
    label_agreement: float | None = None
    unknown_agreement: float | None = None
    is_bit_exact: bool | None = None
    failure: str = ""


@dataclass(frozen=True, eq=False)
class Predictions:
    """Probabilities or responses, and if present, class or cluster indices and novelty flags."""

    values: Array
    index: Array | None
    unknown: Array | None


class Reference:
    """Float64 predictions. For a windowed model, `recordings` is each window's recording index."""

    def __init__(self, network: Network, X: Array, recordings: Array | None = None) -> None:
        self.network, self.X, self.recordings = network, X, recordings
        self.scaled = network.transform(X)
        self.scores = network.forward(self.scaled)
        self.values = tolerance.decode_sums(network, self.scores)
        self.index = self.unknown = None
        if network.head.class_count:
            self.index = network.head.decide_rows(self.values)
        elif network.switch:
            self.index = network.switch.gate(self.scaled).argmax(axis=1)
        if network.novelty_detector:
            self.unknown = network.detect_novelty(self.scaled, self.scores)

    def compare_predictions(
        self,
        name: str,
        actual: Predictions,
        max_error: Array,
        is_included: Array,
        rows: Array | slice = slice(None),
    ) -> StageResult:
        """`actual` covers `rows`, with postprocessed labels. Errors count where `is_included`."""
        result, is_included = StageResult(name), is_included[rows]
        if self.index is not None and actual.index is not None:
            expected = self.network.postprocess_decisions(self.index, self.recordings)[rows]
            result = replace(result, label_agreement=np.mean(actual.index == expected))
        if self.unknown is not None and actual.unknown is not None:
            # A stream also flags the windows in which a feature saturates.
            is_saturated = actual.unknown & ~is_included & (self.recordings is not None)
            expected = self.unknown[rows] | is_saturated
            result = replace(result, unknown_agreement=np.mean(actual.unknown == expected))
        if not is_included.any():
            return result
        errors = tolerance.compute_errors(self.network, actual.values, self.values[rows])
        errors = errors[is_included].max(axis=0)
        worst = int((errors / max_error).argmax())
        message = "the error exceeds the tolerance; export with --data to quantize for these rows"
        failure = "" if errors[worst] <= max_error[worst] else message
        return replace(result, error=errors[worst], tolerance=max_error[worst], failure=failure)

    def check_predictions(
        self, name: str, actual: Predictions, max_error: Array, is_included: Array, guard: Any
    ) -> StageResult:
        """Also check labels (before postprocessing) and flags, on all rows.

        A label may differ if an error within the tolerance could produce it. A novelty flag may
        differ within the rounding error of `guard`, and on rows whose argmax class differs.
        """
        network, values, index, unknown = self.network, actual.values, actual.index, actual.unknown
        mismatches, is_other_class = {}, np.zeros(len(values), dtype=bool)
        if network.head.class_count:
            decisions = network.head.decide_rows(values) if index is None else index
            is_other_class = values.argmax(axis=1) != self.values.argmax(axis=1)
            is_other_class |= decisions != self.index
            # Values stand for the last classes: an anomaly model has none for its first class.
            classes = np.arange(network.head.class_count)[-len(max_error) :]
            perturbed = self.values + np.where(classes == decisions[:, None], max_error, -max_error)
            mismatches["label"] = network.head.decide_rows(perturbed) != decisions
        # With the soft rule, a near tie changes the argmax cluster but not the prediction.
        elif index is not None and network.switch and network.switch.rule == "hard":
            mismatches["cluster"] = index != self.index
        if guard and unknown is not None:
            is_borderline = guard.is_borderline(self.scaled, self.scores, self.index)
            mismatches["novelty flag"] = (
                (unknown != self.unknown) & ~is_borderline & ~is_other_class
            )
        if index is not None:
            actual = replace(actual, index=network.postprocess_decisions(index, self.recordings))
        result = self.compare_predictions(name, actual, max_error, is_included)
        failures = (
            describe_rows(f"the {field} differs from", mask & is_included)
            for field, mask in mismatches.items()
        )
        return replace(result, failure=result.failure or next(filter(None, failures), ""))


def describe_rows(problem: str, is_wrong: Array) -> str:
    count = is_wrong.sum()
    return f"{problem} float64's on {count:,} of {len(is_wrong):,} rows" if count else ""
