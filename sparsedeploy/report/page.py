"""The report: one self-contained HTML page without scripts."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from sparsedeploy import __version__, files
from sparsedeploy.checksums import compute_checksums
from sparsedeploy.errors import require
from sparsedeploy.evaluation.anomaly import set_normal_class
from sparsedeploy.evaluation.dataset import build_evaluation_set
from sparsedeploy.evaluation.evaluation import predict_evaluation_set
from sparsedeploy.evaluation.result import EvaluationOptions
from sparsedeploy.network import summary
from sparsedeploy.network.compaction import compact, select_retained_inputs
from sparsedeploy.network.file import compute_fingerprint
from sparsedeploy.network.model import Network
from sparsedeploy.report import data_sections, model_sections
from sparsedeploy.report.chip import build_chip_section
from sparsedeploy.report.section import Section
from sparsedeploy.report.tasks import get_task_plots

GENERATOR = "sparsedeploy report"


def write_report(
    network: Network,
    path: str | PathLike[str] = "report.html",
    X: Any = None,
    y: Any = None,
    groups: Any = None,
    *,
    recordings: Any = None,
    order: Any = None,
    rate: float | None = None,
    prevalence: float | None = None,
    normal: Any = None,
    name: str = "model",
    data_files: Sequence[str | PathLike[str]] = (),
    notes: Sequence[str] = (),
) -> Path:
    """Write one HTML page on a model's scores, assumptions, inputs and cost.

    Parameters
    ----------
    network : Network
        The model.
    path : path, default="report.html"
        The page to write. An existing file is replaced only if it is a report.
    X, y, groups, recordings, order, rate, prevalence, normal : optional
        Test data and options, as `evaluate` takes them. With `y`, the page leads with the scores
        on this data. `X` alone is used for the fixed-point error and the plots of the inputs.
    name : str, default="model"
        The title of the page.
    data_files : list of paths, optional
        The files that the test data came from. The page lists them with their checksums.
    notes : list of str, optional
        What was assumed in reading those files, such as ``Dataset.notes``.

    Returns
    -------
    Path
    """
    path, options = Path(path), EvaluationOptions(prevalence)
    files.check_writable(path, lambda old: files.has_marker(old, GENERATOR.encode()), "a report")
    require(y is None or X is not None, "y was passed, but X is None")
    require(prevalence is None or y is not None, f"--prevalence {prevalence} needs labelled data")
    network, windows, data = set_normal_class(network, normal, y), network.windows, None
    original, network = network, compact(network)
    if X is not None and not windows:
        X = select_retained_inputs(original, network, X)

    score_section, segmentation = None, None
    if y is not None and pd.DataFrame(y).notna().all(axis=1).any():
        data = build_evaluation_set(network, X, y, groups, recordings, order, rate)
        predictions, segmentation = predict_evaluation_set(network, data), data.segmentation
        score_section, X = data_sections.build_score_section(network, predictions, options), data.X
    elif X is not None:
        score_section = Section("On the data given", paragraphs=["The data has no labels."])
        if windows and np.ndim(X) == 2:
            segmentation = windows.segment_table(X, None, recordings, groups)
        X = network.source.select(segmentation.X if segmentation else X)
    names, y_true = (data.names, data.y_true) if data else (network.outputs, None)
    score_sections = [
        score_section,
        X is not None and get_task_plots(network).build_data_section(network, X, y_true),
        segmentation and data_sections.build_timeline_section(network, segmentation, names),
        model_sections.build_validation_section(network),
        model_sections.build_assumption_section(network, list(notes)),
    ]
    weight_sections = [
        model_sections.build_input_section(network),
        model_sections.build_cluster_section(network, X),
        model_sections.build_compaction_section(network),
    ]
    cost_sections = [model_sections.build_tradeoff_section(network), build_chip_section(network, X)]
    if summary.has_budget(network):
        sections = [*score_sections, *reversed(cost_sections), *weight_sections]
    else:
        sections = [*score_sections, *weight_sections, *cost_sections]

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("sparsedeploy.templates", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    page = environment.get_template("report/page.html.j2").render(
        generator=GENERATOR,
        version=__version__,
        name=name,
        description=summary.describe_model(network),
        warnings=summary.list_warnings(network),
        checksums={
            "Training data": network.reading.get("files", []),
            "Test data": compute_checksums(list(map(Path, data_files))),
        },
        sections=list(filter(None, sections)),
        fingerprint=compute_fingerprint(network)[:12],
    )
    with files.replace_atomically(path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8", errors="replace")
    return path
