"""Seeded random models of each kind, for fitting and testing the table of operation costs."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from compiled import export_c
from deployed import make_linear_network
from networks import make_dense_network

import sparsedeploy as sd
from sparsedeploy.backends.c.program import PREDICT_OVERHEAD
from sparsedeploy.backends.cores import CORES
from sparsedeploy.costs import price_operations
from sparsedeploy.estimators.windows.sampling import FeatureSampler
from sparsedeploy.fixed.simulator import predict_integers
from sparsedeploy.network.novelty import NormBound, NoveltyDetector
from sparsedeploy.network.preprocessing.columns import Clip, Logarithm
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.network.preprocessing.rows import RowScaling
from sparsedeploy.network.preprocessing.windows import Windows, transpose_to_channel_major
from sparsedeploy.verification.cost import measure_network
from sparsedeploy.verification.emulator import Emulator
from sparsedeploy.verification.toolchains import compile_object, link_image

GUARD_CALLER = """#include "model.h"
typedef struct { model_input x; int32_t scores[MODEL_N_OUTPUTS]; } request;
void call_guard(const request *in, int32_t *out) { *out = model_is_unknown(&in->x, in->scores); }
"""


def generate_samples(seed):
    """Yield pairs of a compacted network and the entry point to measure."""
    random = np.random.default_rng(seed)
    width = int(random.integers(3, 40))
    X = random.lognormal(4, 0.5, (200, width))
    columns = Features.from_data(X, standardize=False)
    for entry in ("with_encoder", "predict_float", "encode_int"):
        yield sd.compact(make_linear_network((columns,), X)), entry
    snv = RowScaling("snv", *np.ones((3, width), bool))
    for step in Clip(*np.quantile(X, [0.01, 0.99], axis=0)), Logarithm(np.ones(width)), snv:
        yield sd.compact(make_linear_network((columns, step), X)), "encode_int"

    for entry in ("stream", "stream", "stream_by_frame"):
        window, channel_count = int(random.choice([32, 64, 128])), int(random.integers(1, 5))
        hop = window // int(random.choice([1, 2, 4]))
        amplitudes = random.uniform(20, 400, (60, 1, 1))
        X = random.normal(50, amplitudes, (60, window, channel_count)).round()
        windows = Windows(tuple("abcd"[:channel_count]), window, hop, np.ones(channel_count))
        sampler = FeatureSampler(
            transpose_to_channel_major(windows.convert_to_counts(X)),
            hop,
            range(channel_count),
            random,
        )
        units = tuple(
            dict.fromkeys(sampler.sample_feature() for _ in range(random.integers(3, 20)))
        )
        yield (
            sd.compact(make_linear_network((replace(windows, units=units),), X, guarded=False)),
            entry,
        )


def generate_linear_sample(seed):
    """Return a linear model of the size that follows a window."""
    random = np.random.default_rng(seed)
    width, output_count = random.integers(8, 33), random.integers(1, 9)
    return make_dense_network(seed, [width, output_count], classes=output_count > 1)[0]


def estimate_linear_layer(core, network):
    counts = {"weight": network.counts["weights"], "requantize": len(network.outputs)}
    overhead = PREDICT_OVERHEAD.code, 0, PREDICT_OVERHEAD.cycles
    return price_operations(counts, CORES[core].dialect) + overhead


def measure_linear_layer(core, network):
    cost = measure_network(network, core, None, ["predict"]).max_cost
    return np.array([cost.flash, 0, cost.cycles])


def generate_guard_sample(seed):
    """Return a model with a random detector that accepts the mean row, so that all of it runs."""
    random, width = np.random.default_rng(seed), 24
    class_count = int(random.choice([0, 2, 3, 5, 8, 12]))
    network = make_dense_network(seed, [width, class_count or 1], classes=class_count > 0)[0]
    terms = random.integers(0, width, (random.integers(1, 17), random.integers(1, 5)))
    weights = random.normal(size=(class_count or 1, *terms.shape))
    bounded = random.permutation(width)[: random.integers(0, 9)]
    low = np.full(len(bounded), -3.0)
    axes = random.permutation(width)[: 3 * random.integers(0, 3)].reshape(-1, 3)
    detector = NoveltyDetector(
        *(terms, weights, np.zeros(weights.shape[:2]), np.full(len(weights), 30.0)),
        *(bounded, low, -low),
        tuple(NormBound(vector, np.ones(3), np.ones(3), 0.5, 4) for vector in axes),
        margin_penalty=0.5 * (class_count > 0),
    )
    return replace(network, novelty_detector=detector)


def estimate_guard(core, network):
    detector = network.novelty_detector
    counts = {
        "novelty_call": 1,
        "novelty_class": network.head.class_count,
        "novelty_residual": len(detector.terms),
        "novelty_term": detector.terms.size,
        "novelty_bound": len(detector.bounded_features) + len(detector.norm_bounds),
        "novelty_axis": sum(len(bound.axes) for bound in detector.norm_bounds),
    }
    return price_operations(counts, CORES[core].dialect)


def measure_guard(core, network):
    """Measure the cycles of NAME_is_unknown on the mean row."""
    with TemporaryDirectory() as name:
        directory = Path(name)
        export = export_c(network, directory)
        caller = export.source.with_name("caller.c")
        caller.write_text(GUARD_CALLER)
        objects = [compile_object(core, source, directory) for source in (export.source, caller)]
        emulator = Emulator(link_image(core, objects, "call_guard", directory), core)
        x = export.network.encoder.encode(network.features.mean[None])[0]
        scores = predict_integers(export.network, x)[0]
        clock = emulator.count_cycles(None)
        result = emulator(x.astype("<i2").tobytes() + scores.astype("<i4").tobytes(), 4)
        assert not any(result), "the detector flagged the mean row"
        return np.array([0, 0, clock.cycles])


# For the rows that only training reads: a function each to generate, estimate and measure a model.
COMPONENTS = {
    "weight": (generate_linear_sample, estimate_linear_layer, measure_linear_layer),
    "novelty": (generate_guard_sample, estimate_guard, measure_guard),
}
