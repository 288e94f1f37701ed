"""A preprocessing pipeline in integers, except for the last step, which the encoder applies."""

from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.errors import require
from sparsedeploy.fixed.preprocessing import floats
from sparsedeploy.fixed.preprocessing.base import IntStep
from sparsedeploy.network.preprocessing.base import Limits, Status, ValueType
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.network.preprocessing.steps import Pipeline, Source

MISSING_READING = -(2**31)


@dataclass(frozen=True, eq=False)
class IntPipeline:
    """`source` reads the measurements, and `steps` lead from its values to unscaled features."""

    source: Source
    steps: tuple[IntStep[Any], ...]

    @property
    def columns(self) -> Features:
        """The source of a table, which is the only one that takes floats or integer readings."""
        return cast(Features, self.source)

    @property
    def has_integer_source(self) -> bool:
        return self.source.output_type is ValueType.INT32

    @property
    def level_counts(self) -> dict[int, int]:
        return {} if self.has_integer_source else self.columns.level_counts

    @property
    def is_plain(self) -> bool:
        """Whether the measurements are the features, so that the C quantizes them directly."""
        return not (self.steps or self.level_counts)

    @property
    def missing_bits(self) -> list[int]:
        """The bit patterns of the missing-value sentinels; zero has two."""
        sentinels = self.columns.missing
        values = [*sentinels, *(-value for value in sentinels if value == 0)]
        return list(floats.to_bits(np.array(values)).tolist())

    @property
    def missing_integers(self) -> Array:
        """Each sentinel as an integer reading with 0, 1, ... decimals, if it is representable."""
        scaled = np.outer(self.columns.missing, 10.0 ** np.arange(floats.MAX_DECIMALS + 1))
        rounded = np.rint(scaled)
        is_exact = np.isclose(scaled, rounded, rtol=1e-12, atol=0) & (np.abs(rounded) < 2**31)
        return np.where(is_exact, rounded, MISSING_READING).astype(np.int64)

    def __call__(self, X: Array) -> tuple[Array, Array]:
        """Return the features as float32, and each row's status flags."""
        values, flags = self.source.read_inputs(X), np.zeros(len(X), dtype=int)
        if Status.OUT_OF_RANGE in self.source.status_flags:  # Else its C tests no row.
            flags = self.source.get_status(X)
        if self.has_integer_source:
            values = floats.from_bits(floats.pack_integers(values.astype(np.int64)))
        for step in self.steps:
            flags |= step.step.get_status(values)
            values = floats.from_bits(step(floats.to_bits(values)))
        return values, flags

    def find_missing_readings(self, readings: Array, decimals: int) -> Array:
        is_sentinel = np.isin(readings, self.missing_integers[:, decimals])
        return (readings == MISSING_READING) | (is_sentinel & self.columns.uses_sentinels)

    def apply_to_readings(self, readings: Array, decimals: int) -> tuple[Array, Array]:
        """The same as a call, for `readings / 10**decimals`. Sentinels match as integers."""
        values = floats.from_bits(floats.pack_float(floats.unpack_readings(readings, decimals)))
        values[self.find_missing_readings(readings, decimals)] = np.nan
        return replace(self, source=replace(self.columns, missing=()))(values)

    @property
    def error(self) -> Array:
        """A bound on each feature's error before it is rounded to a float; infinite if unknown."""
        error = np.zeros(self.source.n_outputs)
        for step in self.steps:
            error = step.propagate_error(error)
        return error

    def get_input_limits(self, low: Array, high: Array) -> Limits:
        """Return the range of each measurement that keeps the features within `low` and `high`."""
        for step in reversed(self.steps):
            minimum, maximum = step.step.output_bounds  # A limit beyond these is never reached.
            low, high = (
                np.where(low > minimum, low, -np.inf),
                np.where(high < maximum, high, np.inf),
            )
            low, high = step.get_input_limits(low, high)
        for index, count in self.level_counts.items():
            low[index], high[index] = 0, count - 1
        return low, high


def quantize_pipeline(pipeline: Pipeline) -> IntPipeline:
    """Return the integer forms of the steps between the first and the last."""
    forms: dict[type, Any] = {form.step_class: form for form in IntStep.__subclasses__()}
    source, steps = cast(Source, pipeline[0]), pipeline[1:-1]
    is_scaled = isinstance(source, Features) and (source.center.any() or (source.scale != 1).any())
    require(
        not (is_scaled and len(pipeline) > 1) and all(type(step) in forms for step in steps),
        "only the last preprocessing step may centre or scale its columns, for an export to C",
    )
    return IntPipeline(source, tuple(forms[type(step)](step) for step in steps))
