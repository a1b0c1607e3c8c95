"""Forecasts from a store: of one job, of the backlog, and of the slots that each queue needs."""

import math
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from sooner.core.kinds import Kind
from sooner.insight.forecast import starts
from sooner.insight.forecast.backlog import Backlog, Segment, backlog_of
from sooner.insight.forecast.playout import Target, TooComplex
from sooner.insight.forecast.slots import slots_needed
from sooner.insight.obstacles import lasting_obstacle, obstacle
from sooner.store import Store
from sooner.store.queries import job_detail
from sooner.store.queries.backlog import Waiting, ahead_of, jobs_in
from sooner.store.queries.job_detail import JobDetail
from sooner.store.queries.present import Snapshot
from sooner.support.text import count, duration

TARGET_WAITS = (10, 60, 600)  # `status` gives the slots needed for each of these, in seconds
USUAL_WAIT = 60

_TOO_COMPLEX = "the backlog is too complex to forecast"


class Forecast(Struct, frozen=True):
    """Times are seconds from now: 0 for what has happened, and None for what cannot be known."""

    status: Literal["waiting", "running", "finished", "held", "unknown"]
    start: float | None = None
    end: float | None = None
    latest: float | None = None  # the job starts by then, about nine times in ten
    reason: str = ""  # why a time is None


class Ahead(Struct):
    """Ready jobs of one task that should start first, and their predicted run time together."""

    lane: str
    task: str
    jobs: int = 0
    seconds: float | None = None


class Outlook(Struct):
    forecast: Forecast
    ahead: list[Ahead] = []
    predicted: float | None = None  # the job's predicted run time


class Drain(Struct, frozen=True):
    """The time until the ready jobs have ended, if no more arrive."""

    status: Literal["empty", "draining", "held", "unknown"]
    seconds: float | None = None
    held: int = 0  # ready jobs that are left out, as no worker would start them now
    reason: str = ""  # why `seconds` is None, or what else it leaves out

    @property
    def figure(self) -> str:
        return self.status if self.seconds is None else duration(self.seconds or None)

    @property
    def note(self) -> str:
        if self.status == "empty":
            return "nothing is ready"
        return self.reason or (f"but for {self.held:,} held" if self.held else "if no more arrive")


FINISHED = Outlook(Forecast("finished", 0.0, 0.0, 0.0))


def forecast(store: Store, job_id: str) -> Forecast:
    """Forecast a job's start and end. A job merged into another gets that job's forecast."""
    with store.db.session() as session:
        job = job_detail.find(session, job_id)
    if job.timing.finished_at is not None:
        return FINISHED.forecast
    if job.folded_into is not None:
        return forecast(store, job.folded_into)
    return outlook(store, Snapshot(store, job.row.kind), job).forecast


def outlook(store: Store, seen: Snapshot, job: JobDetail) -> Outlook:
    """Forecast an unfinished job's start and end, and list the jobs that should go before it."""
    row, kind, backlog = job.row, job.row.kind, backlog_of(store, seen, job.row)
    with store.db.session() as session:
        suspends, waits = job_detail.suspends(session, job), job_detail.open_waits(session, job)
        before = ahead_of(session, seen.sample, row, job.timing.seq) if row.state == "ready" else 0
    suspends |= kind.task in seen.suspending
    predicted = None if suspends else backlog.times.predicted(kind)
    no_end = "no job of its task has finished yet" if predicted is None else ""
    no_end = "its task sleeps or waits between steps" if suspends else no_end
    if row.state == "running":
        return Outlook(_running(seen, backlog, job, no_end), [], predicted)
    first = obstacle(seen, row)
    if lasting := lasting_obstacle(seen, row):
        reason = first.sentence + ("" if first == lasting else f"; besides, {lasting.sentence}")
        return Outlook(Forecast("held", reason=reason), [], predicted)
    # If a flow awaits a message or other jobs, its due time is only a timeout, not a likely start.
    if row.state == "blocked" or "receive" in waits or "join" in waits:
        return Outlook(Forecast("unknown", reason=first.sentence), [], predicted)

    ready = row.state == "ready"
    before //= backlog.call_sizes.get(kind, 1)
    if ready and (missing := before + 1 - backlog.jobs(kind)) > 0:  # jobs changed between reads
        backlog.lines.setdefault(kind, []).append(Segment(row.oldest, row.oldest, missing))
    try:
        due = None if ready else max(seen.now, row.oldest)
        likely, latest, ahead = starts.start(backlog, Target(kind, before, due))
    except TooComplex:
        return Outlook(Forecast("unknown", reason=_TOO_COMPLEX), [], predicted)
    filling = seen.fills_at(row) - seen.now
    likely, latest = max(likely, filling), max(latest, filling)
    if likely == math.inf:
        found = Forecast("unknown", reason="it waits behind jobs whose run time is not learned yet")
    elif job.expires_at and not job.timing.attempt and job.expires_at < seen.now + likely:
        found = Forecast("unknown", reason="it will likely expire first")
    else:
        end = None if no_end else likely + backlog.times.mean(kind)
        found = Forecast("waiting", likely, end, latest if latest < math.inf else None, no_end)
    return Outlook(found, _by_task(backlog, ahead) if ready else [], predicted)


