"""`sooner schedules`: list, set, remove and run schedules."""

from datetime import UTC, datetime
from typing import Any

import click
import msgspec
from msgspec.structs import asdict

from sooner.cli.common import json_option, print_json, print_table, with_store
from sooner.client.app import App
from sooner.client.schedules import Schedule
from sooner.core import checks
from sooner.insight.schedules import ScheduleStatus, listed, missed_ticks, statuses
from sooner.store import Store


def _app(store: Store) -> App:
    app = App()
    app.use(store.db)
    return app


@click.group()
def schedules() -> None:
    """List and run schedules. Set and remove those that are not declared in code."""


@schedules.command("list")
@click.argument("prefix", default="")
@click.option("--limit", type=click.IntRange(1), default=100, show_default=True)
@click.option("--all", "everything", is_flag=True, help="Also those of @app.cron and @app.every.")
@with_store
@json_option
def list_(store: Store, prefix: str, limit: int, everything: bool, as_json: bool) -> None:
    """Show the schedules whose names start with PREFIX, with their last and next runs."""
    rows = listed(store, checks.name(prefix, "PREFIX", empty=True), limit=limit + 1)
    declared, stored = ([row for row in rows if row.declared == flag] for flag in (True, False))
    rows = declared * everything + stored[:limit]
    found = list(zip(statuses(store, rows), rows, strict=True))
    if as_json:
        print_json([asdict(Schedule.of(row, None)) | _dated(status) for status, row in found])
    elif found:
        headers = "name", "when", "zone", "task", "next (UTC)", "last (UTC)", "outcome", "missed"
        print_table(headers, [_cells(status) for status, _ in found], left=len(headers), whole=1)
    else:
        click.echo("No schedules.")
    if stored[limit:]:
        click.echo("There are more: give a prefix, or raise --limit.", err=True)
    if declared and not everything:
        click.echo(f"--all also lists the {len(declared):,} declared in code.", err=True)


def _dated(status: ScheduleStatus) -> dict[str, Any]:
    fields = asdict(status)
    times = (name for name in ("next_at", "last_at", "missed_at") if fields[name])
    return fields | {name: datetime.fromtimestamp(fields[name], UTC) for name in times}


def _cells(each: ScheduleStatus) -> tuple[str, ...]:
    next_, last, gap = (
        f"{datetime.fromtimestamp(at, UTC):%F %T}" if at else ""
        for at in (each.next_at, each.last_at, each.missed_at)
    )
    missed = f"{missed_ticks(each.missed)} from {gap}" if each.missed else ""
    runs = next_ + ", overdue" * each.overdue, last, each.state or "", missed
    return each.name, each.expression, each.zone, each.task, *runs


@schedules.command()
@click.argument("name")
@with_store
def run(store: Store, name: str) -> None:
    """Have a worker enqueue a schedule's job now. Its next tick stays as it is."""
    store.schedules.run_now(name)
    click.echo("A worker that has its task will enqueue the job.")


@schedules.command("set")
@click.argument("name")
@click.argument("expression")
@click.argument("task")
@click.option("--tz", default="UTC", show_default=True, help="A zone, like Europe/Paris.")
@click.option("--args", default="{}", help="The task's arguments, as a JSON object.")
@click.option("--queue", help="[default: the task's]")
@click.option("--tenant", help="Whose work the jobs are.")
@with_store
def set_(
    store: Store, name: str, expression: str, task: str, tz: str, args: str, **given: Any
) -> None:
    """Make or change a schedule: NAME enqueues TASK at each tick of a cron EXPRESSION."""
    try:
        arguments = msgspec.json.decode(args, type=dict[str, Any])
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise click.BadParameter(f"give a JSON object: {error}", param_hint="--args") from None
    options = {option: value for option, value in given.items() if value is not None}
    app = _app(store)
    app.schedule(name, expression, app.remote(task).using(**options), tz=tz, args=arguments)
    [saved] = app.schedules(name, limit=1)
    click.echo(f"Its next tick is at {saved.next_at:%F %T} UTC.")


@schedules.command()
@click.argument("name")
@with_store
def remove(store: Store, name: str) -> None:
    """Remove a schedule. The jobs that it has already enqueued are kept."""
    if not _app(store).unschedule(name):
        raise click.ClickException(f"there is no schedule {name!r}")
    click.echo("Removed.")
