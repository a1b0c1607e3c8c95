"""The ledger: every attempt's wait and run, in columns, whether from a store or from logs."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike

from sooner.core.limits import LimitRule
from sooner.insight.causes import Cause
from sooner.insight.report.spans import Bools, Floats, Ints, Spans

FLOOR = 0.1  # seconds: Sooner's workers are woken, and take far less unless the machine is busy
TICK = 0.002  # logs round times to a millisecond, so one run can seem to overlap the next
NOWHERE = -1  # the worker of an attempt that never started, or whose time is not known
_ROUNDING = 1e-5  # seconds by which differences of epoch times may disagree


class LedgerLine(NamedTuple):
    """The attributes by which a report or a trace groups jobs."""

    queue: str
    priority: int
    task: str
    label: str
    lane: str
    group: str = ""  # the queue's class, where the source has classes of its own
    tenant: str = ""
    refused_by: str = ""  # as a Kind's


class Worker(Struct, frozen=True):
    """Slots that existed from `since` to `until`."""

    id: int
    since: float
    until: float
    slots: int | None = None  # None if it must be inferred from how many jobs ran at once
    reserve: int = 0
    queues: frozenset[str] | None = None  # None for all
    tasks: frozenset[str] | None = None
    shares: tuple[int, ...] = ()  # a virtual worker, made of these workers' slots
    external: str | None = None  # the other queue whose worker it is
    seen: float | None = None  # when it last renewed its lease, if that still runs
    code: str = ""  # its fingerprint

    def serves(self, queue: str) -> bool:
        return self.queues is None or queue in self.queues

    def knows(self, task: str, refused_by: str = "") -> bool:
        refused = self.code and self.code in refused_by
        return not refused and (self.tasks is None or task in self.tasks)


class HoldKey(NamedTuple):
    cause: Cause
    scope: str  # "queue", "task" or "tenant"
    name: str
    worker: int = 0  # a gate holds one worker; a pause or a limit holds all


class LedgerEntry(NamedTuple):
    """One attempt as its source records it. Times are epoch seconds, and NaN stands for none."""

    job: float
    line: float
    enqueued: float
    due: float
    ready: float
    start: float  # NaN if it has not started
    end: float  # of the run, or else of the wait; the present if that is not over
    run: float  # NaN unless the run is over; less than `end - start` if it gave way meanwhile
    size: float
    worker: float
    deferred: float  # 1 if it ended by raising Defer, and 2 if in a sleep, a receive or a join
    unlisted: float  # deferrals in this wait that have no entry of their own


class Attempts(Struct):
    """Columns in order of enqueue, job and attempt, with since <= due <= ready <= start <= end."""

    job: Ints
    line: Ints
    first: Bools  # the job's first attempt
    since: Floats  # the enqueue, the end of the attempt before, or a retry by hand
    due: Floats
    gap: Ints  # the Cause of the time from `due` to `ready`
    ready: Floats
    start: Floats  # the end of the wait, even if no run followed
    started: Bools
    end: Floats
    run: Floats
    size: Floats
    worker: Ints
    unlisted: Ints

    def paused(self, rows: Ints | slice = slice(None)) -> Floats:
        """Give the seconds for which attempts lent their slots. When they did is not on record."""
        lent = np.nan_to_num(self.end[rows] - self.start[rows] - self.run[rows])
        return np.where(lent > _ROUNDING, lent, 0.0)

    def held(self, rows: Ints | slice = slice(None)) -> Floats:
        """Give the share of the time from start to end in which attempts held their slots."""
        return 1 - self.paused(rows) / np.maximum(self.end[rows] - self.start[rows], _ROUNDING)

    @classmethod
    def of(
        cls, entries: ArrayLike, retried: Floats | None = None, blocked: Floats | None = None
    ) -> Self:
        """Sort rows of `LedgerEntry`, and put each one's times in order, since clocks differ.

        A store also knows two things of each attempt. `retried` is when its job had last been
        retried by hand, which begins a new wait. `blocked` is the Cause that blocked it, or NaN.
        """
        table = np.asarray(entries, float).reshape(-1, len(LedgerEntry._fields))
        raw = dict(zip(LedgerEntry._fields, table.T, strict=True))
        order = np.lexsort((raw["start"], raw["job"], raw["enqueued"]))  # NaN sorts last

        def column(name: str) -> Floats:
            return np.asarray(raw[name][order])

        job, start, end, worker, unlisted = map(
            column, ("job", "start", "end", "worker", "unlisted")
        )
        first = np.diff(job, prepend=-1) != 0
        started = ~np.isnan(start)
        start = np.where(started, start, end)
        before = np.where(first, column("enqueued"), np.roll(end, 1))
        since = before if retried is None else np.fmax(before, retried[order])
        since = np.minimum(since, start)
        ready = np.clip(column("ready"), since, start)
        due = np.where(first, np.minimum(np.fmax(column("due"), since), ready), since)
        deferred = np.where(first, unlisted > 0, np.roll(column("deferred"), 1))
        gaps = {Cause.SUSPENDED: deferred == 2, Cause.DEFER: deferred == 1}
        by = np.full(len(order), np.nan) if blocked is None else blocked[order]
        gaps |= {Cause.LOCK: by == Cause.LOCK, Cause.DEPENDENCY: first | (by == Cause.DEPENDENCY)}
        return cls(
            job=job.astype(int),
            line=column("line").astype(int),
            first=first,
            since=since,
            due=due,
            gap=np.select([*gaps.values()], [*gaps], Cause.BACKOFF),
            ready=ready,
            start=start,
            started=started,
            end=np.maximum(end, start),
            run=np.maximum(column("run"), 0),
            size=column("size"),
            worker=np.where(started & ~np.isnan(worker), worker, NOWHERE).astype(int),
            unlisted=np.where(first, np.maximum(unlisted, 0), 0).astype(int),
        )


class Ledger(Struct, kw_only=True):
    lines: list[LedgerLine]
    attempts: Attempts
    since: float  # the window
    until: float
    floor: float = FLOOR  # the longest that a free slot may take to pick a job up
    tick: float = TICK  # by how much its times may be out
    incomplete: float = 0.0  # the share of samples that lack a run time or a count of deferrals
    margins: Floats | None = None  # for each attempt whose deferrals are untimed: see `Deferrals`
    horizon: float = -np.inf  # runs that ended before this may be missing
    workers: list[Worker] = []  # those of which there is a record
    holds: dict[HoldKey, Spans] = {}
    limits: Mapping[str, Sequence[LimitRule]] = {}  # by task
    costs: dict[int, dict[str, float]] = {}  # by job and limit, under per-tenant limits
    recorded: bool = False  # holds and absent workers are on record, as in a store
    waiting: int = 0  # jobs whose wait is not over
    folds: int | None = None  # None if the source does not record them
    skipped: int = 0  # lines of a log that are not samples
    repeated: int = 0
    source_notes: list[str] = []  # on what a log may lack, which holds for its trace too
    notes: list[str] = []
    hogged: dict[str, float] = {}  # by task: seconds that it held a shared GIL or event loop

    @property
    def hogs(self) -> dict[str, float]:
        """The tasks that hogged for long enough to matter, worst first."""
        least = max(0.5, (self.until - self.since) / 100)
        ranked = sorted(self.hogged.items(), key=lambda item: -item[1])
        return {task: seconds for task, seconds in ranked if seconds >= least}
