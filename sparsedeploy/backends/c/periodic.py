"""The template variables of a periodic model's stream."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from sparsedeploy.backends.c.stream import build_stream_context
from sparsedeploy.network.model import Network
from sparsedeploy.network.preprocessing import rate_features
from sparsedeploy.network.preprocessing.rate_features import RateFeature, compute_twiddles


def build_periodic_context(model: Network) -> dict[str, Any]:
    """The stream's template variables; none unless the model is periodic."""
    if not (model.rate_tracker and model.windows):
        return {}
    rate, *others = model.windows.units
    assert isinstance(rate, RateFeature)
    spectrum = rate.spectrum
    # The kernel computes bins k and period / 2 - k together, in groups that descend from `top_bin`.
    # Only the confidence's channel needs the groups of the subharmonics.
    lower_bins, extended_bins = (
        np.minimum(item.bins, spectrum.period // 2 - item.bins)
        for item in (spectrum, spectrum.with_subharmonics if others else spectrum)
    )
    top_bin = int(extended_bins.max())
    bin_counts = top_bin + 1 - np.array([lower_bins.min(), extended_bins.min()])
    # A word holds two bins. A group of n words takes about 2 n + 2 cycles for each value.
    word_count = min((4, 3), key=lambda n: -(-bin_counts[0] // (2 * n)) * (n + 1))
    group_counts = -(-bin_counts // (2 * word_count))
    first_bin = top_bin + 1 - 2 * word_count * int(group_counts[1])
    twiddles = compute_twiddles(replace(spectrum, first_bin=first_bin, last_bin=top_bin))
    twiddles = twiddles[:, spectrum.length // 2 :].astype(np.int64)
    words = twiddles[..., ::2] + (twiddles[..., 1::2] << 16)
    # From (cosine or sine, time // 2, time % 2, group, word) to the order of the kernel's reads.
    words = words.reshape(2, -1, 2, group_counts[1], word_count).transpose(3, 2, 0, 1, 4)[::-1]
    periodic = {
        "rate": rate,
        "confidence": others[0] if others else None,
        "channels": sorted(rate.channels),
        "run_length": math.gcd((spectrum.length + 1) // 2, 8),
        "top_bin": top_bin,
        "word_count": word_count,
        "group_counts": group_counts.tolist(),
        "twiddles": words.ravel().tolist(),
        "constants": rate_features,
    }
    without_features = build_stream_context(replace(model.windows, units=()), "size", None, None)
    return without_features | {"periodic": periodic}
