"""The candidate preprocessors for a table, or the one that the user names."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.errors import InputError, format_suggestion, require
from sparsedeploy.estimators.blocks import ColumnRoles
from sparsedeploy.estimators.preprocessors.counts import REFERENCE_COUNT, find_counts
from sparsedeploy.estimators.preprocessors.names import FILTERS, TRANSFORMS
from sparsedeploy.estimators.preprocessors.outliers import describe_outliers, find_inlier_range
from sparsedeploy.estimators.preprocessors.spectra import (
    DEGREE,
    MAX_FILTERED_CHANNELS,
    SavitzkyGolay,
    find_channels,
    get_default_window,
    is_spectrum,
)
from sparsedeploy.estimators.preprocessors.table import TablePreprocessor
from sparsedeploy.estimators.scaling import compute_weighted_moments
from sparsedeploy.estimators.training_set import TrainingSet
from sparsedeploy.network.preprocessing.features import Features

MAX_SAMPLE_ROWS = 2000  # For estimating the columns' distributions.
MIN_SKEWNESS = 1.0  # A normal column of 40 rows exceeds it with a probability of 1%.
MIN_SKEWED_FRACTION = 0.1  # Of the columns, for logarithms to be proposed.
# The squared error of an unclipped regression is unbounded, which folds without the extreme row do
# not show. So it must beat clipping by this sum of squared errors, in response variances.
UNCLIPPED_PENALTY = 8.0
OUTPUTS_PER_WINDOW = 3  # More closely spaced outputs of a filter are mostly redundant.


def propose_preprocessors(
    training_set: TrainingSet,
    *,
    transforms: Sequence[str] | None = None,
    covariates: Sequence[str] = (),
    blocks: Mapping[str, Sequence[str]] | None = None,
    raw_only: bool = False,
    prefer_raw: bool = False,
) -> list[TablePreprocessor]:
    """Return the preprocessors to compare, in order of preference.

    `transforms` names the steps of a single one. Without it, `raw_only` proposes no transform, and
    `prefer_raw` proposes none unless the table holds counts. If a value is extreme, each is also
    proposed with clipping, unless `transforms` is "none".

    Categories are never transformed, and covariates are only clipped. Of several blocks, only the
    largest may hold counts or a spectrum.
    """
    plain = TablePreprocessor(ColumnRoles.from_columns(training_set.names, covariates, blocks))
    measured = ~np.isin(training_set.names, [*training_set.levels, *covariates])
    block_masks = plain.roles.blocks.values() or [measured]
    largest_block = max((measured & mask for mask in block_masks), key=np.sum)
    if transforms:
        windows = _parse_transforms(transforms)
        if "none" in windows:
            return [plain]
        candidates = [
            _build_named_preprocessor(plain, training_set, windows, measured, largest_block)
        ]
    elif raw_only or not largest_block.any():
        candidates = [plain]
    else:
        candidates = _propose_transforms(plain, training_set, measured, largest_block)
    if prefer_raw and plain in candidates:
        candidates = [plain]
    sides = _find_extreme_cells(training_set, candidates[0].counts).any(axis=1)
    if not sides.any():
        return candidates
    penalty = 0.0 if training_set.is_classification else UNCLIPPED_PENALTY
    unclipped = [replace(candidate, selection_penalty=penalty) for candidate in candidates]
    clipping = [replace(base, clipped=sides, base=base, selection_penalty=0) for base in unclipped]
    return clipping + unclipped


def describe_extreme_values(training_set: TrainingSet) -> list[str]:
    """Return sentences that name the extreme measurements and responses."""
    counts = find_counts(training_set, ~np.isin(training_set.names, list(training_set.levels)))
    is_extreme = _find_extreme_cells(training_set, counts).any(axis=0)
    sentences = describe_outliers(training_set.names, training_set.X, is_extreme)
    if not training_set.is_classification:
        is_extreme = training_set.y_true != training_set.clipped_responses
        sentences += describe_outliers(training_set.target_names, training_set.y_true, is_extreme)
    return sentences


def _find_extreme_cells(training_set: TrainingSet, counts: Array | None) -> Array:
    """Return the masks of the cells below and above the inlier range: (2, rows, columns).

    Categories have no extreme value. Nor do `counts`, which are long-tailed by nature.
    """
    columns = ~np.isin(training_set.names, list(training_set.levels))
    columns &= True if counts is None else ~counts
    X, masks = training_set.X[:, columns], np.zeros((2, *training_set.X.shape), dtype=bool)
    low, high = find_inlier_range(X)
    masks[:, :, columns] = low > X, high < X
    return masks


def _propose_transforms(
    plain: TablePreprocessor, training_set: TrainingSet, measured: Array, largest_block: Array
) -> list[TablePreprocessor]:
    sample = training_set.X[:: 1 + len(training_set.X) // MAX_SAMPLE_ROWS]
    sample = Features.from_data(sample, standardize=False)(sample)
    spectrum = find_channels(training_set.names, largest_block)
    if is_spectrum(sample[:, spectrum]):
        return _propose_for_spectra(replace(plain, spectrum=spectrum), int(spectrum.sum()))
    if (counts := find_counts(training_set, largest_block)) is not None:
        panel = replace(plain, counts=counts, uses_references=True, logged=counts)
        if sample[:, counts].all(axis=0).sum() >= REFERENCE_COUNT:
            return [panel]
        return [panel, replace(panel, uses_references=False)]  # Some rows lack the references.
    logged = _find_skewed(sample, _find_loggable(training_set.X, measured))
    if logged.sum() < MIN_SKEWED_FRACTION * measured.sum():
        return [plain]
    both = [plain, replace(plain, logged=logged)]
    return both[::-1] if 2 * logged.sum() > measured.sum() else both


def _propose_for_spectra(plain: TablePreprocessor, n_channels: int) -> list[TablePreprocessor]:
    """Scatter adds an offset, a slope and a factor to a spectrum. These remove them in turn."""
    snv = replace(plain, snv=True)
    if n_channels > MAX_FILTERED_CHANNELS:
        return [plain, snv]
    window = get_default_window(n_channels)
    first, second = (SavitzkyGolay(n, window, window // OUTPUTS_PER_WINDOW) for n in (1, 2))
    filtered = replace(plain, filter=first), replace(snv, filter=first), replace(snv, filter=second)
    return [plain, snv, *filtered]


def _find_loggable(X: Array, eligible: Array) -> Array:
    """Return the columns with no negative value, and more than two distinct ones."""
    low, high = np.fmin.reduce(X), np.fmax.reduce(X)
    return eligible & (low >= 0) & ((low < X) & (high > X)).any(axis=0)


def _find_skewed(X: Array, eligible: Array) -> Array:
    """Return the columns whose skewness logarithms halve, or all if that holds for most."""
    if not eligible.any():
        return eligible
    X = X[:, eligible]
    minimum = np.min(X, axis=0, where=X > 0, initial=np.finfo(float).max)
    before, after = _compute_skewness(X), _compute_skewness(np.log(np.maximum(X, minimum / 2)))
    is_reduced = (before > MIN_SKEWNESS) & (np.abs(after) < before / 2)
    skewed = eligible.copy()
    skewed[eligible] = is_reduced | (2 * is_reduced.sum() > len(is_reduced))
    return skewed


def _compute_skewness(X: Array) -> Array:
    center, std = compute_weighted_moments(X)
    scaled = (X - center) / std
    return np.einsum("np,np,np->p", scaled, scaled, scaled) / len(X)


def _build_named_preprocessor(
    plain: TablePreprocessor,
    training_set: TrainingSet,
    windows: dict[str, int | None],
    measured: Array,
    largest_block: Array,
) -> TablePreprocessor:
    require(largest_block.any(), "--transform needs columns of numbers that are not covariates")
    preprocessor = plain
    if {"log-ratio", "total"} & windows.keys():
        counts = find_counts(training_set, largest_block)
        counts = largest_block if counts is None else counts
        negative = counts & (training_set.X < 0).any(axis=0)
        require(counts.sum() > 1, f"--transform needs two columns for ratios, not {counts.sum()}")
        require(
            not negative.any(),
            f"ratios within a row need amounts, but {training_set.names[negative.argmax()]!r} "
            "has a negative value",
        )
        logged = counts if {"log-ratio", "log"} & windows.keys() else None
        uses_references = "log-ratio" in windows
        preprocessor = replace(plain, counts=counts, uses_references=uses_references, logged=logged)
    elif "log" in windows:
        preprocessor = replace(plain, logged=_find_loggable(training_set.X, measured))
        require(
            np.any(preprocessor.logged),
            "--transform=log suits no column: each has a negative value, or only two values",
        )
    spectrum = find_channels(training_set.names, largest_block)
    if "snv" in windows:
        require(spectrum.sum() > 2, f"--transform=snv needs three channels, not {spectrum.sum()}")
        preprocessor = replace(preprocessor, spectrum=spectrum, snv=True)
    for order, name in enumerate(FILTERS):
        if name in windows:
            count = int(spectrum.sum())
            window = get_default_window(count) if windows[name] is None else windows[name] or 0
            require(
                count <= MAX_FILTERED_CHANNELS,
                f"--transform={name} takes up to {MAX_FILTERED_CHANNELS:,} channels, not {count}",
            )
            require(
                DEGREE < window <= count and window % 2,
                f"the window of {name} must be an odd number from {DEGREE + 1} to the "
                f"{count} channels, not {window}",
            )
            savgol = SavitzkyGolay(order, window)
            preprocessor = replace(preprocessor, spectrum=spectrum, filter=savgol)
    return preprocessor


def _parse_transforms(transforms: Sequence[str]) -> dict[str, int | None]:
    """Return each step's name, and the window that follows a filter's colon."""
    windows: dict[str, int | None] = {}
    text = transforms if isinstance(transforms, str) else ",".join(transforms)
    for transform in text.split(","):
        name, colon, window = transform.strip().lower().partition(":")
        if name not in TRANSFORMS:
            raise InputError(
                f"--transform takes {', '.join(TRANSFORMS)}, not {name!r}"
                + format_suggestion(name, TRANSFORMS)
            )
        require(
            not colon or (name in FILTERS and window.isdecimal()),
            f"--transform {transform!r}: only {', '.join(FILTERS)} take a window, as in smooth:9",
        )
        windows[name] = int(window) if colon else None
    names = list(windows)
    require(names == ["none"] or "none" not in names, "--transform=none goes with no other step")
    for alternatives in (FILTERS, ("log-ratio", "total")):
        require(
            len(set(alternatives) & set(names)) < 2,
            f"--transform takes only one of {', '.join(alternatives)}",
        )
    ordered = sorted(names, key=TRANSFORMS.index)
    require(
        names == ordered,
        f"the steps of --transform can only apply in the order {', '.join(ordered)}",
    )
    return windows
