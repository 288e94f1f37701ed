"""The Network: preprocessing steps, layers, a head and a postprocessor."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.errors import InputError, require
from sparsedeploy.network.adapter import Adapter
from sparsedeploy.network.calibration import MIN_HEADROOM, Calibration
from sparsedeploy.network.event_detector import EventDetector
from sparsedeploy.network.heads import AnomalyHead, ClassificationHead, Head, RegressionHead
from sparsedeploy.network.layers import Dense, Layer, Switch, apply_layers
from sparsedeploy.network.novelty import NoveltyDetector
from sparsedeploy.network.postprocessing import Postprocessor
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.network.preprocessing.ranges import find_out_of_range_rows
from sparsedeploy.network.preprocessing.steps import (
    Pipeline,
    Source,
    apply_pipeline,
    check_pipeline,
)
from sparsedeploy.network.preprocessing.windows import Windows
from sparsedeploy.network.rate_tracker import RateTracker, check_periodic_parts
from sparsedeploy.network.training import Counts, Training


@dataclass(frozen=True, eq=False)
class Inference:
    """A network's results for each row or window.

    `outputs` are the last layer's, `values` the head's, and `decisions` the class indices or
    responses after the postprocessor.
    """

    outputs: Array
    values: Array
    decisions: Array
    clusters: Array
    is_unknown: Array


@dataclass(frozen=True, eq=False)
class Network:
    """A trained model, from raw measurements to a label or to responses.

    Attributes
    ----------
    preprocessing : tuple of steps
        Turns measurements into features.
    layers : tuple of layers
        Dense ones that end in a linear one, or a single Switch.
    head : ClassificationHead, RegressionHead or AnomalyHead
        Decodes the last layer's outputs, and holds the decision threshold.
    training : dict
        The training settings, and its cross-validated score.
    novelty_detector : NoveltyDetector or None
        The guard, which flags rows unlike the training data as unknown.
    postprocessor : Postprocessor or None
        Combines the decisions of consecutive windows.
    reading : dict
        How the training files were read.
    calibration : dict
        The quantization settings of the C, as calibrated on the training rows.
    adapter : Adapter or None
        The statistics with which the model adapts to a user's examples.
    """

    TAG = "network"

    preprocessing: Pipeline
    layers: tuple[Layer, ...]
    head: Head
    training: Training = field(default_factory=lambda: Training())
    novelty_detector: NoveltyDetector | None = None
    postprocessor: Postprocessor | None = None
    reading: dict[str, Any] = field(default_factory=dict)
    calibration: Calibration = field(default_factory=lambda: Calibration())
    adapter: Adapter | None = None

    def __post_init__(self) -> None:
        require(self.layers, "a network needs a layer")
        check_pipeline(self.preprocessing)
        check_periodic_parts(self.preprocessing, self.rate_tracker)
        width = self.features.n_outputs
        if self.novelty_detector:
            self.novelty_detector.check_fit(width, self.head.class_count)
        if self.postprocessor:
            self.postprocessor.check_fit(self.head.class_count)
        for number, layer in enumerate(self.layers, 1):
            require(isinstance(layer, Layer), f"layer {number} is neither dense nor a switch")
            require(
                layer.n_inputs == width,
                f"layer {number} takes {layer.n_inputs} values but is given {width}",
            )
            require(
                isinstance(layer, Dense) or len(self.layers) == 1,
                "a switch must be the only layer of a regression",
            )
            width = layer.n_outputs
        if self.adapter:
            self.adapter.check_fit(self.layers, self.head.threshold)
        last = self.layers[-1]
        require(isinstance(last, Switch) or last.activation == "identity", "outputs must be linear")
        self.head.check_layers(self.layers)

    def __repr__(self) -> str:
        """The summary that `train` prints."""
        from sparsedeploy.network.summary import format_summary  # which imports this module

        return format_summary(self)

    @property
    def source(self) -> Source:
        """The first preprocessing step, which takes the raw columns or windows."""
        return cast(Source, self.preprocessing[0])

    @property
    def features(self) -> Features:
        """The last preprocessing step, which describes what the first layer sees."""
        return cast(Features, self.preprocessing[-1])

    @property
    def windows(self) -> Windows | None:
        return self.preprocessing[0] if isinstance(self.preprocessing[0], Windows) else None

    @property
    def inputs(self) -> list[str]:
        """The names of the raw columns or channels that the model takes, in order."""
        return list(self.source.names)

    @property
    def without_preprocessing(self) -> Network:
        """The same model, taking the unscaled features as its inputs."""
        return replace(self, preprocessing=self.preprocessing[-1:], postprocessor=None)

    @property
    def outputs(self) -> list[str]:
        """The classes as text, or the responses' names."""
        return list(self.head.outputs)

    @property
    def label_columns(self) -> list[str]:
        """The columns of a table that hold what the network predicts."""
        return list(self.head.label_columns)

    @property
    def event_detector(self) -> EventDetector | None:
        return self.postprocessor if isinstance(self.postprocessor, EventDetector) else None

    @property
    def training_clusters(self) -> Array | None:
        """Each training row's cluster, if a clusterwise model was just trained. It is not saved."""
        labels = self.training.get("clusters", {}).get("labels")
        return None if labels is None else np.array(labels)

    @property
    def rate_tracker(self) -> RateTracker | None:
        return self.postprocessor if isinstance(self.postprocessor, RateTracker) else None

    @property
    def switch(self) -> Switch | None:
        return self.layers[0] if isinstance(self.layers[0], Switch) else None

    @property
    def dense_layers(self) -> list[Dense]:
        """All layers, unless the network is a switch."""
        return [layer for layer in self.layers if isinstance(layer, Dense)]

    @property
    def headroom(self) -> float:
        """A feature's valid range on a device, as a multiple of its range in training."""
        return self.calibration.get("headroom", MIN_HEADROOM)

    @property
    def counts(self) -> Counts:
        return Counts(
            inputs=len(self.inputs),
            units=sum(layer.n_outputs for layer in self.layers[:-1]),
            weights=sum(layer.n_weights for layer in self.layers),
        )

    def forward(self, scaled: Array) -> Array:
        """The last layer's outputs, from scaled features."""
        return apply_layers(self.layers, scaled)

    def transform(self, table: Any) -> Array:
        """The scaled features that the first layer sees."""
        return self._map_batches(lambda scaled: scaled, table)

    def scores(self, table: Any) -> Array:
        """Logits, or responses in their own units, of shape (rows, outputs)."""
        return self.head.decode_scores(self._map_batches(self.forward, table))

    def predict(self, table: Any) -> Array:
        """Class labels; or responses, as a vector if there is only one.

        The postprocessor applies to a recording that is given as one table, as on a device.
        """
        return self.head.get_predictions(self._infer_table(table, run_gate=False).decisions)

    def infer(
        self, X: Any, recordings: Array | None = None, run_guard: bool = True, run_gate: bool = True
    ) -> Inference:
        """Run the whole model in one pass over `X`.

        With each window's recording in `recordings`, the postprocessor applies. Without it, the
        rows or windows are unrelated. `is_unknown` needs `run_guard`, and `clusters` `run_gate`.
        """

        def infer_batch(features: Array) -> Array:
            results = np.zeros((len(features), self.layers[-1].n_outputs + 2))
            results[:, 2:] = outputs = self.forward(features)
            if run_gate and self.switch:
                results[:, 0] = self.switch.gate(features).argmax(axis=1)
            if run_guard:
                results[:, 1] = self.detect_novelty(features, outputs)
            return results

        results = self._map_batches(infer_batch, X, recordings)
        values = self.head.decode_values(outputs := results[:, 2:])
        decisions = self.head.decide_rows(values)
        if recordings is not None:
            decisions = self.postprocess_decisions(decisions, recordings)
        return Inference(outputs, values, decisions, results[:, 0].astype(int), results[:, 1] > 0)

    def _infer_table(self, table: Any, run_guard: bool = False, run_gate: bool = True) -> Inference:
        """A windowed model takes a two-dimensional table as one recording."""
        recordings = None
        if self.windows and np.ndim(table) == 2:
            recordings = np.zeros(len(table := self.windows.select(table)))
        return self.infer(table, recordings, run_guard, run_gate)

    def postprocess_decisions(self, decisions: Array, recordings: Array | None = None) -> Array:
        """Filter the decisions of consecutive windows, restarting where `recordings` changes."""
        if self.postprocessor is None:
            return decisions
        return self.postprocessor.filter_decisions(decisions, recordings)

    def detect_events(self, recording: Any) -> Any:
        """Return a data frame of the events that a device reports for one recording.

        `sample` is the index of the sample that completes the reporting window, and `label` is the
        event's class. The model must have been trained with ``events=True``.
        """
        import pandas as pd

        detector, windows = self.event_detector, self.windows
        if not (detector and windows):
            raise InputError("detect_events needs a model that was trained with --events")
        require(
            np.ndim(recording) == 2,
            f"recording must have the shape (samples, channels), not {np.shape(recording)}",
        )
        reported = np.empty(0, dtype=int)
        if len(recording) >= (1 if windows.pad else windows.window):
            reported = self._infer_table(recording).decisions
        indices = np.flatnonzero(reported != detector.background)
        samples = np.minimum(indices * windows.hop + windows.window, len(recording)) - 1
        labels = self.head.get_predictions(reported[indices])
        return pd.DataFrame({"sample": samples, "label": labels})

    def get_confidence(self, table: Any) -> Array:
        """A periodic model's confidence in each window, from 0 to 255. Below 128 it is unknown."""
        require(
            self.rate_tracker and self.novelty_detector,
            "a confidence needs a model trained with --model=periodic and --unknown-rate above 0",
        )
        return self.source(self.source.select(table))[:, 1].astype(int)

    def predict_proba(self, table: Any) -> Array:
        """Each class's probability, in the order of `outputs`."""
        require(
            isinstance(self.head, ClassificationHead),
            f"a model for --task={self.head.task} has no probabilities; use predict or scores",
        )
        return predict_values(self, table)

    def get_anomaly_scores(self, table: Any) -> Array:
        """One score for each row or window: about 1 if it is normal, and higher if it is not."""
        return self._get_anomaly_head().decode_scores(self._map_batches(self.forward, table))[:, 0]

    def get_anomaly_sources(self, table: Any) -> Array:
        """The name of the input or channel that contributes most to each anomaly score."""
        return self._get_anomaly_head().find_sources(self._map_batches(self.forward, table))

    def _get_anomaly_head(self) -> AnomalyHead:
        if not isinstance(self.head, AnomalyHead):
            raise InputError("anomaly scores and sources need a model trained with --task=anomaly")
        return self.head

    def predict_interval(self, table: Any) -> tuple[Array, Array]:
        """The lower and the upper ends of the prediction intervals, shaped like `predict`."""
        if not (isinstance(self.head, RegressionHead) and self.head.interval):
            raise InputError("the model has no prediction intervals; train it with --coverage")
        inference = self._infer_table(table)
        low, high = self.head.compute_bounds(inference.values, inference.clusters)
        return self.head.get_predictions(low), self.head.get_predictions(high)

    def predict_cluster(self, table: Any) -> Array:
        """Each row's most probable cluster: 0 for a model without clusters."""
        if self.switch is None:
            return np.zeros(len(self.source.select(table)), dtype=int)
        return self._map_batches(self.switch.gate, table).argmax(axis=1)

    def is_unknown(self, table: Any) -> Array:
        """Whether the guard finds each row unlike the training data."""
        return self._infer_table(table, run_guard=True).is_unknown

    def detect_novelty(self, features: Array, outputs: Array) -> Array:
        """Return `is_unknown` from the first layer's inputs and the last layer's outputs."""
        if (detector := self.novelty_detector) is None:
            return np.zeros(len(features), dtype=bool)
        predicted = self.head.decide_rows(self.head.decode_values(outputs))
        return detector.compute_novelty_scores(features, outputs, predicted) > 1

    def is_out_of_range(self, table: Any, headroom: float | None = None) -> Array:
        """Whether the C export finds each row out of range, which includes an unseen level.

        `headroom` is that of an export made with the option of the same name.
        """
        return find_out_of_range_rows(
            self.preprocessing, self.source.select(table), headroom or self.headroom
        )

    def _map_batches(
        self, function: Callable[[Array], Array], table: Any, recordings: Array | None = None
    ) -> Array:
        """Apply `function` to the features, in batches that fit the cache and bound the memory."""
        X, steps = self.source.select(table), self.preprocessing
        if recordings is not None and self.postprocessor and self.windows:
            X, steps = self.postprocessor.track_features(self.windows, X, recordings), steps[1:]
        widest = max(math.prod(X.shape[1:]), *(layer.n_outputs for layer in self.layers))
        size = max(64, 2**16 // widest)
        starts = range(0, max(len(X), 1), size)
        return np.concatenate(
            [function(apply_pipeline(steps, X[start : start + size])) for start in starts]
        )


def predict_values(network: Network, X: Array, recordings: Array | None = None) -> Array:
    """A classifier's probabilities, or a regression's responses.

    With each window's recording in `recordings`, a periodic model tracks its rate.
    """
    return network.head.decode_values(network._map_batches(network.forward, X, recordings))
