"""What an alert is, and what alerts are worked out from."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from sooner.core.kinds import Kind
from sooner.core.records import Scope, State, WorkerRecord
from sooner.store.queries.present import HoldInForce, PutOff, Running, Waiting, scopes
from sooner.store.sharing.limits import TaskLimits
from sooner.support.text import duration

Severity = Literal["critical", "warning", "info"]


class Alert(Struct):
    cause: str  # a key of CAUSES
    severity: Severity
    summary: str
    advice: str
    jobs: int = 0  # how many it holds
    state: State | None = None  # most of them are in this state, and within `scope`
    scope: dict[str, str] = {}  # a queue, a task or a tenant


class Facts(Struct):
    now: float
    waiting: list[Waiting]
    running: list[Running]
    put_off: list[PutOff]
    workers: list[WorkerRecord]
    paused: set[tuple[Scope, str]]
    holds: list[HoldInForce]
    slowest: dict[str, float]  # by task: the learned run time of its slowest kind
    failures: dict[str, int]  # by task: attempts in the last minute
    tenants: dict[str, int]  # the ready jobs of the busiest
    limits: TaskLimits
    external: dict[str, str]  # by task that is only recorded here: the other queue that runs it
    used: bool  # whether the store has ever had a job

    def takers(self, kind: Kind) -> list[WorkerRecord]:
        return [w for w in self.workers if w.spec.serves(kind) and w.stopping_at is None]

    def within(self, scope: str, name: str) -> list[Waiting]:
        return [line for line in self.waiting if (scope, name) in scopes(line.kind)]

    def is_paused(self, kind: Kind) -> bool:
        return not self.paused.isdisjoint(scopes(kind))

    def is_held(self, kind: Kind) -> bool:
        """Whether a pause, a gate or a limit keeps these jobs from every worker."""
        holds = [hold for hold in self.holds if (hold.scope, hold.name) in scopes(kind)]
        gated = {hold.worker for hold in holds if hold.reason == "gate"}
        return (
            self.is_paused(kind)
            or any(hold.reason != "gate" for hold in holds)
            or all(worker.id in gated for worker in self.takers(kind))
        )


def total(lines: Iterable[Waiting | Running]) -> int:
    return sum(line.jobs for line in lines)


def main_state(lines: list[Waiting]) -> State | None:
    return max(lines, key=lambda line: line.jobs).state if lines else None


def how_long(facts: Facts, lines: list[Waiting]) -> str:
    if not (jobs := total(lines)):
        return "no job is waiting"
    wait = duration(max(0.0, facts.now - min(line.oldest for line in lines)))
    return f"1 job has waited {wait}" if jobs == 1 else f"{jobs:,} jobs have waited up to {wait}"
