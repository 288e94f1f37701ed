"""Results go to standard output; progress and notes go to standard error."""

import sys
from collections.abc import Sequence

from sparsedeploy.formatting import format_table


def print_note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print(format_table(header, rows))
