"""The report's sections that describe the model file."""

from typing import cast

from sparsedeploy.arrays import Array
from sparsedeploy.evaluation.explanation import Effect, get_effect_columns, list_effects
from sparsedeploy.formatting import TextTable, format_named_values
from sparsedeploy.network import summary
from sparsedeploy.network.model import Network
from sparsedeploy.network.postprocessing import MajorityVote
from sparsedeploy.network.preprocessing.windows import Windows
from sparsedeploy.report import plots
from sparsedeploy.report.evaluation_tables import format_score, get_title
from sparsedeploy.report.event_plots import RECALL_CAPTION
from sparsedeploy.report.figures import MAX_NAMES
from sparsedeploy.report.section import Section
from sparsedeploy.report.tasks import get_task_plots

# `explain` writes all rows.
MAX_EFFECT_ROWS = 2000


def build_validation_section(network: Network) -> Section:
    validation = network.training.get("validation", {})
    section = Section("In cross-validation", summary.describe_score(network))
    for template, text in (
        ("On the training data, in {}.", summary.describe_folds(network)),
        ("Other scores: {}.", format_named_values(validation.get("other_scores", {}))),
        ("Recall: {}.", format_named_values(validation.get("recall", {}))),
        ("The model file holds no cross-validated score.", section.headline is None),
    ):
        if text:
            section.paragraphs.append(template.format(text))
    if validation.get("events"):
        section.add_figure(plots.plot_event_recall(network), RECALL_CAPTION)
    if validation.get("roc"):
        section.add_figure(plots.roc(network), "The ROC curve of a class against all others.")
    if validation.get("confusion"):
        section.add_figure(plots.confusion(network), "The confusion matrix.")
    if table := _build_threshold_table(network):
        (section.tables if network.head.threshold else section.details).append(table)
    if settings := network.training.get("settings"):
        rows = [[key, str(value)] for key, value in settings.items()]
        section.details.append(TextTable("Training settings", ["setting", "value"], rows))
    return section


def build_assumption_section(network: Network, test_data_notes: list[str]) -> Section:
    """What the model does to its inputs, and what reading and training assumed."""
    missing_codes = "".join(f"{code:g} marks a missing value. " for code in network.source.missing)
    replacement = "repeats the previous sample" if network.windows else "takes the training median"
    default = f"{network.features.n_inputs} window features" if network.windows else "none"
    vote = network.postprocessor
    steps = [
        *summary.describe_windows(network)[:-1],
        ("Preprocessing", summary.describe_preprocessing(network) or default),
        ("Missing values", f"{missing_codes}A missing value {replacement}."),
        ("Threshold", summary.describe_threshold(network)),
        ("Adaptation", (summary.describe_adaptation(network) or "").replace("\n", "; ")),
        ("Majority vote", isinstance(vote, MajorityVote) and f"of {vote.window_count} windows"),
        ("Guard", summary.describe_novelty_detector(network) or "none recorded"),
    ]
    section = Section("Preprocessing and assumptions")
    section.lists["From measurements to a prediction"] = [
        f"{title}: {text}" for title, text in steps if text
    ]
    assumptions = [
        *network.reading.get("assumptions", []),
        *network.training.get("assumptions", []),
    ]
    section.lists["Assumptions in training"] = list(dict.fromkeys(map(str, assumptions))) or [
        "The model file records none."
    ]
    if test_data_notes:
        section.lists["Notes on reading the test data"] = test_data_notes
    return section


def build_input_section(network: Network) -> Section | None:
    if not network.inputs:
        return None
    section = Section("What the inputs do")
    section.add_figure(
        plots.inputs(network),
        "Importance: the fraction of all effects, each for one standard deviation of its feature.",
    )
    get_task_plots(network).add_effect_plots(section, network)
    effects = list_effects(network)
    table = _build_effect_table(effects[:MAX_EFFECT_ROWS])
    (section.tables if len(effects) <= 2 * MAX_NAMES else section.details).append(table)
    if len(effects) > MAX_EFFECT_ROWS:
        section.paragraphs.append(
            f"The table has the first {MAX_EFFECT_ROWS:,} of the {len(effects):,} rows of explain."
        )
    if fits := network.training.get("resampling", {}).get("fits"):
        section.paragraphs.append(
            f"“Selected” is the fraction of {fits} fits on subsets of the rows that keep an input."
        )
    return section


