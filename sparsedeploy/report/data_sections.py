"""The report's sections on test data."""

import numpy as np

from sparsedeploy.evaluation.evaluation import score_predictions
from sparsedeploy.evaluation.predictions import Predictions
from sparsedeploy.evaluation.result import EvaluationOptions
from sparsedeploy.network.model import Network
from sparsedeploy.network.segmentation import Segmentation
from sparsedeploy.report import evaluation_tables as tables
from sparsedeploy.report import score_plots
from sparsedeploy.report.recording_plot import plot_segments
from sparsedeploy.report.section import Section
from sparsedeploy.report.tasks import get_task_plots

# A plot of more windows has under three pixels for each.
MAX_PLOTTED_WINDOWS = 300
MAX_PLOTTED_RECORDINGS = 30
MAX_GROUP_ROWS = 500


def build_score_section(
    network: Network, predictions: Predictions, options: EvaluationOptions
) -> Section:
    evaluation = score_predictions(network, predictions, options)
    section = Section("On the data given", tables.format_headline(network, evaluation))
    section.paragraphs += [*evaluation.notes, *tables.describe_evaluation(network, evaluation)]
    section.tables += tables.build_score_tables(evaluation)
    get_task_plots(network).add_score_plots(section, network, predictions, evaluation)
    if len(evaluation.groups) > 1 and (
        table := tables.build_group_table(evaluation, MAX_GROUP_ROWS)
    ):
        caption = "Each group's score. The line is the score of all rows."
        section.add_figure(score_plots.groups(evaluation), caption)
        section.details.append(table)
    return section


def build_timeline_section(
    network: Network, segmentation: Segmentation, names: list[str]
) -> Section | None:
    """Plot the segment with the most label changes or, if none has any, one segment per label."""
    windows, segments, y_true = network.windows, segmentation.segments, segmentation.y
    # The majority labels of windows omit short events, whose errors the score section plots.
    if not (windows and windows.used_channel_indices) or (
        network.event_detector and y_true is not None
    ):
        return None
    labels = network.infer(segmentation.X, run_guard=False).decisions if y_true is None else y_true
    codes = np.unique(labels, axis=0, return_inverse=True)[1].ravel()
    is_change = np.r_[False, (np.diff(codes) != 0) & (np.diff(segments) == 0)]
    if is_change.any():
        selected = [np.bincount(segments[is_change]).argmax()]
    else:
        first_windows = np.unique(codes, return_index=True)[1]
        selected = list(np.unique(segments[first_windows])[:MAX_PLOTTED_RECORDINGS])

    window_count, excerpts = MAX_PLOTTED_WINDOWS // len(selected), []
    for segment in selected:
        indices = np.flatnonzero(segments == segment)
        change_counts = np.convolve(is_change[indices], np.ones(window_count), "valid")
        first = int(change_counts.argmax()) if len(indices) > window_count else 0
        excerpts.append(indices[first : first + window_count])
    section = Section("Over time")
    source = (
        "A stretch of one recording" if len(excerpts) == 1 else "Several recordings, end to end"
    )
    section.add_figure(
        plot_segments(network, segmentation, y_true, names, excerpts),
        f"{source}: up to eight of the channels in use, and the label at each window's centre.",
    )
    return section
