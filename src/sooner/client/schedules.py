"""Schedules that are made at run time: storing a call, and making a job of it at each tick."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Self

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from sooner.client.options import merged
from sooner.client.producer import InsertBatch
from sooner.client.remote import RemoteTask
from sooner.client.task import Enqueuer, Task
from sooner.codec.codecs import TYPES
from sooner.core import checks
from sooner.core.cron import Cron
from sooner.errors import InvalidArguments, InvalidInput
from sooner.store.fleet.schedules import ScheduleRow

Arguments = Mapping[str, Any] | tuple[Any, ...] | list[Any]

_FOR_ONE_JOB = ("id", "after", "at", "connection")


class Schedule(Struct, frozen=True):
    """A stored schedule. `args` are by name, and are JSON values unless the app has the task."""

    name: str
    expression: str
    tz: str
    task: str
    args: dict[str, Any]
    options: dict[str, Any]  # those that `using` gave
    next_at: datetime

    @classmethod
    def of(cls, row: ScheduleRow, task: Task[..., Any] | None) -> Self:
        args, options = map(msgspec.json.decode, (row.payload, row.options))
        args.pop(TYPES, None)
        if task:
            with suppress(InvalidArguments):  # other code stored it
                args = task.codec.by_name(*task.codec.decode(row.payload))
        return cls(*row[:4], args, options, datetime.fromtimestamp(row.next_at, UTC))


def row_for(
    name: str, cron: Cron, enqueuer: Enqueuer[..., Any] | RemoteTask, args: Arguments
) -> ScheduleRow:
    """Check the call, so that a mistake shows now and not at the first tick."""
    checks.name(name, "a schedule's name")
    if isinstance(enqueuer, RemoteTask):
        enqueuer = enqueuer.for_schedule()
    if not isinstance(enqueuer, Enqueuer):
        raise InvalidInput(f"a schedule takes a task, or app.remote(name), got {enqueuer!r}")
    if not isinstance(args, Mapping | tuple | list):
        raise InvalidInput(f"args= takes a dict of keywords or a tuple, got {type(args).__name__}")
    task, own = enqueuer.task, asdict(enqueuer.task.options)
    # One that equals the task's own is kept too: the task may change, or not be known here.
    given = {
        key: value
        for key, value in asdict(enqueuer.options).items()
        if value != own[key] or (key in enqueuer.given and key not in _FOR_ONE_JOB)
    }
    if refused := [option for option in _FOR_ONE_JOB if option in given]:
        raise InvalidInput(f"schedule {name!r} makes many jobs, so it takes no {refused[0]}=")
    call = ((), dict(args)) if isinstance(args, Mapping) else (tuple(args), {})
    payload, most = task.codec.encode(*call), task.producer.backend.max_payload
    if len(payload) > most:
        raise InvalidArguments(
            f"cannot schedule {task.name}: its arguments take {len(payload):,} bytes, and the"
            f" limit is {most:,}"
        )
    options = msgspec.json.encode(given).decode()
    return ScheduleRow(name, cron.expression, cron.zone_name, task.name, payload.decode(), options)


def tick(task: Task[..., Any], row: ScheduleRow) -> InsertBatch:
    """Make a tick's job, with the options that the task has now."""
    options = msgspec.structs.replace(task.options, **merged({}, msgspec.json.decode(row.options)))
    try:
        call = task.codec.decode(row.payload)
    except InvalidArguments:  # like any such job, it waits for code that understands it
        return task.producer.build(task.name, options, [row.payload.encode()])
    return Enqueuer(task, options).pack([call])
