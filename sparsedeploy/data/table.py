"""The public reader, `read_table`, and its result."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sparsedeploy.data.formats.grid import convert_memory_error
from sparsedeploy.data.options import File, ReaderOptions, to_list
from sparsedeploy.data.record import IN_ROWS, ReaderState
from sparsedeploy.data.roles.columns import GROUP, TEXT, ColumnRoles
from sparsedeploy.data.roles.groups import MIN_GROUPS, Grouping
from sparsedeploy.data.roles.labels import parse_target
from sparsedeploy.data.roles.selection import Selection
from sparsedeploy.data.roles.splitting import (
    SplitStrategy,
    choose_split_strategy,
    splits_runs,
    splits_subjects,
)
from sparsedeploy.data.samples import read_samples
from sparsedeploy.data.signals.recordings import resembles_frames, select_samples
from sparsedeploy.names import format_count, format_list
from sparsedeploy.signatures import expose_keywords
from sparsedeploy.task import ANOMALY, CLASSIFICATION, REGRESSION

type Paths = File | Sequence[File]


@dataclass(frozen=True, eq=False)
class Dataset:
    """Samples in the files' order, or raw samples in order of time.

    Attributes
    ----------
    X : DataFrame of floats, with NaN for a missing value, and of categories for named text.
    y, task : a Series, or a DataFrame of several responses; both None without a label.
    groups, group_description : each row's group, if folds must keep groups together.
    order : the row indices in order of time, if folds must be blocks of time.
    ids : the samples' names.
    missing : the numbers that mark a missing value.
    within_subjects : whether folds split a subject, so that scores do not hold for new subjects.
    has_few_groups : whether most classes consist of under 3 groups, too few to estimate a score.
    sessions : each row's value of the `session` column.
    files : the data files, the sample sheet and the annotations.
    normal, pad : the options of these names, for `train`.
    summary, notes : what was read, in one line, and what was assumed.
    reading : what was decided about the files, as JSON, for the model to keep.
    covariates, blocks : names of columns of `X`.
    recordings, recording_names, rate : of raw samples, each row's recording from 0, and Hz.
    """

    X: pd.DataFrame
    y: Any
    task: str | None
    groups: np.ndarray | None
    group_description: str | None
    ids: pd.Series | None
    missing: tuple[float, ...]
    summary: str
    notes: tuple[str, ...]
    reading: dict[str, Any] = field(default_factory=dict)
    order: np.ndarray | None = None
    covariates: tuple[str, ...] = ()
    blocks: dict[str, tuple[str, ...]] = field(default_factory=dict)
    recordings: np.ndarray | None = None
    recording_names: tuple[str, ...] = ()
    rate: float | None = None
    within_subjects: bool = False
    has_few_groups: bool = False
    sessions: np.ndarray | None = None
    normal: str | None = None
    pad: bool = False
    files: tuple[Path, ...] = ()


@expose_keywords(ReaderOptions)
@convert_memory_error()
def read_table(paths: Paths, **options: Any) -> Dataset:
    """Read a table, several files or a directory, as `sparsedeploy train` does.

    Parameters
    ----------
    paths : path or list of paths
    raw : bool
        Whether the rows are a sensor's samples, to be cut into windows as with `--window`.
    covariates, blocks : str or list of str
        The values of `--covariate` and `--block`.

    The others are that command's options of the same names; see docs/input-files.md.
    """
    explicit = ReaderOptions(
        **{name: value for name, value in options.items() if value is not None}
    )
    reading, task = ReaderState(**vars(explicit)), explicit.task
    reading.group = reading.group or (None if reading.raw else reading.recording)
    table = read_samples(to_list(paths), reading)
    clock = None if explicit.clock == "none" else explicit.clock
    for name in filter(None, [*reading.label, reading.recording, reading.session, clock]):
        table.require_column(name)

    selection = Selection(roles := ColumnRoles(table, reading))
    select_samples(roles)
    y, y_true = None, np.zeros(len(roles.table), int)
    if roles.labels:
        y, task = parse_target(roles.table, roles.labels, reading)
        y_true = y.to_numpy() if task == REGRESSION else pd.factorize(y)[0]
    is_plain = not (reading.features or reading.samples or reading.joined)
    if task == REGRESSION and is_plain and reading.orientation == IN_ROWS:
        selection.exclude_non_spectral()
    split = choose_split_strategy(roles, selection.columns, y_true)
    for column in roles.reasons.keys() & roles.unassigned:  # roles inferred after the selection
        reason = selection.left_out.get(column, roles.reasons[column])
        is_group = reason == TEXT and split.groups and split.groups.column == column
        selection.left_out[column] = GROUP if is_group else reason
    selection.require_unambiguous(y_true)
    X = selection.build_features(y_true)
    for sentence in split.notes:
        reading.add_assumption(sentence)
    length, correlation = reading.gesture_length, split.correlation
    if not reading.raw and (length or resembles_frames(roles, y_true, X.shape[1], correlation)):
        reading.notes.append(f"These look like raw samples; try --window {length or 'N'}.")
    task = task if roles.labels or task == ANOMALY else None
    return _build_dataset(selection, split, X, y, y_true, task)


def _build_dataset(
    selection: Selection,
    split: SplitStrategy,
    X: pd.DataFrame,
    y: Any,
    y_true: np.ndarray,
    task: str | None,
) -> Dataset:
    """`y_true` holds the class codes or the responses of `y`."""
    roles, groups, order = selection.roles, split.groups, split.order
    table, reading, recordings = roles.table, roles.reading, roles.recordings
    reading.folds, reading.group = split.description, (groups and groups.option) or reading.group
    if reading.orientation != IN_ROWS:
        reading.add_assumption(f"The samples are {reading.orientation}.", print_note=False)
    if binned := [table.names[c] for c in sorted(roles.binned) if c not in selection.left_out]:
        reading.add_assumption(f"The intervals in {format_list(binned)} are categories.")
    if within_subjects := splits_subjects(roles, split):
        reading.add_assumption(
            "Folds do not keep subjects apart, so the score is within subjects, and too good for "
            "new ones."
        )
    elif within_subjects := task == CLASSIFICATION and splits_runs(y_true, split):
        reading.add_assumption(
            "Most classes are one run of rows, which the folds must cut, so drift can pass for a "
            "class. The score is within subjects; record each class again at another time."
        )
    has_few_groups = False
    if groups and task == CLASSIFICATION:
        counts = groups.count_by_class(y_true)
        has_few_groups = counts.sum() == len(groups.levels) and np.median(counts) < MIN_GROUPS
    ids = table.get_text(table.names.index(reading.id)) if reading.id in table.names else None
    session = table.find_column(reading.session)
    sessions = None if session is None else Grouping.from_column(table, session).names
    group_names, codes = groups.names if groups else None, recordings.codes if recordings else None
    if reading.clip_frames:  # restore the frames that the truncated table omits
        clips, rows = np.unique(table.lines, return_index=True)
        frames = [reading.clip_frames[clip] for clip in clips]
        lengths = np.array(list(map(len, frames)))
        numbers = table.notation.mask_sentinels(np.concatenate(frames, dtype=float))
        X = pd.DataFrame(numbers, columns=table.names[: numbers.shape[1]], copy=False)[list(X)]
        if y is not None:
            labels = pd.DataFrame(y).iloc[rows].astype(float if task == REGRESSION else "category")
            columns = {name: column.array.repeat(lengths) for name, column in labels.items()}
            y = pd.DataFrame(columns, copy=False).squeeze("columns")
        group_names, sessions, codes = (
            None if values is None else values[rows].repeat(lengths)
            for values in (group_names, sessions, codes)
        )
        ids, order = None, None if order is None else np.arange(len(X))
    shape = reading.orientation
    shape += f", {format_count(len(recordings.levels), 'recording')}" if recordings else ""
    missing = format_count(int(np.count_nonzero(X.isna().to_numpy())), "missing value")
    size = f"{format_count(len(X), 'sample')} ({shape}), {format_count(X.shape[1], 'feature')}"
    return Dataset(
        X=X,
        y=y,
        task=task,
        groups=group_names,
        group_description=groups.description if groups else None,
        ids=None if ids is None else ids.to_pandas().rename(reading.id or "id"),
        missing=table.notation.sentinels,
        summary=f"Read {size} and {missing}. {selection.describe_exclusions()}".strip(),
        notes=tuple(dict.fromkeys(reading.notes + _suggest_sentinels(X))),
        reading=reading.to_record(),
        order=order,
        covariates=tuple(table.names[column] for column in selection.covariates),
        blocks=selection.get_block_names(),
        recordings=codes,
        recording_names=tuple(recordings.levels) if recordings else (),
        rate=reading.rate,
        within_subjects=within_subjects,
        has_few_groups=bool(has_few_groups),
        sessions=sessions,
        normal=reading.normal,
        pad=reading.pad,
        files=tuple(reading.source_files),
    )


def _suggest_sentinels(X: pd.DataFrame) -> list[str]:
    """Suggest --missing for a negative integer that repeats far below all other values."""
    X = X.select_dtypes(float) if "category" in X.dtypes.unique() else X
    lowest = np.fmin.reduce(values := X.to_numpy(float), axis=0)
    for column in np.flatnonzero((lowest <= -99) & (lowest % 1 == 0))[:100]:
        low, cells = lowest[column], values[:, column]
        if (cells == low).sum() == (cells < low / 2).sum() > 2:
            evidence = f"{low:g} recurs in {X.columns[column]!r}, far below its other values"
            return [f"{evidence}; if it marks a missing value, pass --missing {low:g}."]
    return []
