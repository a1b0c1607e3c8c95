"""The ledger, which holds every attempt's wait and run, whether from a store or from logs."""

from collections.abc import Mapping, Sequence
from math import nan
from typing import NamedTuple, Self

import numpy as np
from msgspec import Struct

from sooner.core.limits import LimitKey, LimitRule
from sooner.core.records import NO_CODE
from sooner.insight.causes import Cause
from sooner.insight.report.spans import Bools, Columns, Floats, Ints, Spans, columns

NOWHERE = -1  # An attempt has this worker if it never started, or if its time is not known.
_ROUNDING = 1e-5  # Differences of epoch times may be wrong by this many seconds.

# An attempt that ends in one of these ways is the cause of its job's next wait.
ENDINGS: dict[str | None, float] = {"deferred": Cause.DEFER, "suspended": Cause.SUSPENDED}


class LedgerLine(NamedTuple):
    """The attributes by which a report or a trace groups jobs."""

    queue: str
    priority: int
    task: str
    label: str
    lane: str
    group: str = ""  # The queue's class, if the source has classes of its own.
    tenant: str = ""
    refused_by: str = ""  # The `code` fingerprint of each worker that could not decode them.


class Worker(Struct, frozen=True, cache_hash=True):
    """Slots that existed from `since` to `until`."""

    id: int
    since: float
    until: float
    slots: int | None = None  # If this is None, it is inferred from how many jobs ran at once.
    reserve: int = 0
    queues: frozenset[str] | None = None  # None stands for all queues, or all tasks.
    tasks: frozenset[str] | None = None
    external: str | None = None  # The other system that the worker belongs to, such as Celery.
    code: str = ""  # A fingerprint of the worker's code.
    shares: tuple[int, ...] = ()  # If these are given, the worker is made of those workers' slots.
    avoids: frozenset[str] = frozenset()  # The queues that "all queues" leaves out.

    def takes(self, queue: str) -> bool:
        return queue not in self.avoids if self.queues is None else queue in self.queues

    def knows(self, task: str, refused_by: str) -> bool:
        refused = (self.code or NO_CODE) in refused_by
        return not refused and (self.tasks is None or task in self.tasks)


class HoldKey(NamedTuple):
    cause: Cause
    scope: str  # This is "queue", "task" or "tenant".
    name: str
    worker: int = 0  # The worker with the closed gate or the suspect; 0 for a pause or a limit.


class LedgerEntry(NamedTuple):
    """One attempt as its source records it. Times are epoch seconds, and NaN stands for none."""

    job: float
    line: float
    enqueued_at: float
    due_at: float
    ready_at: float
    started_at: float
    finished_at: float  # When the run ended, or else the wait. It is the present if neither has.
    run: float  # The seconds from start to finish, less any spent paused so that other jobs ran.
    size: float
    worker: float
    ending: float = nan  # The Cause that ENDINGS has for how the attempt ended.
    blocked: float = nan  # The Cause that the source gives for the time until it was ready.
    retried_at: float = nan  # When the job was last retried by hand, which begins a new wait.
    unlisted: float = 0  # How many deferrals in this wait have no entry of their own.
    margin: float = 0  # The possible error in those deferrals' length: see `infer_deferrals`.


