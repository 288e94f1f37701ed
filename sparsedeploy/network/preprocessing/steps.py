"""A preprocessing pipeline: a chain of steps, from raw measurements to the first layer's inputs.

The first step is a `Source`, which names the raw columns and selects them from a table. The last
is `Features`, which standardizes for the first layer. In the simplest pipeline they are one step.

Besides the members of a `Step`, both sources have `names` (the columns that the model reads),
`columns` (those of a row), `row_shape`, `layout`, `select` and `read_inputs`.
"""

from itertools import pairwise

from sparsedeploy.arrays import Array
from sparsedeploy.errors import require
from sparsedeploy.network.preprocessing.base import Status, Step
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.network.preprocessing.windows import Windows

Source = Features | Windows
Pipeline = tuple[Step, ...]


def check_pipeline(pipeline: Pipeline) -> None:
    """Raise InputError unless each step accepts the type and the number of its inputs."""
    tags = [step.TAG for step in pipeline]
    require(
        pipeline and isinstance(pipeline[0], Source) and isinstance(pipeline[-1], Features),
        f"the preprocessing steps are {tags}, but must start with 'features' or 'windows' and end "
        "with 'features'",
    )
    for number, (previous, step) in enumerate(pairwise(pipeline), 2):
        require(
            previous.output_type.converts_to(step.input_type),
            f"step {number} takes {step.input_type.value} but is given "
            f"{previous.output_type.value}",
        )
        require(
            step.n_inputs == previous.n_outputs,
            f"step {number} takes {step.n_inputs} values but is given {previous.n_outputs}",
        )


def collect_status_flags(pipeline: Pipeline) -> Status:
    """Return the flags that the C can report: those of the steps, and that of the guard."""
    flags = Status.UNKNOWN
    for step in pipeline:
        flags |= step.status_flags
        if step.is_streaming:
            break
    return flags


def apply_pipeline(pipeline: Pipeline, X: Array) -> Array:
    for step in pipeline:
        X = step(X)
    return X


def prune_pipeline(pipeline: Pipeline, keep: Array) -> Pipeline:
    """Return the pipeline that computes the features in the mask `keep`, without identity steps."""
    steps: list[Step] = []
    for step in reversed(pipeline):
        steps.insert(0, step.select_outputs(keep))
        keep = step.get_required_inputs(keep)
    return tuple(step for step in steps if not step.is_identity)
