"""Seeded random networks of every layer type, with rows that suit them."""

from dataclasses import replace

import numpy as np

from sparsedeploy.network.heads import ClassificationHead, RegressionHead
from sparsedeploy.network.layers import Dense, Quadratic, Switch
from sparsedeploy.network.model import Network
from sparsedeploy.network.preprocessing.columns import Indicators, Logarithm
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.network.preprocessing.rows import RowScaling
from sparsedeploy.network.preprocessing.steps import apply_pipeline


def make_rows(rng, width, count=200):
    """Columns in units that differ by orders of magnitude, some far from zero."""
    scale = 10 ** rng.uniform(-3, 3, width)
    return scale * (rng.normal(size=(count, width)) + rng.normal(0, 5, width))


def make_dense(rng, inputs, units, activation="identity", density=1.0, links=0, exact=False):
    weights = rng.normal(size=(inputs, units)) / np.sqrt(max(inputs * density, 1))
    if exact:
        weights = np.sign(weights) * 2.0 ** rng.integers(-3, 1, weights.shape)
    weights *= rng.random(weights.shape) < density
    bias = np.r_[rng.normal(0, 0.5, units), np.zeros(links)]
    return Dense(np.c_[weights, np.eye(inputs)[:, :links]], bias, activation, links)


def make_regression(X, layers, names=None):
    """With a spread measured on the rows, and a tenth of it as the model's error."""
    count = layers[-1].n_outputs
    outputs = tuple(f"y{index}" for index in range(count))
    features, ones = Features.from_data(X, names), np.ones(count)
    spread = Network((features,), layers, RegressionHead(outputs, ones, ones)).scores(X).std(axis=0)
    return Network((features,), layers, RegressionHead(outputs, spread, spread / 10))


def make_dense_network(
    seed, widths, activation="sigmoid", classes=True, density=1.0, links=0, exact=False
):
    """`widths` runs from the inputs to the outputs."""
    rng = np.random.default_rng(seed)
    X, layers, inputs = make_rows(rng, widths[0]), [], widths[0]
    for units in widths[1:-1]:
        layers.append(make_dense(rng, inputs, units, activation, density, links, exact))
        inputs = layers[-1].n_outputs
    last = make_dense(rng, inputs, widths[-1], density=max(density, 0.5), exact=exact)
    if not classes:
        return make_regression(X, (*layers, last)), X
    if widths[-1] == 2:
        last = Dense(last.weights * [0, 1], last.bias * [0, 1])
    labels = tuple(f"class {index}" for index in range(widths[-1]))
    return Network(
        (Features.from_data(X),), (*layers, last), ClassificationHead("label", labels)
    ), X


def make_switch_network(seed, inputs, clusters, outputs, gate="dense", rule="hard", rank=2):
    rng = np.random.default_rng(seed)
    X = make_rows(rng, inputs)
    gate_layer = make_dense(rng, inputs, clusters)
    if gate == "density":
        precisions = rng.uniform(0.5, 2, (clusters, inputs))
        directions = rng.normal(size=(clusters, rank, inputs))
        directions /= np.linalg.norm(directions, axis=2, keepdims=True) * np.sqrt(rank + 0.5)
        means = rng.normal(0, 0.3, (clusters, inputs))
        bias = np.log(precisions).sum(axis=1) / 2
        gate_layer = Quadratic(means, precisions, directions * np.sqrt(precisions)[:, None], bias)
    experts = [make_dense(rng, inputs, outputs, density=0.6) for _ in range(clusters)]
    return make_regression(X, (Switch(gate_layer, tuple(experts), rule),)), X


def make_random_network(seed):
    rng = np.random.default_rng(seed)
    inputs = int(rng.choice([1, 2, 5, 16, 33]))
    if seed % 3 == 0:
        gate, rule = rng.choice(["dense", "density"]), rng.choice(["hard", "soft"])
        clusters, outputs, rank = (int(rng.integers(low, low + 3)) for low in (2, 1, 0))
        return make_switch_network(seed, inputs, clusters, outputs, gate, str(rule), rank)
    hidden = rng.choice([1, 3, 8, 21], rng.integers(0, 3)).tolist()
    classes = bool(rng.integers(2))
    return make_dense_network(
        seed,
        [inputs, *hidden, int(rng.integers(1 + classes, 6))],
        str(rng.choice(["sigmoid", "tanh", "relu", "identity"])),
        classes,
        density=rng.choice([0.15, 0.5, 1]),
        links=int(rng.integers(2)),
        exact=bool(rng.integers(2)),
    )


def make_spectra(seed, width=40, count=120, noise=1e-4):
    """Smooth curves of a few bands on a wandering baseline, and the amount of the first band."""
    rng = np.random.default_rng(seed)
    bands = np.exp(-(((np.linspace(0, 1, width) - rng.random((4, 1))) / 0.2) ** 2))
    amounts = rng.random((count, 4))
    curves = (3 + amounts @ bands) * rng.uniform(0.8, 1.2, (count, 1))
    return curves + rng.normal(0, noise, curves.shape), amounts[:, 0]


def make_ill_conditioned_table(kind, seed, count=600):
    """Rows, and a signal that lies in small differences between columns or in their bulk."""
    rng = np.random.default_rng(seed)
    width = int(rng.choice([4, 12, 40]))
    independent = rng.normal(size=(count, width))
    weights = rng.normal(size=width)
    size = 10 ** rng.uniform(0.5, 3.5)
    if kind == "correlated":
        shared = size * rng.normal(size=(count, 2)) @ rng.normal(size=(2, width))
    elif kind == "drifting":
        shared = size * rng.normal(size=(count, 1)).cumsum(axis=0) / 10
        shared = rng.permutation(shared)
    else:
        shared = (
            size * rng.standard_t(1.5, independent.shape) * (rng.random(independent.shape) < 0.01)
        )
    signal = independent @ (weights - weights.mean())
    X = (independent + shared + rng.normal(0, 30, width)) * 10 ** rng.uniform(-2, 2, width)
    if kind == "heavy-tailed":
        signal = np.arcsinh((independent + shared) @ weights)
    return X, signal / signal.std() + rng.normal(0, 0.1, count)


