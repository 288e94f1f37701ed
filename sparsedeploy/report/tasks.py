"""The report's plots that depend on the task. A new task adds an entry to TASK_PLOTS."""

from collections.abc import Callable
from dataclasses import dataclass

from sparsedeploy.arrays import Array
from sparsedeploy.evaluation.classification import ClassificationEvaluator
from sparsedeploy.evaluation.evaluation import get_task_key
from sparsedeploy.evaluation.predictions import Predictions
from sparsedeploy.evaluation.result import Evaluation
from sparsedeploy.network.event_detector import EventDetector
from sparsedeploy.network.heads import AnomalyHead, ClassificationHead, RegressionHead
from sparsedeploy.network.model import Network
from sparsedeploy.report import evaluation_tables, model_plots, score_plots
from sparsedeploy.report.anomaly import add_anomaly_plots, build_anomaly_section
from sparsedeploy.report.event_plots import add_event_score_plots
from sparsedeploy.report.section import Section
from sparsedeploy.training.scores import compute_roc_curve


@dataclass(frozen=True)
class TaskPlots:
    """Functions that add to the sections on the scores and on the inputs.

    `build_data_section` gives the task's own section on rows `X`, with their labels if known.
    """

    add_score_plots: Callable[[Section, Network, Predictions, Evaluation], None]
    add_effect_plots: Callable[[Section, Network], None]
    build_data_section: Callable[[Network, Array, Array | None], Section | None] = lambda *_: None


def _add_class_score_plots(
    section: Section, network: Network, predictions: Predictions, evaluation: Evaluation
) -> None:
    for title, counts in evaluation_tables.list_confusion_matrices(evaluation):
        section.add_figure(
            score_plots.confusion(network, counts, list(evaluation.classes)), f"{title}."
        )
    names, y_true = network.outputs, predictions.y_true
    positive = ClassificationEvaluator(network).positive_index or 0
    if curves := [
        compute_roc_curve(names[index], y_true == index, predictions.outputs[:, index])
        for index in (range(len(names)) if len(names) > 2 else [positive])
        if 0 < (y_true == index).mean() < 1
    ]:
        figure = score_plots.roc(network, curves)
        section.add_figure(figure, "The ROC curve of a class against all others.")
    if table := evaluation_tables.build_calibration_table(network, evaluation):
        section.add_figure(
            score_plots.calibration(evaluation),
            f"{table.title}. A point's area is proportional to its rows, and calibrated "
            "probabilities lie on the diagonal.",
        )


def _add_class_effect_plots(section: Section, network: Network) -> None:
    if len(network.layers) == 1 and model_plots.find_wavelengths(network):
        section.add_figure(
            model_plots.coefficients(network),
            "Coefficients: the change of the logit for one standard deviation of each feature.",
        )
    elif len(network.outputs) > 2:
        _add_effect_heatmap(section, network, "a class's logit")


def _add_response_score_plots(
    section: Section, network: Network, predictions: Predictions, evaluation: Evaluation
) -> None:
    section.add_figure(score_plots.draw_predictions(predictions), "Predicted against observed.")
    section.add_figure(score_plots.draw_residuals(predictions), "Residuals against predictions.")
    if network.windows:
        section.add_figure(
            score_plots.draw_agreement(predictions),
            "Bland–Altman plot, with the bias and the 95% limits of agreement: the bias ± 1.96 "
            "standard deviations of the differences.",
        )


def _add_response_effect_plots(section: Section, network: Network) -> None:
    if len(network.layers) == 1:
        section.add_figure(
            model_plots.coefficients(network),
            "Coefficients, in standard deviations of the response and of each feature.",
        )
    elif len(network.outputs) > 1:
        _add_effect_heatmap(section, network, "a standardised response")


def _add_effect_heatmap(section: Section, network: Network, output: str) -> None:
    if not network.windows:  # the formula of a window feature is too long for an axis label
        section.add_figure(
            model_plots.effects(network),
            f"How far one standard deviation of a feature raises (red) or lowers (blue) {output}.",
        )


TASK_PLOTS: dict[type, TaskPlots] = {
    ClassificationHead: TaskPlots(_add_class_score_plots, _add_class_effect_plots),
    RegressionHead: TaskPlots(_add_response_score_plots, _add_response_effect_plots),
    AnomalyHead: TaskPlots(add_anomaly_plots, lambda *_: None, build_anomaly_section),
    EventDetector: TaskPlots(add_event_score_plots, _add_class_effect_plots),
}


def get_task_plots(network: Network) -> TaskPlots:
    return TASK_PLOTS[get_task_key(network)]
