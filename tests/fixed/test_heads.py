"""Integer probabilities, thresholds and floats, against float64."""

from dataclasses import replace

import numpy as np
import pytest
from networks import make_dense_network, set_positive_class
from scipy.special import softmax

from sparsedeploy.fixed.heads import get_integer_form
from sparsedeploy.fixed.parameters import INT32_MAX, QuantizationParameters


def quantize_head(network, parameters):
    return get_integer_form(network.head)(network, parameters)


def make_parameters(width, scale, offset=0.0, bound=INT32_MAX):
    return QuantizationParameters(*(np.full(width, value) for value in (scale, offset, bound)))


def draw_logits(width, scale, size):
    deviations = np.geomspace(0.01, size, 20_000)[:, None]
    drawn = np.random.default_rng(0).normal(0, deviations / scale, (len(deviations), width))
    return drawn.clip(-INT32_MAX, INT32_MAX).astype(np.int64)


@pytest.mark.parametrize("width", [2, 3, 7, 40])
@pytest.mark.parametrize("scale", [1e-11, 3e-9, 1e-6, 1.7e-4, 0.02, 30])
def test_probabilities_are_within_their_stated_error(width, scale):
    outputs = quantize_head(make_dense_network(0, [2, width])[0], make_parameters(width, scale))
    scores = draw_logits(width, scale, 100)
    actual = outputs.decode(scores)
    assert (actual.sum(axis=1) == 1).all()
    assert (np.abs(actual - softmax(scores * scale, axis=1)) <= outputs.error).all()
    assert (actual[np.arange(len(actual)), scores.argmax(axis=1)] == actual.max(axis=1)).all()


@pytest.mark.parametrize("width", [2, 4])
@pytest.mark.parametrize("threshold", [1e-7, 0.003, 0.4, 0.999999])
def test_threshold_precision_is_uniform_in_log_odds(width, threshold):
    network = set_positive_class(make_dense_network(0, [2, width])[0], 1, threshold)
    outputs, scores = (
        quantize_head(network, make_parameters(width, 1e-6)),
        draw_logits(width, 1e-6, 30),
    )
    p = softmax(scores * 1e-6, axis=1)
    log_odds = np.log(p[:, 1] / np.delete(p, 1, axis=1).sum(axis=1))
    clear = np.abs(log_odds - outputs.encode_threshold(threshold) / 1e6) > 1e-3
    expected = network.head.decide_rows(p)
    assert 0.01 < np.mean(expected == 1) < 0.99
    np.testing.assert_array_equal(outputs.select_class(scores)[clear], expected[clear])


@pytest.mark.parametrize(
    ("scale", "offset", "bound"),
    [(1e-7, 0, INT32_MAX), (3e-3, -1e9, 2**20), (1e-30, 1e-25, 2**30), (1e20, 5, 1000), (1, 7, 0)],
)
def test_responses_are_the_nearest_floats(scale, offset, bound):
    outputs = quantize_head(
        make_dense_network(0, [2, 1], classes=False)[0], make_parameters(1, scale, offset, bound)
    )
    scores = np.r_[-bound, 0, bound, np.random.default_rng(0).integers(-bound, bound + 1, 5000)]
    exact = offset + scale * scores[:, None].astype(float)
    actual = outputs.decode(scores[:, None])
    assert (np.abs(actual - exact) <= outputs.error + np.spacing(np.abs(actual)) / 2).all()


def test_the_exponential_of_a_log_response_saturates_at_the_ends_of_float32():
    network = make_dense_network(0, [2, 1], classes=False)[0]
    network = replace(network, head=replace(network.head, log=True))
    outputs = quantize_head(network, make_parameters(1, 1e-6, 2.5))
    scores = np.random.default_rng(0).integers(-85 * 10**6, 85 * 10**6, (20_000, 1))
    errors = np.abs(np.log(outputs.decode(scores), dtype=float) - 2.5 - scores / 1e6)
    assert (errors < outputs.error).all()
    ends = outputs.decode(np.array([[-INT32_MAX], [INT32_MAX]]))[:, 0]
    assert np.log2(ends).round(4).tolist() == [-125, 127]
