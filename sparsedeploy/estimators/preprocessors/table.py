"""The preprocessor of a table, from raw columns to the design matrix."""

from dataclasses import dataclass, field, replace

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.blocks import ColumnRoles
from sparsedeploy.estimators.preprocessors.base import FittedPreprocessor
from sparsedeploy.estimators.preprocessors.counts import (
    compute_detection_limit,
    equalize_depth,
    select_references,
)
from sparsedeploy.estimators.preprocessors.outliers import MAX_NAMED_COLUMNS, find_inlier_range
from sparsedeploy.estimators.preprocessors.spectra import SavitzkyGolay
from sparsedeploy.estimators.scaling import compute_weighted_moments
from sparsedeploy.estimators.training_set import TrainingSet
from sparsedeploy.network.layers import Dense
from sparsedeploy.network.preprocessing.base import Step
from sparsedeploy.network.preprocessing.columns import NO_LIMIT, Clip, Indicators, Logarithm
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.network.preprocessing.rows import RowScaling

# A logarithm's floor, as a fraction of the column's minimum positive value: the conventional half
# if there are zeros, and otherwise a margin for new values below the training minimum.
FLOOR_WITH_ZEROS, FLOOR_WITHOUT_ZEROS = 0.5, 0.1
MIN_LOG_RATIO = 1.01  # Below this maximum / minimum, a logarithm is linear and only loses digits.
MIN_FILTER_GAIN = 1e-9  # A filter output with a smaller relative deviation is rounding error.
COUNTS_ASSUMPTION = (
    "The columns are taken to be counts and are divided by the mean of {}, so a row's total is "
    "ignored; pass --transform none if the total is informative."
)
RESPONSES_ASSUMPTION = (
    "The residuals of rows with extreme values are clipped in fitting, which gave a lower "
    "cross-validated Huber loss; the scores are of all rows, without clipping."
)


@dataclass(frozen=True, eq=False)
class TablePreprocessor:
    """Each mask is over the raw columns, and None omits its step.

    The two rows of `clipped` select the columns that get a lower and an upper limit; `base` is then
    the same preprocessor without clipping. The `counts` are divided by their mean or, with
    `uses_references`, by that of a few reference markers. Then follow logarithms, and SNV and a
    filter on the `spectrum`. Categories are always encoded.
    """

    roles: ColumnRoles = field(default_factory=ColumnRoles)
    counts: Array | None = None
    uses_references: bool = False
    logged: Array | None = None
    spectrum: Array | None = None
    snv: bool = False
    filter: SavitzkyGolay | None = None
    clipped: Array | None = None
    base: TablePreprocessor | None = None
    selection_penalty: float = 0.0  # Added to the sum of the rows' losses in model selection.

    @property
    def unclipped(self) -> TablePreprocessor:
        return self.base or self

    @property
    def name(self) -> str:
        parts = [] if self.logged is None else ["logarithms"]
        if self.counts is not None:
            ratios = "fractions of the row's total"
            ratios = "ratios to reference markers" if self.uses_references else ratios
            parts = [" of ".join([*parts, ratios])]
        parts = ["clipping"] * (self.clipped is not None) + parts + ["SNV"] * self.snv
        return ", ".join(parts + ([self.filter.name] if self.filter else []))

    def fit(self, training_set: TrainingSet, seed: int) -> list[FittedPreprocessor]:
        notes = [RESPONSES_ASSUMPTION] * training_set.clip_responses
        is_plain = not (self.name or training_set.levels)
        source = _fit_source(training_set, standardize=is_plain)
        rows = source(training_set.X)
        if is_plain:
            return [self._build_pipeline((source,), rows, np.arange(source.n_inputs), notes)]

        steps: list[Step] = [source]
        names, origin = training_set.names, np.arange(source.n_inputs)
        if self.clipped is not None:
            clip = _fit_clip(training_set.X, self.clipped)
            # Synthetic test rows are drawn from the source's statistics, so these omit extremes.
            clipped_set = replace(training_set, X=clip(training_set.X))
            steps = [_fit_source(clipped_set, standardize=False), clip]
            rows = clip(steps[0](training_set.X))
            notes.append(_describe_clip(clip, names))
        if training_set.levels:
            indicators, names = _build_indicators(source)
            steps.append(indicators)
            rows, origin = indicators(rows), indicators.source
        floor, all_columns = np.zeros(len(names)), np.ones(len(names), dtype=bool)
        if self.counts is not None:
            counts = members = self.counts[origin]
            subsampled = equalize_depth(rows[:, counts], training_set, np.random.default_rng(seed))
            rows[:, counts], divisor = subsampled, "their row"
            if self.uses_references:
                members = counts.copy()
                members[counts] = select_references(subsampled)
                divisor = "the reference markers " + ", ".join(np.array(names)[members])
            notes.append(COUNTS_ASSUMPTION.format(divisor))
            floor[counts] = compute_detection_limit(subsampled, members[counts])
            steps.append(RowScaling("total", members, counts, all_columns))
            rows = steps[-1](rows)
        if self.logged is not None:
            logged = self.logged[origin]
            if self.spectrum is None:  # The channels of a spectrum must keep one unit.
                logged = logged & (rows.max(axis=0) > MIN_LOG_RATIO * rows.min(axis=0))
            steps.append(Logarithm(np.where(floor > 0, floor, _compute_floors(rows)) * logged))
            rows = steps[-1](rows)
        if self.spectrum is not None and self.snv:
            spectrum = self.spectrum[origin]
            steps.append(RowScaling("snv", spectrum, spectrum, all_columns))
            rows = steps[-1](rows)
        features = Features.from_data(rows, names)
        return [self._build_pipeline((*steps, features), features(rows), origin, notes)]

    def _build_pipeline(
        self, steps: tuple[Step, ...], rows: Array, origin: Array, notes: list[str]
    ) -> FittedPreprocessor:
        """`rows` are the steps' outputs, and `origin` is each one's raw column."""
        linear_map, features = None, steps[-1]
        if self.filter and self.spectrum is not None and isinstance(features, Features):
            matrix, output_columns = self.filter.build_matrix(self.spectrum[origin])
            matrix *= features.scale[:, None]
            center, std = compute_weighted_moments(rows @ matrix)
            std[std <= MIN_FILTER_GAIN * np.abs(matrix).sum(axis=0)] = np.inf
            linear_map = Dense(matrix / std, -center / std)
            rows, origin = linear_map(rows), origin[output_columns]
        roles = self.roles.select_columns(origin)
        return FittedPreprocessor(
            steps, rows, linear_map, roles.covariates, roles.blocks, assumptions=tuple(notes)
        )


