"""Comparing the compiled stream of a network with the simulator."""

import numpy as np
from compiled import get_sanitizer_command
from deployed import make_linear_network
from support import require_program

from sparsedeploy.estimators.windows.bands import design_kernel
from sparsedeploy.network.preprocessing.band_features import BandFeature, make_input_taps
from sparsedeploy.network.preprocessing.vector_features import VectorFeature
from sparsedeploy.network.preprocessing.windows import Windows
from sparsedeploy.verification.bit_exact import build_stream_cases, run_cases
from sparsedeploy.verification.execution import create_emulated_device, create_host_device
from sparsedeploy.verification.exported import export_temporarily
from sparsedeploy.verification.toolchains import get_program_name

EXTREMES = [-32768, 32767]


def make_recordings(windows):
    """Noise like the training data, then the ends of int16, then too little for a window."""
    random = np.random.default_rng(0)
    shape = (2 * windows.window + 3 * windows.hop + 1, len(windows.channels))
    noise = random.normal(50, 200, shape)
    streams = [noise, random.choice(EXTREMES, shape), noise[: windows.window - 1]]
    return [recording.astype(np.int16) for recording in streams]


def assert_bit_exact(network, core=None, recordings=None):
    require_program(get_program_name(core, "gcc") if core else "gcc")
    with export_temporarily(network) as export:
        trials = build_stream_cases(export.network, recordings or make_recordings(network.windows))
        device = (
            create_emulated_device(export, core)
            if core
            else create_host_device(export, get_sanitizer_command("gcc"))
        )
        assert run_cases(export.network, trials, device)[1] is None


def make_mixed_network():
    """Each form of band and two features of norms, on a hop that is buffered in segments."""
    weights, vectors = design_kernel(8, 2), ((0, 1, 2),)
    units = (
        BandFeature("magnitude", make_input_taps(0, 0), 7, 400, 8, weights=weights),
        BandFeature("magnitude", make_input_taps(1, 0), 99, 300, 16, weights=weights, decimation=4),
        BandFeature("magnitude", make_input_taps(2, 1), 33, 400, 16, weights=weights, decimation=4),
        *(
            BandFeature(
                "magnitude", make_input_taps(0, 0), 63, 400, 4, weights=design_kernel(64, k)
            )
            for k in (3, 9)
        ),
        VectorFeature("maximum", (), 0, 400, 4, others=((0, 0, 1),), vectors=vectors),
        VectorFeature("sum", ((0, 0, 1), (0, 5, -1)), 5, 400, 4, vectors=vectors),
    )
    windows = Windows(("x", "y", "z"), 400, 400, np.ones(3), units, max_ram=1500)
    random = np.random.default_rng(0)
    X = random.normal(0, random.uniform(20, 400, (30, 1, 1)), (30, 400, 3))
    return make_linear_network((windows,), X), X
