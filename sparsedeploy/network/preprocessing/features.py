"""Named columns: imputation, standardization, and their statistics in the training set."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from sparsedeploy.arrays import Array, set_array
from sparsedeploy.errors import InputError, format_suggestion, require
from sparsedeploy.names import find_names, normalize_name
from sparsedeploy.network.preprocessing.base import Origin, Status, Step

FLOAT32_MAX = float(np.finfo(np.float32).max)
UNSEEN = -1  # The code of a level that is absent from the training set.
STATISTICS = ("fill", "center", "scale", "low", "high", "mean", "spread")


def make_default_names(count: int) -> tuple[str, ...]:
    return tuple(f"x{index}" for index in range(count))


def as_float32(values: Array) -> Array:
    """Round to a device's input type. A value beyond its range becomes an infinity."""
    with np.errstate(over="ignore"):
        return values.astype(np.float32)


@dataclass(frozen=True, eq=False)
class Features(Step):
    """`(x - center) / scale`, after each missing value is imputed with `fill`.

    NaN and the `missing` sentinels are missing values. `low`, `high`, `mean` and `spread` (the
    standard deviation) describe the imputed training columns, and determine the fixed-point
    ranges. A column named in `levels` is categorical, and holds each level's index. `positions`
    are the indices of these columns among the `width` columns of the training set.
    """

    TAG = "features"
    status_flags = Status.GAP | Status.OUT_OF_RANGE | Status.BAD_DECIMALS

    names: tuple[str, ...]
    fill: Array
    center: Array
    scale: Array
    low: Array
    high: Array
    mean: Array
    spread: Array
    missing: tuple[float, ...] = ()
    levels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    positions: tuple[int, ...] = ()
    width: int = 0

    def __post_init__(self) -> None:
        require(all(isinstance(name, str) for name in self.names), "an input's name is not text")
        repeated = [name for name, count in Counter(self.names).items() if count > 1]
        require(not repeated, f"two inputs have the same name: {repeated[:5]}")
        for statistic in STATISTICS:
            set_array(self, statistic, (len(self.names),))
        for is_valid, problem in (
            (self.scale > 0, "scale is not positive"),
            (self.low <= self.high, "low exceeds high"),
            (self.spread >= 0, "spread is negative"),
        ):
            if not is_valid.all():
                raise InputError(f"input {self.names[is_valid.argmin()]!r}: {problem}")
        object.__setattr__(self, "missing", tuple(map(float, self.missing)))
        require(np.isfinite(self.missing).all(), f"missing is {self.missing}, but must be finite")
        unknown = sorted(self.levels.keys() - set(self.names))
        require(not unknown, f"levels names the unknown inputs {unknown}")
        require(
            len(self.positions) == (len(self.names) if self.width else 0)
            and all(0 <= index < self.width for index in self.positions),
            f"positions must hold one index below width={self.width} for each of the "
            f"{len(self.names)} inputs",
        )

    @property
    def n_inputs(self) -> int:
        return len(self.names)

    @property
    def columns(self) -> tuple[str, ...]:
        return self.names

    @property
    def row_shape(self) -> tuple[int, ...]:
        return (len(self.names),)

    @property
    def layout(self) -> dict[str, Any]:
        """The properties of a row, besides its `names`, that firmware depends on."""
        return {"levels": {k: list(v) for k, v in self.levels.items()}} if self.levels else {}

    @property
    def level_counts(self) -> dict[int, int]:
        """The number of levels of each categorical column, by column index."""
        return {self.names.index(name): len(levels) for name, levels in self.levels.items()}

    @property
    def is_categorical(self) -> Array:
        return np.array([name in self.levels for name in self.names], dtype=bool)

    @property
    def uses_sentinels(self) -> Array:
        """The mask of the columns that `missing` applies to: not where it holds a level's index."""
        mask = np.ones(len(self.names), dtype=bool)
        for index, count in self.level_counts.items():
            mask[index] = set(self.missing).isdisjoint(range(count))
        return mask

    @classmethod
    def from_data(
        cls, X: Array, names: Sequence[str] | None = None, *, standardize: bool = True
    ) -> Features:
        """Fit to training rows: impute the median and, with `standardize`, scale to variance 1.

        A constant or empty column is centred on its value with scale 1, so it becomes exactly 0.
        """
        fill, low, high, mean, spread = np.zeros((5, X.shape[1]))
        batch_size = max(1, 2**20 // len(X))  # In columns; it bounds the memory of the copies.
        for start in range(0, X.shape[1], batch_size):
            batch = slice(start, start + batch_size)
            columns = np.array(X[:, batch].T, dtype=np.float64, order="C")
            columns.sort(axis=1)  # NaN sorts last.
            is_missing = np.isnan(columns)
            counts, indices = len(X) - is_missing.sum(axis=1), np.arange(len(columns))
            median = (columns[indices, (counts - 1) // 2] + columns[indices, counts // 2]) / 2
            fill[batch] = np.where(counts > 0, median, 0)
            np.copyto(columns, fill[batch, None], where=is_missing)
            low[batch], high[batch] = columns[:, 0], columns[indices, counts - 1]
            mean[batch], spread[batch] = columns.mean(axis=1), columns.std(axis=1)
        constant = high - low <= 4 * np.spacing(np.abs(high))
        mean[constant], spread[constant] = low[constant], 0
        center = mean if standardize else np.zeros_like(mean)
        scale = np.where(standardize & (spread > 0), spread, 1.0)
        names = make_default_names(X.shape[1]) if names is None else tuple(map(str, names))
        positions, width = tuple(range(len(names))), len(names)
        return cls(names, fill, center, scale, low, high, mean, spread, (), {}, positions, width)

    def select_outputs(self, keep: Array) -> Features:
        indices = np.flatnonzero(keep).tolist()
        names = tuple(self.names[index] for index in indices)
        return replace(
            self,
            names=names,
            levels={name: self.levels[name] for name in names if name in self.levels},
            positions=tuple(self.positions[index] for index in indices if self.width),
            **{name: getattr(self, name)[keep] for name in STATISTICS},
        )

    def trace_origins(self, origins: list[Origin]) -> list[Origin]:
        return [
            replace(origin, levels=self.levels.get(name, origin.levels))
            for name, origin in zip(self.names, origins, strict=True)
        ]

    def find_missing_values(self, X: Array) -> Array:
        is_missing = np.isnan(X)
        for sentinel in self.missing:
            is_missing |= (sentinel == X) & self.uses_sentinels
        return is_missing

    def standardize(self, X: Array) -> Array:
        """Return the imputed and scaled rows, as a new float64 array."""
        scaled = np.subtract(X, self.center, dtype=np.float64)
        if self.missing or not np.isfinite(scaled.sum()):
            infinite = np.isinf(scaled).any(axis=0)
            if infinite.any():
                raise InputError(f"column {self.names[infinite.argmax()]!r} holds an infinity")
            np.copyto(scaled, self.fill - self.center, where=self.find_missing_values(X))
        scaled /= self.scale
        return scaled

    def __call__(self, x: Array) -> Array:
        return self.standardize(x)

    def read_inputs(self, X: Array) -> Array:
        """Return the values that a device reads: float32, imputed, finite and not scaled."""
        return self._impute_float32(X)[0].clip(-FLOAT32_MAX, FLOAT32_MAX)

    def get_status(self, x: Array) -> Array:
        """An infinity and an unseen level are out of range."""
        values, is_missing = self._impute_float32(x)
        is_invalid = np.isinf(values)
        for index, count in self.level_counts.items():
            is_invalid[:, index] = ~np.isin(values[:, index], np.arange(count))
        return Status.GAP.flag_rows(is_missing) | Status.OUT_OF_RANGE.flag_rows(is_invalid)

    def _impute_float32(self, X: Array) -> tuple[Array, Array]:
        """Return the imputed values and the mask of missing ones. Sentinels match in float32."""
        values = as_float32(X)
        is_missing = np.isnan(values)
        if self.missing:
            is_missing |= np.isin(values, as_float32(np.array(self.missing))) & self.uses_sentinels
        if is_missing.any():
            np.copyto(values, as_float32(self.fill), where=is_missing)
        return values, is_missing

    def select(self, table: Any) -> Array:
        """Return these columns as a matrix, by name from a data frame or else by position.

        Without names, `table` holds exactly these columns or all `width` training columns. A
        categorical column holds its levels in a data frame, and their indices in an array.
        """
        if hasattr(table, "columns"):
            if any(isinstance(name, str) for name in table.columns):
                table = table.iloc[:, self._find_columns(list(map(str, table.columns)))]
            elif table.shape[1] != len(self.names):
                table = table.iloc[:, self._get_positions(table.shape[1])]
            table = self._encode_categories(table)
        try:
            if hasattr(table, "columns"):
                table = table.to_numpy(np.float64, na_value=np.nan)
            X = np.asarray(table)
            X = X if X.dtype.kind == "f" else X.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"the model's inputs must be numbers: {error}") from None
        require(X.ndim == 2, f"expected rows and columns, but the array's shape is {X.shape}")
        return X if X.shape[1] == len(self.names) else X[:, self._get_positions(X.shape[1])]

    def encode_levels(self, name: str, values: Sequence[Any]) -> Array:
        """Return the index of each text value's level: UNSEEN for a new level, NaN if missing.

        Numerals match by value if their text does not, so "2" and "2.0" are one level.
        """
        levels = self.levels[name]
        by_number = {_parse_number(level): index for index, level in enumerate(levels)}
        by_number.pop(None, None)
        texts = [normalize_name(value) if isinstance(value, str) else "" for value in values]
        by_text = {"": np.nan} | {
            text: by_number.get(_parse_number(text), UNSEEN) if index is None else index
            for text in set(texts) - {""}
            for index in find_names(f"the category {name!r}", [text], levels)
        }
        return np.array([by_text[text] for text in texts], dtype=np.float64)

    def _encode_categories(self, frame: Any) -> Any:
        frame = frame.set_axis(self.names, axis=1) if self.levels else frame
        for name in self.levels:
            texts = frame[name].astype(object).map(str, na_action="ignore")
            frame[name] = self.encode_levels(name, texts.tolist())
        return frame

    def _get_positions(self, column_count: int) -> list[int]:
        require(
            column_count == self.width > 0,
            f"the array has {column_count} columns, but the model has {len(self.names)} inputs; "
            "pass those in network.inputs, or a data frame with named columns",
        )
        return list(self.positions)

    def _find_columns(self, columns: list[str]) -> list[int]:
        indices = find_names("the data", self.names, columns)
        if None in indices:
            name = self.names[indices.index(None)]
            raise InputError(f"the data has no column {name!r}{format_suggestion(name, columns)}")
        return cast(list[int], indices)


def _parse_number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
