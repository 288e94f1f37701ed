"""Training on raw samples: segmentation, folds and feature budgets."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from sparsedeploy.arrays import Array
from sparsedeploy.backends.cores import CORES
from sparsedeploy.errors import InputError, require
from sparsedeploy.estimators.folds import Fold, assign_time_blocks, make_folds
from sparsedeploy.estimators.training_set import TrainingSet
from sparsedeploy.estimators.windows.costs import estimate_frame_cycles, estimate_stream_cost
from sparsedeploy.estimators.windows.preprocessor import (
    WindowFeaturePreprocessor,
    fit_window_scaling,
)
from sparsedeploy.estimators.windows.selection import CYCLE_PRICE, FeatureBudget
from sparsedeploy.network.model import Network
from sparsedeploy.network.postprocessing import MajorityVote
from sparsedeploy.network.preprocessing.windows import Windows, check_equal_lengths
from sparsedeploy.network.segmentation import Segmentation
from sparsedeploy.training.event_timeline import EventTimeline
from sparsedeploy.training.scores import compute_class_metrics

# Above this many samples in all windows, training subsamples windows that overlap by over 50%.
MAX_WINDOW_SAMPLES = 2**24
# Training stops if no window represents more than this fraction of a minority class's runs.
MAX_MISSED_RUN_FRACTION = 0.25
MIN_BACKGROUND_FRACTION = 2 / 3  # of the samples; with less, training names its choice
MAX_LISTED_SAMPLES = 3
BLOCK_SIZES: dict[str | None, int] = {"stream_by_block": 16, "stream_by_frame": 1}


@dataclass(frozen=True, eq=False)
class WindowedTrainingSet:
    """A training set of windows, before feature selection. `recordings` has a value for each.

    `step` is the number of hops between consecutive windows, and `split` describes the folds.
    With events, `timeline` has all windows, and `window_groups` has a group index for each of them.
    """

    windows: Windows
    training_set: TrainingSet
    folds: list[Fold]
    split: str | None
    recordings: Array
    step: int
    notes: list[str]
    timeline: EventTimeline | None
    window_groups: Array


def build_windowed_training_set(
    X: Any,
    y: Any,
    *,
    window: int | str,
    hop: int | str | None = None,
    rate: float | None = None,
    recordings: Any = None,
    sessions: Any = None,
    n_folds: int = 5,
    seed: int = 0,
    pad: bool = False,
    any_orientation: Any = None,
    events: bool | None = None,
    **row_options: Any,
) -> WindowedTrainingSet:
    """Segment `X`, `y`, `recordings` and `groups`, which have a row for each sample, in time order.

    `row_options` are those of `TrainingSet.from_data`, including `groups`. Folds keep groups
    together, and `split` is then None. Without groups they are blocks of time.
    With `events=None`, labelled runs that are too short to label a window raise InputError.
    """
    require(
        not events or pd.DataFrame(y).nunique().max() > 1,
        "--events needs a background class and an event class, but the labels have fewer than two "
        "values; rows without a label are left out, so label the background too",
    )
    check_equal_lengths(X, time_axis=0)
    rows, row_labels = _read_samples(X, y, row_options)
    require(
        rows.classes or not events, "--events detects classes, so it conflicts with a regression"
    )
    rows = rows.add_sessions(sessions)
    boundaries = rows.groups if rows.sessions is None else rows.sessions
    samples = rows.X.astype(np.float32)
    window = parse_sample_count("--window", window, rate)
    hop = None if hop is None else parse_sample_count("--hop", hop, rate)
    windows = fit_window_scaling(
        samples, rows.names, window, hop, rate, rows.missing, pad, any_orientation
    )
    if recordings is not None:  # missing values compare equal as codes
        recordings = pd.factorize(np.asarray(recordings))[0]
    segmentation = windows.segment_samples(samples, row_labels, recordings, boundaries)
    assert segmentation.y is not None
    notes = _describe_samples(windows, samples, segmentation)
    timeline, step, y_true = None, 1, segmentation.y
    if events:
        assert rate is not None and rows.classes is not None
        fractions = np.bincount(row_labels[row_labels >= 0]) / (row_labels >= 0).sum()
        background = int(fractions.argmax())
        timeline = EventTimeline.from_segmentation(segmentation, background, rate)
        is_used, y_true = timeline.select_training_windows(), timeline.window_labels
        if fractions[background] < MIN_BACKGROUND_FRACTION:
            notes.append(
                f"--events takes {rows.classes[background]!r} as the background because it is the "
                f"most frequent class, but it has only {fractions[background]:.0%} of the samples"
            )
    else:
        if rows.classes:
            notes += _check_runs(segmentation, rows.classes, events)
        excess = segmentation.X.size // MAX_WINDOW_SAMPLES
        step = max(1, min(excess + 1, windows.window // 2 // windows.hop))
        if step > 1:
            notes.append(f"the windows overlap so much that training uses one in every {step}")
        is_used = segmentation.offsets % (step * windows.hop) == 0
    X, segments = segmentation.X[is_used], segmentation.segments[is_used]
    training_set = rows.select_rows(segmentation.rows[is_used])
    training_set = replace(training_set, X=X, recordings=segments, y_true=y_true[is_used])
    for index, name in enumerate(training_set.classes or ()):
        require(
            index in training_set.y_true,
            f"no window of {window:,} samples is {'labelled' if events else 'mostly'} {name!r}, "
            "as its recordings or runs are too short; use a shorter --window, --pad for short "
            f"recordings, or {'a shorter --hop' if events else '--events'}",
        )

    split, classes, starts = None, training_set.strata, X.starts
    if training_set.groups is None:
        blocks = assign_time_blocks(len(starts), n_folds, classes)
        training_set = replace(training_set, groups=blocks)
        split = "blocks of time, without the windows that overlap a held-out one"
    folds = make_folds(len(starts), n_folds, classes=classes, groups=training_set.groups, seed=seed)
    folds = [(_purge_overlapping(train, test, starts, window), test) for train, test in folds]

    window_groups = 0 * segmentation.rows if rows.groups is None else rows.groups[segmentation.rows]
    return WindowedTrainingSet(
        windows, training_set, folds, split, segments, step, notes, timeline, window_groups
    )


def parse_sample_count(option: str, length: int | str, rate: float | None) -> int:
    """Convert a length such as 128, "128", "2s" or "250ms" to samples."""
    match = re.fullmatch(r"(\d+)|(\d+\.?\d*|\.\d+) ?(m?s)", str(length).strip())
    if not match:
        raise InputError(f"{option} takes samples, as in 128, or seconds, as in 2s; not {length!r}")
    if match[1]:
        return int(match[1])
    if rate is None:
        raise InputError(f"{option} {length} needs the rate of sampling: give it with --rate")
    return round(float(match[2]) * rate / (1000 if match[3] == "ms" else 1))


def build_window_preprocessors(
    windowed: WindowedTrainingSet, *, core: str, entry: str | None = None, **limits: int
) -> list[WindowFeaturePreprocessor]:
    """`limits` are any of `max_inputs`, `max_flash`, `max_ram` and `max_cycles`."""
    dialect, block_size = CORES[core].dialect, BLOCK_SIZES.get(entry, 0)
    windows = replace(windowed.windows, max_ram=limits.get("max_ram"))
    flash, ram, cycles = (limits.get(f"max_{key}") or np.inf for key in ("flash", "ram", "cycles"))
    cycles = max(1, cycles - estimate_frame_cycles(windows, dialect, block_size))
    channel_count, price = limits.get("max_inputs"), CYCLE_PRICE if cycles == np.inf else 0
    budget = FeatureBudget(0, channel_count, flash, ram, cycles, dialect, block_size, price)
    return [WindowFeaturePreprocessor(windows, budget)]


def estimate_cost(windows: Windows, core: str, entry: str | None = None) -> Array:
    """Estimate flash, RAM and cycles per hop up to the first layer, for ranking models."""
    return estimate_stream_cost(windows, CORES[core].dialect, BLOCK_SIZES.get(entry, 0))


def check_smooth(smooth: int, is_classification: bool) -> None:
    MajorityVote(smooth)  # validates the count
    require(
        is_classification or smooth == 1,
        f"--smooth {smooth} is a vote among classes, not responses",
    )


def compute_smoothed_scores(
    windowed: WindowedTrainingSet, predictions: Array, network: Network
) -> dict[str, float]:
    """Return the MAE of a single response, or the scores of classes after a majority vote."""
    if not network.head.class_count and predictions.shape[1] == 1:
        return {"MAE": float(np.abs(predictions - windowed.training_set.y_true).mean())}
    if not isinstance(vote := network.postprocessor, MajorityVote):
        return {}
    subsampled_vote = MajorityVote(-(-vote.window_count // windowed.step))
    predicted = network.head.decide_rows(predictions)
    predicted = subsampled_vote.filter_decisions(predicted, windowed.recordings)
    scores = compute_class_metrics(windowed.training_set.y_true, predicted, predictions.shape[1])
    names = ("accuracy", "balanced accuracy")
    return {
        f"{name} smoothed over {vote.window_count} windows": float(scores[name]) for name in names
    }


def _read_samples(X: Any, y: Any, row_options: dict[str, Any]) -> tuple[TrainingSet, Array]:
    """The validated rows, and their labels with -1 or NaN for an unlabelled row."""
    labels = pd.DataFrame(y)
    is_unlabelled = labels.isna().any(axis=1).to_numpy()
    require(not is_unlabelled.all(), "y has no row with a label")
    if is_unlabelled.any():  # validation needs a label in every row, so use the first as a filler
        sources = np.where(is_unlabelled, is_unlabelled.argmin(), np.arange(len(labels)))
        y = y.iloc[sources] if hasattr(y, "iloc") else np.asarray(y)[sources]
    rows = TrainingSet.from_data(X, y, **row_options)
    text = next(iter(rows.levels), None)
    require(text is None, f"{text!r} holds text, but --window takes channels of numbers")
    row_labels = rows.y_true.copy()
    row_labels[is_unlabelled] = -1 if rows.classes else np.nan
    return rows, row_labels


def _check_runs(
    segmentation: Segmentation, classes: tuple[Any, ...], events: bool | None
) -> list[str]:
    """Return notes on the runs of minority classes that label no window.

    If `events` is None, more than MAX_MISSED_RUN_FRACTION of a class's runs raise InputError.
    """
    missed_counts, run_counts = segmentation.count_missed_runs(len(classes))
    labels, notes = segmentation.sample_labels, []
    assert labels is not None
    missed_counts[np.bincount(labels[labels >= 0]).argmax()] = 0
    for index in np.flatnonzero(missed_counts):
        missed_count, run_count = missed_counts[index], run_counts[index]
        notes.append(
            f"{missed_count:,} of the {run_count:,} runs of {classes[index]!r} are too short to be "
            f"the majority of a window of {segmentation.X.window:,} samples, so training and the "
            "scores ignore them"
        )
        require(
            events is not None or missed_count <= max(1, MAX_MISSED_RUN_FRACTION * run_count),
            f"{notes[-1]}; pass --events to detect each run as an event, --no-events to classify "
            "windows anyway, or a shorter --window",
        )
    return notes


def _purge_overlapping(train: Array, test: Array, starts: Array, window: int) -> Array:
    """The training windows that share no sample with a test window."""
    test_starts = np.sort(starts[test])
    before, after = (test_starts.searchsorted(starts[train] + gap) for gap in (1 - window, window))
    disjoint = train[before == after]
    require(
        len(disjoint), f"--window={window} leaves too few windows to cross-validate; shorten it"
    )
    return disjoint


def _describe_samples(windows: Windows, samples: Array, segmentation: Segmentation) -> list[str]:
    """Notes on short recordings, and on missing and saturated samples."""
    notes = []
    if short_count := len(segmentation.short_rows):
        recording_count = len(segmentation.frames) + short_count * (not windows.pad)
        action = "padded with zeros" if windows.pad else "left out; --pad keeps them"
        notes.append(
            f"{short_count:,} of {recording_count:,} recordings are shorter than the window of "
            f"{windows.window:,} samples, and were {action}"
        )
    if missing_count := int(np.isnan(samples).sum()):
        notes.append(
            f"{missing_count:,} missing samples each repeat the channel's reading before them; "
            "firmware should do the same"
        )
    is_saturated = windows.find_saturated_samples(samples)
    for channel in np.flatnonzero(is_saturated.any(axis=0)):
        rows = np.flatnonzero(is_saturated[:, channel])
        listed = [
            f"{samples[row, channel]:g} in row {row + 1:,}" for row in rows[:MAX_LISTED_SAMPLES]
        ]
        notes.append(
            f"channel {windows.channels[channel]!r} saturates its 16-bit counts in {len(rows):,} "
            f"of {len(samples):,} samples: {', '.join(listed)}{', ...' * (len(rows) > len(listed))}"
        )
    return notes
