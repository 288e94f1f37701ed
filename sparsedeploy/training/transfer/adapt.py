"""`adapt_network`: from standards or a batch to a corrected model with its guard and intervals."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.errors import ToleranceError, require
from sparsedeploy.fixed.calibrate import calibrate
from sparsedeploy.network.adaptation import adapt_to_examples, assign_classes
from sparsedeploy.network.heads import RegressionHead
from sparsedeploy.network.model import Network
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.network.preprocessing.steps import apply_pipeline
from sparsedeploy.network.training import Transfer
from sparsedeploy.training.transfer import alignment as maps
from sparsedeploy.training.transfer.corrections import (
    ClassStandards,
    LogitStandards,
    Standards,
    select_correction,
    stack_units,
)
from sparsedeploy.training.transfer.wavelengths import resample_network

MIN_STANDARD_COUNT, MIN_BATCH_SIZE = 3, 10
# Unpaired standards change a column's scale only by the excess over this many standard errors.
GAIN_STANDARD_ERRORS = 2.0


def adapt_network(
    network: Network,
    X: Any,
    y: Any = None,
    reference: Any = None,
    *,
    groups: Any = None,
    recordings: Any = None,
    match_batch: bool = False,
) -> Network:
    """Adapt a model to another instrument, lot, cohort or user, without its training data.

    Parameters
    ----------
    network : Network
        The model, which is not changed.
    X : data frame or array
        Samples from the new source, as ``network.predict`` takes them. A data frame of spectra may
        have another wavelength grid, which the result then takes.
    y : array of shape (n_samples,) or (n_samples, n_responses), optional
        Their labels. Unlabelled rows move only the guard and the valid ranges.
    reference : data frame or array, optional
        The same samples, row for row, on the training instrument. `y` is then not used.
    groups : array of shape (n_samples,), optional
        Rows with the same value, such as replicate scans, count as one standard.
    recordings : array of shape (n_samples,), optional
        For a windowed model, a value that changes where a recording starts.
    match_batch : bool, default False
        Match each input's mean and standard deviation to those of the training set, and do not use
        `y`. This assumes that `X` has a similar mix of samples.

    Returns
    -------
    Network
        ``training["transfer"]`` names the correction, and has the errors before and after it.
    """
    resampling = resample_network(network, X)
    return adapt_resampled(network, resampling, X, y, reference, groups, recordings, match_batch)


def adapt_resampled(
    network: Network,
    resampling: tuple[Network, Array | None],
    X: Any,
    y: Any,
    reference: Any,
    groups: Any,
    recordings: Any,
    match_batch: bool,
) -> Network:
    """`resampling` is from `resample_network`, and `X` holds the inputs of its network."""
    require(reference is None or not match_batch, "pass --reference or --match-batch, not both")
    require(network.inputs, "the model is a constant, so it has no input to adapt")
    require(
        network.event_detector is None or reference is not None,
        "an event model adapts only with --reference, since other corrections invalidate its "
        "threshold; train it again with the new recordings",
    )
    require(
        not network.rate_tracker,
        "a model of --model=periodic measures a frequency, which a sensor's gain or offset "
        "does not change, so it cannot be adapted",
    )
    if network.adapter and reference is None and not match_batch:
        return _adapt_with_adapter(network, X, y, recordings)
    require(
        y is not None or reference is not None or match_batch,
        f"adaptation needs labels ({', '.join(network.label_columns)}), or --reference with the "
        "same samples on the training instrument. Without either, --match-batch matches the "
        "inputs' means and standard deviations, which assumes a similar mix of samples",
    )
    require(
        not network.adapter,
        "a model with an on-device adapter takes examples, and not --reference or --match-batch",
    )
    resampled, reference_map = resampling
    y_true = None if match_batch or reference is not None else _encode_known_labels(network, y)
    if reference is not None:
        require(
            len(reference) == len(X),
            f"--reference has {len(reference):,} rows, but the data has {len(X):,}; they must "
            "hold the same samples in the same order",
        )
        reference = _select_rows(network, reference, None, groups, recordings)[0]
    rows, y_true, groups = _select_rows(resampled, X, y_true, groups, recordings)
    sample_count, minimum = groups.max(initial=-1) + 1, MIN_STANDARD_COUNT
    minimum = MIN_BATCH_SIZE if match_batch else minimum
    require(
        sample_count >= minimum, f"the data has {sample_count} samples; the minimum is {minimum}"
    )

    weights, paired_rows = _compute_class_weights(network, y_true, groups), reference
    if reference is not None and reference_map is not None:
        paired_rows = _impute_values(network.source, reference) @ reference_map
    # The standard error of log(std) is 1 / sqrt(2 * (n - 1)).
    gain_threshold = GAIN_STANDARD_ERRORS / np.sqrt(2 * sample_count - 2) * (y_true is not None)
    moved = resampled
    if isinstance(source := resampled.source, Features):
        alignment = maps.fit_alignment(source, rows, paired_rows, weights, gain_threshold)
        moved = maps.align_source(resampled, alignment, rows)
    features, values = resampled.features, _compute_features(moved, rows)
    paired_values = None if paired_rows is None else _compute_features(resampled, paired_rows)
    alignment = maps.fit_alignment(features, values, paired_values, weights, gain_threshold)

    corrected = resampled.without_preprocessing
    if match_batch:
        corrected = replace(corrected, preprocessing=(maps.align_scaling(features, alignment),))
        record = Transfer(method="batch", sample_count=int(sample_count), corrections={})
    else:
        standards = _build_standards(network, values, weights, y_true, reference, paired_values)
        corrected, record = _fit_standards(corrected, standards, groups, resampled.transform(rows))
    new_features = maps.align_statistics(corrected.features, alignment, values)
    if len(moved.preprocessing) == 1:  # The rows were imputed with these values.
        new_features = replace(new_features, fill=moved.features.fill)
    adapted = replace(
        moved,
        preprocessing=(*moved.preprocessing[:-1], new_features),
        layers=corrected.layers,
        training=moved.training | {"transfer": record},
        reading={key: value for key, value in moved.reading.items() if key != "limits"},
        calibration={},
    )
    if isinstance(adapted.head, RegressionHead):
        adapted = replace(adapted, head=_update_errors(adapted.head, record))
    if adapted.novelty_detector:
        x = new_features(values)
        detector = maps.align_detector(adapted, features, alignment, x, sample_count)
        adapted = replace(adapted, novelty_detector=detector)
    with suppress(ToleranceError):  # `export` reports it.
        adapted = calibrate(adapted, rows)
    return adapted


def _adapt_with_adapter(network: Network, X: Any, y: Any, recordings: Any) -> Network:
    """Compute what the device's adapter would. A one-class model takes the normal rows."""
    assert network.adapter
    if y is None:
        require(not network.adapter.discriminant, "an adaptive classifier needs labelled examples")
        class_indices = np.zeros(len(X), dtype=int)
    else:
        class_indices = network.head.encode_labels(y)[0]
        is_labelled = class_indices >= 0
        if network.adapter.discriminant:
            labels = np.asarray(y, dtype=object).ravel()[is_labelled].tolist()
            network, class_indices[is_labelled] = assign_classes(network, labels)
        else:
            class_indices[class_indices != 0] = -1
    rows, labels, _ = _select_rows(network, X, class_indices, None, recordings)
    assert labels is not None
    require((labels >= 0).any(), "the data has no labelled example that the model can take")
    return adapt_to_examples(network, rows[labels >= 0], labels[labels >= 0])


