"""Training on a Dataset from `read_table`, and the choice of worker processes."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from joblib import parallel_config

from sparsedeploy.checksums import compute_checksums
from sparsedeploy.errors import require
from sparsedeploy.network.model import Network
from sparsedeploy.signatures import expose_keywords
from sparsedeploy.task import ANOMALY
from sparsedeploy.training.model_kinds import MIN_MLP_ROWS
from sparsedeploy.training.options import SearchKeywords
from sparsedeploy.training.search.search import search
from sparsedeploy.training.table_folds import USER_FOLDS_DESCRIPTION

# Up to this size, training finishes in about the time that worker processes take to start.
MAX_SERIAL_ROWS, MAX_SERIAL_CELLS = 10_000, 700_000
# The fields of a Dataset that are keywords of `search`.
DATASET_KEYWORDS = (
    "groups",
    "task",
    "normal",
    "order",
    "missing",
    "covariates",
    "blocks",
    "recordings",
    "rate",
    "pad",
)


@expose_keywords(SearchKeywords)
def train(table: Any, **options: Any) -> Network:
    """Train a model as `sparsedeploy train` does.

    Parameters
    ----------
    table : Dataset
        From `read_table`, with a label unless the task is "anomaly". Its groups, order in time,
        recordings, covariates, blocks and sentinels are used, and the model stores the reader's
        options.
    groups, task, model, max_inputs, ... : optional
        The keywords of `search`, which override those of `table`.

    Returns
    -------
    Network
    """
    keywords = {name: getattr(table, name) for name in DATASET_KEYWORDS} | options
    if options.get("adaptive"):
        keywords.setdefault("sessions", table.sessions)
    require(
        table.y is not None or keywords["task"] == ANOMALY,
        "name the column to predict with --label",
    )
    network = search(table.X, table.y, **keywords)
    validation = network.training["validation"].copy()
    if "groups" not in options and validation["split"] != USER_FOLDS_DESCRIPTION:
        if table.groups is not None:
            validation["split"] = f"keeping together {table.group_description}"
        if table.has_few_groups:
            validation["few_groups"] = True
        if table.within_subjects:
            validation["within_subjects"] = True
            validation["split"] += ", within subjects"
    training = network.training | {"validation": validation}
    reading = table.reading | {"files": [list(entry) for entry in compute_checksums(table.files)]}
    return replace(network, training=training, reading=reading)


def configure_workers(
    shape: tuple[int, int], options: dict[str, Any], jobs: int | None, scheduler: str | None
) -> AbstractContextManager[Any]:
    """Use a Dask cluster, `jobs` processes, or by default all cores unless the table is small."""
    if scheduler is not None:
        require(jobs is None, f"--jobs {jobs} does not apply with --scheduler")
        from sparsedeploy.scheduler import use_cluster

        return use_cluster(scheduler)
    require(jobs != 0, "--jobs must be at least 1, not 0")
    row_count, column_count = shape
    has_budget = any(name.startswith("max_") for name in options)
    is_small = (
        row_count <= (MIN_MLP_ROWS if has_budget else MAX_SERIAL_ROWS)
        and row_count * column_count <= MAX_SERIAL_CELLS
        and options.get("model") != "cw-spls"
    )
    return parallel_config(n_jobs=jobs or (1 if is_small else -1))
