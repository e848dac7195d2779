"""A progress bar, on a terminal only."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from fedkeel.driver.history import Row


@contextlib.contextmanager
def progress_bar(label: str, rounds: int, wanted: bool) -> Iterator[Callable[[Row], None]]:
    """Gives a function to call with the newest row of the history."""
    if not (wanted and sys.stderr.isatty()):
        yield lambda row: None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[loss]}"),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(label, total=rounds, loss="")

        def show(row: Row) -> None:
            bar.update(task, completed=row["round"])
            if "loss" in row:
                bar.update(task, loss=f"loss {row['loss']:.6g}")

        yield show
