"""`sparsedeploy train`. Its options map one to one onto keywords of `read_table` and `search`."""

import re
from collections import defaultdict
from dataclasses import Field
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from typer import BadParameter, Option
from typer.core import TyperCommand

from sparsedeploy.backends.cores import CHIPS, CORES
from sparsedeploy.cli import options
from sparsedeploy.cli.clusters import write_training_clusters
from sparsedeploy.cli.printing import print_note
from sparsedeploy.errors import require
from sparsedeploy.estimators.preprocessors.names import TRANSFORMS
from sparsedeploy.training.hyperparameters import HYPERPARAMETERS, ModelName
from sparsedeploy.verification.entries import ENTRIES


def _parse_bytes(text: str) -> int:
    if match := re.fullmatch(r"([0-9]{1,12}) ?(K|KB|KIB|B)?", text.upper()):
        return int(match[1]) * (1 if match[2] in (None, "B") else 1024)
    raise BadParameter(f"{text!r} is not a number of bytes, such as 4096 or 4K")


def _declare_value(value_type: Any, metavar: str | None, text: str, **traits: Any) -> Any:
    return Annotated[value_type | None, Option(metavar=metavar, help=text, **traits)]


def _declare_count(text: str, minimum: int = 1) -> Any:
    return _declare_value(int, "N", text, min=minimum)


def _declare_flag(flags: str, text: str) -> Any:
    return Annotated[bool | None, Option(flags, help=text, show_default=False)]


def _declare_setting(setting: Field[Any]) -> Any:
    """Derive the option of a field of `Hyperparameters` from its type."""
    value_type, *alternatives = get_args(setting.type)
    text = f"{', '.join(setting.metadata['models'])}: {setting.metadata['help']}"
    metavar = {int: "N", float: "X"}.get(value_type)

    def parse_number(value: str) -> Any:
        try:
            return value if value == "auto" else value_type(value)
        except ValueError:
            raise BadParameter(f"{value!r} is not {metavar} or auto") from None

    if Literal["auto"] in alternatives:
        return Annotated[Any, Option(parser=parse_number, metavar=f"{metavar}|auto", help=text)]
    if value_type is bool:
        flag = setting.name.replace("_", "-")
        return _declare_flag(f"--{flag}/--no-{flag}", text)
    return _declare_count(text) if value_type is int else _declare_value(value_type, metavar, text)


