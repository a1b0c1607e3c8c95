"""Forecasts from a store: of one job, of the backlog, and of the slots that each queue needs."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Literal

from msgspec import Struct

from sooner.core.kinds import Kind
from sooner.insight.forecast.backlog import Backlog
from sooner.insight.forecast.forecaster import Forecaster
from sooner.insight.forecast.model import backlog_of
from sooner.insight.forecast.playout import Target
from sooner.insight.obstacles import lasting_obstacle, obstacle
from sooner.insight.snapshot import Snapshot, snapshot
from sooner.store import Store
from sooner.store.queries import job_detail
from sooner.store.queries.backlog import Segment, ahead_of
from sooner.store.queries.job_detail import JobDetail
from sooner.support.text import duration

TARGET_WAITS = (10, 60, 600)  # seconds, for which `status` and the metrics give the slots needed
USUAL_WAIT = 60

_TOO_COMPLEX = "the backlog is too complex to forecast"


class Forecast(Struct, frozen=True):
    """Seconds from now: 0 for what has happened, and None where it cannot be known."""

    status: Literal["waiting", "running", "finished", "held", "unknown"]
    start: float | None = None
    end: float | None = None
    latest: float | None = None  # it starts by then, about nine times in ten
    reason: str = ""  # why a time is None


class Ahead(Struct):
    """Ready jobs of one task that should start first, and their predicted run time together."""

    lane: str
    task: str
    jobs: int
    seconds: float | None


class Outlook(Struct):
    forecast: Forecast
    ahead: list[Ahead] = []
    predicted: float | None = None  # its run time


class Drain(Struct, frozen=True):
    """The time until the ready jobs have ended, if no more arrive."""

    status: Literal["empty", "draining", "held", "unknown"]
    seconds: float | None = None
    held: int = 0  # ready jobs that are left out, as no worker would start them now
    reason: str = ""  # why `seconds` is None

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
    """A job that was folded into another has that one's forecast."""
    with store.db.session() as session:
        job = job_detail.find(session, job_id)
        if job.folded_into is not None and job.timing.finished_at is None:
            job = job_detail.find(session, job.folded_into)
    over = job.timing.finished_at is not None
    return (FINISHED if over else outlook(store, snapshot(store, job), job)).forecast


def outlook(store: Store, seen: Snapshot, job: JobDetail) -> Outlook:
    """Forecast a job that has not finished."""
    kind, waiting, now = job.kind, job.as_waiting(), seen.now
    backlog = backlog_of(store, seen, waiting)
    with store.db.session() as session:
        suspends, waits = job_detail.suspends(session, job), job_detail.open_waits(session, job)
        before = ahead_of(session, seen.sample, waiting, job.timing.seq)
    forecaster = Forecaster(backlog)
    times = forecaster.times
    predicted = times.estimator.estimate(kind, now) if times.known(kind) else None
    if any(claim.abandoned and claim.seq == job.timing.seq for claim in seen.claims):
        return Outlook(Forecast("held", reason="its worker is gone"), [], predicted)
    no_end = "no job of its task has finished yet" if predicted is None else ""
    if suspends:
        no_end, predicted = "its task sleeps or waits between steps", None
    if job.state == "running":
        if seen.states.get(job.timing.worker or 0) == "silent":
            no_end = "its worker is not answering"
        elapsed = now - (job.timing.started_at or now)
        left = None if no_end else times.remainder(kind, elapsed, 0.5)
        return Outlook(Forecast("running", 0.0, left, 0.0, no_end), [], predicted)
    if lasting := lasting_obstacle(seen, waiting):
        return Outlook(Forecast("held", reason=lasting.sentence), [], predicted)
    # A flow that waits for a message or for jobs is scheduled only for that wait's timeout.
    if job.state == "blocked" or "receive" in waits or "join" in waits:
        return Outlook(Forecast("unknown", reason=obstacle(seen, waiting).sentence), [], predicted)

    ready = job.state == "ready"
    if ready and (missing := before + 1 - backlog.jobs(kind)) > 0:  # the line moved as we read
        backlog.lines.setdefault(kind, []).append(Segment(missing, job.ready_at, job.ready_at))
    target = Target(kind, before, None if ready else max(now, job.ready_at))
    if (start := forecaster.start(target)) is None:
        if forecaster.gave_up:
            return Outlook(Forecast("unknown", reason=_TOO_COMPLEX), [], predicted)
        reason = "it waits behind jobs whose run time has not been learned yet"
        ahead = _by_task(forecaster, forecaster.ahead(target)) if ready else []
        return Outlook(Forecast("unknown", reason=reason), ahead, predicted)
    ahead = _by_task(forecaster, start.ahead) if ready else []
    if job.expires_at and not job.timing.attempt and job.expires_at < now + start.likely:
        return Outlook(Forecast("unknown", reason="it will likely expire first"), ahead, predicted)
    end = None if no_end else start.likely + times.mean(kind)
    latest = start.latest if start.latest < math.inf else None
    return Outlook(Forecast("waiting", start.likely, end, latest, no_end), ahead, predicted)


def drain(seen: Snapshot, backlog: Backlog) -> Drain:
    if not seen.ready:
        return Drain("empty", 0.0)
    stuck = [line.jobs for line in seen.ready if lasting_obstacle(seen, line)]
    if len(stuck) == len(seen.ready):
        return Drain("held", None, sum(stuck), "no ready job can start")
    forecaster = Forecaster(backlog)
    if (seconds := forecaster.drain()) is not None:
        return Drain("draining", seconds, sum(stuck))
    reason = _TOO_COMPLEX if forecaster.gave_up else "run times are not learned yet"
    return Drain("unknown", None, sum(stuck), reason)


def slots_needed(
    seen: Snapshot, backlog: Backlog, waits: Collection[float]
) -> dict[float, dict[str, int]]:
    """For each target wait, give the slots that each queue needs. An idle queue is left out."""
    met = {*backlog.lines, *(each.kind for each in backlog.arrivals)}
    gated = {kind for kind in met if seen.slots(kind).takers and not seen.slots(kind).open}
    # A gated queue keeps one slot, since only a worker can see its gate open.
    least = {kind.queue: 1 for kind in gated & backlog.lines.keys()}
    forecaster = Forecaster(backlog)
    return {wait: least | forecaster.slots_needed(wait, gated) for wait in waits}


def slots_needed_now(store: Store, wait: float) -> dict[str, int]:
    seen = snapshot(store)
    return slots_needed(seen, backlog_of(store, seen), [wait])[wait]


def _by_task(forecaster: Forecaster, counts: Mapping[Kind, int]) -> list[Ahead]:
    jobs, times = Counter[tuple[int, str]](), forecaster.times
    seconds: dict[tuple[int, str], float] = {}
    for kind, count in counts.items():
        jobs[key := (kind.priority, kind.task)] += count
        if times.known(kind):
            seconds[key] = seconds.get(key, 0.0) + count * times.mean(kind)
    ahead = [Ahead(str(key[0]), key[1], n, seconds.get(key)) for key, n in jobs.items() if n]
    return sorted(ahead, key=lambda each: (-(each.seconds or 0), -each.jobs))
