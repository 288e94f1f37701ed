"""A model as sentences and small tables, for the summary of `train`, a notebook and the report."""

from collections.abc import Mapping
from typing import Any

from sparsedeploy.formatting import TextTable, format_named_values, format_number, format_table
from sparsedeploy.network.influence import rank_inputs
from sparsedeploy.network.model import Network

TITLE_WIDTH = 19
MAIN_INPUT_COUNT = 5


def format_summary(network: Network) -> str:
    """The text with which `train` ends."""
    lines = [
        f"{table.title}:\n{format_table(table.header, table.rows)}\n"
        for table in (build_cluster_table(network), build_tradeoff_table(network))
        if table
    ]
    training, main_inputs = network.training, rank_inputs(network)[:MAIN_INPUT_COUNT]
    if network.rate_tracker:  # The weights of its channels are in the formula of its feature.
        main_inputs = []
    validation, interval = training.get("validation", {}), network.head.interval
    for title, text in (
        ("Model", describe_model(network)),
        *describe_windows(network),
        ("Rate", "\n".join(training.get("assumptions", [])) if network.rate_tracker else None),
        ("Preprocessing", describe_preprocessing(network)),
        ("Cross-validated", describe_score(network)),
        ("Adaptation", describe_adaptation(network)),
        ("Other scores", format_named_values(validation.get("other_scores", {}))),
        ("Recall", format_named_values(validation.get("recall", {}))),
        ("Threshold", describe_threshold(network)),
        ("Intervals", interval and f"{100 * interval.coverage:g}% coverage"),
        ("Adapted", describe_transfer(network)),
        ("Folds", describe_folds(network)),
        ("Compaction", describe_compaction(network)),
        ("Measured cost", _describe_measured_cost(network)),
        ("Block importance", format_named_values(training.get("blocks", {}), ".1%")),
        ("Main inputs", ", ".join(f"{name} ({value:.1%})" for name, value in main_inputs)),
        ("Guard", describe_novelty_detector(network)),
    ):
        if text:
            indented = text.replace("\n", "\n" + " " * TITLE_WIDTH)
            lines.append(f"{title + ':':<{TITLE_WIDTH}}{indented}")
    return "\n".join([*lines, *list_warnings(network)])


def describe_model(network: Network) -> str:
    """The kind of model, its target and the size of its training set."""
    training = network.training
    text = f"{training.get('model', 'model')} for {network.head.description}"
    if switch := network.switch:
        sizes = training.get("clusters", {}).get("sizes")
        rows = f" of {', '.join(map(str, sizes))} rows" if sizes else ""
        text += f", {len(switch.experts)} clusters{rows}, {switch.rule} rule"
    if "n_samples" in training:
        unit = "windows" if network.windows else "samples"
        text += f", trained on {training['n_samples']:,} {unit}"
    return text


def describe_windows(network: Network) -> list[tuple[str, str]]:
    """The titled entries of a windowed model. The last has a line for each window feature."""
    if (windows := network.windows) is None:
        return []

    def format_length(sample_count: int) -> str:
        seconds = f" ({sample_count / windows.rate:.3g} s)" if windows.rate else ""
        return f"{sample_count:,} sample{'s' * (sample_count != 1)}{seconds}"

    unused = ", ".join(name for name in windows.channels if name not in windows.names)
    channels = f"{', '.join(windows.names) or 'none'}; {unused or 'none'} can be switched off"
    scalings = zip(windows.channels, windows.counts_per_unit, windows.count_offsets, strict=True)
    conversions = ", ".join(
        f"({name} {'+-'[int(offset > 0)]} {abs(offset):.9g}) × {scale:g}"
        if offset
        else f"{name} × {scale:g}"
        for name, scale, offset in scalings
        if scale != 1 or offset
    )
    features = [
        f"{len(windows.units)}, with levels in counts, and t in samples from the window's start"
    ]
    used_mask = network.layers[0].get_used_inputs()
    for step in reversed(network.preprocessing[1:]):
        used_mask = step.get_required_inputs(used_mask)
    for formula, is_used in zip(windows.unit_names, used_mask, strict=True):
        features.append(formula + " (for the guard)" * (not is_used))
    return [
        ("Windows", f"{format_length(windows.window)}, one every {format_length(windows.hop)}"),
        ("Channels", channels),
        *[("Counts", f"the device takes integers: {conversions}")] * bool(conversions),
        ("Window features", "\n".join(features)),
    ]


