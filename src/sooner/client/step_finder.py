"""Finding a call's stored step once a retry has taken the task down another path.

A retry runs a step again whose exception the task had caught, and so does a resume that cannot find
the exception's class. If it now works, the task may skip a fallback or make more calls, so later
calls' counts no longer say which is which. A call's path stands for the exceptions that came before
it, and a step of another path is known by its arguments.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Iterable
from functools import cached_property

from sooner.client.step_keys import digests_of
from sooner.store.steps import StepRecord


class StepFinder:
    def __init__(self, stored: Iterable[StepRecord]) -> None:
        self._stored = {record.key: record for record in stored}
        self._paths = {record.path for record in self._stored.values()}
        self._taken: set[str] = set()
        self._lock = threading.Lock()

    def key_of(self, key: str, path: int, arguments: str, *, varies: bool = False) -> str:
        """Return the key under which a call is stored, or is to be.

        With `varies`, this step's arguments have been seen to change, so they tell nothing.
        """
        with self._lock:
            self._taken.add(found := self._find(key, path, arguments, varies))
        return found

    def _find(self, key: str, path: int, arguments: str, varies: bool) -> str:
        if self._paths <= {path}:
            return key
        if (aside := f"{key}!{path:x}") in self._stored:
            return aside
        record, free = self._stored.get(key), key not in self._taken
        if record and free and record.path == path:
            return key
        alike = self._by_call[_series(key), arguments]
        while alike and alike[0].key in self._taken:
            alike.popleft()
        if alike and alike[0].path != path:
            return alike[0].key
        return key if free and (varies or not record or record.retried) else aside

    @cached_property
    def _by_call(self) -> defaultdict[tuple[str, str], deque[StepRecord]]:
        by_call = defaultdict[tuple[str, str], deque[StepRecord]](deque)
        for record in sorted(self._stored.values(), key=lambda record: record.started_at):
            for arguments in () if record.retried else digests_of(record):
                by_call[_series(record.key), arguments].append(record)
        return by_call


def _series(key: str) -> str:
    """Return a key without its count."""
    return key.rpartition("#")[0]
