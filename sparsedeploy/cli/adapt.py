"""`sparsedeploy adapt`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from sparsedeploy.cli import model_arguments, options
from sparsedeploy.cli.printing import print_note
from sparsedeploy.errors import require

if TYPE_CHECKING:
    from sparsedeploy.network.model import Network


@options.add_reading_options()
def adapt(
    data: Annotated[
        list[Path],
        Option("--data", metavar="DATA", help="Samples from the new source; may be repeated."),
    ],
    output: Annotated[
        Path, Option("-o", "--output", metavar="FILE", help="The model file to write.")
    ],
    model: model_arguments.Model = model_arguments.DEFAULT_MODEL,
    reference: Annotated[
        list[Path] | None,
        Option(metavar="DATA", help="The same samples, row for row, on the training instrument."),
    ] = None,
    match_batch: Annotated[
        bool,
        Option(
            "--match-batch",
            help="Use no labels: match each input's mean and standard deviation to the training "
            "set's. This assumes a similar mix of samples.",
        ),
    ] = False,
    label: options.TestLabel = None,
    group: options.TestGroup = None,
    normal: options.Normal = None,
    *,
    reading: options.ReadingOptions,
) -> None:
    """Adapt a model to another instrument, lot, cohort or user, without its training data."""
    from sparsedeploy.cli.reading import read_for_model
    from sparsedeploy.evaluation.anomaly import set_normal_class
    from sparsedeploy.network.backup import check_output_path, save_with_backup
    from sparsedeploy.network.compaction import select_retained_inputs
    from sparsedeploy.network.summary import describe_transfer
    from sparsedeploy.training.transfer.adapt import (
        MIN_BATCH_SIZE,
        MIN_STANDARD_COUNT,
        adapt_resampled,
    )
    from sparsedeploy.training.transfer.wavelengths import resample_network

    check_output_path(output)
    network = model_arguments.load_compacted_network(model)
    table = None if network.windows else _read_all_columns(network, data, **reading)
    resampled, _ = resampling = resample_network(network, table)
    if resampled is not network:
        print_note("The data has another wavelength grid, which the adapted model takes.")
    rows = read_for_model(resampled, data, labels=True, label=label, group=group, **reading)
    require(rows.y is not None or not label, f"--label: the data has no column {label}")
    # Unless --group names them, a few groups are subjects or lots, and not replicated standards.
    group_count = 0 if network.windows or rows.groups is None else len(set(rows.groups))
    is_replicated = group_count >= (MIN_BATCH_SIZE if match_batch else MIN_STANDARD_COUNT)
    adapted = adapt_resampled(
        set_normal_class(network, normal, rows.y),
        resampling,
        rows.values,
        rows.y,
        read_for_model(network, reference, **reading).values if reference else None,
        rows.groups if group or is_replicated else None,
        rows.recordings,
        match_batch,
    )
    previous = save_with_backup(adapted, output)
    unit, X = "windows" if network.windows else "rows", rows.X
    adapted_inputs = select_retained_inputs(resampled, adapted, X)
    before, after = _count_flagged(resampled, X), _count_flagged(adapted, adapted_inputs)
    print(f"Adapted: {describe_transfer(adapted) or 'as the device would, to these examples'}")
    print(f"Flagged: {before:,} of these {len(X):,} {unit} before, and {after:,} after")
    print(f"Wrote {output}" + (f"; the model it replaces is now {previous}" if previous else ""))


def _read_all_columns(network: Network, data: list[Path], **reader_options: Any) -> Any:
    """Return a data frame with a sample in each row, and with infinity for text."""
    import pandas as pd

    from sparsedeploy.cli.reading import build_reading
    from sparsedeploy.data.samples import read_samples

    table = read_samples(data, build_reading(network, **reader_options))
    return pd.DataFrame(table.numbers, columns=table.names)


def _count_flagged(network: Network, X: Any) -> int:
    return int((network.is_unknown(X) | network.is_out_of_range(X)).sum())
