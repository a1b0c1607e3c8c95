"""A job's steps, and what it is suspended for, as `why` tells them."""

from collections.abc import Iterator

import msgspec
from msgspec import Struct

from sooner import text
from sooner.store.engines.database import Session
from sooner.store.records import Progress
from sooner.store.flows.entries import EntryKind
from sooner.text import count, duration
from sooner.waits.tables import moment
from sooner.waits.terminal import labelled

MAX_SHOWN = 50  # of the latest steps
MAX_PRINTED = 20

_JOB = """
    SELECT suspended AND state IN ('blocked', 'scheduled'), attempt, finished_at IS NULL, joining,
        (SELECT count(*) FROM sooner.journal WHERE job = :seq), fraction, message
    FROM sooner.job LEFT JOIN sooner.progress ON progress.job = :seq WHERE seq = :seq
"""
_LATEST = """
    SELECT name, kind, started_at, finished_at, until, error, attempt, result IS NULL
    FROM sooner.journal WHERE job = :seq
    ORDER BY finished_at IS NULL AND attempt = :attempt DESC, started_at DESC LIMIT :limit
"""


class StoredStep(Struct):
    """A finished step, or a wait."""

    name: str  # of the function, or of the message that it waits for
    kind: EntryKind
    started_at: float
    finished_at: float | None
    until: float | None  # the end of a sleep, or the timeout of a receive
    outcome: str  # done, waiting, timed out, unfinished, or the exception that the job caught

    @property
    def title(self) -> str:
        named = {"step": self.name, "receive": f"receive {self.name!r}"}
        return named.get(self.kind, self.kind)

    def seconds(self, now: float) -> float | None:
        end = now if self.outcome == "waiting" else self.finished_at
        return None if end is None else max(0.0, end - self.started_at)


class FlowState(Struct):
    steps: list[StoredStep] = []  # the latest, oldest first
    total: int = 0  # of its steps and waits
    progress: Progress | None = None
    suspended: bool = False
    joining: int = 0  # unfinished jobs that it waits for

    @property
    def progress_text(self) -> str:
        return text.progress(self.progress.fraction, self.progress.message) if self.progress else ""

    @property
    def waits(self) -> list[StoredStep]:
        return [step for step in self.steps if step.outcome == "waiting"]


def read(session: Session, seq: int) -> FlowState | None:
    """Return None for a job that has neither stored a step nor reported progress."""
    for suspended, attempt, alive, joining, total, *reported in session.query(_JOB, seq=seq):
        progress = None if reported[0] is None else Progress(*reported)
        rows = session.query(_LATEST, seq=seq, attempt=attempt, limit=MAX_SHOWN) if total else []
        steps = []
        for name, kind, started_at, finished_at, until, error, written_by, empty in rows:
            outcome = "timed out" if kind == "receive" and empty else "done"
            if error:
                outcome = f"raised {msgspec.json.decode(error).get('type')}"
            elif finished_at is None:
                outcome = "waiting" if alive and written_by == attempt else "unfinished"
            steps.append(StoredStep(name, kind, started_at, finished_at, until, outcome))
        if steps or progress:
            steps.sort(key=lambda step: step.started_at)
            return FlowState(steps, total, progress, bool(suspended), joining)
    return None


def summary(flow: FlowState, now: float) -> str:
    def told(wait: StoredStep) -> str:
        left = None if wait.until is None else duration(max(0.0, wait.until - now))
        if wait.kind == "sleep":
            return f"a sleep that ends in {left}"
        if wait.kind == "join":
            return f"{count(flow.joining, 'job')} still to finish"
        return f"the message {wait.name!r}" + (f", which times out in {left}" if left else "")

    waits = " and ".join(list(dict.fromkeys(map(told, flow.waits)))[:3])
    return f"It is suspended, and holds no slot. It waits for {waits}."


def lines(flow: FlowState, now: float) -> Iterator[str]:
    if steps := flow.steps[-MAX_PRINTED:]:
        yield "Steps" + (f", the last {len(steps)} of {flow.total:,}" * (flow.total > len(steps)))
    for step in steps:
        took = f" {duration(step.seconds(now))}"
        how = {"done": f"took{took}", "waiting": f"has waited{took}", "unfinished": "did not end"}
        told = f"{step.title} {how.get(step.outcome, f'{step.outcome} after{took}')}"
        yield labelled(moment(step.started_at, "%H:%M:%S"), told, 14)
