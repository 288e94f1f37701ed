"""The reading record that a model keeps, and the reader's state while it reads."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from sparsedeploy.data.options import ReaderOptions, StoredOptions, to_list
from sparsedeploy.errors import InputError
from sparsedeploy.names import format_count

IN_ROWS, IN_COLUMNS, IN_FILES = "in rows", "in columns", "one in each file"
IN_LONG_FORM, IN_LINES = "in a long table", "a recording in each line"
MAX_LISTED_EXCLUSIONS = 40


@dataclass(kw_only=True)
class ReadingRecord(StoredOptions):
    """The decisions about the training files. docs/input-files.md describes the fields."""

    worksheet: str | None = None
    separator: str = ""
    decimal_mark: str = ""
    orientation: str = IN_ROWS
    id: str | None = None
    feature_names: str | None = None
    descriptions: list[str] = field(default_factory=list)
    repeats: dict[str, int] = field(default_factory=dict)
    joined: bool = False
    gesture_length: int = 0
    units: dict[str, tuple[str, str]] = field(default_factory=dict)
    limits: dict[str, tuple[float, float]] = field(default_factory=dict)
    clock_unit: float | None = None
    breaks: list[str] = field(default_factory=list)
    left_out: dict[str, list[str]] = field(default_factory=dict)
    folds: str = ""
    background: str = ""
    assumptions: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class ReaderState(ReadingRecord, ReaderOptions):
    """The options and the record, which each stage updates, and facts about the current files.

    `inputs` and `model_rate` are those of an existing model; `features` then holds its categorical
    inputs. `skipped` describes the rows, columns and files that were not read.
    """

    inputs: list[str] = field(default_factory=list)
    is_training: bool = True
    model_rate: float | None = None
    declared_rates: dict[str, float] = field(default_factory=dict)
    clip_frames: list[Any] = field(default_factory=list)
    source_files: list[Path] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def from_record(cls, record: dict[str, Any], **options: Any) -> ReaderState:
        """Return the state for a model's later files. `options` that are not None override."""
        try:
            stored = msgspec.convert(record, ReadingRecord)
        except msgspec.ValidationError as error:
            raise InputError(f"the model's reading record is damaged: {error}") from None
        options = {name: value for name, value in options.items() if value is not None}
        options["missing"] = to_list(stored.missing or ()) + to_list(options.get("missing", ()))
        # The rate is detected again, for comparison with the model's.
        stored.rate, stored.assumptions = None, []
        return cls(**vars(stored) | options, is_training=False)

    @property
    def group_columns(self) -> list[str]:
        """The column names that --recording, --session and --group COL[:N] refer to."""
        names = self.recording, self.session, self.group, re.sub(r":\d\d?$", "", self.group or "")
        return list(dict.fromkeys(filter(None, names)))

    @property
    def named_columns(self) -> list[str]:
        """The columns that --features, --drop and --covariate name without a wildcard."""
        return [name for name in (*self.features, *self.drop, *self.covariates) if "*" not in name]

    @property
    def expected_names(self) -> Sequence[str]:
        """The columns that the data files must have."""
        return self.inputs or ([] if self.samples else self.label)

    @property
    def has_frames(self) -> bool:
        """Whether each row is known to be one sample of a sensor."""
        return self.raw or (not self.is_training and self.gesture_length > 0)

    def add_assumption(self, sentence: str, print_note: bool = True) -> None:
        """Record an inference, which the model file keeps and the report prints."""
        if sentence not in self.assumptions:
            self.assumptions.append(sentence)
            self.notes += [sentence] * print_note

    def skip_items(self, count: int, noun: str, reason: str) -> None:
        if count > 0:
            self.skipped.append(f"{format_count(count, noun)} {reason}")

    def format_exclusions(self, columns: list[str]) -> str:
        """Return the sentence that lists the excluded `columns` and `skipped`, if there are any."""
        parts = columns + list(dict.fromkeys(self.skipped))[:MAX_LISTED_EXCLUSIONS]
        return f"Left out: {'; '.join(parts)}." if parts else ""

    def to_record(self) -> dict[str, Any]:
        """Return the record as JSON values, without the fields that have their defaults."""
        defaults = vars(ReadingRecord()).items()
        record = {k: v for k, default in defaults if (v := getattr(self, k)) not in (default, [])}
        return msgspec.json.decode(msgspec.json.encode(record))