def build_cluster_section(network: Network, X: Array | None) -> Section | None:
    section = Section("Clusters")
    if table := _build_stability_table(network):
        section.tables.append(table)
        section.paragraphs.append(
            "Stability is a cluster's Jaccard index with its counterpart in fits on subsets of the "
            "rows, from 0 to 1. Below about 0.6, a cluster should not be interpreted."
        )
    if table := summary.build_cluster_table(network):
        section.tables.append(table)
        section.add_figure(
            plots.error_against_k(network),
            "More clusters tend to fit better; only cross-validation shows if they predict better. "
            "Bars are ± one standard error.",
        )
    if network.training.get("clusters", {}).get("history"):
        section.add_figure(plots.convergence(network), "The criterion in the best initialisation.")
    if X is not None and network.inputs and (network.switch or section.images):
        section.add_figure(plots.components(network, X), "The test rows, by predicted cluster.")
    return section if section.images or section.tables else None


def build_compaction_section(network: Network) -> Section:
    section = Section(
        "What compaction left", summary.describe_compaction(network).replace("->", "→")
    )
    if network.inputs:
        section.details.append(_build_input_table(network))
    if removed := network.training.get("removed_inputs"):
        title = f"Inputs that the device no longer needs ({len(removed):,})"
        section.details.append(TextTable(title, ["input"], [[name] for name in removed]))
    if len(network.layers) > 1:
        section.add_figure(plots.beta_histogram(network), "The nonzero output weights β.")
    if "path" in network.training:
        section.add_figure(
            plots.penalty_path(network),
            "Cross-validated loss, ± one standard error, and sparsity along the penalty path.",
        )
    return section


def build_tradeoff_section(network: Network) -> Section | None:
    if not (table := summary.build_tradeoff_table(network)):
        return None
    section = Section("Score against cost", tables=[table])
    section.add_figure(plots.tradeoff(network), "The search's candidates, ± one standard error.")
    return section


def _build_input_table(network: Network) -> TextTable:
    """The inputs, in the order of the C's arrays."""
    title, source = f"Inputs that remain ({len(network.inputs):,})", network.source
    if isinstance(source, Windows):
        rows = [[source.channels[index], str(index)] for index in source.used_channel_indices]
        return TextTable(title, ["channel", "index in a frame"], rows)
    rows = [
        [name, str(index), f"{source.low[index]:.4g}", f"{source.high[index]:.4g}"]
        for index, name in enumerate(source.names)
    ]
    header = ["input", "index in the firmware", "training minimum", "training maximum"]
    return TextTable(title, header, rows)


def _build_effect_table(effects: list[Effect]) -> TextTable:
    """Without the columns that are constant within a model or cluster."""
    keys = [
        key for key in get_effect_columns(effects) if not key.startswith(("cluster_", "intercept"))
    ]
    specs = {"importance": ".1%", "selection_frequency": ".0%"}

    def format_cell(key: str, value: object) -> str:
        return format(value, specs.get(key, "+.4g")) if isinstance(value, float) else str(value)

    rows = [[format_cell(key, effect.get(key, "")) for key in keys] for effect in effects]
    return TextTable("The effect of each input", list(map(get_title, keys)), rows)


def _build_threshold_table(network: Network) -> TextTable | None:
    head = network.head
    if head.positive is None or not (thresholds := network.training.get("thresholds")):
        return None
    keys = [key for key in thresholds[0] if key != "threshold"]
    rows = [
        [
            f"{row['threshold']:.6g}{' *' * (row['threshold'] == (head.threshold or 0.5))}",
            *(format_score(key, cast(float, row.get(key, 0))) for key in keys),
        ]
        for row in thresholds
    ]
    title = f"Thresholds for {network.outputs[head.positive]} (* in use)"
    return TextTable(title, ["probability", *map(get_title, keys)], rows)


def _build_stability_table(network: Network) -> TextTable | None:
    if not network.switch:
        return None
    sizes = dict(enumerate(network.training.get("clusters", {}).get("sizes", [])))
    stability = dict(enumerate(network.training.get("resampling", {}).get("stability", [])))
    rows = [
        [
            str(cluster),
            f"{sizes[cluster]:,}" if cluster in sizes else "",
            f"{expert.get_used_inputs().sum():,}",
            f"{stability[cluster]:.2f}" if cluster in stability else "",
        ]
        for cluster, expert in enumerate(network.switch.experts)
    ]
    return TextTable("Each cluster", ["cluster", "rows", "features", "stability"], rows)