def _fit_clip(X: Array, clipped: Array) -> Clip:
    """Limit each selected side of a column to the inlier range of the rows of X."""
    columns, limits = clipped.any(axis=0), np.zeros(clipped.shape)
    limits[:, columns] = find_inlier_range(X[:, columns])
    return Clip(*np.where(clipped, limits, [[-NO_LIMIT], [NO_LIMIT]]))


def _describe_clip(clip: Clip, names: tuple[str, ...]) -> str:
    limits = [f"{names[i]!r} below {clip.lower[i]:.6g}" for i in np.flatnonzero(clip.has_lower)]
    limits += [f"{names[i]!r} above {clip.upper[i]:.6g}" for i in np.flatnonzero(clip.has_upper)]
    if len(limits) > MAX_NAMED_COLUMNS:
        limits[MAX_NAMED_COLUMNS:] = [f"and {len(limits) - MAX_NAMED_COLUMNS:,} more"]
    return (
        "The model clips extreme values, which cross-validation preferred to no clipping: "
        f"{', '.join(limits)}."
    )


def _fit_source(training_set: TrainingSet, *, standardize: bool) -> Features:
    """A missing category is imputed with the most frequent level."""
    source = Features.from_data(training_set.X, training_set.names, standardize=standardize)
    fill = source.fill.copy()
    for index in np.flatnonzero(np.isin(training_set.names, list(training_set.levels))):
        codes = training_set.X[:, index]
        fill[index] = np.bincount(codes[codes >= 0].astype(int), minlength=1).argmax()
    return replace(source, fill=fill, missing=training_set.missing, levels=training_set.levels)


def _build_indicators(source: Features) -> tuple[Indicators, tuple[str, ...]]:
    """Return one indicator per level, except the most frequent, which is the reference level."""
    columns = []
    for index, name in enumerate(source.names):
        if name not in source.levels:
            columns.append((index, -1, name))
        columns += [
            (index, code, f"{name}={level}")
            for code, level in enumerate(source.levels.get(name, ()))
            if code != source.fill[index] or len(source.levels[name]) == 1
        ]
    indices, codes, names = zip(*columns, strict=True)
    return Indicators(source.n_inputs, np.array(indices), np.array(codes)), names


def _compute_floors(rows: Array) -> Array:
    minimum = np.min(rows, axis=0, where=rows > 0, initial=np.inf)
    fractions = np.where((rows > 0).all(axis=0), FLOOR_WITHOUT_ZEROS, FLOOR_WITH_ZEROS)
    return np.nan_to_num(minimum, posinf=1) * fractions
