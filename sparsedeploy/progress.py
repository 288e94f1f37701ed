"""Progress reporting: a progress bar on a terminal, and log lines elsewhere."""

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from time import monotonic

LOG_INTERVAL_SECONDS = 5  # The minimum time between log lines.


@dataclass(frozen=True)
class Progress:
    """Passes lines of text to `log`."""

    log: Callable[[str], None] = lambda _: None

    def __call__(self, line: str) -> None:
        self.log(line)

    def track_results[T](self, title: str, results: Iterable[T], total: int) -> Iterator[T]:
        """Yield the results, and log how many of `total` are complete."""
        self.log(title)
        last_log_time = monotonic()
        for completed_count, result in enumerate(results, 1):
            if monotonic() - last_log_time > LOG_INTERVAL_SECONDS and completed_count < total:
                self.log(f"  {completed_count} of {total} done")
                last_log_time = monotonic()
            yield result


class ProgressBar(Progress):
    """Draws a bar with the time left on standard error, and removes it when done."""

    def track_results[T](self, title: str, results: Iterable[T], total: int) -> Iterator[T]:
        from rich.console import Console
        from rich.progress import track

        self.log(title)  # On its own line, since a long title would hide the remaining time.
        yield from track(results, "", total, console=Console(stderr=True), transient=True)


def create_console_progress(log: Callable[[str], None]) -> Progress:
    return (ProgressBar if sys.stderr.isatty() else Progress)(log)
