"""`sooner schedules`: list, set and remove the schedules that are kept in the store."""

from typing import Any

import click
import msgspec

from sooner.cli.common import json_option, print_json, print_table, with_store
from sooner.client.app import App
from sooner.store import Store


def _app(store: Store) -> App:
    app = App()
    app.use(store.db)
    return app


@click.group()
def schedules() -> None:
    """List, set and remove stored schedules. Those declared with @app.cron are not included."""


@schedules.command("list")
@click.argument("prefix", default="")
@click.option("--limit", type=click.IntRange(1), default=100, show_default=True)
@with_store
@json_option
def list_(store: Store, prefix: str, limit: int, as_json: bool) -> None:
    """Show the schedules whose names start with PREFIX."""
    found = _app(store).schedules(prefix, limit=limit + 1)
    if as_json:
        print_json(found[:limit])
    elif found:
        rows = [(s.name, s.expression, s.tz, s.task, f"{s.next_at:%F %T}") for s in found[:limit]]
        print_table(("name", "when", "zone", "task", "next (UTC)"), rows, left=5, whole=1)
    else:
        click.echo("No schedules.")
    if len(found) > limit:
        click.echo("There are more: give a prefix, or raise --limit.", err=True)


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
