"""Giving an order to the sets that `asyncio.as_completed` and `asyncio.wait` make.

A set of tasks is ordered by their addresses, which differ from run to run. `as_completed` may start
its tasks before a job is known to be a flow, so the name `set` is shadowed in its module.
"""

import asyncio
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from sooner.client.job import running

_AS_COMPLETED = ("as_completed", "_AsCompletedIterator.__init__")


def order_asyncios_sets() -> None:
    """Code that runs outside any job still gets plain sets."""
    vars(asyncio.tasks)["set"] = _set


def age(future: object) -> tuple[int, str]:
    """Sort tasks as they were made, or by the names that they were given."""
    name = future.get_name() if isinstance(future, asyncio.Task) else ""
    return len(name), name


class Tasks(set[Any]):
    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=age))

    def pop(self) -> Any:
        self.remove(oldest := min(super().__iter__(), key=age, default=None))
        return oldest


def _set(items: Iterable[Any] = (), /) -> Iterable[Any]:
    if (job := running.get(None)) is not None:
        caller = sys._getframe(1).f_code.co_qualname
        if caller in _AS_COMPLETED:
            return dict.fromkeys(items)
        if caller == "_wait" and job.host.is_flow:
            return Tasks(items)
    return set(items)