def _encode_known_labels(network: Network, y: Any) -> Array:
    y_true, names = network.head.encode_labels(y)
    unseen = names[len(network.outputs) :]
    require(not unseen, f"the labels {unseen[:5]} are not among the classes {network.outputs}")
    is_valid = not network.head.log or not (y_true <= 0).any()
    require(is_valid, "the model predicts a logarithm, so every label must be positive")
    return y_true


def _select_rows(
    network: Network, X: Any, y_true: Array | None, groups: Any, recordings: Any
) -> tuple[Array, Array | None, Array]:
    """Return the rows or windows, their labels, and their group indices."""
    for name, values in {"y": y_true, "groups": groups, "recordings": recordings}.items():
        length = len(X if values is None else values)
        require(length == len(X), f"{name} has {length:,} values, but X has {len(X):,} rows")
    groups = None if groups is None else np.asarray(groups).astype(str)
    if network.windows and np.ndim(X) == 2:
        segmentation = network.windows.segment_table(X, y_true, recordings, groups)
        X, y_true = segmentation.X, segmentation.y
        groups = None if groups is None else groups[segmentation.rows]
    rows = np.asarray(network.source.select(X))
    require(not np.isinf(rows).any(), "the data holds an infinity")
    keys = np.arange(len(rows)) if groups is None else groups
    return rows, y_true, np.unique(keys, return_inverse=True)[1]


