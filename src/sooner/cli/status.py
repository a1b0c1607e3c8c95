"""`sooner status`: jobs, queues, workers and what has been learned."""

from contextlib import closing
from typing import TYPE_CHECKING

import click

from sooner.cli.common import json_option, print_json, print_table, url_option
from sooner.store.records import RECORDED
from sooner.text import duration, printable, worker_command

if TYPE_CHECKING:
    from sooner.status import KindStatus, Status

MAX_ROWS = 40


@click.command()
@url_option
@click.option("--all", "everything", is_flag=True, help=f"Show more than {MAX_ROWS} rows a table.")
@json_option
def status(url: str, everything: bool, as_json: bool) -> None:
    """Show jobs, queues, workers and learned run times."""
    import sooner.status
    from sooner.store import open_store

    with closing(open_store(url, create=False)) as store:
        now = sooner.status.status(store)
    if as_json:
        print_json(now)
        return
    counts = ", ".join(f"{count:,} {state}" for state, count in now.jobs.items() if count)
    click.echo(f"Store: {printable(now.store)}\nJobs:  {counts or 'none'}\n")
    most = None if everything else MAX_ROWS
    _print_queues(now, most)
    _print_workers(now, most)
    _print_kinds(now, most)
    if most and max(len(now.queues), len(now.workers), len(now.kinds)) > most:
        click.echo(f"Only the {most} busiest of each table are shown; --all shows the rest.")
    for note in _notes(now):
        click.echo(printable(note))


def _print_queues(now: "Status", most: int | None) -> None:
    rows = [
        (
            queue.name + (" (paused)" if queue.paused else ""),
            f"{queue.ready:,}",
            duration(queue.oldest_wait),
            duration(queue.work),
            queue.workers,
        )
        for queue in sorted(now.queues, key=lambda queue: -queue.ready)[:most]
    ]
    if rows:
        print_table(("queue", "ready", "oldest wait", "predicted work", "workers"), rows)


def _print_workers(now: "Status", most: int | None) -> None:
    rows = [
        (
            worker.name,
            ", ".join(worker.queues or ["all"]),
            worker.policy,
            worker.slots or "-",
            worker.running,
            duration(max(0.0, now.now - worker.started_at)),
        )
        for worker in sorted(now.workers, key=lambda worker: -worker.running)[:most]
    ]
    if rows:
        print_table(("worker", "queues", "policy", "slots", "running", "up"), rows, left=3)


def _print_kinds(now: "Status", most: int | None) -> None:
    busiest = set(map(id, sorted(now.kinds, key=lambda kind: -kind.ready - kind.runs)[:most]))
    rows = [
        (
            _name(kind, several_queues=len(now.queues) > 1),
            f"{kind.ready:,}",
            f"{kind.runs:,}",
            duration(kind.estimate if kind.runs else None),
            duration(kind.spread),
            "-" if kind.error is None else f"{kind.error:.0%}",
        )
        for kind in now.kinds
        if id(kind) in busiest
    ]
    if rows:
        print_table(("kind", "ready", "runs", "estimate", "spread", "error"), rows)


def _name(kind: "KindStatus", *, several_queues: bool) -> str:
    details = [
        f"queue {kind.queue}" if several_queues else "",
        f"priority {kind.priority}" if kind.priority else "",
        f"label {kind.label}" if kind.label else "",
        f"size under {kind.sizes[1]:,}" if kind.sizes else "",
    ]
    return f"{kind.task} ({', '.join(filter(None, details))})" if any(details) else kind.task


def _notes(now: "Status") -> list[str]:
    notes = [f"Task {task} is paused: `sooner jobs resume` undoes it." for task in now.paused_tasks]
    if now.kinds and all(kind.task.startswith(RECORDED) for kind in now.kinds):
        notes.append("These are records of tasks that Celery runs.")
    elif not now.workers:
        notes.append(f"No worker is running: start one with `{worker_command()}`.")
    else:
        notes += [
            f"{count:,} job(s) of {task} wait for a worker that has the task and its queue."
            for task, count in now.unserved.items()
        ]
    if failed := now.jobs["failed"]:
        notes.append(f"{failed:,} job(s) failed: see `sooner jobs list --state failed`.")
    return notes
