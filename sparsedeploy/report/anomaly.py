"""The report's plots of an anomaly model."""

from typing import cast

import numpy as np
from matplotlib.figure import Figure

from sparsedeploy.arrays import Array
from sparsedeploy.evaluation.predictions import Predictions
from sparsedeploy.evaluation.result import Evaluation
from sparsedeploy.formatting import TextTable
from sparsedeploy.network.heads import AnomalyHead
from sparsedeploy.network.model import Network
from sparsedeploy.report import evaluation_tables, score_plots
from sparsedeploy.report.figures import BLUE, FIGURE_WIDTH, GREY, MAX_NAMES, RED, create_figure
from sparsedeploy.report.section import Section
from sparsedeploy.training.scores import compute_roc_curve


def add_anomaly_plots(
    section: Section, network: Network, predictions: Predictions, evaluation: Evaluation
) -> None:
    for title, counts in evaluation_tables.list_confusion_matrices(evaluation):
        section.add_figure(score_plots.confusion(network, counts), f"{title}.")
    if "auc" in evaluation.scores:
        curve = compute_roc_curve("anomaly", predictions.y_true == 1, predictions.outputs[:, 0])
        section.add_figure(score_plots.roc(network, [curve]), "The ROC curve of the anomaly score.")


def build_anomaly_section(network: Network, X: Array, y_true: Array | None) -> Section:
    """The score of each row or window, and the inputs that contribute most to the alarms."""
    inference, section = network.infer(X), Section("The anomaly score")
    section.add_figure(
        _plot_scores(
            network, inference.values[:, 0], np.full(len(X), -1) if y_true is None else y_true
        ),
        "The score over time, in the order of the data. Colours are the observed labels.",
    )
    sources = cast(AnomalyHead, network.head).find_sources(inference.outputs)
    names, counts = np.unique(sources[inference.decisions == 1], return_counts=True)
    if rows := [[names[index], f"{counts[index]:,}"] for index in np.argsort(-counts)[:MAX_NAMES]]:
        header = ["channel" if network.windows else "input", "alarms"]
        section.tables.append(TextTable("The largest contribution to each alarm", header, rows))
    return section


def _plot_scores(network: Network, scores: Array, y_true: Array) -> Figure:
    figure, [axes] = create_figure(height=3)
    figure.set_figwidth(2 * FIGURE_WIDTH)
    for code, label, color in ((-1, "unlabelled", GREY), (0, "normal", BLUE), (1, "anomaly", RED)):
        if len(indices := np.flatnonzero(y_true == code)):
            axes.plot(indices, scores[indices], ".", c=color, label=label, ms=3, rasterized=True)
    axes.axhline(network.head.threshold, color="black", linewidth=0.8, label="threshold")
    axes.set(xlabel="window" if network.windows else "row", ylabel="anomaly score", yscale="log")
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize="small")
    return figure
