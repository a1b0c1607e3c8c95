"""Checking gates, each on a thread of its own, so that one that hangs holds only its own queue."""

import asyncio
import inspect
import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence

log = logging.getLogger("sooner")

CHECK_SECONDS = 0.1
TIMEOUT_SECONDS = 2.0  # a gate that has not answered for this long counts as closed


class _Gate:
    def __init__(
        self, queue: str, predicate: Callable[[], object], on_change: Callable[[], None]
    ) -> None:
        self.queue = queue
        self._predicate = predicate
        self._on_change = on_change
        self._asked_at = time.monotonic()
        self._problem = ""
        self.answer: bool | None = None
        threading.Thread(target=self._watch, name=f"sooner-gate-{queue}", daemon=True).start()

    def is_open(self) -> bool:
        if time.monotonic() - self._asked_at > TIMEOUT_SECONDS + CHECK_SECONDS:
            self._log_once(f"has not answered for {TIMEOUT_SECONDS:g} s")
            self.answer = False
        return bool(self.answer)

    def _watch(self) -> None:
        while True:
            self._asked_at = time.monotonic()
            answer = self._ask()
            if answer != self.answer:
                self.answer = answer
                self._on_change()
            time.sleep(CHECK_SECONDS)

    def _ask(self) -> bool:
        try:
            answer = self._predicate()
            if inspect.iscoroutine(answer):
                answer = asyncio.run(answer)
            is_open = bool(answer)
        except BaseException as error:
            self._log_once(f"raised {type(error).__name__}", error)
            return False
        self._problem = ""
        return is_open

    def _log_once(self, problem: str, error: BaseException | None = None) -> None:
        if problem != self._problem:
            self._problem = problem
            log.error(
                "the gate on queue %s %s, so it is closed", self.queue, problem, exc_info=error
            )


class Gates:
    """`on_change` is called, from another thread, when an answer changes."""

    def __init__(
        self, gates: Mapping[str, Sequence[Callable[[], object]]], on_change: Callable[[], None]
    ) -> None:
        self._gates = [_Gate(queue, each, on_change) for queue in gates for each in gates[queue]]

    @property
    def answered(self) -> bool:
        return all(gate.answer is not None for gate in self._gates)

    def closed(self) -> set[str]:
        return {gate.queue for gate in self._gates if not gate.is_open()}