def fit_network(model, X, y, seed=0):
    """By least squares: "linear", "log", "classes", or a random "tanh" or "relu" layer."""
    rng, features = np.random.default_rng(seed), Features.from_data(X)
    values, layers = features(X), []
    if model in ("tanh", "relu"):
        _, sizes, axes = np.linalg.svd(values, full_matrices=False)
        whitening = axes.T / sizes * np.sqrt(len(X)) if seed % 2 else np.eye(X.shape[1])
        hidden = make_dense(rng, X.shape[1], 30, model)
        layers.append(replace(hidden, weights=whitening @ hidden.weights))
        values = layers[0](values)
    solution = np.linalg.lstsq(np.c_[values, np.ones(len(X))], y, rcond=1e-7)[0]
    last = Dense(solution[:-1, None], solution[-1:])
    if model == "classes" or (layers and seed % 4 < 2):
        logits = Dense(last.weights * [0, 4], last.bias * [0, 4])
        return Network((features,), (*layers, logits), ClassificationHead("y", ("no", "yes")))
    inverse_transform = np.exp if model == "log" else np.array
    rmse = np.std(inverse_transform(last(values)[:, 0]) - inverse_transform(y))
    target = RegressionHead(("y",), [inverse_transform(y).std()], [rmse], log=model == "log")
    return Network((features,), (*layers, last), target)


def make_preprocessed_network(steps, X, layers=None, seed=0, **columns):
    """A regression behind these steps; by default a random linear one."""
    source = replace(Features.from_data(X, standardize=False), **columns)
    features = apply_pipeline((source, *steps), X)
    layers = layers or (make_dense(np.random.default_rng(seed), features.shape[1], 2),)
    network = make_regression(features, layers)
    return replace(network, preprocessing=(source, *steps, network.features)), X


def make_counts_network(seed=0):
    """Logarithms of ratios to four reference columns, beside a category and a plain number."""
    rng = np.random.default_rng(seed)
    means = 10 ** rng.uniform(0, 5, 12) * rng.lognormal(0, 1, (200, 1))
    X = np.c_[rng.poisson(means * rng.lognormal(0, 0.5, means.shape)), np.zeros((200, 2))]
    X[:, 12], X[:, 13] = rng.integers(3, size=200), rng.normal(50, 10, 200)
    index = np.arange(15)
    steps = (
        Indicators(14, [*range(12), 12, 12, 13], [-1] * 12 + [1, 2, -1]),
        RowScaling("total", np.isin(index, [1, 4, 5, 9]), index < 12, ~np.isin(index, [4, 9])),
        Logarithm(np.r_[10 ** rng.uniform(-6, -4, 10), 0, 0, 0]),
    )
    return make_preprocessed_network(steps, X, levels={"x12": ("a", "b", "c")}, missing=(-200.0,))


def make_derivative_elm(seed=0, width=24, units=12):
    """SNV, then a second derivative folded into a layer of tanh units, as large weights."""
    X, _ = make_spectra(seed, width)
    snv = RowScaling("snv", *np.ones((3, width), dtype=bool))
    scaled = Features.from_data(snv(X))(snv(X))
    derivative = np.diff(np.diag(snv(X).std(axis=0)), 2, axis=1)
    derivative /= (scaled @ derivative).std(axis=0)
    rng = np.random.default_rng(seed)
    hidden = make_dense(rng, width - 2, units, "tanh")
    hidden = replace(hidden, weights=derivative @ hidden.weights)
    return make_preprocessed_network((snv,), X, (hidden, make_dense(rng, units, 1)))


def tighten_tolerance(example):
    """The same regression, with a default tolerance of a millionth of its spread."""
    network, X = example
    spread = network.head.spread
    target = replace(network.head, spread=spread / 1000, rmse=spread / 1e5)
    return replace(network, head=target), X


def set_positive_class(network, positive, threshold):
    return replace(network, head=replace(network.head, positive=positive, threshold=threshold))


# Between them, these reach every kernel, both gates and both rules, and the sizes about 2**8.
EXAMPLES = {
    "sigmoid": lambda: make_dense_network(1, [37, 23, 2]),
    "tanh-links": lambda: make_dense_network(2, [9, 14, 3], "tanh", links=2),
    "relu-powers": lambda: make_dense_network(
        3, [20, 13, 7], "relu", density=0.25, links=3, exact=True
    ),
    "relu-deep": lambda: make_dense_network(4, [12, 31, 17, 2], "relu", classes=False),
    "one-input": lambda: make_dense_network(5, [1, 1, 2]),
    "255-inputs": lambda: make_dense_network(6, [255, 4, 2], "tanh"),
    "256-sparse": lambda: make_dense_network(7, [256, 257, 3], "relu", density=0.02),
    "257-linear": lambda: make_dense_network(8, [257, 3], classes=False),
    "hard-dense": lambda: make_switch_network(9, 11, 3, 1),
    "soft-density": lambda: make_switch_network(10, 25, 2, 2, "density", "soft"),
    "hard-density": lambda: make_switch_network(11, 6, 3, 1, "density", "hard", rank=0),
    "constant": lambda: make_dense_network(12, [3, 2, 3], density=0.0),
}