def _compute_class_weights(network: Network, y_true: Array | None, groups: Array) -> Array:
    """Weight the labelled rows so that the classes have their proportions in training."""
    if y_true is None or not network.head.class_count:
        return np.ones(len(groups))
    for index, name in enumerate(network.outputs):
        count = len(np.unique(groups[y_true == index]))
        require(count >= 2, f"the data has {count} samples of the class {name!r}; the minimum is 2")
    counts = np.bincount(y_true[y_true >= 0])
    priors = np.array(network.training.get("class_priors", counts))
    require(len(priors) == len(counts), "the model's class_priors are damaged")
    return np.where(y_true >= 0, (priors / counts)[y_true], 0)


def _impute_values(step: Any, values: Array) -> Array:
    return np.where(step.find_missing_values(values), step.fill, values).astype(np.float64)


def _compute_features(network: Network, rows: Array) -> Array:
    """Return the imputed inputs of the last preprocessing step."""
    return _impute_values(network.features, apply_pipeline(network.preprocessing[:-1], rows))


def _build_standards(
    network: Network,
    values: Array,
    weights: Array,
    y_true: Array | None,
    reference: Array | None,
    paired_values: Array | None,
) -> Standards:
    """An unlabelled row has NaN targets."""
    head = network.head
    if y_true is None:
        x, standards_type = (
            network.transform(reference),
            LogitStandards if head.class_count else Standards,
        )
        sums = stack_units(network.layers[0])(x)
        return standards_type(values, network.forward(x), weights, paired_values, sums)
    if not head.class_count:
        return Standards(values, np.log(y_true) if head.log else y_true, weights)
    one_hot = np.where(y_true[:, None] >= 0, np.eye(head.class_count)[y_true], np.nan)
    return ClassStandards(values, one_hot, weights)


def _fit_standards(
    network: Network, standards: Standards, groups: Array, uncorrected_x: Array
) -> tuple[Network, Transfer]:
    """Return the corrected network, and the record of its errors before and after."""
    is_labelled = ~np.isnan(standards.targets).any(axis=1)
    standards = standards.select_rows(is_labelled)
    keys, groups = np.unique(groups[is_labelled], return_inverse=True)
    require(
        len(keys) >= MIN_STANDARD_COUNT,
        f"the data has {len(keys)} labelled samples; the minimum is {MIN_STANDARD_COUNT}",
    )
    corrected, held_out, corrections = select_correction(network, standards, groups)
    expected = standards.decode_targets(network.head)

    def compute_errors(outputs: Array) -> list[float]:
        with np.errstate(over="ignore"):
            squares = np.square(network.head.decode_values(outputs) - expected)
        errors = np.sqrt(np.average(squares, axis=0, weights=standards.weights))
        return [*map(float, np.nan_to_num(errors))]

    return corrected, Transfer(
        method="labels" if standards.reference is None else "reference",
        sample_count=len(keys),
        corrections=corrections,
        errors_before=compute_errors(network.forward(uncorrected_x[is_labelled])),
        errors_after=compute_errors(held_out),
    )


def _update_errors(head: RegressionHead, record: Transfer) -> RegressionHead:
    """Estimate the RMSE on the new instrument, and widen the intervals in proportion."""
    count = record["sample_count"]
    # A batch's mean and standard deviation have the variances s**2 / n and s**2 / 2n.
    error = np.array(record.get("errors_after", head.spread * np.sqrt(1.5 / count)))
    retained = head.rmse * (record["method"] != "labels")  # Labels measure the whole error.
    interval = head.interval
    if interval:
        bound = np.hypot(retained, maps.compute_inflation(count, 1 - interval.coverage) * error)
        ratios = np.divide(bound, head.rmse, out=np.ones_like(bound), where=head.rmse > 0)
        interval = replace(interval, quantiles=ratios * interval.quantiles)
    return replace(head, rmse=np.hypot(retained, error), interval=interval)
