"""Heads: what the last layer's outputs mean for each task, and how they are decoded.

Every head has the same members. For the last layer's `outputs`, of shape (rows, outputs):

- `decode_scores` gives logits, or responses in their own units;
- `decode_values` gives probabilities, or responses. Tolerances and metrics refer to these;
- `decide_rows` turns those values into class indices, and passes responses through;
- `get_predictions` turns class indices or responses into the result of `Network.predict`;
- `encode_labels` is its inverse, for observed labels or responses.

`value_name` is the noun for one of its values. With `has_linear_scores`, each score or its
logarithm is an output of the last layer. `output_noun` is the noun for one of its `outputs`, and
`layout` holds what firmware depends on besides their names.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsedeploy.arrays import Array, set_array
from sparsedeploy.errors import InputError, require
from sparsedeploy.network.interval import PredictionInterval
from sparsedeploy.network.layers import Dense, Layer, compute_softmax
from sparsedeploy.task import ANOMALY, CLASSIFICATION, REGRESSION

Label = str | int | float | bool
MAX_UNSEEN_CLASSES = 100  # More distinct unseen labels indicate the wrong column.


@dataclass(frozen=True)
class LabelHead:
    """The base of the heads that decide on one of `labels`, whose column is `name`."""

    is_higher_score_better = True
    log, interval = False, None
    output_noun = "class"

    name: str
    labels: tuple[Label, ...]
    positive: int | None = None
    threshold: float | None = None

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(map(str, self.labels))

    @property
    def class_count(self) -> int:
        return len(self.labels)

    @property
    def label_columns(self) -> tuple[str, ...]:
        return (self.name,)

    @property
    def layout(self) -> dict[str, Any]:
        return {"classes": list(self.labels)}

    def get_predictions(self, decisions: Array) -> Array:
        return np.array(self.labels)[decisions]


@dataclass(frozen=True)
class ClassificationHead(LabelHead):
    """The last layer gives one logit for each label. With two labels, the first logit may be 0.

    With a `threshold`, the class of index `positive` is predicted where its probability is at least
    that, and elsewhere the most probable other class.
    """

    TAG = "classes"
    task, value_name = CLASSIFICATION, "probability"
    has_linear_scores = True

    def __post_init__(self) -> None:
        require(isinstance(self.name, str), f"the label column's name is {self.name!r}, not text")
        labels = tuple(np.asarray(self.labels, dtype=object).tolist())
        labels = tuple(x.item() if isinstance(x, np.generic) else x for x in labels)
        for label in labels:
            require(isinstance(label, Label), f"class label {label!r} is not text or a number")
            require(not isinstance(label, float) or math.isfinite(label), "a class label is NaN")
        require(
            len(set(labels)) == len(labels) > 1,
            f"a classifier needs at least two distinct classes, but labels is {labels!r:.80}",
        )
        object.__setattr__(self, "labels", labels)
        require(
            self.positive is None or 0 <= self.positive < len(labels),
            f"positive is {self.positive}, but there are {len(labels)} classes",
        )
        require(
            self.threshold is None or (0 < self.threshold < 1 and self.positive is not None),
            f"threshold is {self.threshold}, but needs a positive class and must be in (0, 1)",
        )

    def check_layers(self, layers: Sequence[Layer]) -> None:
        require(isinstance(layers[0], Dense), "a switch must be the only layer of a regression")
        _check_output_count(layers, self.class_count)

    @property
    def description(self) -> str:
        return f"{self.name} ({len(self.labels)} classes)"

    @property
    def value_columns(self) -> tuple[str, ...]:
        return tuple(f"p_{name}" for name in self.outputs)

    def decode_scores(self, outputs: Array) -> Array:
        return outputs

    def decode_values(self, outputs: Array) -> Array:
        return compute_softmax(outputs)

    def decide_rows(self, values: Array) -> Array:
        if self.threshold is None:
            return values.argmax(axis=1)
        ranks = values.copy()
        ranks[:, self.positive] = np.where(ranks[:, self.positive] >= self.threshold, 2, -1)
        return ranks.argmax(axis=1)

    def encode_labels(self, y: Any) -> tuple[Array, list[str]]:
        """Return class indices, with -1 for no label, and the names of all classes.

        The head's classes are followed by the unseen classes of `y`.
        """
        (labels, indices), names = _factorize_labels(y), list(self.outputs)
        codes: dict[Any, int] = {label: index for index, label in enumerate(self.labels)}
        unseen_labels = set(labels) - codes.keys() - {None}
        unseen_names = sorted(set(map(str, unseen_labels)) - set(names))
        require(
            len(unseen_names) <= MAX_UNSEEN_CLASSES,
            f"the labels have {len(unseen_names):,} values that are not classes of the model, "
            f"such as {', '.join(unseen_names[:3])}",
        )
        names += unseen_names
        codes |= {label: names.index(str(label)) for label in unseen_labels}
        return np.array([codes.get(label, -1) for label in labels], dtype=int)[indices], names


@dataclass(frozen=True, eq=False)
class RegressionHead:
    """The last layer gives each response in its own units or, with `log`, its natural logarithm.

    `spread` is each response's standard deviation. `rmse` is the model's error: cross-validated
    where known, and else on the training rows. Both are in the response's own units, and together
    they set the default tolerance.
    """

    TAG = "responses"
    task, value_name = REGRESSION, "response"
    has_linear_scores = True
    positive = threshold = None
    class_count, output_noun = 0, "response"
    is_higher_score_better = False

    outputs: tuple[str, ...]
    spread: Array
    rmse: Array
    log: bool = False
    interval: PredictionInterval | None = None

    def __post_init__(self) -> None:
        require(
            self.outputs and all(isinstance(name, str) for name in self.outputs),
            f"a regression needs the names of its responses, but outputs is {self.outputs!r:.80}",
        )
        for statistic in ("spread", "rmse"):
            set_array(self, statistic, (len(self.outputs),))
            minimum = getattr(self, statistic).min()
            require(minimum >= 0, f"{statistic} holds {minimum}, but must not be negative")

    def check_layers(self, layers: Sequence[Layer]) -> None:
        _check_output_count(layers, len(self.outputs))
        if self.interval:
            cluster_count = 1 if isinstance(layers[0], Dense) else len(layers[0].experts)
            self.interval.check_fit(cluster_count, len(self.outputs))

    @property
    def label_columns(self) -> tuple[str, ...]:
        return self.outputs

    value_columns = label_columns

    @property
    def layout(self) -> dict[str, Any]:
        return {"score_transform": "logarithm"} if self.log else {}

    @property
    def description(self) -> str:
        return ", ".join(self.outputs)

    def decode_scores(self, outputs: Array) -> Array:
        return np.exp(outputs) if self.log else outputs

    decode_values = decode_scores

    def decide_rows(self, values: Array) -> Array:
        return values

    def get_predictions(self, decisions: Array) -> Array:
        return decisions[:, 0] if decisions.shape[1] == 1 else decisions

    def encode_labels(self, y: Any) -> tuple[Array, list[str]]:
        """Return responses of shape (rows, outputs), with NaN for none, and their names."""
        names = list(self.outputs)
        if set(names) <= set(getattr(y, "columns", ())):
            y = y[names]
        try:
            responses = np.array(y, dtype=np.float64).reshape(len(y), len(names))
        except TypeError, ValueError:
            raise InputError(f"y must hold a number for each of {names}") from None
        require(not np.isinf(responses).any(), "y contains an infinite value")
        return responses, names

    def compute_bounds(self, responses: Array, clusters: Array) -> Array:
        """Return the intervals around predicted `responses`, in the shape (2, rows, responses)."""
        assert self.interval
        outputs = np.log(responses) if self.log else responses
        return self.decode_values(self.interval.compute_bounds(outputs, clusters))


@dataclass(frozen=True)
class AnomalyHead(LabelHead):
    """The last layer gives whitened residuals, whose root mean square is the anomaly score.

    The score is the only value, and is an anomaly from `threshold`. `baseline_threshold` suits a
    model that is adapted to one machine or subject. `sources` names each residual's input or
    channel. In labelled data, `normal` is the label of normal rows. If normal data has several
    modes, `centers` holds their mean outputs, and residuals are measured from the nearest.
    """

    TAG = "anomaly"
    task, value_name = ANOMALY, "score"
    has_linear_scores = False

    labels: tuple[Label, ...] = ("normal", "anomaly")
    positive: int = 1
    threshold: float = 1.0
    baseline_threshold: float = 1.0
    normal: str = "normal"
    sources: tuple[str, ...] = ()
    centers: tuple[tuple[float, ...], ...] = ()

    def __post_init__(self) -> None:
        require(
            (self.labels, self.positive) == (AnomalyHead.labels, 1),
            f"labels is {self.labels!r:.80} and positive is {self.positive}, "
            f"but an anomaly model has {AnomalyHead.labels} and 1",
        )
        for name in ("threshold", "baseline_threshold"):
            value = getattr(self, name)
            require(0 < value < math.inf, f"{name} is {value}, but must be positive")
        require(
            all(len(row) == len(self.sources) and np.isfinite(row).all() for row in self.centers),
            f"each of centers must hold {len(self.sources)} finite numbers",
        )

    def check_layers(self, layers: Sequence[Layer]) -> None:
        require(len(layers) == 1 and isinstance(layers[0], Dense), "an anomaly model has 1 layer")
        _check_output_count(layers, len(self.sources))

    @property
    def description(self) -> str:
        return "anomaly detection"

    @property
    def value_columns(self) -> tuple[str, ...]:
        return ("anomaly_score",)

    def find_modes(self, outputs: Array) -> Array:
        """Return the index of each row's nearest center."""
        centers = np.array(self.centers)
        return (outputs @ centers.T - np.square(centers).sum(axis=1) / 2).argmax(axis=1)

    def compute_residuals(self, outputs: Array) -> Array:
        if not self.centers:
            return outputs
        return outputs - np.array(self.centers)[self.find_modes(outputs)]

    def decode_scores(self, outputs: Array) -> Array:
        return np.sqrt(np.square(self.compute_residuals(outputs)).mean(axis=1, keepdims=True))

    decode_values = decode_scores

    def decide_rows(self, values: Array) -> Array:
        return (values[:, 0] >= self.threshold).astype(int)

    def find_sources(self, outputs: Array) -> Array:
        """Return the name of the input or channel of each row's largest residual."""
        return np.array(self.sources)[np.abs(self.compute_residuals(outputs)).argmax(axis=1)]

    def encode_labels(self, y: Any) -> tuple[Array, list[str]]:
        """Encode the label `normal` or "normal" as 0, no label as -1, and any other as 1."""

        def encode_label(label: Any) -> int:
            if label is None:
                return -1
            with suppress(ValueError):
                if float(label) == float(self.normal):
                    return 0
            return int(str(label) not in (self.normal, "normal"))

        labels, indices = _factorize_labels(y)
        return np.array(list(map(encode_label, labels)), dtype=int)[indices], list(self.outputs)


Head = ClassificationHead | RegressionHead | AnomalyHead


def _check_output_count(layers: Sequence[Layer], expected: int) -> None:
    actual = layers[-1].n_outputs
    require(actual == expected, f"{actual} values for {expected} outputs")


def _factorize_labels(y: Any) -> tuple[list[Any], Array]:
    """Return a column's distinct values, with None for a missing one, and each row's index."""
    cells = y.to_numpy(object, na_value=None) if hasattr(y, "iloc") else np.array(y, object)
    require(cells.size == len(cells), f"y must be one column, but has the shape {cells.shape}")
    labels = cells.ravel().tolist()
    codes = {label: index for index, label in enumerate(dict.fromkeys(labels))}
    indices = np.fromiter(map(codes.__getitem__, labels), int, len(labels))
    return [label if label == label else None for label in codes], indices
