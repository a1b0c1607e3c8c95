"""`sooner jobs`: list, show, retry, cancel and delete jobs; pause and resume them."""

import functools
from collections.abc import Callable
from datetime import datetime
from typing import Any, cast

import click
import msgspec
from msgspec.structs import asdict, replace

from sooner.cli.common import Command, json_option, print_json, print_table, with_store
from sooner.client.job import plain, with_plain_result
from sooner.codec.codecs import message_from_json
from sooner.core import checks
from sooner.core.records import STATES, JobRecord, Scope, Selection, State
from sooner.store import Store
from sooner.store.queries import flows, job_detail
from sooner.store.queries.effects import effect_of
from sooner.store.queries.waiting import waiting_flows
from sooner.support.text import duration, one_line, printable, progress

MAX_ARGUMENTS = 2000  # `show` cuts arguments and results at this length, except with --json.
_FILTERS = ("task", "queue", "label", "tenant", "schedule", "flow", "waiting_for", "text")
_STATE = click.Choice(STATES, case_sensitive=False)


class _ListByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not args or (args[0].startswith("-") and args[0] not in ctx.help_option_names):
            args = ["list", *args]
        return super().parse_args(ctx, args)


@click.group(cls=_ListByDefault)
def jobs() -> None:
    """List, retry, cancel and pause jobs. With no subcommand, list the newest jobs."""


def _with_selection(command: Command) -> Command:
    """Give a command job ids and filter options, and pass it the open store and a `Selection`."""

    @with_store
    @click.argument("ids", nargs=-1, metavar="[ID]...")
    @click.option("--state", "states", multiple=True, type=_STATE, help="Only jobs in this state.")
    @click.option("--task", help="Only jobs of this task.")
    @click.option("--queue", help="Only jobs in this queue.")
    @click.option("--label", help="Only jobs with this label.")
    @click.option("--tenant", help="Only jobs of this tenant.")
    @click.option("--schedule", help="Only jobs that this schedule made.")
    @click.option("--flow", metavar="ID", help="Only jobs that this flow enqueued or joined.")
    @click.option("--waiting-for", help="Only flows that wait for: sleep, join or receive[:NAME].")
    @click.option("--text", help="Only jobs with this in their names, arguments or error.")
    @functools.wraps(command)
    def run(store: Store, ids: tuple[str, ...], states: tuple[State, ...], **rest: Any) -> None:
        for missing in set(ids) - {record.id for record in store.jobs.get_many(ids)}:
            store.jobs.get(missing)  # This raises, so that a mistyped id is not passed over.
        names = {name: rest.pop(name) for name in _FILTERS}
        if names["tenant"] is not None:  # `--tenant "$UNSET"` must not select tenantless jobs.
            checks.name(names["tenant"], "--tenant")
        if names["text"] == "":  # Nor must `--text "$UNSET"` select every job.
            raise click.UsageError("--text must not be empty")
        command(store, Selection(ids=ids or None, states=states, **names), **rest)

    return run


@jobs.command("list")
@_with_selection
@click.option("--limit", default=20, type=click.IntRange(1, 1_000_000), show_default=True)
@json_option
def list_(store: Store, selection: Selection, limit: int, as_json: bool) -> None:
    """List jobs, newest first."""
    records = store.jobs.find(selection, limit=limit + 1)
    if as_json:
        print_json(list(map(with_plain_result, records[:limit])))
        return
    if not records:
        click.echo("No jobs match." if selection != Selection() else "There are no jobs.")
        return
    shown = records[:limit]
    columns: dict[str, list[object]] = {
        "id": [job.id for job in shown],
        "task": [job.task for job in shown],
        "tenant": [job.tenant for job in shown],
        "state": [job.state for job in shown],
        "enqueued": [_moment(job.enqueued_at) for job in shown],
        "error": [one_line(f"{job.error or ''!s:.60}") for job in shown],
    }
    used = {header: cells for header, cells in columns.items() if any(cells)}
    print_table(list(used), [*zip(*used.values(), strict=True)], left=len(used), whole=1)
    if len(records) > limit:
        click.echo(f"These are the newest {limit:,}; --limit shows more.")


