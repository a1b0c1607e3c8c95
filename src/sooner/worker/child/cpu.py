"""Measuring each attempt's CPU time, and how much of it kept its neighbours from running.

CPU time alone does not show a hog, since much C code lets go of the GIL. So a thread sleeps, and
sees whether it has to wait for the GIL each time that it wakes.
"""

import logging
import resource
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Generator
from time import monotonic, process_time, thread_time
from types import coroutine
from typing import Any

from sooner.core.attempts import Outcome
from sooner.support.text import duration

SAMPLE_SECONDS = 0.03
LATE_SAMPLES = 4  # in a row: on a busy machine, any holder of the GIL may lose its core for a while
LONG_WAIT_SECONDS = 0.4  # one such wait is enough: a C call that keeps the GIL
BLOCKING_SECONDS = 0.1  # between two awaits; asyncio's own bound for a slow callback
LEAST_SECONDS = 0.005  # an attempt that hogs for less than the GIL's switch interval harms nobody
WARN_SECONDS = 0.5


class _GilWatch:
    """Its thread runs only while some attempt is being measured."""

    def __init__(self) -> None:
        self._users: set[object] = set()
        self._wanted = threading.Event()
        self._wanted_at = 0.0
        self._contended = False
        self._seconds = 0.0  # for which the GIL has been contended
        threading.Thread(target=self._run, name="sooner-gil", daemon=True).start()

    def begin(self, user: object) -> float:
        self._users.add(user)
        if not self._wanted.is_set():
            self._wanted_at = monotonic()
            self._wanted.set()
        return self._seconds

    def end(self, user: object, began: float, cpu: float) -> float:
        """Return how much of `cpu` was spent while the GIL was contended."""
        self._users.discard(user)
        return cpu if self._contended else min(cpu, self._seconds - began)

    def _run(self) -> None:
        late = 0
        while True:
            before = _waits()
            if self._users:
                due = monotonic() + SAMPLE_SECONDS
                time.sleep(SAMPLE_SECONDS)
            else:
                late, self._contended, self._wanted_at = 0, False, monotonic()
                self._wanted.clear()
                if not self._users:
                    self._wanted.wait()
                due = self._wanted_at
            overrun = monotonic() - due
            # A sleep also overruns for want of a core. But a thread that wants the GIL goes back to
            # waiting, once for each switch interval.
            waited = before is None or (_waits() or 0) - before >= 2 + overrun // SAMPLE_SECONDS
            if waited and overrun >= sys.getswitchinterval():
                late += LATE_SAMPLES if overrun >= LONG_WAIT_SECONDS else 1
            else:
                late = 0
            self._contended = late >= LATE_SAMPLES
            self._seconds += (SAMPLE_SECONDS + overrun) * self._contended


def _waits() -> int | None:
    """How often this thread has blocked. Only Linux counts that."""
    if sys.platform != "linux":
        return None
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


class CpuMeter:
    """Sets `cpu` on outcomes, and `hogged` too in a process that jobs share."""

    def __init__(self) -> None:
        self.shared = False
        self._watch = _GilWatch()
        self._hogged: defaultdict[str, float] = defaultdict(float)  # by task

    def run(self, task: str, work: Callable[[], Outcome]) -> Outcome:
        began, before = self._watch.begin(work), thread_time()
        outcome = work()
        outcome.cpu = thread_time() - before
        self._note(task, outcome, self._watch.end(work, began, outcome.cpu), "held the GIL")
        return outcome

    async def arun(self, task: str, work: Callable[[], Coroutine[Any, Any, Outcome]]) -> Outcome:
        began = self._watch.begin(work)
        outcome, cpu, blocked = await _timed(work())
        outcome.cpu, hogged = cpu, max(blocked, self._watch.end(work, began, cpu))
        self._note(task, outcome, hogged, "blocked the event loop")
        return outcome

    def _note(self, task: str, outcome: Outcome, hogged: float, how: str) -> None:
        if hogged < LEAST_SECONDS or not self.shared:
            return
        outcome.hogged, before = hogged, self._hogged[task]
        self._hogged[task] += hogged
        if before < WARN_SECONDS <= before + hogged:
            logging.getLogger("sooner").warning(
                "%s has %s for %s, which slows the other jobs in its process: give it process=True",
                *(task, how, duration(before + hogged)),
            )


@coroutine
def _timed(work: Coroutine[Any, Any, Outcome]) -> Generator[Any, Any, tuple[Outcome, float, float]]:
    """Await `work`. Add up its CPU time, and its long turns on the loop."""
    cpu = blocked = 0.0
    step: Callable[[Any], Any] = work.send
    value: object = None
    while True:
        start, own, everyones = monotonic(), thread_time(), process_time()
        try:
            awaited, outcome = step(value), None
        except StopIteration as end:
            outcome = end.value
        cpu += (own := thread_time() - own)
        # A turn is also long if another thread hogs the GIL, which is not this job's doing.
        if (turn := monotonic() - start) >= BLOCKING_SECONDS:
            others = process_time() - everyones - own
            blocked += turn if others < turn / 20 else own
        if outcome is not None:
            return outcome, cpu, blocked
        try:
            step, value = work.send, (yield awaited)
        except BaseException as error:
            # Leave this frame out: a flow clears the frames of its error, which would end this one.
            inner = error.__traceback__.tb_next if error.__traceback__ else None
            step, value = work.throw, error.with_traceback(inner)