def describe_preprocessing(network: Network) -> str:
    log_response = "logarithm of the response" * network.head.log
    return "; ".join(filter(None, [network.training.get("transform"), log_response]))


def describe_score(network: Network) -> str | None:
    """The cross-validated score, with its standard deviation and its baseline where known."""
    validation = network.training.get("validation", {})
    if events := validation.get("events"):
        return (
            "event recall {event_recall:.3f} at {false_alarms_per_hour:.3g} false alarms per hour "
            "({event_count:,} events in {hours:.3g} hours; precision {event_precision:.3f}; "
            "latency {latency_seconds:.3g} s)".format_map(events)
        )
    if not {"metric", "score"} <= validation.keys():
        return None
    deviation = validation.get("spread")
    text = f"{validation['metric']} {format_number(validation['score'], deviation)}"
    text += " within subjects" * validation.get("within_subjects", False)
    text += " on too few groups to be an estimate" * validation.get("few_groups", False)
    details = ["± standard deviation over folds"] * (deviation is not None)
    if "baseline" in validation:
        details.append(f"no-skill baseline {format_number(validation['baseline'])}")
    return f"{text} ({'; '.join(details)})" if details else text


def describe_adaptation(network: Network) -> str | None:
    """The cross-validated scores before adaptation and after examples of each class."""
    adapter, records = network.adapter, network.training.get("adaptation")
    if not (adapter and records):
        return None
    before = network.training["validation"]
    lines = [
        f"{record['metric']}: {format_number(record['score'], record.get('spread'))}"
        for record in (before | {"metric": f"{before['metric']} before adaptation"}, *records)
    ]
    spare_classes = f"; {adapter.spare_count} of the classes spare" * bool(adapter.spare_count)
    lines.append(f"examples are counted for each class; gain {adapter.gain:g}{spare_classes}")
    last = records[-1]
    standard_error = last.get("spread", 0) / last["folds"] ** 0.5
    if not adapter.gain or last["score"] - standard_error <= before["score"]:
        lines.append("adaptation does not help on these data")
    return "\n".join(lines)


def describe_transfer(network: Network) -> str | None:
    """The last correction that `adapt` made, and each output's error before and after it."""
    if not (record := network.training.get("transfer")):
        return None
    count = record["sample_count"]
    if record["method"] == "batch":
        return f"to the means and standard deviations of {count:,} samples, assuming a similar mix"
    lines = [f"with {count:,} standards, by"]
    lines += [f"{weight:6.0%} {name}" for name, weight in record["corrections"].items()]
    errors = record.get("errors_before", []), record.get("errors_after", [])
    lines += [
        f"RMSE of {name} against the {record['method']}: {format_number(before)} before, "
        f"{format_number(after)} after (held out)"
        for name, before, after in zip(network.head.value_columns, *errors, strict=False)
    ]
    return "\n".join(lines)


def describe_folds(network: Network) -> str | None:
    validation = network.training.get("validation", {})
    if not {"folds", "split"} <= validation.keys():
        return None
    return f"{validation['folds']} folds, {validation['split']}"


def describe_threshold(network: Network) -> str | None:
    head = network.head
    if head.threshold is None or head.positive is None:
        return None
    text = f"{network.outputs[head.positive]} from a {head.value_name} of {head.threshold:.3g}"
    if (detector := network.event_detector) and network.windows:
        text += f"; {detector.describe_timing(network.windows.hop, network.windows.rate)}"
    return text


def describe_compaction(network: Network) -> str:
    after = network.counts
    before = network.training.get("before", after)
    units = f"units {before['units']:,} -> {after['units']:,}, " if before["units"] else ""
    inputs = f"inputs {before['inputs']:,} -> {after['inputs']:,}"
    return f"{units}{inputs}, weights left {after['weights']:,}"