# The options by topic of `--help`, keyed by the keyword of `read_table` or `search`.
OPTIONS: dict[str, dict[str, Any]] = {
    "Main options": {
        **options.declare_options("label"),
        "model": _declare_value(ModelName, None, "The kind of model; auto compares them."),
        "output": Annotated[Path, Option("-o", "--output", metavar="FILE", help="The model file.")],
    },
    "Reading": {
        **options.declare_options("task", "normal", "drop", "features"),
        **options.TABLE_OPTIONS,
    },
    "Raw signals": {
        "window": _declare_value(
            str, "N", "Rows are raw samples: predict from N, or seconds as in 2s."
        ),
        "hop": _declare_value(str, "N", "Samples between windows (half a window)."),
        **options.RECORDING_OPTIONS,
        "any_orientation": _declare_value(
            list[str], "X,Y,Z", "Axes of a sensor that may be mounted any way; may be repeated."
        ),
        **options.declare_options("pad"),
        "events": _declare_flag(
            "--events/--no-events",
            "Report each run of a rare class once, as an event. --no-events classifies "
            "windows even if short labelled runs are lost.",
        ),
        "refractory": _declare_value(str, "TIME", "The minimum time between events, as in 5s."),
        "smooth": _declare_count("Take the majority label of N windows."),
    },
    "Preprocessing": {
        "transform": _declare_value(
            list[str], "NAME", f"{', '.join(TRANSFORMS)}; may be repeated (cross-validated)."
        ),
        "log_response": _declare_flag(
            "--log-response/--no-log-response", "Model the logarithm (tried if skewed)."
        ),
        **options.declare_options("covariates", "blocks"),
    },
    "Folds": {
        **options.declare_options("group", "time_blocks"),
        "folds": _declare_count("Folds of the cross-validation (5).", 2),
    },
    "Decision": {
        "class_weight": _declare_value(
            Literal["balanced"], None, "Give every class the same weight."
        ),
        "positive": _declare_value(str, "CLASS", "The class to detect."),
        "sensitivity": _declare_value(float, "X", "Set the threshold for this true-positive rate."),
        "false_alarms_per_hour": _declare_value(float, "X", "With --events, set it for this rate."),
        "specificity": _declare_value(float, "X", "Set the threshold for this true-negative rate."),
        "coverage": _declare_value(float, "X", "Give prediction intervals of this probability."),
        "unknown_rate": _declare_value(
            float, "X", "Fraction of normal rows flagged (0.01); 0: none."
        ),
    },
    "Adaptation": {
        "adaptive": _declare_flag("--adaptive", "Let the model learn from a user's examples."),
        **options.declare_options("session"),
        "spare_classes": _declare_count("Room for classes that a user adds (0).", 0),
    },
    "Budget": {
        "max_inputs": _declare_count("Maximum number of columns or channels."),
        "max_flash": _declare_value(
            int, "BYTES", "Flash, such as 4096 or 4K.", parser=_parse_bytes
        ),
        "max_ram": _declare_value(
            int, "BYTES", "RAM, with stack and buffers.", parser=_parse_bytes
        ),
        "max_cycles": _declare_count("Cycles for one prediction, or one hop."),
        "core": _declare_value(str, "CORE", f"{', '.join(CORES)} (m4)."),
        "chip": _declare_value(str, "CHIP", f"Count the wait states of {', '.join(CHIPS)}."),
        "entry": _declare_value(str, "NAME", f"Count one of {', '.join(ENTRIES)} (the costliest)."),
        "encoder": _declare_flag(" /--no-encoder", "The same as --entry predict."),
    },
    "Settings of each model": {
        **{name: _declare_setting(setting) for name, setting in HYPERPARAMETERS.items()},
        "clusters_output": _declare_value(
            Path, "FILE", "cw-spls: write each training row's cluster."
        ),
    },
    "Running": {
        "random_state": Annotated[
            int, Option("--seed", min=0, max=2**32 - 1, metavar="N", help="The random seed.")
        ],
        "jobs": _declare_value(int, "N", "Processes to use (up to one for each core)."),
        "scheduler": _declare_value(str, "ADDRESS", "Run on a Dask cluster instead."),
    },
}
# Every other option defaults to None, which selects the default of `read_table` or `search`.
DEFAULTS = {"model": "auto", "output": Path("model.json"), "random_state": 0}
TOPICS = {name: topic for topic, annotations in OPTIONS.items() for name in annotations}


class Command(TyperCommand):
    """Lists the options by topic, without the time that rich's panels take to load."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        topic, records = "Arguments", defaultdict(list)
        for parameter in self.get_params(ctx):
            topic = TOPICS.get(parameter.name or "", topic)
            records[topic].append(parameter.get_help_record(ctx))
        for topic, lines in records.items():
            with formatter.section(topic):
                formatter.write_dl([line for line in lines if line])


def train(
    paths: list[Path], output: Path, jobs: int | None, scheduler: str | None, **arguments: Any
) -> None:
    """Train, cross-validate and compact a model, within a budget if one is given."""
    from sparsedeploy.data.table import read_table
    from sparsedeploy.network.backup import check_output_path, save_with_backup

    check_output_path(output)
    clusters_path = arguments.pop("clusters_output")
    require(
        not clusters_path or arguments["model"] == "cw-spls",
        f"--clusters-output needs --model cw-spls, not --model {arguments['model']}",
    )
    keywords = {name: value for name, value in arguments.items() if value is not None}
    reader_names = keywords.keys() & signature(read_table).parameters
    reader_options = {name: keywords.pop(name) for name in reader_names}
    table = read_table(paths, **reader_options, raw="window" in keywords)
    for line in (table.summary, *table.notes):
        print_note(line)

    # Deferred until the data is read, so that input errors are reported without the import time.
    from sparsedeploy.progress import create_console_progress
    from sparsedeploy.training import train as training

    with training.configure_workers(table.X.shape, keywords, jobs, scheduler):
        network = training.train(table, progress=create_console_progress(print_note), **keywords)
    previous = save_with_backup(network, output)
    print(network)
    if clusters_path:
        write_training_clusters(network, table.ids, clusters_path)
    print(f"Wrote {output}" + (f"; the model it replaces is now {previous}" if previous else ""))


# Typer derives the command's options from its signature and annotations.
train.__annotations__ = {"paths": options.DataFiles} | {
    name: OPTIONS[topic][name] for name, topic in TOPICS.items()
}
train.__dict__["__signature__"] = Signature(
    [Parameter("paths", Parameter.KEYWORD_ONLY)]
    + [Parameter(name, Parameter.KEYWORD_ONLY, default=DEFAULTS.get(name)) for name in TOPICS]
)
