"""Quantization settings that are calibrated on the training rows. They include no row."""

import hashlib
from collections.abc import Sequence
from typing import Annotated, Any, TypedDict

import msgspec
import numpy as np

HEADROOMS = (4.0, 8.0, 16.0, 32.0)  # The candidates of calibration.
MIN_HEADROOM = HEADROOMS[0]
MAX_HEADROOM = 1024  # Leaves 6 of an input's 16 bits for its training range.
Headroom = Annotated[float, msgspec.Meta(ge=1, le=MAX_HEADROOM)]
_HASHED_FIELDS = ("center", "scale", "low", "high", "weights", "bias", "means", "precisions")


class Calibration(TypedDict, total=False):
    """`headroom` is a feature's valid range, as a multiple of its range in training.

    `plan` holds the widths that met the default tolerance on the training rows, and `errors` the
    worst error of each output with them. Both hold only for the weights whose hash is `model`.
    """

    headroom: Headroom
    plan: dict[str, Any]
    errors: list[float]
    model: str


def compute_weights_hash(parts: Sequence[Any]) -> str:
    """Hash the parameters of the last preprocessing step and the layers, as objects or JSON."""
    digest = hashlib.sha256()
    for part in parts:
        fields = part if isinstance(part, dict) else vars(part)
        if "gate" in fields:
            digest.update(compute_weights_hash([fields["gate"], *fields["experts"]]).encode())
        for name in filter(fields.__contains__, _HASHED_FIELDS):
            digest.update(np.asarray(fields[name], "<f8").tobytes())
    return digest.hexdigest()
