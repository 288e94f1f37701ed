"""Moving a model to another wavelength grid, by linear interpolation folded into its weights."""

import re
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from sparsedeploy.arrays import Array
from sparsedeploy.errors import require
from sparsedeploy.estimators.preprocessors.spectra import is_spectrum
from sparsedeploy.names import find_names
from sparsedeploy.network.layers import Quadratic
from sparsedeploy.network.model import Network
from sparsedeploy.network.preprocessing.base import Step
from sparsedeploy.network.preprocessing.columns import Clip, Indicators, Logarithm
from sparsedeploy.network.preprocessing.features import STATISTICS, Features
from sparsedeploy.network.preprocessing.rows import RowScaling
from sparsedeploy.training.fitted_model import prepend_affine

# The maximum distance to the nearest new wavelength, in median steps of the training grid.
MAX_DISTANCE_STEPS = 2
_WAVELENGTH = re.compile(r"\D*(\d+(?:[.,]\d+)?)(?:\D*|\s*\(?cm\W*1\)?)")


def resample_network(network: Network, table: Any) -> tuple[Network, Array | None]:
    """Return a network that takes the wavelengths of the data frame `table`, and a matrix.

    `old_rows @ matrix` approximates the new inputs. If `table` has all inputs, or is not a
    spectrum, the result is `network` and None.
    """
    names = list(map(str, getattr(table, "columns", ())))
    if network.windows or network.adapter or not names:
        return network, None
    indices = find_names("the data", network.inputs, names)
    old_grid = _parse_grid([*network.inputs, *network.training.get("removed_inputs", [])])
    new_grid = _parse_grid(names)
    absent = [name for name, index in zip(network.inputs, indices, strict=True) if index is None]
    if not absent or not new_grid or len(old_grid) < 2 or not old_grid.keys() >= set(absent):
        return network, None
    columns, wavelengths = [*map(names.index, new_grid)], np.array([*new_grid.values()])
    spectra = table.iloc[:, columns].apply(pd.to_numeric, errors="coerce")
    spectra = spectra.replace(np.inf, np.nan).dropna(axis=1, how="all")
    if not is_spectrum(spectra.fillna(spectra.median()).to_numpy(float)):
        return network, None
    require(
        not any(isinstance(step, Indicators) for step in network.preprocessing)
        and not (network.switch and isinstance(network.switch.gate, Quadratic)),
        f"the data has no column {absent[0]!r}, and a model with categorical inputs or a density "
        "gate cannot be interpolated; resample the spectra to the training wavelengths",
    )

    # old = new @ interpolation
    interpolation = np.zeros((len(names), len(indices)))
    max_distance = MAX_DISTANCE_STEPS * np.median(np.diff([*old_grid.values()]))
    for column, (name, index) in enumerate(zip(network.inputs, indices, strict=True)):
        if index is not None:
            interpolation[index, column] = 1
            continue
        distance = np.abs(wavelengths - old_grid[name]).min()
        require(
            distance <= max_distance,
            f"the data has no column {name!r}, and its nearest wavelength is {distance:g} away; "
            f"the maximum for interpolation is {max_distance:g}",
        )
        position = np.interp(old_grid[name], wavelengths, np.arange(len(columns)))
        interpolation[columns, column] = (1 - np.abs(np.arange(len(columns)) - position)).clip(0)
    is_used = interpolation.any(axis=1)
    interpolation, new_names = interpolation[is_used], np.array(names)[is_used]
    inverse = interpolation / interpolation.sum(axis=1, keepdims=True)

    steps = []
    for step in network.preprocessing:
        new_step, is_output, old_is_output = _resample_step(step, interpolation, new_names)
        steps.append(new_step)
        interpolation, new_names = interpolation[is_output][:, old_is_output], new_names[is_output]
    old, new = network.features, steps[-1]
    assert isinstance(new, Features)
    first_layer = prepend_affine(
        network.layers[0],
        new.scale[:, None] * interpolation / old.scale,
        (new.center @ interpolation - old.center) / old.scale,
    )
    if detector := network.novelty_detector:
        nearest = interpolation.argmax(axis=0)
        bounded_features = nearest[detector.bounded_features]
        detector = replace(
            detector, terms=nearest[detector.terms], bounded_features=bounded_features
        )
    resampled = replace(
        network,
        preprocessing=tuple(steps),
        layers=(first_layer, *network.layers[1:]),
        novelty_detector=detector,
        training=network.training | {"removed_inputs": np.array(names)[~is_used].tolist()},
    )
    return resampled, inverse.T


def _parse_grid(names: list[str]) -> dict[str, float]:
    """Return the numbers in the names of the most frequent pattern, in ascending order."""
    matches = [*filter(None, map(_WAVELENGTH.fullmatch, names))]
    patterns = [match[0].replace(match[1], "0", 1) for match in matches]
    counts = Counter(patterns)
    most_frequent = max(counts, key=counts.__getitem__, default=None)
    grid = {
        match[0]: float(match[1].replace(",", "."))
        for match, pattern in zip(matches, patterns, strict=True)
        if pattern == most_frequent
    }
    return dict(sorted(grid.items(), key=lambda item: item[1]))


def _resample_step(step: Step, interpolation: Array, names: Array) -> tuple[Step, Array, Array]:
    """Return the step on the new columns, and the masks of its new and old outputs."""
    nearest = interpolation.argmax(axis=1)
    new_outputs, old_outputs = (np.ones(size, dtype=bool) for size in interpolation.shape)
    match step:
        case Features():
            weights = interpolation / interpolation.sum(axis=1, keepdims=True)
            statistics = {name: weights @ getattr(step, name) for name in STATISTICS}
            step = Features(tuple(names.tolist()), **statistics, missing=step.missing)
        case Clip():
            step = Clip(step.lower[nearest], step.upper[nearest])
        case Logarithm():
            step = Logarithm(step.floor[nearest])
        case RowScaling():
            old_outputs, new_outputs = step.kept, interpolation[:, step.kept].any(axis=1)
            scaled = interpolation[:, step.scaled].any(axis=1)
            step = RowScaling(step.method, step.members[nearest], scaled, new_outputs)
    return step, new_outputs, old_outputs
