"""The feature columns, from the inferred roles and the options that override them."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

from sparsedeploy.data.hints import FOLLOW_UP, split_words
from sparsedeploy.data.layout.parsed import GENERATED, JOINED, SAMPLE_METADATA, Table
from sparsedeploy.data.roles.columns import EMPTY, GROUP, ID, ColumnRoles
from sparsedeploy.data.roles.labels import find_label_copies, is_labelled
from sparsedeploy.errors import InputError, require
from sparsedeploy.names import format_list, match_pattern

LABEL, DROPPED, UNSELECTED = "label", "--drop", "not in --features"
BESIDE_SPECTRUM = "beside a spectrum; --features '*' keeps all"
_CONFLICTS = {LABEL: "is the label", EMPTY: "holds no value", DROPPED: "is dropped"}
MAX_LISTED_COLUMNS = 40  # the reading record lists all columns
MAX_LEVELS, MIN_SPECTRUM_COLUMNS = 100, 100


class Selection:
    """`left_out` maps excluded columns to reasons; `named` columns are explicit features."""

    def __init__(self, roles: ColumnRoles) -> None:
        """A pattern overrides inference if it has one match, or if all matches are excluded."""
        self.roles, table, reading = roles, roles.table, roles.reading
        groups = dict.fromkeys(table.find_columns(reading.group_columns), GROUP)
        inferred = roles.get_exclusions() | groups | dict.fromkeys(roles.labels, LABEL)
        self.covariates = list(map(table.require_column, reading.covariates))
        self.blocks = [part for text in reading.blocks for part in _parse_block_option(table, text)]
        matches = [_match_columns(table, pattern) for pattern in reading.features]
        matches += [[column] for column in self.covariates] + [match for _, match in self.blocks]
        overrides = (match for match in matches if not match[1:] or inferred.keys() >= set(match))
        self.named = set[int]().union(*overrides)
        unselected = set(range(len(table.names)) if reading.features else ()).difference(*matches)
        self.left_out = dict.fromkeys(unselected, UNSELECTED)
        self.left_out |= {c: reason for c, reason in inferred.items() if c not in self.named}
        for match in (_match_columns(table, pattern) for pattern in reading.drop):
            self.left_out |= {column: DROPPED for column in match if inferred.get(column) != LABEL}
        for column in self.named:
            conflict = _CONFLICTS.get(self.left_out.get(column) or inferred.get(column, ""))
            require(not conflict, f"{table.names[column]!r} {conflict}, so it cannot be a feature")
        roles.unassigned = sorted(set(roles.unassigned) - self.named - roles.binned)

    @property
    def columns(self) -> list[int]:
        return [c for c in range(len(self.roles.table.names)) if c not in self.left_out]

    def get_block_names(self) -> dict[str, tuple[str, ...]]:
        names, block_by_column = self.roles.table.names, dict[int, str]()
        for block, match in self.blocks:
            for column in set(match) - self.left_out.keys():
                is_new = block_by_column.setdefault(column, block) == block
                require(is_new, f"{names[column]!r} is in two blocks")
        pairs = sorted(block_by_column.items())
        return {block: tuple(names[c] for c, b in pairs if b == block) for block, _ in self.blocks}

    def exclude_non_spectral(self) -> None:
        """Exclude the other columns if at least 90% are wavelengths.

        They are usually laboratory results, which are unavailable at prediction time.
        """
        table, columns = self.roles.table, self.columns
        parts = {c: re.fullmatch(r"(\D*)(\d+(?:[.,]\d+)?)(\D*)", table.names[c]) for c in columns}
        forms = Counter(match.group(1, 3) for match in parts.values() if match)
        form, count = forms.most_common(1)[0] if forms else (None, 0)
        if count < max(MIN_SPECTRUM_COLUMNS, 0.9 * len(columns)):
            return
        axis = {c: m[2].replace(",", ".") for c, m in parts.items() if m and m.group(1, 3) == form}
        steps = np.diff(wavelengths := np.array(list(axis.values()), float))
        is_even = steps[0] and (steps / steps[0] > 0.5).all() and (steps / steps[0] < 2).all()
        # Genes may be numbered too, from 0 or 1, but adjacent genes have unrelated values.
        rows = np.nan_to_num(table.numbers[:20, list(axis)], posinf=0)
        is_smooth = np.median(abs(np.diff(rows))) < 0.1 * np.median(abs(rows))
        if is_even and (wavelengths.min() >= 100 or is_smooth):
            self.left_out |= dict.fromkeys(set(columns) - axis.keys() - self.named, BESIDE_SPECTRUM)

    def require_unambiguous(self, y: np.ndarray) -> None:
        """Stop at a feature whose role is unclear, unless an option names it."""
        roles, table, ambiguities = self.roles, self.roles.table, self.roles.ambiguities
        has_classes, is_table = y.dtype.kind == "i", not roles.recordings
        if is_table and not has_classes and (np.diff(y, axis=0) >= 0).all():
            return  # in a calibration series the features rise with the response
        is_binary = is_table and has_classes and y.max() == 1
        for column in sorted(set(roles.unassigned) - self.left_out.keys()):
            if is_binary and FOLLOW_UP.fullmatch(split_words(table.names[column])):
                ambiguities[column] = "may be a follow-up time, which depends on the outcome", ""
            if column in ambiguities:
                name, (evidence, option) = repr(table.names[column]), ambiguities[column]
                remedy = f"{option} {name} if that is its role, " if option else ""
                raise InputError(
                    f"the column {name} of {table.source} {evidence}; pass {remedy}--drop {name} "
                    f"to leave it out, or --features '*' --features {name} if it is a measurement"
                )

    def build_features(self, y: np.ndarray) -> pd.DataFrame:
        """Return the feature columns, after checking their names and that none recodes `y`."""
        roles, table, names = self.roles, self.roles.table, self.roles.table.names
        counts = Counter(names[column] for column in self.columns)
        for column in self.columns:  # placeholders, such as "Not Used"
            if counts[names[column]] > 1 and not table.find_changes(column).any():
                self.left_out[column] = "constant, with a repeated name"
        if not (used := self.columns):
            exclusions = self.describe_exclusions()
            raise InputError(f"{table.source} has no column of measurements left. {exclusions}")
        name, count = Counter(names[column] for column in used).most_common(1)[0]
        require(count == 1, f"{table.source} has {count} columns {name!r}; rename or --drop them")
        measured = [column for column in used if column not in roles.text_columns]
        numbers = (part := table.select_columns(measured)).get_finite_numbers()
        labels = [] if roles.reading.clip_frames else roles.labels  # clips are truncated
        for label, values in zip(labels, y.reshape(len(table), -1).T, strict=False):
            for index in find_label_copies(values, numbers):
                require(
                    measured[index] in self.named,
                    f"the column {(name := part.names[index])!r} is a copy or recoding of the "
                    f"label {names[label]!r}, which leaks it; leave it out with --drop {name!r}",
                )
        X = pd.DataFrame(numbers, columns=part.names, copy=False)
        for column in sorted(roles.text_columns.intersection(used)):
            X.insert(used.index(column), names[column], _parse_categories(table, column))
        return X

    def describe_exclusions(self) -> str:
        """Describe the excluded columns and rows, and record the inferred exclusions."""
        table, reading, by_reason = self.roles.table, self.roles.reading, dict[str, list[str]]()
        for column, reason in sorted(self.left_out.items()):
            name, origin = table.names[column], table.origins[column]
            is_generated = origin == GENERATED or (origin, reason) == (SAMPLE_METADATA, ID)
            if reason != LABEL and not is_generated and (name or reason != EMPTY):
                by_reason.setdefault(reason, []).append(name or f"column {column + 1}")
        reading.left_out = {r: by_reason[r] for r in by_reason if r not in (DROPPED, UNSELECTED)}
        parts = {}
        for reason, names in by_reason.items():
            limit = 12 if reason in (DROPPED, UNSELECTED, SAMPLE_METADATA) else MAX_LISTED_COLUMNS
            parts[reason] = f"{format_list(names, limit)} ({reason})"
        if inferred := reading.format_exclusions([parts[reason] for reason in reading.left_out]):
            reading.add_assumption(inferred, print_note=False)
        return reading.format_exclusions(list(parts.values()))


def _match_columns(table: Table, pattern: str) -> list[int]:
    return match_pattern(pattern, table.names) or [table.require_column(pattern)]


def _parse_block_option(table: Table, option: str) -> list[tuple[str, list[int]]]:
    """Return the block's name and columns for each pattern, which may name a file."""
    name, _, text = map(str.strip, option.partition("="))
    require(name and text, f"--block must be NAME=PATTERN, as in genes='ENSG*'; not {option!r}")
    files = {o: Path(o.removeprefix(JOINED)) for o in set(table.origins) if o.startswith(JOINED)}
    matches = []
    for pattern in [text] if match_pattern(text, table.names) else text.split(","):
        origins = {o for o, path in files.items() if Path(pattern).name in (path.name, path.stem)}
        in_file = [column for column, origin in enumerate(table.origins) if origin in origins]
        matches.append((name, in_file or _match_columns(table, pattern)))
    return matches


def _parse_categories(table: Table, column: int) -> pd.Categorical:
    codes, levels = table.factorize_column(column)
    values = pd.Categorical(np.where(is_labelled(table, column), levels[codes], None))
    require(
        len(values.categories) <= min(MAX_LEVELS, max(len(table) / 2, 2)),
        f"{table.names[column]!r} has {len(values.categories):,} different texts in "
        f"{len(table):,} samples, too many for a category",
    )
    return values
