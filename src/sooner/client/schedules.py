"""Schedules that are made at run time: the row that stores one, and what is listed of it."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Self

import msgspec
from msgspec import Struct

from sooner.client.task import Enqueuer, Task
from sooner.codec.codecs import TYPES
from sooner.core import checks
from sooner.core.cron import Cron
from sooner.errors import InvalidInput
from sooner.store.fleet.schedules import ScheduleRow

Arguments = Mapping[str, Any] | tuple[Any, ...] | list[Any]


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
            with suppress(InvalidInput):  # another version of the task may have stored it
                args = task.codec.by_name(*task.codec.decode(row.payload))
        return cls(*row[:4], args, options, datetime.fromtimestamp(row.next_at, UTC))


def row_for(name: str, cron: Cron, enqueuer: Enqueuer[..., Any], args: Arguments) -> ScheduleRow:
    """Build a schedule's row. Its arguments are checked now, not when it first fires."""
    checks.name(name, "a schedule's name")
    if not isinstance(enqueuer, Enqueuer):
        raise InvalidInput(f"a schedule takes a task, or app.remote(name), got {enqueuer!r}")
    if not isinstance(args, Mapping | tuple | list):
        raise InvalidInput(f"args= takes a dict of keywords or a tuple, got {type(args).__name__}")
    call = ((), dict(args)) if isinstance(args, Mapping) else (tuple(args), {})
    return ScheduleRow(name, cron.expression, cron.zone_name, *enqueuer.stored_call(*call))
