"""Averaging models, and joining one to its front, change no prediction."""

import numpy as np
import pytest

from sparsedeploy.estimators.preprocessors.proposals import propose_preprocessors
from sparsedeploy.estimators.training_set import TrainingSet
from sparsedeploy.network.layers import Dense, Switch
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.training.fitted_model import FittedModel, average_models, build_network
from sparsedeploy.training.tasks import create_task


def make_dense(rng, n_inputs, n_units, *traits):
    return Dense(rng.normal(size=(n_inputs, n_units)), rng.normal(size=n_units), *traits)


def make_models(rng, design):
    """Linear, with hidden units, and with direct links on some columns that it rescales."""
    width = design.shape[1]
    column_subset = Features.from_data(3 * design + 1).select_outputs(np.arange(width) % 2 == 0)
    return [
        FittedModel("ridge", (make_dense(rng, width, 2),)),
        FittedModel("elm", (make_dense(rng, width, 5, "relu"), make_dense(rng, 5, 2))),
        FittedModel(
            "mlp",
            (make_dense(rng, column_subset.n_inputs, 4, "relu", 1), make_dense(rng, 4, 2)),
            column_subset,
        ),
    ]


@pytest.mark.parametrize("count", [2, 3])
def test_an_average_gives_the_mean_of_the_outputs(count):
    rng = np.random.default_rng(count)
    design = rng.normal(size=(20, 7))
    fits = make_models(rng, design)[:count]
    expected = np.mean([fit(design) for fit in fits], axis=0)
    assert average_models(fits)(design) == pytest.approx(expected)


@pytest.mark.parametrize("transform", ["none", "log", "snv,derivative:5"])
def test_built_network_predicts_from_raw_rows(transform):
    rng = np.random.default_rng(0)
    X, new = 1 + rng.random((2, 30, 12))
    training_set = TrainingSet.from_data(X, rng.normal(size=(30, 2)), is_classification=False)
    (preprocessing,) = propose_preprocessors(training_set, transforms=[transform])[0].fit(
        training_set, 0
    )
    parts = [make_dense(rng, preprocessing.design.shape[1], 2) for _ in range(3)]
    switch = Switch(parts[0], tuple(parts[1:]), "soft")
    for fit in (
        *make_models(rng, preprocessing.design),
        FittedModel("cw-spls", (switch,), Features.from_data(preprocessing.design)),
    ):
        assert build_network(preprocessing, fit, create_task(training_set).head).scores(
            new
        ) == pytest.approx(fit(preprocessing(new)))
