"""Plots of a model's weights and of its training record. `plots` exports the public ones."""

import re
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sparsedeploy.errors import require
from sparsedeploy.network import influence
from sparsedeploy.network.model import Network
from sparsedeploy.report.figures import (
    BLUE,
    GREY,
    MAX_NAMES,
    RED,
    create_figure,
    create_panel_grid,
    escape_label,
    get_training_entry,
    require_valid_entry,
    scatter_clusters,
    set_log_x_axis,
    subsample_rows,
)

# A column name that is a wavelength or a wavenumber, such as 1100, nm1100, X1100.5 or 4000 cm-1.
WAVELENGTH_PATTERN = re.compile(
    r"(?i)(?:nm|wl|wn|nir|x|wave\w*?)?[ _.]?([1-9]\d{2,4}(?:[.,]\d+)?)[ _]?(?:nm|cm-1|cm⁻¹)?"
)
MIN_WAVELENGTH_COUNT = 10


def inputs(network: Network) -> Figure:
    """The most important features. Colour gives the direction of effect on a single output."""
    slopes = [
        influence.estimate_gradients(network, layers)
        for layers in influence.list_layer_chains(network)
    ]
    importances, origins = (
        influence.compute_importances(network, slopes),
        influence.trace_feature_origins(network),
    )
    names, outputs = (
        [origin.format_label(24) for origin in origins],
        influence.get_readout_names(network),
    )
    if network.windows:  # window features have long formulas, so importance is given by channel
        channels = dict(influence.rank_inputs(network))
        names, importances = list(channels), np.array(list(channels.values()))
    ranked = np.argsort(-importances, kind="stable")[:MAX_NAMES]
    figure, [axes] = create_figure(height=1.2 + 0.19 * len(ranked))
    if len(slopes) > 1 or len(outputs) > 1 or network.windows:
        axes.barh(range(len(ranked)), 100 * importances[ranked], color=GREY)
    else:
        directions, name = slopes[0].directions[ranked, 0], escape_label(outputs[0], 20)
        for direction, label, color in (
            ("positive", f"+ raises {name}", RED),
            ("negative", "− lowers it", BLUE),
            ("mixed", "either", GREY),
        ):
            if len(indices := np.flatnonzero(directions == direction)):
                axes.barh(indices, 100 * importances[ranked[indices]], color=color, label=label)
        figure.legend(loc="outside upper right", ncols=3, frameon=False, fontsize="x-small")
    axes.set_yticks(range(len(ranked)), [escape_label(names[k], 24) for k in ranked], size="small")
    axes.set(xlabel="importance (%)", ylim=(len(ranked) - 0.4, -0.6))
    return figure


def effects(network: Network) -> Figure:
    """The mean effect of the most important features on each output, with its sign."""
    require(not network.switch, "a clusterwise model has coefficients for each cluster instead")
    slopes = influence.estimate_gradients(network, influence.list_layer_chains(network)[0])
    ranked = np.argsort(-influence.compute_importances(network, [slopes]), kind="stable")[
        :MAX_NAMES
    ]
    values = (slopes.mean / influence.get_output_scales(network))[ranked, :MAX_NAMES]
    origins, maximum = influence.trace_feature_origins(network), np.abs(values).max(initial=1e-9)
    figure, [axes] = create_figure(height=2 + 0.19 * len(ranked))
    figure.colorbar(axes.pcolormesh(values, cmap="RdBu_r", vmin=-maximum, vmax=maximum))
    outputs = [escape_label(name) for name in influence.get_readout_names(network)[:MAX_NAMES]]
    names = [escape_label(origins[index].format_label(24)) for index in ranked]
    axes.set_xticks(np.arange(len(outputs)) + 0.5, outputs, rotation=90, size="small")
    axes.set_yticks(np.arange(len(names)) + 0.5, names, size="small")
    axes.invert_yaxis()
    return figure