@jobs.command()
@click.argument("id_", metavar="ID")
@with_store
@json_option
def show(store: Store, id_: str, as_json: bool) -> None:
    """Show one job with its arguments, attempts and outcome."""
    job, earlier = with_plain_result(store.jobs.get(id_)), store.jobs.attempts(id_)
    with store.db.session() as session:
        paused = job_detail.find(session, id_).timing.paused
        messages, unread = flows.first_unread(session, flows.head(session, id_).run_seq, 50)
    if as_json:
        print_json(asdict(job) | {"earlier_attempts": earlier, "messages": messages})
        return
    lines = _facts(job, paused or 0.0) | {"messages": flows.unread_text(messages, unread)}
    for attempt in earlier:
        ran = duration(attempt.finished_at - attempt.started_at)
        cause = f": {one_line(str(attempt.error))}" if attempt.error else ""
        lines[f"attempt {attempt.number}"] = f"{attempt.ending} after {ran}{cause}"
    for name, value in lines.items():
        if value:
            click.echo(f"{name:12}{printable(value)}")
    if job.error and job.error.traceback:
        click.echo("\n" + printable(job.error.traceback.rstrip(), lines=True))


def _facts(job: JobRecord, paused: float) -> dict[str, str | None]:
    ran = job.finished_at - job.started_at if job.finished_at and job.started_at else None
    names = "id", "task", "state", "queue", "priority", "label", "tenant", "lock"
    return {name: str(value) for name in names if (value := getattr(job, name)) is not None} | {
        "progress": progress(job.progress.fraction, job.progress.message) if job.progress else None,
        "arguments": _shortened(job.arguments),
        "meta": _shortened(job.meta) if len(job.meta) > 2 else None,
        "enqueued": _moment(job.enqueued_at),
        "due": _moment(job.ready_at) if job.state == "scheduled" else None,
        "started": _moment(job.started_at),
        "finished": _moment(job.finished_at),
        "ran": None if ran is None else duration(max(0.0, ran - paused)),
        "gave way": duration(paused) if ran and paused else None,
        "predicted": None if job.predicted is None else duration(job.predicted),
        "folded into": job.folded_into,
        "attempts": str(job.attempt),
        "result": _shortened(job.result) if job.state == "succeeded" and not job.error else None,
        "error": one_line(str(job.error or "")),
    }


def _shortened(json: msgspec.Raw) -> str:
    text = bytes(json).decode()
    return text if len(text) <= MAX_ARGUMENTS else f"{text[:MAX_ARGUMENTS]}... (see --json)"


def _moment(at: float | None) -> str | None:
    return None if at is None else f"{datetime.fromtimestamp(at):%Y-%m-%d %H:%M:%S}"


@jobs.command()
@click.argument("id_", metavar="ID")
@with_store
@json_option
def steps(store: Store, id_: str, as_json: bool) -> None:
    """List a flow's steps and waits, and the messages sent to it that it has yet to receive."""
    with store.db.session() as session:
        found, now = flows.steps(session, id_, plain), session.now()
    if as_json:
        print_json(found)
        return
    if not found:
        click.echo(f"Job {id_} has no steps.")
    rows = []
    for step in found:
        value = "" if step.value is None else msgspec.json.encode(step.value).decode()
        told = one_line(f"{step.error.message if step.error else value:.60}")
        when = _moment(step.started_at), duration(step.seconds(now))
        rows.append((step.number or "", step.title, step.outcome, told, *when))
    print_table(("number", "step", "state", "value", "started", "time"), rows, left=5)


@jobs.command()
@with_store
@json_option
def waiting(store: Store, as_json: bool) -> None:
    """Count the suspended flows by what they wait for. `list --waiting-for` lists them."""
    with store.db.session() as session:
        found, now = waiting_flows(session), session.now()
    if as_json:
        print_json(found)
        return
    rows = [
        (g.waiting_for, g.task, g.flows, duration(max(0.0, now - g.since))) for g in found.groups
    ]
    print_table(("waiting for", "task", "flows", "longest"), rows, left=2, whole=1)
    if not found.complete:
        click.echo("So many flows wait that only the newest were counted.")
    elif not rows:
        click.echo("No flow is waiting.")


@jobs.command()
@click.argument("id_", metavar="ID")
@click.option("--after", default=0, type=click.IntRange(0), help="The last event already read.")
@with_store
def stream(store: Store, id_: str, after: int) -> None:
    """Print the events that a job emits, each as a line of JSON, until the job has ended."""
    from sooner.client.stream import EventReader
    from sooner.client.watcher import Watcher

    for event in EventReader(Watcher(store), id_, after, plain, None).events():
        click.echo(msgspec.json.encode(event))


