"""The plots of an event model: recall against false alarms, and the signals around its errors."""

import numpy as np
from matplotlib.figure import Figure

from sparsedeploy.arrays import Array
from sparsedeploy.evaluation.events import EventEvaluator
from sparsedeploy.evaluation.predictions import Predictions
from sparsedeploy.evaluation.result import Evaluation
from sparsedeploy.network.model import Network
from sparsedeploy.report.figures import (
    GREY,
    MAX_POINTS,
    RED,
    create_figure,
    create_panel_grid,
    escape_label,
    get_training_entry,
)
from sparsedeploy.report.section import Section
from sparsedeploy.training.event_timeline import EventTimeline

MAX_PLOTTED_ERRORS = 6
MAX_PLOTTED_CHANNELS = 6
RECALL_CAPTION = "Event recall against false alarms, as the threshold falls."


def plot_event_recall(network: Network) -> Figure:
    """Plot cross-validated event recall against false alarms per hour, for an event model."""
    scores = get_training_entry(network, "validation", "events")
    rates, recalls = (
        np.array([row.get(key, 0) for row in get_training_entry(network, "thresholds")])
        for key in ("false_alarms_per_hour", "event_recall")
    )
    return _draw_recall_curve(
        rates, recalls, scores["false_alarms_per_hour"], scores["event_recall"]
    )


def add_event_score_plots(
    section: Section, network: Network, predictions: Predictions, evaluation: Evaluation
) -> None:
    evaluator, probabilities = EventEvaluator(network), predictions.outputs
    timeline, names = evaluator.build_timeline(predictions.data), predictions.data.names
    if len(timeline):
        thresholds = timeline.list_thresholds(probabilities)
        hits, alarms, _ = timeline.sweep_thresholds(evaluator.detector, probabilities, thresholds)
        point = (evaluation.scores[key].value for key in ("false_alarms_per_hour", "event_recall"))
        figure = _draw_recall_curve(alarms / timeline.hours, hits / len(timeline), *point)
        section.add_figure(figure, RECALL_CAPTION)

    # Each error is the title of its panel, a segment's window, and the rows to mark.
    matches, is_false_alarm = evaluator.match_reports(timeline, predictions.y_pred)
    log_odds, X = timeline.compute_log_odds(probabilities), timeline.segmentation.X
    missed, alarms = np.flatnonzero(matches < 0), np.flatnonzero(is_false_alarm)
    peaks = [
        log_odds[timeline.first_windows[i] : timeline.stop_windows[i]].max(initial=-np.inf)
        for i in missed
    ]
    missed_events = [
        (names[timeline.classes[i]], timeline.stop_windows[i] - 1, timeline.starts[i])
        for i in missed[np.argsort(peaks)]
    ]
    stops = X.starts.searchsorted(X.starts[alarms] + X.window)
    peaks = [log_odds[start:stop].max() for start, stop in zip(alarms, stops, strict=True)]
    false_alarms = [
        (names[predictions.y_pred[i]], i, X.starts[i] + X.window - 1)
        for i in alarms[np.argsort(peaks)[::-1]]
    ]
    for errors, description in (
        (missed_events, "missed events, from the least probable. Time 0 is the event's start"),
        (false_alarms, "false alarms, from the most probable. Time 0 is the alarm"),
    ):
        if shown := errors[:MAX_PLOTTED_ERRORS]:
            section.add_figure(
                _draw_errors(network, timeline, predictions, shown),
                f"{len(shown)} of {len(errors):,} {description}. Labelled events are shaded, and "
                "the dotted line is the probability of an event at the end of each window.",
            )


def _draw_recall_curve(rates: Array, recalls: Array, rate: float, recall: float) -> Figure:
    """Draw the best recall at each rate, and the operating point (`rate`, `recall`)."""
    figure, [axes] = create_figure()
    order = np.lexsort((recalls, rates))
    envelope = np.maximum.accumulate(recalls[order])
    axes.step(rates[order], envelope, where="post", clip_on=False)
    axes.plot(rate, recall, "o", color=RED, label="the threshold in use", clip_on=False)
    axes.set_xscale("symlog", linthresh=1, linscale=0.5)
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.set(xlabel="false alarms per hour", ylabel="event recall")
    axes.set(xlim=(0, max(10, rates.max(), rate)), ylim=(None, 1))
    axes.legend(loc="lower right", fontsize="small")
    return figure


def _draw_errors(
    network: Network,
    timeline: EventTimeline,
    predictions: Predictions,
    errors: list[tuple[str, int, int]],
) -> Figure:
    """Draw two windows of samples on each side of each error's row."""
    windows, segmentation, rate = network.windows, timeline.segmentation, timeline.rate
    assert windows is not None and segmentation.sample_labels is not None
    X, channels = segmentation.X, windows.used_channel_indices[:MAX_PLOTTED_CHANNELS]
    figure, panels = create_panel_grid(len(errors), 2.0)
    for axes, (name, window_index, row) in zip(panels, errors, strict=True):
        segment = segmentation.segments[window_index]
        first_row = X.starts[window_index] - segmentation.offsets[window_index]
        stop = min(row + 2 * X.window, first_row + len(segmentation.frames[segment]))
        rows = np.arange(max(row - 2 * X.window, first_row), stop, -(-4 * X.window // MAX_POINTS))
        times = (rows - row) / rate
        for channel in channels:
            label = escape_label(windows.channels[channel])
            axes.plot(times, X.samples[rows, channel], linewidth=0.7, label=label)
        table_row = segmentation.rows[window_index] + row - X.starts[window_index]
        axes.set_title(f"{escape_label(name)} at row {table_row + 1:,}", size="small")
        axes.set_xlabel("seconds")
        twin, ends = axes.twinx(), X.starts + X.window - 1
        for start, end in zip(timeline.starts, timeline.stops, strict=True):
            if start < stop and end > rows[0]:
                span = (np.clip([start, end], rows[0], stop) - row) / rate
                twin.axvspan(*span, color=GREY, alpha=0.25)
        visible = (ends >= rows[0]) & (ends < stop)
        event_probabilities = 1 - predictions.outputs[visible, timeline.background]
        twin.plot((ends[visible] - row) / rate, event_probabilities, "k.:", linewidth=1)
        twin.set(ylim=(-0.03, 1.03), yticks=(0, 1))
    if channels:
        legend = panels[0].get_legend_handles_labels()
        figure.legend(*legend, loc="outside lower center", ncols=6, frameon=False, fontsize="small")
    return figure