def beta_histogram(network: Network) -> Figure:
    """The output weights β of the hidden units that remain, with the count of pruned units."""
    require(len(network.layers) > 1, "this model has no hidden layer")
    weights = network.dense_layers[-1].weights
    figure, [axes] = create_figure()
    axes.hist(weights[weights != 0], bins=31, color=BLUE)
    active_count = int(weights.any(axis=1).sum())
    initial_count = network.training.get("before", network.counts)["units"]
    if initial_count > active_count and len(network.layers) == 2:
        axes.set_title(
            f"not shown: β = 0 for {initial_count - active_count} of {initial_count} units",
            size="medium",
        )
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="β", ylabel="weights")
    return figure


def penalty_path(network: Network) -> Figure:
    """Cross-validated loss with its standard error, and the active units, against the penalty."""
    path = get_training_entry(network, "path")
    alphas, scores, errors = (np.array(path[key]) for key in ("alphas", "scores", "errors"))
    lengths = set(map(len, (alphas, scores, errors, path["units"])))
    require_valid_entry(
        len(lengths) == 1 and min(path["chosen"], *alphas, 1) > 0 < len(alphas), "path"
    )
    figure, [upper, lower] = create_figure(2, sharex=True)
    upper.fill_between(alphas, scores - errors, scores + errors, color=BLUE, alpha=0.2, linewidth=0)
    upper.plot(alphas, scores)
    lower.plot(alphas, path["units"])
    for axes in (upper, lower):
        axes.axvline(path["chosen"], linestyle="--", color=RED, label="chosen")
    lower.legend(frameon=False)
    set_log_x_axis(lower)
    upper.set(ylabel="loss")
    upper.set_title(escape_label(path["metric"], 50), size="medium")
    lower.set(xlabel="penalty λ", ylabel="units" if len(network.layers) > 1 else "features")
    return figure


def error_against_k(network: Network) -> Figure:
    """The error of fit and of prediction, for each number of clusters that was tried."""
    table = get_training_entry(network, "clusters", "table")
    counts, fit, predicted, errors = (
        [row[key] for row in table] for key in ("n_clusters", "fit_rmse", "cv_rmse", "cv_error")
    )
    figure, [axes] = create_figure()
    axes.errorbar(counts, predicted, np.abs(errors), marker="o", capsize=3, label="cross-validated")
    axes.plot(counts, fit, marker="s", label="fit")
    axes.set(xlabel="clusters K", ylabel="RMSE", xticks=counts, ylim=(0, None))
    axes.legend(frameon=False)
    return figure


def convergence(network: Network) -> Figure:
    """The criterion that the search for clusters minimised, at each iteration."""
    figure, [axes] = create_figure()
    axes.plot(get_training_entry(network, "clusters", "history"), marker="o")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="iteration", ylabel="criterion", ylim=(0, None))
    return figure


def coefficients(network: Network) -> Figure:
    """Standardised coefficients, with a panel for each output of each cluster.

    The horizontal axis is the wavelength if the inputs are a spectrum.
    """
    require(len(network.layers) == 1, "network has a hidden layer, so it has no coefficients")
    columns: list[tuple[str, Any]] = []
    for cluster, expert in enumerate(influence.list_layer_chains(network)):
        slopes = influence.estimate_gradients(network, expert).mean / influence.get_output_scales(
            network
        )
        suffix = f", cluster {cluster}" * bool(network.switch)
        titles = [escape_label(name) + suffix for name in influence.get_readout_names(network)]
        columns += zip(titles, slopes.T, strict=True)
    origins, wavelengths = influence.trace_feature_origins(network), find_wavelengths(network)
    positions = np.arange(1.0, len(origins) + 1)
    if wavelengths:  # a covariate has no wavelength, and appears only in the table of effects
        positions = np.array([wavelengths.get(origin.inputs[0], np.nan) for origin in origins])
    has_names = not wavelengths and len(origins) <= MAX_NAMES
    figure, panels = create_panel_grid(
        len(columns), 2.4 if has_names else 1.8, sharey=bool(network.switch)
    )
    width = np.clip(80 / (len(wavelengths) or len(origins) or 1), 0.8, 6)
    for axes, (title, values) in zip(panels, columns, strict=False):
        mask = (values != 0) & ~np.isnan(positions)
        axes.axhline(0, color=GREY, linewidth=0.5)
        axes.vlines(positions[mask], 0, values[mask], BLUE, lw=width, rasterized=mask.sum() > 200)
        axes.set_title(title, size="medium")
        axes.set(ylabel="coefficient")
        if has_names:
            names = [escape_label(origin.format_label(16), 16) for origin in origins]
            axes.set_xticks(positions, names, rotation=90, size="small")
        elif wavelengths:
            axes.update_datalim([(wavelength, 0) for wavelength in wavelengths.values()])
            is_nanometres = "nm" in next(iter(wavelengths)).lower()
            axes.set(xlabel="wavelength (nm)" if is_nanometres else "wavelength or wavenumber")
        else:
            axes.set(xlabel="feature, in the model's order")
    return figure


