"""Inference of the columns that are not measurements."""

import numpy as np

from sparsedeploy.data.formats.cells import is_number
from sparsedeploy.data.hints import BATCH, DATE, NAMING_HINTS, SAMPLE, get_name_hint
from sparsedeploy.data.layout import parsed
from sparsedeploy.data.layout.parsed import CHANNEL, GENERATED, SAMPLE_METADATA, Table
from sparsedeploy.data.markers import match_marker
from sparsedeploy.data.record import ReaderState
from sparsedeploy.data.roles import clocks
from sparsedeploy.data.roles.clocks import CLOCK, COUNTER, POSSIBLE_CLOCK
from sparsedeploy.data.roles.groups import Grouping
from sparsedeploy.data.roles.measurements import is_binned, parse_measurements
from sparsedeploy.names import format_list

ID, GROUP, TEXT, EMPTY = "id", "group", "text", "empty"
METADATA = "constant in each recording"
MAX_CLOCKS = 6
type Reasons = dict[int, str]


class ColumnRoles:
    """`reasons` maps each non-measurement column to its role.

    `unassigned` columns may still be group ids. `clocks` holds each clock's values and unit in
    seconds. `ambiguities` holds, for each column of unclear role, the evidence and the option that
    assigns the role. `binned` columns hold intervals. Only raw samples have `recordings`.
    """

    recordings: Grouping | None = None

    def __init__(self, table: Table, reading: ReaderState) -> None:
        self.table, self.reading, self.labels = table, reading, table.find_columns(reading.label)
        textual = [column for column in table.find_text_columns() if column not in self.labels]
        self.binned = {c for c in textual if not reading.raw and is_binned(table, c)}
        textual = [column for column in textual if column not in self.binned]
        in_file = [column for column in textual if table.origins[column] != GENERATED]
        if (limits := parse_measurements(table, in_file, reading)) and reading.is_training:
            reading.add_assumption(
                f"Read {format_list(list(map(repr, limits)), 4)} as values at the limit of "
                "detection; pass a word to --missing if it means that nothing was measured."
            )
        reading.id = None if reading.id in reading.units else reading.id
        # In a transposed or reshaped table every data column is a measurement.
        is_reshaped = table.origins[0] == SAMPLE_METADATA
        self.unassigned = [
            column
            for column in parsed.get_edge_columns(len(table.names))
            if column not in self.labels and table.origins[column] != CHANNEL
            if not (is_reshaped and table.is_data_column(column))
        ]
        texts = {column: role for column in textual if (role := _classify_text(table, column))}
        self.text_columns, self.ambiguities = {*texts, *self.binned}, dict[int, tuple[str, str]]()
        self.reasons = self._infer_roles(texts)
        clock_columns = sorted(c for c, reason in self.reasons.items() if reason == CLOCK)
        self.clocks = {column: clocks.parse_clock(table, column) for column in clock_columns}

    def _infer_roles(self, texts: Reasons) -> Reasons:
        """Each kind of evidence overrides those before it."""
        table, reading, names = self.table, self.reading, self.table.names
        markers = [match_marker("feature", name) if name else "no name" for name in names]
        reasons = {column: marker for column, marker in enumerate(markers) if marker}
        is_log = reading.raw or GENERATED in table.origins
        numeric = [c for c in self.unassigned if c not in texts and table.is_data_column(c)]
        kinds = {column: clocks.classify_sequence(table, column, is_log) for column in numeric}
        if sum(map(bool, kinds.values())) > MAX_CLOCKS:  # ranks, or the responses to a sweep
            kinds = {column: kind for column, kind in kinds.items() if get_name_hint(names[column])}
        for column in self.unassigned:
            if (kind := kinds.get(column)) == POSSIBLE_CLOCK:
                self.ambiguities[column] = "resembles a clock or a counter", "--clock"
            elif kind:
                reasons[column] = kind
            if is_log and _is_frame_value(table, column, kind, reading.raw):
                reading.id = None if reading.id == names[column] else reading.id
            elif names[column] == reading.id or _is_id(table, column):
                reasons[column] = ID
        for column in np.flatnonzero(np.isnan(table.numbers[0])).tolist():
            reasons |= {column: EMPTY} if np.isnan(table.numbers[:, column]).all() else {}
        reasons |= {c: kind for c, kind in texts.items() if kind == CLOCK or reasons.get(c) != ID}
        clock = table.find_column(reading.clock)
        return reasons if clock is None else reasons | {clock: CLOCK}

    def get_exclusions(self) -> Reasons:
        """Return `reasons`, and the origin of each column that is not a data column."""
        origins = enumerate(self.table.origins)
        non_data = {c: origin for c, origin in origins if not self.table.is_data_column(c)}
        return self.reasons | {c: o for c, o in non_data.items() if self.reasons.get(c) != ID}

    def get_channels(self) -> list[int]:
        groups = self.table.find_columns(self.reading.group_columns)
        excluded = {*self.get_exclusions(), *self.labels, *groups}
        return [column for column in range(len(self.table.names)) if column not in excluded]

    def choose_clock(self) -> int | None:
        """Return the --clock, or the best by resolution, then by known unit, then by regularity."""
        if self.reading.clock == "none":
            return None
        scores = {}
        for column, (times, unit) in self.clocks.items():
            steps = abs(np.diff(times))
            if len(ticks := steps[steps > 0]) > 1:
                is_named = self.table.names[column] == self.reading.clock
                resolution, median = round(len(ticks) / len(times), 1), np.median(ticks)
                regularity = round((abs(ticks - median) <= median / 2).mean(), 2)
                scores[column] = is_named, resolution, bool(unit), regularity, len(ticks)
        return max(scores, key=scores.__getitem__, default=None)


def _is_frame_value(table: Table, column: int, sequence: str | None, raw: bool) -> bool:
    """Whether a log's column is a row counter or a channel, although it is named like an id."""
    name, numbers = table.names[column], table.numbers[:1000, column]
    if get_name_hint(name) != SAMPLE or np.isinf(numbers).any():
        return False
    steps = np.diff(numbers)
    is_signal = raw and name.lower() == "sample" and 4 * np.count_nonzero(steps) > len(numbers)
    return sequence == COUNTER or bool(is_signal and (steps < 0).mean() > 0.1)


def _is_id(table: Table, column: int) -> bool:
    """Whether name and values indicate an id. Fractions and 0/1 flags are measurements."""
    if (hint := get_name_hint(table.names[column])) not in (*NAMING_HINTS, BATCH):
        return False
    known = (numbers := table.numbers[:1000, column])[np.isfinite(numbers)]
    is_flag = hint == SAMPLE and np.isin(known, (0, 1)).all() and len(known) > 2
    is_varied = hint == BATCH and 4 * len(np.unique(known)) > len(known)
    return bool(np.isinf(numbers).any() or not ((known % 1).any() or is_flag or is_varied))


def _classify_text(table: Table, column: int) -> str | None:
    """Return CLOCK or TEXT, or None for numbers with a few invalid cells or in another notation."""
    numbers, words = table.numbers[:, column], table.get_words(column)
    plain, distinct = numbers[np.isfinite(numbers)], set(words)
    if np.isinf(numbers).sum() <= len(plain) or len(distinct) <= 2 < len(np.unique(plain)):
        return None
    if 2 * sum(map(is_number, distinct)) > len(distinct) > 2:
        return None
    return CLOCK if 2 * sum(bool(DATE.fullmatch(word)) for word in words) > len(words) else TEXT
