"""The pruning path: networks of every size from one training run."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.estimators.hidden_layers import compute_relevance
from sparsedeploy.estimators.pruned_mlp.backprop import BatchSource, MLPWeights
from sparsedeploy.estimators.pruned_mlp.distillation import generate_distillation_set
from sparsedeploy.estimators.pruned_mlp.pruning import PRUNING_SIZES, Pruner
from sparsedeploy.estimators.pruned_mlp.refine import compute_default_noise
from sparsedeploy.estimators.solver.losses import Loss
from sparsedeploy.network.layers import Dense
from sparsedeploy.network.preprocessing.features import Features

MAX_INPUTS, INPUTS_PER_ROW = 600, 5  # Bounds on univariate input screening.
MAX_FAN_IN = 128  # The initial fan-in, which bounds the cost of the first steps.
MIN_SHRINKAGE = 0.25  # Keeps outliers within the range of a fixed-point input.
# A smaller table scales the unit and step counts by sqrt(n_rows / FULL_SCHEDULE_ROWS).
FULL_SCHEDULE_ROWS, MIN_SCHEDULE_FRACTION = 400, 0.4
# Initially each unit's breakpoint lies within the bulk of the rows, the outputs are near zero, and
# the hidden units contribute more than the skip connections.
INITIAL_PREACTIVATION_STD, INITIAL_BIAS_RANGE = 0.7, 0.5
INITIAL_READOUT_STD, INITIAL_SKIP_STD = 0.1, 0.01
# Above this weight count the C uses table-driven kernels, in which a power of two is no cheaper.
MAX_POWER_OF_TWO_WEIGHTS = 600


@dataclass(frozen=True)
class MLPHyperparameters:
    """The width and regularization of one path. `noise` multiplies `compute_default_noise`."""

    n_hidden: int
    noise: float
    mixing: float
    l2: float
    l1: float = 3e-4
    use_distillation: bool = False


# No preset suits every table, so a search compares several. They were tuned manually on the tables
# of the training benchmark.
MLP_PRESETS = (
    MLPHyperparameters(n_hidden=48, noise=0.0, mixing=0.0, l2=3e-4, use_distillation=True),
    MLPHyperparameters(n_hidden=48, noise=1.0, mixing=0.0, l2=1e-4),  # the estimators' default
    MLPHyperparameters(n_hidden=64, noise=1.7, mixing=0.1, l2=3e-4, l1=1.5e-4),  # many weak inputs
    MLPHyperparameters(n_hidden=48, noise=1.0, mixing=0.2, l2=3e-3, l1=1e-3),  # smooth
    MLPHyperparameters(n_hidden=48, noise=0.5, mixing=0.1, l2=1e-3, l1=2e-3),  # few strong inputs
)
LINEAR_PRESET = MLPHyperparameters(n_hidden=0, noise=1.0, mixing=0.0, l2=1e-3)


@dataclass(frozen=True, eq=False)
class PrunedNetwork:
    """Layers on a subset of the inputs, with their own input scaling."""

    features: Features
    layers: tuple[Dense, ...]


def fit_pruning_path(
    X: Array,
    loss: Loss,
    hyperparameters: MLPHyperparameters,
    *,
    names: tuple[str, ...] | None = None,
    sizes: Collection[int] = PRUNING_SIZES,
    input_price: float = 0.0,
    max_inputs: int | None = None,
    covariates: Array | None = None,
    seed: int = 0,
) -> list[PrunedNetwork]:
    """Return one network per weight limit in `sizes`, a subset of the schedule, largest first.

    `loss` has standardized targets. The inputs in the mask `covariates` keep skip connections.
    """
    rng = np.random.default_rng(seed)
    features = _rescale_robustly(X, Features.from_data(X, names))
    rows = features.standardize(X)
    noise = hyperparameters.noise * compute_default_noise(rows, loss)
    relevance = compute_relevance(rows, loss.targets.T, loss.weights)
    ranks = np.argsort(-relevance, kind="stable").argsort()
    is_covariate = np.zeros(len(ranks), dtype=bool) if covariates is None else covariates
    selected = is_covariate | (ranks < np.clip(INPUTS_PER_ROW * len(X), MAX_FAN_IN, MAX_INPUTS))
    selected &= features.spread > 0
    features, rows = features.select_outputs(selected), rows[:, selected]

    if hyperparameters.use_distillation and selected.any():
        rows, loss = generate_distillation_set(rows, loss, rng)
    batches = BatchSource(rows, loss, rng, noise, hyperparameters.mixing)
    schedule_fraction = np.clip(np.sqrt(len(X) / FULL_SCHEDULE_ROWS), MIN_SCHEDULE_FRACTION, 1)
    n_hidden = round(schedule_fraction * hyperparameters.n_hidden)
    steps = round(schedule_fraction * Pruner.steps)
    network = _initialize_weights(rows.shape[1], n_hidden, loss.free_outputs, rng)
    pruner = Pruner(
        network, batches, steps, hyperparameters.l1, hyperparameters.l2, input_price, max_inputs
    )
    network.protected[n_hidden:, : network.n_inputs] = is_covariate[selected]
    network.protected[network.weights == 0] = False
    path, previous_count = [], None
    for size, _ in pruner.prune_gradually():
        if size not in sizes:
            continue
        if network.n_weights != previous_count:
            is_rounded = loss.tolerates_rounding and size <= MAX_POWER_OF_TWO_WEIGHTS
            finalize = pruner.round_to_powers_of_two if is_rounded else pruner.fine_tune_weights
            finalized = finalize(network)
            *hidden, readout = finalized.convert_to_layers()
            scaled = replace(features, scale=features.scale / finalized.gains)
            pruned = PrunedNetwork(scaled, (*hidden, loss.unscale_layer(readout)))
            previous_count = network.n_weights
        path.append(pruned)
        if size == min(sizes):
            break
    return path


def _rescale_robustly(X: Array, features: Features) -> Features:
    """Scale by the mean absolute deviation, since outliers inflate the std and hence the noise."""
    medians = (features.fill - features.center) / features.scale
    deviations = np.abs(features.standardize(X) - medians)
    # Rows at the median are excluded, or a mostly zero input would be scaled up.
    mean_deviation = deviations.sum(axis=0) / np.maximum(np.count_nonzero(deviations, axis=0), 1)
    shrinkage = np.clip(mean_deviation * np.sqrt(np.pi / 2), MIN_SHRINKAGE, 1)  # 1 for a Gaussian
    return replace(features, scale=features.scale * shrinkage)


def _initialize_weights(
    n_inputs: int, n_hidden: int, free_outputs: Array, rng: np.random.Generator
) -> MLPWeights:
    n_outputs = len(free_outputs)
    weights = np.zeros((n_hidden + n_outputs, n_inputs + n_hidden), np.float32)
    fan_in = min(n_inputs, MAX_FAN_IN)
    for unit in weights[:n_hidden]:
        samples = rng.normal(size=fan_in) * INITIAL_PREACTIVATION_STD / np.sqrt(fan_in)
        unit[rng.permutation(n_inputs)[:fan_in]] = samples
    weights[n_hidden:, :n_inputs] = rng.normal(0, INITIAL_SKIP_STD, (n_outputs, n_inputs))
    weights[n_hidden:, n_inputs:] = rng.normal(0, INITIAL_READOUT_STD, (n_outputs, n_hidden))
    weights[n_hidden:][~free_outputs] = 0
    bias = np.zeros(len(weights), np.float32)
    bias[:n_hidden] = rng.uniform(-INITIAL_BIAS_RANGE, INITIAL_BIAS_RANGE, n_hidden)
    return MLPWeights(weights, bias, np.ones(n_inputs, np.float32), "relu")
