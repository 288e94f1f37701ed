"""Adapting a network to labelled examples, as its C adapter does, and its spare classes."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import count, islice
from typing import Any

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.errors import require
from sparsedeploy.network.adapter import MAX_EXAMPLE_COUNT
from sparsedeploy.network.heads import AnomalyHead, Label, LabelHead
from sparsedeploy.network.model import Network
from sparsedeploy.network.novelty import NoveltyDetector
from sparsedeploy.network.preprocessing.ranges import Ranges


def adapt_to_examples(network: Network, X: Any, class_indices: Array) -> Network:
    """Return the network after the rows or windows `X`, in order of time.

    A classifier becomes an ordinary linear model without an adapter. With one class, the adapter
    stays and has the new mean.
    """
    adapter, features, class_indices = network.adapter, network.features, np.asarray(class_indices)
    assert adapter
    # A device saturates its inputs, which bounds the effect of an outlier.
    limits = features.standardize(np.array(Ranges.from_features(features, network.headroom).limits))
    x = network.transform(X).clip(*limits)
    require(len(x) == len(class_indices), f"X has {len(x)} rows, but y has {len(class_indices)}")
    (shifts,), (fractions,) = adapter.compute_shifts(subtract_centers(network, x), class_indices)
    first_layer = network.dense_layers[0]
    if adapter.discriminant:
        first_layer, adapter = adapter.build_layer(shifts, fractions), None
    else:
        first_layer = replace(first_layer, bias=first_layer.bias - shifts[0] @ first_layer.weights)
        adapter = replace(adapter, means=adapter.means + shifts)
    training = network.training.copy()
    training.pop("adaptation", None)
    return replace(
        network,
        layers=(first_layer, *network.layers[1:]),
        novelty_detector=network.novelty_detector
        and _shift_detector(network.novelty_detector, shifts),
        adapter=adapter,
        training=training,
        calibration={"headroom": network.headroom} if adapter else {},
    )


def compute_mode_offsets(network: Network) -> Array:
    """The centers of an anomaly model's modes in standardized features. Other models have none."""
    if not (isinstance(network.head, AnomalyHead) and network.head.centers):
        return np.empty((0, network.features.n_outputs))
    return np.array(network.head.centers) @ np.linalg.pinv(network.dense_layers[0].weights)


def subtract_centers(network: Network, x: Array) -> Array:
    """Subtract from each example of a baseline the center of its mode, if the model has modes.

    The mode is the nearest after the shift of the earlier examples, as on a device. A machine that
    is halfway between two modes is then assigned to one of them.
    """
    if not len(offsets := compute_mode_offsets(network)):
        return x
    assert isinstance(network.head, AnomalyHead) and network.adapter
    x, shift = x.copy(), np.zeros(x.shape[1])
    for index, row in enumerate(x):
        row -= offsets[network.head.find_modes(network.forward(row[None] - shift))[0]]
        shift += (row - network.adapter.means[0] - shift) / min(index + 1, MAX_EXAMPLE_COUNT)
    return x


def _shift_detector(detector: NoveltyDetector, shifts: Array) -> NoveltyDetector:
    """Move each reference with its class, and widen each bound by the largest shift."""
    bounded_shifts = shifts[:, detector.bounded_features]
    return replace(
        detector,
        bias=detector.bias - (detector.weights * shifts[:, detector.terms]).sum(axis=2),
        low=detector.low + bounded_shifts.min(axis=0, initial=0),
        high=detector.high + bounded_shifts.max(axis=0, initial=0),
    )


def assign_classes(network: Network, labels: Iterable[Label]) -> tuple[Network, Array]:
    """Return each label's class index, and the network with spare classes named by new labels."""
    head, adapter, labels = network.head, network.adapter, list(labels)
    assert adapter and isinstance(head, LabelHead)
    new_labels = [label for label in dict.fromkeys(labels) if label not in head.labels]
    free_indices = [k for k in np.flatnonzero(adapter.is_spare) if head.labels[k] not in labels]
    require(
        len(new_labels) <= len(free_indices),
        f"the examples have {len(new_labels)} classes that the model lacks, {new_labels!r:.80}, "
        f"but it has room for {len(free_indices)}; train it with a larger --spare-classes",
    )
    class_labels = list(head.labels)
    for index, label in zip(free_indices, new_labels, strict=False):
        class_labels[index] = label
    class_indices = np.array([class_labels.index(label) for label in labels], dtype=int)
    return replace(network, head=replace(head, labels=tuple(class_labels))), class_indices


def add_spare_classes(network: Network, spare_count: int) -> Network:
    """Append classes at the training mean, named spare_1, ... or by the next numbers."""
    if not spare_count:
        return network
    head, adapter, features = network.head, network.adapter, network.features
    assert adapter and adapter.discriminant and isinstance(head, LabelHead)
    names: Iterable[Label] = (f"spare_{number}" for number in count(1))
    if not any(isinstance(label, str) for label in head.labels):
        names = count(int(max(head.labels)) + 1)
    labels = *head.labels, *islice((name for name in names if name not in head.labels), spare_count)
    spare_means = features.standardize(features.mean[None]).repeat(spare_count, axis=0)
    intercepts = np.pad(adapter.discriminant.intercepts, (0, spare_count), "mean")
    adapter = replace(
        adapter,
        means=np.vstack([adapter.means, spare_means]),
        spare_count=spare_count,
        discriminant=replace(adapter.discriminant, intercepts=intercepts),
    )
    validation = network.training["validation"].copy()
    validation["confusion"] = np.pad(validation["confusion"], (0, spare_count)).tolist()
    return replace(
        network,
        layers=(adapter.build_layer(),),
        head=replace(head, labels=labels),
        adapter=adapter,
        training=network.training | {"validation": validation},
    )