class Attempts(Struct, frozen=True):
    """Columns in order of enqueue, job and attempt, with since <= due <= ready <= start <= end."""

    job: Ints
    line: Ints
    first: Bools  # This is its job's first attempt.
    since: Floats  # The wait began at the enqueue, the last attempt's end, or a retry by hand.
    due: Floats
    gap: Ints  # The Cause of the time from `due` to `ready`.
    ready: Floats
    start: Floats  # The wait ended then, even if no run followed.
    started: Bools
    end: Floats
    run: Floats
    size: Floats
    worker: Ints
    unlisted: Ints
    margin: Floats

    def paused(self, rows: Ints | slice = slice(None)) -> Floats:
        """Give the total seconds that each attempt spent paused so others could use its slot."""
        lent = np.nan_to_num(self.end[rows] - self.start[rows] - self.run[rows])
        return np.where(lent > _ROUNDING, lent, 0.0)

    def held(self, rows: Ints | slice = slice(None)) -> Floats:
        """Give the fraction of each attempt's start-to-end time in which it occupied its slot."""
        return 1 - self.paused(rows) / np.maximum(self.end[rows] - self.start[rows], _ROUNDING)

    @classmethod
    def of(cls, entries: Columns) -> Self:
        """Build sorted attempts from raw columns, clamping each row's times so none go backwards.

        A row's times come from several machines, whose clocks may disagree.
        """
        order = np.lexsort((entries["started_at"], entries["job"], entries["enqueued_at"]))

        def column(name: str) -> Floats:
            return entries[name][order]

        first = np.diff(column("job"), prepend=-1) != 0
        started, end = ~np.isnan(column("started_at")), column("finished_at")
        start = np.where(started, column("started_at"), end)
        before = np.where(first, column("enqueued_at"), np.roll(end, 1))
        since = np.minimum(np.fmax(before, column("retried_at")), start)
        ready = np.clip(column("ready_at"), since, start)
        unlisted = np.where(first, np.maximum(column("unlisted"), 0), 0).astype(int)
        # Why was the job not ready? Use how its previous attempt ended, else its recorded blocker,
        # else a scheduled delay for a first attempt and retry backoff for a later one.
        ending = np.where(first, np.where(unlisted, Cause.DEFER, nan), np.roll(column("ending"), 1))
        recorded = np.where(np.isnan(ending), column("blocked"), ending)
        timer = np.where(first, Cause.SCHEDULED, Cause.BACKOFF)
        return cls(
            job=column("job").astype(int),
            line=column("line").astype(int),
            first=first,
            since=since,
            due=np.where(first, np.minimum(np.fmax(column("due_at"), since), ready), since),
            gap=np.where(np.isnan(recorded), timer, recorded).astype(int),
            ready=ready,
            start=start,
            started=started,
            end=np.maximum(end, start),
            run=np.maximum(column("run"), 0),
            size=column("size"),
            worker=np.where(started, np.fmax(column("worker"), NOWHERE), NOWHERE).astype(int),
            unlisted=unlisted,
            margin=column("margin"),
        )


class Ledger(Struct, kw_only=True):
    lines: list[LedgerLine] = []
    attempts: Attempts = Attempts.of(columns([], LedgerEntry._fields))
    since: float = 0.0  # The report covers the time from `since` to `until`.
    until: float = 0.0
    floor: float = 0.1  # A free slot may take this many seconds to pick a job up.
    tick: float = 0.002  # Rounded times may be wrong by this much, so runs can seem to overlap.
    incomplete: int = 0  # This many samples lack a run time or a count of deferrals.
    horizon: float = -np.inf  # Runs that ended before this time may be missing.
    workers: list[Worker] = []
    holds: dict[HoldKey, Spans] = {}
    limits: Mapping[str, Sequence[LimitRule]] = {}  # Each task's limits.
    own_limits: Mapping[LimitKey, LimitRule] = {}  # Tenants' own sizes of those, as they are now.
    max_waits: Mapping[str, float] = {}  # For how long each batched task's jobs wait for others.
    costs: dict[int, dict[str, float]] = {}  # What each job cost under each per-tenant limit.
    recorded: bool = False  # The source is a store, so pauses, limits and workers are on record.
    waiting: int = 0  # This many jobs are still waiting.
    folds: int | None = None  # Jobs merged into others; None if the source does not record that.
    skipped: int = 0  # This many lines of a log were not samples.
    repeated: int = 0
    source_notes: list[str] = []  # These say what a log may lack, and go with its trace too.
    notes: list[str] = []
    hogged: dict[str, float] = {}  # For how long each task kept a GIL or an event loop to itself.

    @property
    def hogs(self) -> dict[str, float]:
        """Seconds by task of blocking the GIL or event loop, worst first, omitting small totals."""
        least = max(0.5, (self.until - self.since) / 100)
        worst = sorted(self.hogged.items(), key=lambda item: -item[1])
        return {task: seconds for task, seconds in worst if seconds >= least}

    def worker_seen_in(self, rows: Ints, slots: int | None = None) -> Worker:
        """Infer an unrecorded worker's lifetime and queues from the attempts that it ran."""
        attempts = self.attempts
        queues = frozenset(self.lines[line].queue for line in np.unique(attempts.line[rows]))
        since, until = float(attempts.start[rows].min()), float(attempts.end[rows].max())
        return Worker(int(attempts.worker[rows[0]]), since, until, slots, queues=queues)