def find_wavelengths(network: Network) -> dict[str, float]:
    """The wavelength of each training column, or nothing unless 90% of their names have one."""
    names = [*network.inputs, *network.training.get("removed_inputs", [])]
    wavelengths = {
        name: float(match[1].replace(",", "."))
        for name in names
        if (match := WAVELENGTH_PATTERN.fullmatch(name))
    }
    is_spectrum = len(wavelengths) >= max(MIN_WAVELENGTH_COUNT, 0.9 * len(names))
    # Columns that are numbered from x0 or x1 are no spectrum, however many have three digits.
    return (
        wavelengths
        if is_spectrum and not network.windows and "x1" not in map(str.lower, names)
        else {}
    )


def components(network: Network, X: Any) -> Figure:
    """The rows on two principal components of the features, coloured by the gate's cluster.

    With a single feature, or too few rows for two components, the prediction is the second axis.
    """
    X = network.source.select(X)
    X = X[subsample_rows(len(X))]
    scaled = network.transform(X)
    left, sizes, _ = np.linalg.svd(scaled - scaled.mean(axis=0), full_matrices=False)
    figure, [axes] = create_figure()
    if len(sizes) > 1 and sizes[1] > 1e-9 * sizes[0]:
        x, y = (left[:, :2] * sizes[:2]).T
        axes.set(xlabel="component 1", ylabel="component 2")
    else:
        x = network.features.center[0] + network.features.scale[0] * scaled[:, 0]
        y = network.scores(X)[:, 0]
        axes.set(
            xlabel=escape_label(influence.trace_feature_origins(network)[0].formula, 30),
            ylabel="predicted",
        )
    scatter_clusters(axes, x, y, network.predict_cluster(X))
    return figure


def tradeoff(network: Network) -> Figure:
    """The cross-validated score of the search's candidates against their cost."""
    record = get_training_entry(network, "tradeoff")
    scored = [candidate for candidate in record["candidates"] if "score" in candidate]
    cost = "cycles" if all("cycles" in candidate for candidate in scored) else "weights"
    figure, [axes] = create_figure()
    for label, style, predicate in (
        ("over budget", {"color": GREY, "marker": "x"}, lambda c: not c.get("fits", True)),
        ("candidate", {"color": BLUE, "marker": "o"}, lambda c: c.get("fits", True)),
        ("chosen", {"color": RED, "marker": "*", "ms": 14}, lambda c: c.get("chosen")),
    ):
        points = [
            (max(c.get(cost, 0), 1), c["score"], abs(c.get("error", 0)))
            for c in scored
            if predicate(c)
        ]
        if points:
            axes.errorbar(*np.transpose(points), linestyle="", elinewidth=0.6, label=label, **style)
            axes.legend()
    core = f" on {escape_label(record['core'])}" if cost == "cycles" else ""
    set_log_x_axis(axes)
    axes.set(xlabel=cost + core, ylabel=escape_label(record["metric"]))
    return figure