@jobs.command(context_settings={"ignore_unknown_options": True})  # VALUE may be -1.
@click.argument("id_", metavar="ID")
@click.argument("name")
@click.argument("value", default="null")
@click.option("--secret", is_flag=True, help="Encrypt VALUE, which must be text.")
@with_store
def send(store: Store, id_: str, name: str, value: str, secret: bool) -> None:
    """Send a job a message, which it reads with `receive(NAME)`. VALUE is JSON, such as '"yes"'."""
    try:
        msgspec.json.decode(value)
    except (ValueError, RecursionError) as error:
        raise click.UsageError(f"VALUE must be JSON, with text in double quotes: {error}") from None
    store.journals.send(id_, checks.name(name, "NAME"), message_from_json(value, secret=secret))
    click.echo(f"Sent {name!r} to job {id_}.")


_all_option = click.option("--all", "everything", is_flag=True, help="Every job that it can.")


def _narrows(selection: Selection) -> bool:
    """Whether a filter was given. An empty --label does not count: it matches nearly every job."""
    return selection not in (Selection(), Selection(label=""))


def _change(
    change: Callable[[Selection], int], selection: Selection, everything: bool, done: str, rule: str
) -> None:
    """Apply `change`. `done` is a verb like "Retried"; `rule` says why jobs may be skipped."""
    if not (everything or _narrows(selection)):
        raise click.UsageError("name the jobs by id or with a filter, or give --all")
    count = change(selection)
    click.echo(f"{done} {count:,} job(s).")
    if left := len(set(selection.ids)) - count if selection.ids else 0:
        raise click.ClickException(f"{left} job(s) were left as they were: {rule}")


@jobs.command()
@_with_selection
@_all_option
@click.option("--restart", is_flag=True, help="Forget flows' stored steps, and run them all again.")
def retry(store: Store, selection: Selection, everything: bool, restart: bool) -> None:
    """Run failed jobs again, with their retry counts reset.

    Cancelled and expired jobs run again only if you name them, by id or with --state.
    """
    if selection.ids is None and not selection.states and (everything or _narrows(selection)):
        selection = replace(selection, states=("failed",))
    rule = "a job must be failed, expired or cancelled, and its parents must not be"
    retrying = functools.partial(store.control.retry, restart=restart)
    with store.db.session() as session:
        left_failed = effect_of(session, "retry", selection).flow_ids
    _change(retrying, selection, everything, "Retried", rule)
    if left_failed:
        named = printable(" ".join(left_failed[:20])) + " ..." * (len(left_failed) > 20)
        click.echo(f"Their parent flows stay failed until they are retried too: {named}")


@jobs.command()
@_with_selection
@_all_option
def cancel(store: Store, selection: Selection, everything: bool) -> None:
    """Cancel jobs that have not finished."""
    rule = "a job that has finished cannot be cancelled"
    _change(store.control.cancel, selection, everything, "Cancelled", rule)


@jobs.command()
@_with_selection
@_all_option
def delete(store: Store, selection: Selection, everything: bool) -> None:
    """Delete finished jobs, for good."""
    rule = "a job stays until it has finished and no dependent needs it"
    _change(store.control.delete, selection, everything, "Deleted", rule)


def _with_target(command: Callable[[Store, Scope, str], None]) -> Command:
    """Require one of --queue, --task and --tenant; pass the store, which it was, and its value."""

    @with_store
    @click.option("--queue", help="A queue's name.")
    @click.option("--task", help="A task's name.")
    @click.option("--tenant", help="A tenant's name.")
    @functools.wraps(command)
    def run(store: Store, **names: str | None) -> None:
        if len(given := [scope for scope in names if names[scope] is not None]) != 1:
            raise click.UsageError("give either --queue or --task or --tenant")
        [scope] = given
        command(store, cast(Scope, scope), checks.name(names[scope], f"--{scope}"))

    return run


@jobs.command()
@_with_target
def pause(store: Store, scope: Scope, name: str) -> None:
    """Start no more jobs of a queue, a task or a tenant."""
    message = "Paused {}." if store.control.pause(scope, name) else "Already paused: {}."
    click.echo(message.format(f"{scope} {name}"))
    its_jobs = replace(Selection(), **{scope: name})
    if not store.jobs.find(its_jobs, limit=1):
        click.echo(f"No job has had that {scope} yet: check its name in `sooner status`.")


@jobs.command()
@_with_target
def resume(store: Store, scope: Scope, name: str) -> None:
    """Let the jobs of a paused queue, task or tenant start again."""
    message = "Resumed {}." if store.control.resume(scope, name) else "Not paused: {}."
    click.echo(message.format(f"{scope} {name}"))
