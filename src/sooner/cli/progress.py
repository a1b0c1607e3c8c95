"""Progress on standard error: a bar in a terminal, and elsewhere a line now and then."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import click

_LINE_EVERY = 5.0  # seconds


@contextmanager
def progress(titles: Sequence[str], total: int) -> Iterator[list[Callable[[int], None]]]:
    """For each title, give a function to call with the number of jobs done so far."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    console = Console(stderr=True)
    if not console.is_interactive:
        yield [_lines(title, total) for title in titles]
        return
    count = "{task.completed:>7,} of {task.total:,} jobs"
    columns = "{task.description}", BarColumn(), count, TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, refresh_per_second=5) as bars:

        def bar(title: str) -> Callable[[int], None]:
            task = bars.add_task(title, total=total)
            return lambda done: bars.update(task, completed=done)

        yield [bar(title) for title in titles]


def _lines(title: str, total: int) -> Callable[[int], None]:
    last = time.monotonic()

    def line(done: int) -> None:
        nonlocal last
        if time.monotonic() - last >= _LINE_EVERY:
            last = time.monotonic()
            click.echo(f"{title}: {done:,} of {total:,} jobs", err=True)

    return line
