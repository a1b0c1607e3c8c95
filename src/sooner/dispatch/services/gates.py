"""Polling a queue's gate: a user's function that says whether this worker may claim from it."""

import asyncio
import inspect
import logging
from collections.abc import Callable
from time import monotonic

from sooner.dispatch.services.service import Service

log = logging.getLogger("sooner")

CHECK_SECONDS = 0.1
TIMEOUT_SECONDS = 2.0  # a gate that has not answered for this long counts as closed


class Gate(Service):
    """Calls one predicate, and calls `on_change` when the gate may have opened or closed."""

    def __init__(
        self, queue: str, predicate: Callable[[], object], on_change: Callable[[], None]
    ) -> None:
        self._closed_as = f"the gate on queue {queue} is closed, as it"
        super().__init__(f"gate-{queue}", f"{self._closed_as} raised", CHECK_SECONDS)
        self.queue = queue
        self._predicate = predicate
        self._on_change = on_change
        self._answer: bool | None = None
        self._logged_hang = 0.0  # when the last call that was logged as hanging began

    def is_open(self) -> bool | None:
        """Return the predicate's last result: None before the first, False while a call hangs."""
        if monotonic() - (began := self.looped_at) <= TIMEOUT_SECONDS:
            return self._answer
        if began != self._logged_hang:
            self._logged_hang = began
            log.error("%s has not answered for %g s", self._closed_as, TIMEOUT_SECONDS)
        return False

    def work(self) -> float:
        is_open = False
        try:
            answer = self._predicate()
            is_open = bool(asyncio.run(answer) if inspect.iscoroutine(answer) else answer)
        finally:
            before, self._answer = self._answer, is_open
            if is_open != before or monotonic() - self.looped_at > TIMEOUT_SECONDS:
                self._on_change()
        return CHECK_SECONDS
