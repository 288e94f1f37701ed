"""An evaluation as sentences and tables, for the console and the report.

Each table follows from the fields of the Evaluation that are set, so none depends on the task.
"""

from collections.abc import Mapping

from sparsedeploy.evaluation.evaluation import get_evaluator
from sparsedeploy.evaluation.intervals import Interval, Scores
from sparsedeploy.evaluation.result import Evaluation
from sparsedeploy.formatting import TextTable, format_number
from sparsedeploy.network.model import Network

# The titles that are not the key with spaces.
TITLES = {
    **{key: key.upper() for key in ("auc", "rmse", "mae", "sep", "rpd")},
    "brier": "Brier score",
    "r2": "R²",
    "latency_seconds": "latency in seconds",
    "n": "rows",
    "effect_per_sd": "effect per SD",
    "selection_frequency": "selected",
    "device_status": "with a status from the C",
    "device_status_when_correct": "with a status in place of the right class",
}
# These have the response's unit or no upper bound, so they get significant digits, not decimals.
UNBOUNDED_KEYS = {"rmse", "mae", "bias", "sep", "rpd", "slope", "brier", "false_alarms_per_hour"}
UNBOUNDED_KEYS |= {"device_false_alarms_per_hour", "latency_seconds"}
COUNT_KEYS = {"n", "events", "missed_events", "false_alarms"}


def get_title(key: str) -> str:
    return TITLES.get(key, key.replace("_", " "))


def format_score(key: str, value: float) -> str:
    if key in COUNT_KEYS:
        return f"{value:,}"
    return format_number(value) if key in UNBOUNDED_KEYS else f"{value:.3f}"


def format_limits(key: str, score: Interval) -> str:
    if score.low is None or score.high is None:
        return "too few rows"
    return f"{format_score(key, score.low)} to {format_score(key, score.high)}"


def format_headline(network: Network, evaluation: Evaluation) -> str:
    """The main score, with an event model's false alarms or the accuracy of a classifier's C."""
    scores = evaluation.scores
    main_key = next(key for key in get_evaluator(network).get_main_score_keys() if key in scores)
    second_key = "false_alarms_per_hour" if evaluation.event_counts else "device_accuracy"
    return "mean " * (len(evaluation.responses) > 1) + "; ".join(
        f"{get_title(key)} {format_score(key, scores[key].value)} "
        f"(95% interval {format_limits(key, scores[key])})"
        for key in dict.fromkeys((main_key, second_key))
        if key in scores
    )


def describe_evaluation(network: Network, evaluation: Evaluation) -> list[str]:
    """Sentences on what was scored, and how."""
    groups = f" in {len(evaluation.groups):,} groups" * (len(evaluation.groups) > 1)
    unit = "windows" if network.windows else "rows"
    sentences = [
        f"Scored on {evaluation.n:,} {unit}{groups}. "
        f"The intervals come from resampling {evaluation.resampled}."
    ]
    if counts := evaluation.event_counts:
        sentences.append(
            f"Events: {counts['events']:,} in {counts['hours']:.3g} hours. Missed events: "
            f"{counts['missed_events']:,}. False alarms: {counts['false_alarms']:,}. An event is "
            "detected by the first alarm of its class from its start to one window after its end."
        )
    if evaluation.positive is not None:
        threshold = network.head.threshold
        condition = f", from a {network.head.value_name} of {threshold:.4g}" if threshold else ""
        sentences.append(
            f"The positive class is {evaluation.positive}{condition}. "
            f"Predictive values hold at a prevalence of {evaluation.prevalence:.3g}."
        )
    if evaluation.device_confusion:
        sentences.append(
            "Device scores are those of the default C export, with each status counted as an error."
        )
    return sentences


