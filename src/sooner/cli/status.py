"""`sooner status`: jobs, queues, workers and what has been learned."""

from typing import TYPE_CHECKING

import click

from sooner.cli.common import json_option, print_json, print_table, with_store
from sooner.store import Store
from sooner.support.text import count, duration, printable

if TYPE_CHECKING:
    from sooner.insight.status import KindStatus, Status

MAX_ROWS = 40


@click.command()
@with_store
@click.option("--all", "everything", is_flag=True, help=f"Show more than {MAX_ROWS} rows a table.")
@json_option
def status(store: Store, everything: bool, as_json: bool) -> None:
    """Show what holds jobs now, and the queues, workers and learned run times."""
    import sooner.insight.status

    now = sooner.insight.status.status(store)
    if as_json:
        print_json(now)
        return
    counts = ", ".join(f"{jobs:,} {state}" for state, jobs in now.jobs.items() if jobs)
    click.echo(f"Store: {printable(now.store)}\nJobs:  {counts or 'none'}\n")
    most = None if everything else MAX_ROWS
    _print_alerts(now, most)
    _print_queues(now, most)
    _print_tenants(now)
    _print_limits(now, most)
    _print_workers(now, most)
    _print_kinds(now, most)
    for task, sentence in list(now.follows.items())[:most]:
        click.echo(printable(f"{task}: {sentence}"))
    if most and max(len(now.queues), len(now.workers), len(now.kinds), len(now.limits)) > most:
        click.echo(f"Only the {most} busiest of each table are shown; --all shows the rest.")
    if now.kinds and all(kind.task in now.external for kind in now.kinds):
        click.echo(f"These are records of tasks that {min(now.external.values()).title()} runs.")
    if failed := now.jobs["failed"]:
        click.echo(f"{count(failed, 'job')} failed: see `sooner jobs list --state failed`.")


def _print_queues(now: "Status", most: int | None) -> None:
    from sooner.insight.forecast.forecasts import USUAL_WAIT

    rows = [
        (
            queue.name + (" (paused)" if queue.paused else ""),
            f"{queue.ready:,}",
            duration(queue.oldest_wait),
            queue.work_figure,
            queue.workers,
            f"{queue.slots_needed[USUAL_WAIT]:,}",
        )
        for queue in sorted(now.queues, key=lambda queue: -queue.ready)[:most]
    ]
    needed = f"slots for a {USUAL_WAIT} s wait"
    print_table(("queue", "ready", "oldest wait", "predicted work", "workers", needed), rows)
    if now.drain.status != "empty":
        click.echo(f"Drains in: {now.drain.figure} ({now.drain.note})\n")


def _print_workers(now: "Status", most: int | None) -> None:
    rows = [
        (
            worker.name + ("" if worker.state == "working" else f" ({worker.state})"),
            ", ".join(worker.queues or ["all"]),
            worker.policy,
            worker.slots or "-",
            worker.running,
            duration(max(0.0, now.now - worker.started_at)),
        )
        for worker in sorted(now.workers, key=lambda worker: -worker.running)[:most]
    ]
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
    print_table(("kind", "ready", "runs", "estimate", "spread", "error"), rows)


def _name(kind: "KindStatus", *, several_queues: bool) -> str:
    details = [
        f"queue {kind.queue}" if several_queues else "",
        f"priority {kind.priority}" if kind.priority else "",
        f"label {kind.label}" if kind.label else "",
        f"size under {kind.sizes[1]:,}" if kind.sizes else "",
    ]
    return f"{kind.task} ({', '.join(filter(None, details))})" if any(details) else kind.task


def _print_alerts(now: "Status", most: int | None) -> None:
    for alert in now.alerts[:most]:
        click.echo(f"{alert.severity.upper():8} {printable(alert.summary)}")
        click.echo(f"{'':8} {printable(alert.advice)}")
    if most and now.alerts[most:]:
        click.echo(f"And {len(now.alerts) - most:,} more, which --all shows.")
    click.echo("" if now.alerts else "Nothing is holding jobs up.\n")


def _print_tenants(now: "Status") -> None:
    rows = [
        (
            each.name or "(none)",
            "paused" if each.paused else each.limit or "",
            f"{each.weight:g}",
            f"{each.running:,}",
            f"{each.ready:,}",
            duration(each.oldest_wait),
        )
        for each in now.tenants
    ]
    headers = ("busiest tenants", "held by", "weight", "running", "ready", "oldest wait")
    print_table(headers, rows, left=2)
    if now.sampled:
        click.echo("So many tenants wait that the other tables' backlogs come from a sample.\n")


def _print_limits(now: "Status", most: int | None) -> None:
    rows = [
        (each.name, each.allows(), f"{each.running:,}", f"{each.ready:,}", f"{each.held:,}")
        for each in now.limits[:most]
    ]
    print_table(("limit", "allows", "running", "ready", "held"), rows, left=2)
