"""Measuring each attempt's CPU time, and how much of it kept its neighbours from running.

CPU time alone does not show whether a job held others up, since much C code lets go of the GIL. So
a thread takes short sleeps, and notes whether it has to wait for the GIL each time that it wakes.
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
# The GIL counts as contended after this many late wakes in a row. Fewer prove nothing, because on
# a busy machine any holder of the GIL may lose its core for a while.
LATE_SAMPLES = 4
LONG_WAIT_SECONDS = 0.4  # A single wait this long proves it, as when a C call keeps the GIL.
BLOCKING_SECONDS = 0.1  # A job blocks the loop if it goes this long between two awaits.
LEAST_SECONDS = 0.005  # Blocking others for less than the GIL's switch interval is ignored.
WARN_SECONDS = 0.5  # The log names a task once its jobs have blocked others for this long in all.


class _GilWatch:
    """Times how long the GIL is contended, while any attempt is being measured."""

    def __init__(self) -> None:
        self._users: set[object] = set()
        self._wanted = threading.Event()
        self._wanted_at = 0.0
        self._contended = False
        self._seconds = 0.0  # How long the GIL has been contended in all.
        threading.Thread(target=self._run, name="sooner-gil", daemon=True).start()

    def begin(self, user: object) -> float:
        self._users.add(user)
        if not self._wanted.is_set():
            self._wanted_at = monotonic()
            self._wanted.set()
        return self._seconds

    def end(self, user: object, began: float, cpu: float) -> float:
        """Return how much of `cpu` was spent while other threads wanted the GIL, since `begin`."""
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
                late, self._contended, idle_at = 0, False, monotonic()
                self._wanted.clear()
                if not self._users:
                    self._wanted.wait()
                due = max(idle_at, self._wanted_at)
            overrun = monotonic() - due
            # A sleep overruns when the GIL is held, but also when no core is free. Only a wait for
            # the GIL makes a thread block repeatedly, once for each switch interval.
            waited = before is None or (_waits() or 0) - before >= 2 + overrun // SAMPLE_SECONDS
            if waited and overrun >= sys.getswitchinterval():
                late += LATE_SAMPLES if overrun >= LONG_WAIT_SECONDS else 1
            else:
                late = 0
            self._contended = late >= LATE_SAMPLES
            self._seconds += (SAMPLE_SECONDS + overrun) * self._contended


def _waits() -> int | None:
    """Return how often this thread has blocked. Only Linux counts that."""
    if sys.platform != "linux":
        return None
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


class CpuMeter:
    """Sets `cpu` on outcomes, and also `hogged` if several jobs share the process."""

    def __init__(self, *, shared: bool) -> None:
        self._shared = shared
        self._watch = _GilWatch()
        self._lock = threading.Lock()
        self._totals: defaultdict[str, float] = defaultdict(float)  # Each task's `hogged`.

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
        if hogged < LEAST_SECONDS or not self._shared:
            return
        with self._lock:
            outcome.hogged, before = hogged, self._totals[task]
            self._totals[task] += hogged
        if before < WARN_SECONDS <= before + hogged:
            logging.getLogger("sooner").warning(
                "%s has %s for %s, which slows the other jobs in its process: give it process=True",
                *(task, how, duration(before + hogged)),
            )


@coroutine
def _timed(work: Coroutine[Any, Any, Outcome]) -> Generator[Any, Any, tuple[Outcome, float, float]]:
    """Await `work`, timing each turn that it gets on the loop.

    Return its outcome, its CPU time, and the total time of the turns that blocked the loop.
    """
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
        # A turn is also long if another thread keeps the GIL, which is not this job's doing.
        if (turn := monotonic() - start) >= BLOCKING_SECONDS:
            others = process_time() - everyones - own
            blocked += turn if others < turn / 20 else own
        if outcome is not None:
            return outcome, cpu, blocked
        try:
            step, value = work.send, (yield awaited)
        except BaseException as error:
            # Drop this frame from the traceback. A flow clears the frames of an error's traceback,
            # and clearing this one would close this generator.
            inner = error.__traceback__.tb_next if error.__traceback__ else None
            step, value = work.throw, error.with_traceback(inner)
