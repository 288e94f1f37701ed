"""The reader's options, from which `read_table` and the commands take their parameters."""

# ruff: noqa: RUF009  # `_make_field` returns a `dataclasses.field`.

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sparsedeploy.errors import require
from sparsedeploy.names import normalize_name
from sparsedeploy.task import TASKS

type File = str | os.PathLike[str]
type Names = Sequence[str]  # A single name is accepted too.

DECIMAL_MARKS = {"point": ".", ".": ".", "comma": ",", ",": ","}


def _make_field(metavar: str | None, text: str, default: Any = None, flag: str = "") -> Any:
    """`flag` is the command-line option, if that is not the field's name."""
    return field(default=default, metadata={"metavar": metavar, "help": text, "flag": flag})


@dataclass(kw_only=True)
class StoredOptions:
    """The options that a model keeps, and applies to later files."""

    label: Names = _make_field("COL", "The column to predict; repeat for several responses.", ())
    missing: Any = _make_field("VALUE", "A code for a missing value, such as -200.", ())
    columns: Sequence[str] = _make_field("A,B,...", "The columns of files without a header.", ())
    from_path: str | None = _make_field(
        "PATTERN", "Make columns of the parts of each file's path: '{label}/{subject}_*.csv'."
    )
    values: str | None = _make_field(
        "COL", "The measured column of a long table or of a file for each sample, or none."
    )
    group: str | None = _make_field(
        "COL", "Keep rows together in folds: a column, COL:N for an id's first N parts, or none."
    )
    clock: str | None = _make_field("COL", "The column of time stamps, or none.")
    rate: float | None = _make_field("HZ", "Samples per second, where no clock column gives it.")
    recording: str | None = _make_field("COL", "The column that identifies each recording.")
    session: str | None = _make_field(
        "COL", "What changes whenever the device is put on (--group)."
    )
    sensor: str | None = _make_field("COL", "The column that names each row's sensor.")
    pad: bool = _make_field(None, "Extend recordings shorter than a window with zeros.", False)


@dataclass(kw_only=True)
class ReaderOptions(StoredOptions):
    """All options. `raw` is whether the rows are a sensor's samples, as with --window."""

    samples: File | None = _make_field("SHEET", "A sample sheet or CLS file with the labels.")
    annotations: File | None = _make_field("FILE", "Labels of raw samples, as time intervals.")
    sheet: str | None = _make_field("NAME", "The worksheet that holds the table.")
    decimal: str | None = _make_field("point|comma", "The decimal mark, if 1,234 is ambiguous.")
    task: str | None = _make_field(
        "|".join(TASKS), "Whether labels are classes or numbers; anomaly needs only normal rows."
    )
    normal: str | None = _make_field("CLASS", "For an anomaly model, the label of normal rows.")
    drop: Names = _make_field("COL", "A column or pattern to exclude; may be repeated.", ())
    features: Names = _make_field("PATTERN", "Use only the columns that match, as in 'nm*'.", ())
    covariates: Names = _make_field(
        "COL", "A column, also of text or of the sample sheet, unpenalised.", (), "--covariate"
    )
    blocks: Names = _make_field(
        "NAME=PATTERN", "A block of predictors, by column or file name.", (), "--block"
    )
    time_blocks: bool | None = _make_field(
        None,
        "Keep consecutive rows in one fold (if they are autocorrelated).",
        flag="--time-blocks/--no-time-blocks",
    )
    raw: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.columns, str):
            self.columns = list(map(normalize_name, self.columns.split(",")))
        for name in ("label", "missing", "features", "drop", "covariates", "blocks"):
            setattr(self, name, list(dict.fromkeys(map(str, to_list(getattr(self, name))))))
        rate, decimal, task = self.rate, self.decimal, self.task
        require(task in (None, *TASKS), f"--task must be one of {', '.join(TASKS)}, not {task!r}")
        require(rate is None or 0 < rate < math.inf, f"--rate must be positive, not {rate}")
        require(decimal in (None, *DECIMAL_MARKS), f"--decimal is point or comma, not {decimal!r}")
        require(
            not self.time_blocks or self.group in (None, "none"),
            "--time-blocks and --group are mutually exclusive",
        )
        self.rate, self.pad, self.columns = rate and float(rate), bool(self.pad), [*self.columns]


def to_list(value: Any) -> list[Any]:
    return [value] if isinstance(value, str | os.PathLike | int | float) else list(value)