def drain(seen: Snapshot, backlog: Backlog) -> Drain:
    """Forecast when the backlog is gone, unless a tenth of its work is flows or is behind locks.

    A flow comes back after each wait, and a lock lets its jobs through one by one. How long either
    takes is not learned.
    """

    def work(lines: list[Waiting]) -> float:
        return sum(line.jobs * backlog.times.mean(line.kind) for line in lines)

    ready = [line for line in seen.ready if not lasting_obstacle(seen, line)]
    soon = (line for line in seen.deferred if line.oldest < seen.now + USUAL_WAIT)
    later = (line for line in soon if line.deferred_by in ("lock", "suspension"))
    unforeseen = [line for line in later if not lasting_obstacle(seen, line)]
    unforeseen += (line for line in ready if line.kind.task in seen.suspending)
    held = jobs_in(seen.ready) - jobs_in(ready)
    these = f"{count(jobs_in(unforeseen), 'job')} behind locks or in flows that wait"
    if unforeseen and work(unforeseen) >= work(ready) / 10:
        return Drain("unknown", None, held, these)
    if not ready:
        return Drain("held", None, held, "no ready job can start") if held else Drain("empty", 0.0)
    try:
        seconds = starts.drain(backlog)
    except TooComplex:
        return Drain("unknown", None, held, _TOO_COMPLEX)
    if seconds == math.inf:
        return Drain("unknown", None, held, "run times are not learned yet")
    if starts.turnaround(backlog) > max(0.1, seconds / 4):
        return Drain("unknown", None, held, "the jobs are too short to forecast")
    return Drain("draining", seconds, held, f"but for {these}" if unforeseen and not held else "")


def slots_needed_now(store: Store, wait: float) -> dict[str, int]:
    return slots_needed(backlog_of(store, Snapshot(store)), wait)


def _running(seen: Snapshot, backlog: Backlog, job: JobDetail, no_end: str) -> Forecast:
    if any(claim.abandoned and claim.id == job.id for claim in seen.claims):
        return Forecast("held", reason="its worker is gone")
    if seen.draining_for(job.id):
        return Forecast("unknown", reason="it waits for its worker's other jobs to end")
    if seen.states.get(job.timing.worker or 0) == "silent":
        no_end = "its worker is not answering"
    elapsed = seen.now - (job.timing.started_at or seen.now)
    left = None if no_end else backlog.times.remainder(job.row.kind, elapsed, 0.5)
    return Forecast("running", 0.0, left, 0.0, no_end)


def _by_task(backlog: Backlog, counts: Mapping[Kind, int]) -> list[Ahead]:
    """Add up job counts by priority and task, and list the greatest total run time first."""
    rows: dict[tuple[int, str], Ahead] = {}
    for kind, jobs in counts.items():
        row = rows.setdefault((kind.priority, kind.task), Ahead(str(kind.priority), kind.task))
        row.jobs += jobs * backlog.call_sizes.get(kind, 1)
        if backlog.times.known(kind):
            row.seconds = (row.seconds or 0.0) + jobs * backlog.times.mean(kind)
    return sorted(rows.values(), key=lambda row: (-(row.seconds or 0), -row.jobs))
