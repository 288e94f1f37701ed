"""Groups of rows defined by a column, such as the replicates of one subject."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from sparsedeploy.data.formats.cells import MISSING_LABEL_TOKENS, match_cells
from sparsedeploy.data.layout.parsed import Table, factorize_text
from sparsedeploy.errors import InputError
from sparsedeploy.names import format_count

# Each class needs this many groups, or some fold would train on too few of it.
MIN_GROUPS = 3
MAX_INSPECTED_ROWS = 200_000
_ID_SEPARATOR = r"[-_.:/ ]"


@dataclass(frozen=True, eq=False)
class Grouping:
    """`option` is the value of --group that gives these groups."""

    codes: np.ndarray
    levels: np.ndarray
    criterion: str
    option: str
    column: int

    @classmethod
    def from_column(cls, table: Table, column: int) -> Grouping:
        """Group by value. Each row with a missing value forms its own group."""
        name, (codes, levels) = table.names[column], table.factorize_column(column)
        ungrouped_rows = np.flatnonzero(pd.Index(levels).isin(MISSING_LABEL_TOKENS)[codes])
        if len(ungrouped_rows):
            (ids := levels[codes])[ungrouped_rows] = [f"row {row + 1}" for row in ungrouped_rows]
            codes, levels = pd.factorize(ids)
        return cls(codes, levels, name or "id", name, column)

    @property
    def names(self) -> np.ndarray:
        return self.levels[self.codes]

    @property
    def description(self) -> str:
        return f"{format_count(len(self.levels), 'group')} by {self.criterion}"

    def count_by_class(self, classes: np.ndarray) -> np.ndarray:
        """Return the number of groups that contain each class."""
        pairs = pd.unique(classes * len(self.levels) + self.codes)
        return np.unique(pairs // len(self.levels), return_counts=True)[1]

    def is_nested_in(self, other: Grouping) -> bool:
        return len(pd.unique(self.codes * len(other.levels) + other.codes)) == len(self.levels)


def parse_group_option(table: Table, group: str, is_training: bool) -> Grouping:
    """Group by a column's values, their first N parts (COL:N), or the stems of unique ids."""
    if table.find_column(group) is None and (match := re.fullmatch(r"(.+):([1-9][0-9]?)", group)):
        return _group_by_prefix(table, table.require_column(match[1]), int(match[2]))
    codes, levels = table.factorize_column(column := table.require_column(group))
    if is_training and (is_missing := pd.Index(levels).isin(MISSING_LABEL_TOKENS)[codes]).any():
        cell = table.describe_cell(int(is_missing.argmax()), column)
        raise InputError(f"{cell}, but --group needs every row's group")
    groups = Grouping.from_column(table, column)
    stems = _group_by_stem(table, column) if len(groups.levels) == len(table) else groups
    return stems if len(stems.levels) > 1 else groups


def iter_groupings(table: Table, column: int) -> Iterator[Grouping]:
    """Yield the column's groupings: by value if values repeat, and else by stem."""
    if 2 * np.isnan(table.numbers[:, column]).sum() >= len(table):
        return
    text = table.get_text(column)
    if len(text[:MAX_INSPECTED_ROWS].unique()) <= 0.9 * min(len(text), MAX_INSPECTED_ROWS):
        yield Grouping.from_column(table, column)
        return
    if match_cells(text[:1000], f".{_ID_SEPARATOR}.").any():
        yield _group_by_stem(table, column)
    if match_cells(text[:1000], f".{_ID_SEPARATOR}.+{_ID_SEPARATOR}.").any():
        yield _group_by_prefix(table, column, 1)
    if match_cells(text[:1000], r"^\D*\d+\pL").any():  # P7 in P7a
        starts = pc.replace_substring_regex(text, r"^(\D*\d+)\D.*$", r"\1")
        criterion = f"the start of {table.names[column] or 'the id'} ({starts[0]} in {text[0]})"
        yield Grouping(*factorize_text(starts), criterion, "", column)


def _group_by_stem(table: Table, column: int) -> Grouping:
    """Group CD_13_V1 by CD_13. If such stems exist, an id such as AB_100 is not shortened."""
    text, name = table.get_text(column), table.names[column]
    stems = pc.replace_substring_regex(text, rf"^(.+){_ID_SEPARATOR}.*$", r"\1")
    numbered = pc.match_substring_regex(stems, r"\d")
    if len(stems.filter(numbered).unique()) >= MIN_GROUPS:
        stems = pc.if_else(numbered, stems, text)
    row = max(pc.index(pc.equal(stems, text), False).as_py(), 0)
    criterion = f"the stem of {name or 'the id'} ({stems[row]} in {text[row]})"
    return Grouping(*factorize_text(stems), criterion, name, column)


def _group_by_prefix(table: Table, column: int, part_count: int) -> Grouping:
    pattern = rf"^((?:.*?{_ID_SEPARATOR}){{{part_count - 1}}}.*?){_ID_SEPARATOR}.*$"
    name = table.names[column]
    parts = pc.replace_substring_regex(table.get_text(column), pattern, r"\1")
    criterion = f"the first {format_count(part_count, 'part')} of {name or 'the id'}"
    return Grouping(*factorize_text(parts), criterion, f"{name}:{part_count}", column)