def describe_novelty_detector(network: Network) -> str | None:
    record = network.training.get("guard")
    if record and "held_out_rate" in record:
        return f"called {record['held_out_rate']:.1%} of held-out windows unknown"
    return record and f"calls about {100 * record['rate']:g}% of ordinary rows unknown"


def has_budget(network: Network) -> bool:
    return bool(
        network.training.get("settings", {}).keys() & {"max_flash", "max_ram", "max_cycles"}
    )


def list_warnings(network: Network) -> list[str]:
    """Reasons to distrust the model or its cross-validated score."""
    if not network.inputs:
        return ["The model is a constant: no input is left, so every row gets the same prediction."]
    validation, warnings = network.training.get("validation", {}), []
    if {"score", "baseline"} <= validation.keys():
        gain = validation["score"] - validation["baseline"]
        standard_error = validation.get("spread", 0) / max(validation.get("folds", 1), 1) ** 0.5
        if (gain if network.head.is_higher_score_better else -gain) <= standard_error:
            warnings.append(
                "On held-out rows, the model does no better than the no-skill baseline."
            )
    if validation.get("few_groups"):
        warnings.append(
            "Most classes have only two groups, so the cross-validated score can take any value "
            "by chance and does not estimate the score on new groups."
        )
    if validation.get("within_subjects"):
        warnings.append(
            "The cross-validated score is within subjects: it does not estimate the score on "
            "new subjects."
        )
    if network.training.get("settings", {}).get("converged") is False:
        warnings.append("The solver did not converge, so these weights are not the optimum.")
    return warnings


def build_cluster_table(network: Network) -> TextTable | None:
    rows = network.training.get("clusters", {}).get("table")
    if not rows:
        return None
    selected_count = len(network.switch.experts) if network.switch else 1
    return TextTable(
        "Error against the number of clusters (* chosen; ± standard error)",
        ["K", "fit RMSE", "cross-validated RMSE", "gate", "rule"],
        [
            [
                f"{row['n_clusters']}{' *' * (row['n_clusters'] == selected_count)}",
                format_number(row["fit_rmse"]),
                format_number(row["cv_rmse"], row["cv_error"]),
                *([row["gate"], row["rule"]] if row["n_clusters"] > 1 else ["", ""]),
            ]
            for row in rows
        ],
    )


def build_tradeoff_table(network: Network) -> TextTable | None:
    tradeoff = network.training.get("tradeoff")
    if not tradeoff or not tradeoff["candidates"]:
        return None
    candidates: list[Mapping[str, Any]] = list(tradeoff["candidates"])
    costs = [
        cost
        for cost in ("inputs", "weights", "flash", "ram", "cycles")
        if any(cost in candidate for candidate in candidates)
    ]
    rows = []
    for row in candidates:
        score = format_number(row["score"], row.get("error")) if "score" in row else ""
        marker = " *" if row.get("chosen") else "" if row.get("fits", True) else " (over)"
        counts = [f"{row[cost]:,}" if cost in row else "" for cost in costs]
        rows.append([row.get("model", "") + marker, score, *counts])
    settings = network.training.get("settings", {})
    method = "measured" if tradeoff["measured"] else "estimated"
    legend = "* chosen" + " and measured" * (not tradeoff["measured"] and has_budget(network))
    entry = {True: "with_encoder", False: "predict"}.get(settings.get("encoder", ""))
    entry = settings.get(
        "entry", entry or ("stream" if network.windows else "the costliest entry point")
    )
    return TextTable(
        f"Score against {method} cost on {tradeoff['core']}, for {entry} "
        f"({legend}; ± standard error)",
        ["model", tradeoff["metric"], *costs],
        rows,
    )


def _describe_measured_cost(network: Network) -> str | None:
    tradeoff = network.training.get("tradeoff")
    if not tradeoff or not has_budget(network):
        return None
    row = next(row for row in tradeoff["candidates"] if row["chosen"])
    is_per_hop = bool(network.windows) and "entry" not in network.training["settings"]
    return (
        f"{row['flash']:,} bytes of flash, {row['ram']:,} bytes of RAM and {row['cycles']:,} cycles"
        f"{' for a hop given as one block' * is_per_hop}, on {tradeoff['core']}"
    )