def build_score_tables(evaluation: Evaluation) -> list[TextTable]:
    """The overall scores, and those of each class or response."""
    is_mean = len(evaluation.responses) > 1
    entries = [
        (key, "mean " * is_mean + get_title(key), score)
        for key, score in evaluation.scores.items()
        if not (is_mean and key in UNBOUNDED_KEYS)  # the responses' units may differ
    ]
    entries += [
        (key, f"fraction {get_title(key)}", item) for key, item in evaluation.flagged.items()
    ]
    rows = [
        [title, format_score(key, score.value), format_limits(key, score)]
        for key, title, score in entries
    ]
    tables = [TextTable("Scores", ["score", "value", "95% interval"], rows)]
    if evaluation.classes:
        tables.append(table := _build_output_table("class", evaluation.classes))
        if evaluation.confusion:
            table.header.insert(1, "rows")
            for row, counts in zip(table.rows, evaluation.confusion, strict=True):
                row.insert(1, f"{sum(counts):,}")
    if is_mean:
        tables.append(_build_output_table("response", evaluation.responses))
    if any(runs["unrepresented"] for runs in evaluation.runs.values()):
        rows = [
            [name, *map("{:,}".format, runs.values())] for name, runs in evaluation.runs.items()
        ]
        header = ["class", "runs", "without a window of that class"]
        tables.append(TextTable("Runs of consecutive samples with one label", header, rows))
    return tables


def _build_output_table(kind: str, scores: Mapping[str, Scores]) -> TextTable:
    longest_first = sorted(scores.values(), key=len, reverse=True)
    keys = list(dict.fromkeys(key for intervals in longest_first for key in intervals))

    def format_cell(key: str, score: Interval | None) -> str:
        return f"{format_score(key, score.value)} ({format_limits(key, score)})" if score else ""

    rows = [
        [name, *(format_cell(key, intervals.get(key)) for key in keys)]
        for name, intervals in scores.items()
    ]
    return TextTable(f"Each {kind}, with 95% intervals", [kind, *map(get_title, keys)], rows)


def list_confusion_matrices(evaluation: Evaluation) -> list[tuple[str, list[list[int]]]]:
    """Titled matrices: that of the C, after the floating-point one if they differ."""
    matrices = {
        "Confusion matrix": evaluation.confusion,
        "Confusion matrix of the C export": evaluation.device_confusion,
    }
    if evaluation.confusion == [row[:-1] for row in evaluation.device_confusion]:
        del matrices["Confusion matrix"]
    return [(title, counts) for title, counts in matrices.items() if counts]


def build_confusion_tables(evaluation: Evaluation) -> list[TextTable]:
    names = list(evaluation.classes)
    return [
        TextTable(
            title,
            ["observed \\ predicted", *[*names, "(status)"][: len(counts[0])]],
            [[name, *map("{:,}".format, row)] for name, row in zip(names, counts, strict=True)],
        )
        for title, counts in list_confusion_matrices(evaluation)
    ]


def build_calibration_table(network: Network, evaluation: Evaluation) -> TextTable | None:
    if not evaluation.calibration:
        return None
    keys = ("predicted", "observed", "n")
    rows = [[format_score(key, row[key]) for key in keys] for row in evaluation.calibration]
    name = evaluation.positive if len(network.outputs) == 2 else "the most probable class"
    return TextTable(f"Calibration of the probability of {name}", list(map(get_title, keys)), rows)


def build_group_table(evaluation: Evaluation, max_row_count: int) -> TextTable | None:
    """The scores of all groups, or of the `max_row_count` worst."""
    names, title = list(evaluation.groups), "Each group"
    if not names:
        return None
    if len(names) > max_row_count:
        title = f"The worst {max_row_count} of {len(names):,} groups"
        names = rank_groups(evaluation)[1][:max_row_count]
    keys = list(evaluation.groups[names[0]])
    rows = [
        [name, *(format_score(key, evaluation.groups[name][key]) for key in keys)] for name in names
    ]
    return TextTable(title, ["group", *map(get_title, keys)], rows)


def rank_groups(evaluation: Evaluation) -> tuple[str, list[str]]:
    """The key of the groups' main score, and their names from the worst to the best."""
    groups = evaluation.groups
    _, key, *_ = next(iter(groups.values()))
    return key, sorted(groups, key=lambda name: groups[name][key], reverse=key in UNBOUNDED_KEYS)
