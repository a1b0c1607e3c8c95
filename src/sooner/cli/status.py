"""`sooner status`: jobs, queues, workers and what has been learned."""

from collections.abc import Sequence, Sized
from typing import TypeVar

import click

from sooner.cli.common import json_option, print_json, print_table, with_store
from sooner.insight import status as insight
from sooner.insight.forecast.forecasts import USUAL_WAIT
from sooner.scheduling.auto.recipe import label_name
from sooner.store import Store
from sooner.support.text import count, duration, printable

T = TypeVar("T")

MAX_ROWS = 40


@click.command()
@with_store
@click.option("--all", "everything", is_flag=True, help=f"Show more than {MAX_ROWS} rows a table.")
@json_option
def status(store: Store, everything: bool, as_json: bool) -> None:
    """Show what is delaying jobs now, and the queues, workers and learned run times."""
    now = insight.status(store)
    if as_json:
        print_json(now)
        return

    def first(items: Sequence[T]) -> Sequence[T]:
        return items if everything else items[:MAX_ROWS]

    counts = ", ".join(f"{jobs:,} {state}" for state, jobs in now.jobs.items() if jobs)
    click.echo(f"Store: {printable(now.store)}\nJobs:  {counts or 'none'}\n")
    for alert in first(now.alerts):
        click.echo(f"{alert.severity.upper():8} {printable(alert.summary)}")
        click.echo(f"{'':8} {printable(alert.advice)}")
    click.echo("" if now.alerts else "Nothing is holding jobs up.\n")

    _print_queues(first(sorted(now.queues, key=lambda queue: -queue.ready)))
    if now.drain.status != "empty":
        click.echo(f"Drains in: {now.drain.figure} ({now.drain.note})\n")
    _print_tenants(now)
    limits = [(it.name, it.allows(), it.running, it.ready, it.held) for it in first(now.limits)]
    print_table(("limit", "allows", "running", "ready", "held"), limits, left=2)
    _print_workers(first(sorted(now.workers, key=lambda worker: -worker.running)), now.now)
    busiest = set(map(id, first(sorted(now.kinds, key=lambda kind: -kind.ready - kind.runs))))
    kinds = [_kind_row(kind, len(now.queues) > 1) for kind in now.kinds if id(kind) in busiest]
    print_table(("kind", "ready", "runs", "estimate", "spread", "error"), kinds)

    for task in first(list(now.follows)):
        click.echo(printable(f"{task}: {now.follows[task]}"))
    lists: list[Sized] = [now.alerts, now.queues, now.workers, now.kinds, now.limits, now.follows]
    if not everything and max(map(len, lists)) > MAX_ROWS:
        click.echo(f"Only the {MAX_ROWS} busiest of each table are shown; --all shows the rest.")
    if now.kinds and all(kind.task in now.external for kind in now.kinds):
        click.echo(f"These are records of tasks that {min(now.external.values()).title()} runs.")
    if failed := now.jobs["failed"]:
        click.echo(f"{count(failed, 'job')} failed: see `sooner jobs list --state failed`.")


def _print_queues(queues: Sequence[insight.QueueStatus]) -> None:
    rows = []
    for each in queues:
        name, wait = each.name + " (paused)" * each.paused, duration(each.oldest_wait)
        slots = each.slots_needed[USUAL_WAIT]
        rows.append((name, each.ready, wait, each.work_figure, each.workers, slots))
    needed = f"slots for a {USUAL_WAIT} s wait"
    print_table(("queue", "ready", "oldest wait", "predicted work", "workers", needed), rows)


def _print_tenants(now: insight.Status) -> None:
    rows = []
    for each in now.tenants:
        name, held_by = each.name or "(none)", "paused" if each.paused else each.limit or ""
        wait = duration(each.oldest_wait)
        rows.append((name, held_by, f"{each.weight:g}", each.running, each.ready, wait))
    headers = ("busiest tenants", "held by", "weight", "running", "ready", "oldest wait")
    print_table(headers, rows, left=2)
    if now.sampled:
        click.echo("So many tenants wait that the other tables' backlogs come from a sample.\n")


def _print_workers(workers: Sequence[insight.WorkerStatus], now: float) -> None:
    rows = []
    for each in workers:
        name = each.name if each.state == "working" else f"{each.name} ({each.state})"
        queues, up = ", ".join(each.queues or ["all"]), duration(max(0.0, now - each.started_at))
        queues += f" but {', '.join(each.avoids)}" if each.avoids else ""
        rows.append((name, queues, each.policy, each.slots or "-", each.running, up))
    print_table(("worker", "queues", "policy", "slots", "running", "up"), rows, left=3)


def _kind_row(kind: insight.KindStatus, several_queues: bool) -> tuple[object, ...]:
    details = [
        f"queue {kind.queue}" if several_queues else "",
        f"priority {kind.priority}" if kind.priority else "",
        label_name(kind.label, "label "),
        f"size under {kind.sizes[1]:,}" if kind.sizes else "",
        "between two waits" if kind.suspends else "",
    ]
    name = f"{kind.task} ({', '.join(filter(None, details))})" if any(details) else kind.task
    estimate = duration(kind.estimate if kind.runs else None)
    error = "-" if kind.error is None else f"{kind.error:.0%}"
    return name, kind.ready, kind.runs, estimate, duration(kind.spread), error
