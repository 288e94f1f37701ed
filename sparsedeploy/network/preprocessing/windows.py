"""The preprocessing step from windows of raw sensor samples to integer window features."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from sparsedeploy.arrays import Array, set_array
from sparsedeploy.errors import InputError, format_suggestion, require
from sparsedeploy.names import find_names
from sparsedeploy.network.preprocessing.band_features import BandFeature
from sparsedeploy.network.preprocessing.base import Limits, Origin, Status, Step, ValueType
from sparsedeploy.network.preprocessing.rate_features import ConfidenceFeature, RateFeature
from sparsedeploy.network.preprocessing.vector_features import Vector, VectorFeature
from sparsedeploy.network.preprocessing.window_features import WindowFeature
from sparsedeploy.network.recordings import impute_missing_samples
from sparsedeploy.network.segmentation import Segmentation, segment_samples
from sparsedeploy.network.window_view import WindowView

MAX_WINDOW = 2**15 - 1  # samples; an index in a window or a hop fits any C compiler's int
MAX_HOPS = 256  # per window
BATCH_SAMPLE_COUNT = 2**20  # a batch of this size stays in the cache
MIN_COUNT, MAX_COUNT = -(2**15), 2**15 - 1
# The device buffers a hop of up to MAX_HOP_BYTES whole, and a longer one in segments.
MAX_HOP_BYTES, SEGMENT_BYTES = 4096, 1024
MIN_SEGMENT_LENGTH = 16  # frames; fewer do not amortize the setup of the pooling loops
MIN_BAND_SEGMENT_BYTES = 512  # each segment also scans the tables of bands
# The RAM that a buffer leaves for the stack, the inputs and the scores.
RESERVED_BYTES, RESERVED_BYTES_PER_FEATURE, RESERVED_BAND_BYTES = 224, 4, 96
RESERVED_DECIMATION_BYTES = 110  # for the ring of a decimated band's sums


@dataclass(frozen=True, eq=False)
class Windows(Step):
    """Computes window features from an array shaped (windows, window, channels).

    `channels` lists all training channels in order, including those that no feature reads. The
    features are computed from int16 counts, `rint((sample - count_offsets) * counts_per_unit)` in
    float32, with saturation. `rate` is in hertz, where it is known. NaN and the `missing` sentinels
    mark missing samples. With `pad`, zero counts extend a recording shorter than the window.
    `max_ram` is the RAM budget of the whole model in bytes, which limits `buffer_length`.
    The features read the `rotating_vectors` only through norms, so they may rotate together.
    """

    TAG = "windows"
    input_type = ValueType.SAMPLES
    output_type = ValueType.INT32
    status_flags = Status.NOT_READY | Status.TOO_MANY_FRAMES
    is_streaming = True

    channels: tuple[str, ...]
    window: int
    hop: int
    counts_per_unit: Array
    units: tuple[
        WindowFeature | VectorFeature | BandFeature | RateFeature | ConfidenceFeature, ...
    ] = ()
    rate: float | None = None
    missing: tuple[float, ...] = ()
    count_offsets: Array = field(default_factory=lambda: np.empty(0))  # empty means all zero
    pad: bool = False
    max_ram: int | None = None
    rotating_vectors: tuple[Vector, ...] = ()

    def __post_init__(self) -> None:
        require(
            len(set(self.channels)) == len(self.channels) > 0,
            f"channels must be one or more distinct names, not {self.channels}",
        )
        for name, length in (("window", self.window), ("hop", self.hop)):
            require(
                1 <= length <= MAX_WINDOW,
                f"--{name} must be from 1 to {MAX_WINDOW:,} samples, not {length:,}",
            )
        require(
            self.n_hops <= MAX_HOPS,
            f"--hop={self.hop} is below the minimum of {-(-self.window // MAX_HOPS)} for a "
            f"window of {self.window:,} samples, since the device stores each feature for each hop",
        )
        set_array(self, "counts_per_unit", (len(self.channels),))
        if not np.size(self.count_offsets):
            object.__setattr__(self, "count_offsets", np.zeros(len(self.channels)))
        set_array(self, "count_offsets", (len(self.channels),))
        require(
            (self.counts_per_unit > 0).all(),
            f"counts_per_unit must be positive, not {self.counts_per_unit.min():g}",
        )
        require(
            self.rate is None or 0 < self.rate < np.inf,
            f"--rate must be a positive number, not {self.rate}",
        )
        for feature in self.units:
            feature.check_geometry(self.window, self.hop, len(self.channels))
        require(
            self.rotating_channels <= set(range(len(self.channels))),
            f"rotating_vectors must hold indices of channels, not {self.rotating_vectors}",
        )
        require(
            not (self.has_bands and self.crosses_hops),
            "units must not have both band features and lags that cross hops",
        )

    @cached_property
    def has_bands(self) -> bool:
        return any(isinstance(feature, BandFeature) for feature in self.units)

    def get_min_band_buffer(self, max_lag: int) -> int:
        """The minimum `buffer_length` with bands, which are only ever pooled from a buffer."""
        segment_length = MIN_BAND_SEGMENT_BYTES // (4 * len(self.channels)) * 2
        return min(self.hop, max_lag + max(segment_length, MIN_SEGMENT_LENGTH, max_lag // 8 + 2))

    @property
    def rotating_channels(self) -> set[int]:
        return {channel for vector in self.rotating_vectors for channel in vector}

    def has_common_scale(self, vector: Vector) -> bool:
        """Whether the norm of the vector's counts is proportional to that of its measurements."""
        axes = list(vector)
        return not (np.ptp(self.counts_per_unit[axes]) or self.count_offsets[axes].any())

    @property
    def n_hops(self) -> int:
        """The number of hops in a window, including an incomplete last one."""
        return -(-self.window // self.hop)

    @property
    def last_hop_length(self) -> int:
        """The number of frames of its last hop after which a window ends."""
        return self.window - (self.n_hops - 1) * self.hop

    @cached_property
    def pooled_features(self) -> tuple[WindowFeature, ...]:
        """The features that are pooled hop by hop: all of them, or none in a periodic model."""
        return tuple(feature for feature in self.units if isinstance(feature, WindowFeature))

    @cached_property
    def max_lag(self) -> int:
        return max((feature.max_lag for feature in self.pooled_features), default=0)

    @cached_property
    def crosses_hops(self) -> bool:
        """Whether a lag reads a sample of an earlier hop."""
        return any(feature.start < feature.max_lag for feature in self.pooled_features)

    @cached_property
    def buffer_length(self) -> int:
        """The frames that the device buffers: a hop, `max_lag` plus a segment of a hop, or none."""
        frame_bytes, lag = 2 * len(self.channels), self.max_lag
        length = self.hop
        if length * frame_bytes > MAX_HOP_BYTES:
            length = lag + max(SEGMENT_BYTES // frame_bytes, lag // 2, MIN_SEGMENT_LENGTH)
        if self.max_ram is not None:
            feature_bytes = len(self.units) * (4 * self.n_hops + RESERVED_BYTES_PER_FEATURE)
            has_decimation = any(getattr(feature, "decimation", 1) > 1 for feature in self.units)
            feature_bytes += RESERVED_BAND_BYTES * self.has_bands
            feature_bytes += RESERVED_DECIMATION_BYTES * has_decimation
            length = min(length, (self.max_ram - RESERVED_BYTES - feature_bytes) // frame_bytes)
        if self.has_bands:
            length = max(length, self.get_min_band_buffer(lag))
        if self.crosses_hops or self.hop == 1:
            return 0
        if length >= self.hop:
            return self.hop
        # Each segment moves `lag` frames. An even length preserves their alignment.
        segment_length = (length - lag) // 2 * 2
        return lag + segment_length if segment_length >= max(MIN_SEGMENT_LENGTH, lag // 8) else 0

    @property
    def used_channel_indices(self) -> list[int]:
        """The indices of the channels that some feature reads."""
        return sorted({channel for feature in self.units for channel in feature.channels})

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the channels that some feature reads. The others can be switched off."""
        return tuple(self.channels[channel] for channel in self.used_channel_indices)

    @property
    def n_inputs(self) -> int:
        return len(self.used_channel_indices)

    @property
    def n_outputs(self) -> int:
        return len(self.units)

    @property
    def output_bounds(self) -> Limits:
        low, high = np.array([feature.bounds for feature in self.units], np.int64).reshape(-1, 2).T
        return low, high

    @property
    def columns(self) -> tuple[str, ...]:
        return self.channels

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.window, len(self.channels)

    @property
    def layout(self) -> dict[str, Any]:
        """The properties of the frames that firmware depends on."""
        return {
            "channels": list(self.channels),
            "counts_per_unit": self.counts_per_unit.tolist(),
            "count_offsets": self.count_offsets.tolist(),
            "hop": self.hop,
            "rate": self.rate,
        }

    @property
    def unit_names(self) -> tuple[str, ...]:
        """A description of each feature. Levels are in counts, and t is in samples."""
        return tuple(
            feature.describe_formula(self.channels, self.window, self.hop, self.rate)
            for feature in self.units
        )

    def __call__(self, x: Array) -> Array:
        features = np.empty((len(x), len(self.units)))
        for batch in self._iterate_batches(x):
            counts = transpose_to_channel_major(self.convert_to_counts(x[batch]))
            for column, feature in enumerate(self.units):
                features[batch, column] = feature(counts, self.hop)
        return features

    def convert_to_counts(self, x: Array) -> Array:
        """Convert samples, with all channels on the last axis, to the device's int16 counts."""
        if isinstance(x, WindowView) and x.size > x.samples.size:
            return np.asarray(replace(x, samples=self.convert_to_counts(x.samples)))
        return np.clip(self._scale_samples(x), MIN_COUNT, MAX_COUNT).astype(np.int16)

    def convert_to_samples(self, counts: Array) -> Array:
        """The inverse of `convert_to_counts`: measurements in the data's units."""
        return counts / self.counts_per_unit + self.count_offsets

    def find_saturated_samples(self, x: Array) -> Array:
        """The mask of samples whose counts do not fit int16."""
        scaled = self._scale_samples(x)
        return np.asarray((scaled < MIN_COUNT) | (scaled > MAX_COUNT))

    read_inputs = __call__

    def get_status(self, x: Array) -> Array:
        """Flag a saturated sample of a used channel. The C takes counts, so it cannot do so."""
        mask, used = np.zeros(len(x), dtype=bool), self.used_channel_indices
        for batch in self._iterate_batches(x):
            mask[batch] = self.find_saturated_samples(x[batch])[..., used].any(axis=(1, 2))
        return Status.OUT_OF_RANGE * mask

    def trace_origins(self, origins: list[Origin]) -> list[Origin]:
        return [
            Origin(tuple(self.channels[index] for index in sorted(feature.channels)), name)
            for feature, name in zip(self.units, self.unit_names, strict=True)
        ]

    def get_required_inputs(self, keep: Array) -> Array:
        return np.isin(self.used_channel_indices, self.select_outputs(keep).used_channel_indices)

    def select_outputs(self, keep: Array) -> Windows:
        return replace(self, units=tuple(self.units[index] for index in np.flatnonzero(keep)))

    def select(self, table: Any) -> Any:
        """Return windows with all channels and no missing sample.

        `table` is shaped (windows, window, channels), or holds the samples of one recording, in
        which case the result is a `WindowView`.
        """
        if isinstance(table, WindowView) and table.window == self.window:
            return replace(table, samples=self._expand_channels(table.samples))
        is_padded_sequence = self.pad and isinstance(table, list | tuple) and len(table) > 1
        if is_padded_sequence and all(np.ndim(window) == 2 for window in table):
            return np.concatenate([self.select([window]) for window in table])
        check_equal_lengths(table, time_axis=0)
        if np.ndim(table) == 2:
            return self.segment_table(table).X
        X = self._expand_channels(table)
        require(
            X.ndim == 3 and (X.shape[1] == self.window or (self.pad and X.shape[1] < self.window)),
            f"expected an array shaped (windows, {self.window}, {len(self.channels)}), but its "
            f"shape is {np.shape(table)}",
        )
        X = impute_windows(self._mark_missing(X), self.channels)
        if padding_length := self.window - X.shape[1]:
            padding = np.tile(np.float32(self.count_offsets), (len(X), padding_length, 1))
            X = np.concatenate([X, padding], axis=1)
        return X

    def segment_table(
        self, table: Any, y: Array | None = None, recordings: Any = None, groups: Any = None
    ) -> Segmentation:
        """Cut a table into labelled windows. See `segment_samples` and `read_samples`."""
        return self.segment_samples(self._read_channels(table), y, recordings, groups)

    def segment_samples(
        self, samples: Array, y: Array | None, recordings: Any, groups: Any
    ) -> Segmentation:
        """The same for a float32 array of all channels, with NaN for missing samples."""
        geometry, padding = (self.window, self.hop), self.count_offsets if self.pad else None
        return segment_samples(samples, self.channels, *geometry, y, recordings, groups, padding)

    def read_samples(self, table: Any, recordings: Array | None = None) -> Array:
        """Return a table as float32 rows of all channels, with missing samples imputed.

        A data frame's columns are matched by name. An array has all channels or only those in
        `names`. `recordings` has a value for each row, which changes where a recording starts.
        """
        return impute_missing_samples(self._read_channels(table), recordings, self.channels)

    def cut(self, table: Any, recordings: Array | None = None) -> tuple[Array, Array]:
        """Return a copy of a table's windows, and their first rows. See `read_samples`."""
        segmentation = self.segment_table(table, recordings=recordings)
        return np.asarray(segmentation.X), segmentation.rows

    def _iterate_batches(self, X: Array) -> Iterator[slice]:
        size = max(1, BATCH_SAMPLE_COUNT // (self.window * len(self.channels)))
        return (slice(start, start + size) for start in range(0, len(X), size))

    def _scale_samples(self, x: Array) -> Array:
        with np.errstate(over="ignore"):
            x = np.asarray(x, np.float32)
            if self.count_offsets.any():
                x = x - np.float32(self.count_offsets)
            return np.rint(x * np.float32(self.counts_per_unit))

    def _read_channels(self, table: Any) -> Array:
        if hasattr(table, "columns") and any(isinstance(name, str) for name in table.columns):
            columns = list(map(str, table.columns))
            indices = find_names("the data", self.names, columns)
            if None in indices:
                name = self.names[indices.index(None)]
                raise InputError(
                    f"the data has no channel {name!r}{format_suggestion(name, columns)}"
                )
            table = table.iloc[:, indices]
        return self._mark_missing(self._expand_channels(table))

    def _expand_channels(self, table: Any) -> Array:
        """Convert to float32, and insert zeros for the unused channels if they are absent."""
        try:
            if hasattr(table, "columns"):
                table = table.to_numpy(np.float32, na_value=np.nan)
            X = np.asarray(table, dtype=np.float32)
        except (TypeError, ValueError) as error:
            raise InputError(f"the model's channels must be numbers: {error}") from None
        if X.shape[-1:] == (len(self.channels),):
            return X
        require(
            X.shape[-1:] == (self.n_inputs,),
            f"the array's shape is {X.shape}, but its last axis must be the {len(self.channels)} "
            f"channels {', '.join(self.channels)}",
        )
        expanded = np.zeros((*X.shape[:-1], len(self.channels)), np.float32)
        expanded[..., self.used_channel_indices] = X
        return expanded

    def _mark_missing(self, X: Array) -> Array:
        """Replace sentinels with NaN, and zero the unused channels so that they need no reading."""
        if not self.missing and np.isfinite(X).all():
            return X
        marked = np.where(np.isin(X, np.array(self.missing, np.float32)), np.float32("nan"), X)
        return np.where(np.isin(self.channels, self.names), marked, np.float32(0))


def check_equal_lengths(windows: Any, time_axis: int) -> None:
    """Raise InputError for a sequence of arrays whose shapes differ."""
    is_object_vector = isinstance(windows, np.ndarray) and windows.dtype == object
    if not (isinstance(windows, list | tuple) or is_object_vector):
        return
    shapes = sorted(set(map(np.shape, windows)))
    lengths = sorted({shape[time_axis] for shape in shapes if shape})
    if len(lengths) > 1:
        raise InputError(
            f"windows must have one length, but those of X have {lengths[0]:,} to "
            f"{lengths[-1]:,} samples"
        )
    require(len(shapes) <= 1, f"windows must have one shape, but X has the shapes {shapes[:2]}")


def impute_windows(X: Array, channels: Sequence[str]) -> Array:
    """`impute_missing_samples`, where each window is a recording."""
    if np.isfinite(X).all():
        return X
    recordings = np.repeat(np.arange(len(X)), X.shape[1])
    return impute_missing_samples(X.reshape(-1, X.shape[2]), recordings, channels).reshape(X.shape)


def transpose_to_channel_major(counts: Array) -> Array:
    """Transpose windows to the layout that features read: (channels, window, windows)."""
    return np.ascontiguousarray(counts.transpose(2, 1, 0))
