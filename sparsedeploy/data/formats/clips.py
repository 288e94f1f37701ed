"""Files that hold one recording and declare its rate: WAV, and Edge Impulse's JSON."""

import io
import os
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from sparsedeploy.data.formats.grid import MAX_ROWS, check_limit, check_shape
from sparsedeploy.errors import InputError, require

MAX_WAV_BYTES, MAX_JSON_BYTES, MAX_JSON_FRAMES = 256 * 2**20, 16 * 2**20, 1_000_000
_WAV_SIGNATURES = b"RIFF", b"RIFX", b"RF64"


class Clip(NamedTuple):
    channels: tuple[str, ...]
    frames: np.ndarray
    rate: float


class _Sensor(msgspec.Struct):
    name: str


class _Payload(msgspec.Struct):
    interval_ms: float
    sensors: list[_Sensor]
    values: list[list[float | None] | float]


class _Acquisition(msgspec.Struct):
    payload: _Payload


def is_clip(path: str) -> bool:
    with open(path, "rb") as file:  # noqa: PTH123
        prefix = file.read(1024)
    is_json = prefix.lstrip().startswith(b"{") and b'"payload"' in prefix
    return is_json or (prefix.startswith(_WAV_SIGNATURES) and prefix[8:12] == b"WAVE")


def read_clips(paths: Sequence[str]) -> list[Clip]:
    """Read files that have the same channels. The row and cell limits apply to their total."""
    from scipy.io import wavfile

    clips, frame_count = list[Clip](), 0
    with warnings.catch_warnings(action="ignore", category=wavfile.WavFileWarning):
        warnings.filterwarnings("error", "Reached EOF prematurely")  # others are unknown chunks
        for path in paths:
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123
                size = os.fstat(file.fileno()).st_size
                check_limit(path, size, MAX_WAV_BYTES, "bytes in a WAV or JSON file")
                content = file.read(size)
            try:
                if content.startswith(_WAV_SIGNATURES):
                    clip = _convert_wav(*wavfile.read(io.BytesIO(content)))
                else:
                    clip = _parse_json(path, content)
            except InputError, MemoryError:
                raise
            except Exception as error:  # SciPy raises six unrelated types for a damaged header
                kind = "PCM or float WAV, or Edge Impulse JSON"
                raise InputError(f"{path} is not a readable {kind} file ({error})") from None
            clips.append(clip)
            frame_count += len(clip.frames)
            if not (clip.frames.size and clip.rate > 0 and clip.channels == clips[0].channels):
                raise InputError(
                    f"{path} has {len(clip.frames)} frames of {', '.join(clip.channels)} at "
                    f"{clip.rate:g} Hz; expected frames of {', '.join(clips[0].channels)}"
                )
            check_shape("the data", frame_count, len(clip.channels))
    return clips


def _convert_wav(rate: int, samples: np.ndarray) -> Clip:
    """Scale every sample format to 16-bit counts, so that files of any bit depth are comparable."""
    if len(samples) <= MAX_ROWS and samples.dtype != np.int16:
        full_scale = 1 if samples.dtype.kind == "f" else 2.0 ** (8 * samples.itemsize - 1)
        samples = (samples / full_scale - (samples.dtype.kind == "u")) * 2**15
    if samples.ndim == 1:
        return Clip(("audio",), samples[:, None], rate)
    return Clip(tuple(f"audio{index + 1}" for index in range(samples.shape[1])), samples, rate)


def _parse_json(path: str, content: bytes) -> Clip:
    check_limit(path, len(content), MAX_JSON_BYTES, "bytes in a JSON file")
    check_limit(path, content.count(b"[") + content.count(b"{"), MAX_JSON_FRAMES, "JSON frames")
    payload = msgspec.json.decode(content, type=_Acquisition).payload
    frames = np.array(payload.values, float).reshape(len(payload.values), -1)
    channels = tuple(sensor.name for sensor in payload.sensors)
    require(
        frames.shape[1] == len(channels),
        f"{path} declares {len(channels)} sensors, but has {frames.shape[1]} values in each frame",
    )
    return Clip(channels, frames, 1000 / payload.interval_ms)
