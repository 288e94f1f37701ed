"""A damaged model file gets a clear error, and nothing worse."""

import json
import random

import numpy as np
import pytest
from tables import write_text

from sparsedeploy import InputError, load, save
from sparsedeploy.network.file import VERSION
from sparsedeploy.network.heads import ClassificationHead, RegressionHead
from sparsedeploy.network.layers import Dense, Quadratic, Switch
from sparsedeploy.network.model import Network
from sparsedeploy.network.preprocessing.features import Features


def iter_model_documents(directory):
    rng = np.random.default_rng(0)
    features = Features.from_data(rng.normal(size=(5, 2)), ["a", "b"])

    def make_dense(n_inputs, n_units, *activation):
        return Dense(rng.normal(size=(n_inputs, n_units)), rng.normal(size=n_units), *activation)

    gate = Quadratic(*rng.random((2, 2, 2)), rng.random((2, 1, 2)), rng.random(2))
    training = {"model": "elm", "validation": {"score": 0.5, "confusion": [[1, 2], [3, 4]]}}
    networks = [
        Network(
            (features,),
            (make_dense(2, 3, "relu"), make_dense(3, 2)),
            ClassificationHead("y", ("u", "v")),
            training,
        ),
        Network(
            (features,),
            (Switch(gate, (make_dense(2, 1), make_dense(2, 1))),),
            RegressionHead(("y",), [1], [1]),
        ),
    ]
    for network in networks:
        save(network, directory / "model.json")
        yield json.loads((directory / "model.json").read_text())


def iter_entries(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from iter_entries(value[key])


def test_corrupted_value_is_rejected_or_model_still_works(tmp_path):
    """It is refused, or else is a model that predicts and saves."""
    invalid_values = [
        None,
        True,
        -1,
        10**400,
        "1",
        "\ud800",
        [],
        [[]],
        [1.5],
        {},
        {"kind": "dense"},
    ]
    path, rng = tmp_path / "damaged.json", random.Random(0)
    for document in iter_model_documents(tmp_path):
        for container, key in list(iter_entries(document)):
            original = container[key]
            for container[key] in rng.sample(invalid_values, 4):
                path.write_text(json.dumps(document))
                try:
                    network = load(path)
                except InputError as error:
                    assert "is not a usable model file" in str(error)
                    continue
                assert np.isfinite(network.scores(np.ones((1, 2)))).all()
                "".join(network.inputs + network.outputs).encode()
                save(network, tmp_path / "again.json")
            container[key] = original


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (f'"version": {VERSION}', '"version": 99', "format version 99 .* upgrade"),
        ('"bias": [', '"bias": [1, ', "weights has shape"),
        ('"bias": [', '"bias": [NaN, ', "not valid JSON"),
        ('"bias": [', '"bias": ["1", ', "bias is not an array of numbers"),
        ('"weights": [[', '"weights": [[1, ', "rows of equal length"),
        ('"score": 0.5', '"score": 1e999', "out of range"),
        ('"score": 0.5', '"score": "high"', r"training\.validation\.score is of the wrong type"),
        ('"model": "elm"', '"x": ' + "[" * 40 + "]" * 40, "nests deeper than 32"),
        ('"model": "elm"', '"x": ' + "[" * 10**5, "nests deeper than 32"),
        ('"layers"', '"strata"', "lacks 'layers'"),
        ("}}", "}", "not valid JSON"),
    ],
    ids=lambda value: value[:30],
)
def test_damaged_model_error_names_cause(tmp_path, old, new, message):
    text = json.dumps(next(iter_model_documents(tmp_path))).replace(old, new, 1)
    with pytest.raises(InputError, match=message):
        load(write_text(tmp_path / "damaged.json", text))
