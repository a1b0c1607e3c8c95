"""Forecasts from a store: of one job, of the backlog, and of the slots that each queue needs."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from sooner.core.kinds import Kind
from sooner.insight.forecast.forecaster import Forecaster
from sooner.insight.forecast.playout import Target
from sooner.insight.tenancy import tenancy
from sooner.scheduling.backlog import Stretch
from sooner.store import Store
from sooner.store.queries import job_detail, present
from sooner.store.queries.job_detail import JobDetail
from sooner.store.queries.present import Waiting
from sooner.store.queries.ready_jobs import Position
from sooner.store.queries.snapshot import Snapshot, awaits_event, snapshot, suspends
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


def forecast(store: Store, job_id: str) -> Forecast:
    """A job that was folded into another has that one's forecast."""
    with store.db.session() as session:
        job = job_detail.find(session, job_id)
        if job.folded_into is not None and job.timing.finished_at is None:
            job = job_detail.find(session, job.folded_into)
    return outlook(store, job).forecast


def outlook(store: Store, job: JobDetail) -> Outlook:
    if job.timing.finished_at is not None:
        return Outlook(Forecast("finished", 0.0, 0.0, 0.0))
    kind = job.kind
    position = Position(kind, job.ready_at, job.timing.seq) if job.state == "ready" else None
    seen = snapshot(store, position, also=[kind])
    forecaster, now = Forecaster(seen.backlog), seen.backlog.now
    times = forecaster.times
    predicted = times.estimator.estimate(kind, now) if times.known(kind) else None
    if job.timing.seq in seen.abandoned:
        return Outlook(Forecast("held", reason="its worker is gone"), [], predicted)
    no_end = "no job of its task has finished yet" if predicted is None else ""
    if suspends(store, job.timing.seq, job.task):
        no_end, predicted = "its task sleeps or waits between steps", None
    if job.state == "running":
        if job.timing.worker in seen.silent:
            no_end = "its worker is not answering"
        elapsed = now - (job.timing.started_at or now)
        left = None if no_end else times.remainder(kind, elapsed, 0.5)
        return Outlook(Forecast("running", 0.0, left, 0.0, no_end), [], predicted)
    if reason := _why_held(seen, kind):
        return Outlook(Forecast("held", reason=reason), [], predicted)
    if job.state == "blocked" or awaits_event(store, job.timing.seq):
        reason = "it waits for another job, a lock or a message"
        return Outlook(Forecast("unknown", reason=reason), [], predicted)

    target = Target(kind, seen.ahead, None if position else max(now, job.ready_at))
    if (start := forecaster.start(target)) is None:
        if forecaster.gave_up:
            return Outlook(Forecast("unknown", reason=_TOO_COMPLEX), [], predicted)
        reason = "it waits behind jobs whose run time has not been learned yet"
        ahead = _by_task(forecaster, forecaster.ahead(target)) if position else []
        return Outlook(Forecast("unknown", reason=reason), ahead, predicted)
    ahead = _by_task(forecaster, start.ahead) if position else []
    if job.expires_at and not job.timing.attempt and job.expires_at < now + start.likely:
        return Outlook(Forecast("unknown", reason="it will likely expire first"), ahead, predicted)
    end = None if no_end else start.likely + times.mean(kind)
    latest = start.latest if start.latest < math.inf else None
    return Outlook(Forecast("waiting", start.likely, end, latest, no_end), ahead, predicted)


def drain(seen: Snapshot) -> Drain:
    backlog = seen.backlog
    if not backlog.lines:
        return Drain("empty", 0.0)
    stuck = [kind for kind in backlog.lines if not backlog.can_start(kind)]
    held = sum(map(backlog.jobs, stuck))
    if len(stuck) == len(backlog.lines):
        return Drain("held", None, held, "no ready job can start")
    forecaster = Forecaster(backlog)
    if (seconds := forecaster.drain()) is not None:
        return Drain("draining", seconds, held)
    reason = _TOO_COMPLEX if forecaster.gave_up else "run times are not learned yet"
    return Drain("unknown", None, held, reason)


def slots_needed(
    seen: Snapshot, waiting: Collection[Waiting], waits: Collection[float]
) -> dict[float, dict[str, int]]:
    """For each target wait, the slots that each queue needs. An idle queue is left out.

    With no worker, jobs that are due never become ready, so those in `waiting` count too.
    """
    backlog = seen.backlog
    lines, queues = dict(backlog.lines), {kind.queue for kind in backlog.lines}
    for line in waiting:
        if line.state != "ready" or line.kind.queue not in queues:
            added = Stretch(line.jobs, line.oldest, line.oldest)
            lines[line.kind] = [*lines.get(line.kind, ()), added]
    met = {*lines, *(each.kind for each in backlog.arrivals)}
    gated = {kind for kind in met if seen.gated and seen.is_gated(kind)}
    held = gated | {kind for kind in met if seen.pause_of(kind)}
    # Only a worker can see a gate open.
    least = {kind.queue: 1 for kind in gated & lines.keys() if not seen.pause_of(kind)}
    forecaster = Forecaster(replace(backlog, lines=lines))
    return {wait: least | forecaster.slots_needed(wait, held) for wait in waits}


def slots_needed_now(store: Store, wait: float) -> dict[str, int]:
    paused = {name for scope, name in store.control.paused() if scope == "tenant"}
    with store.db.session() as session:
        waiting = present.overdue(session, paused, now := session.now())
    waiting += tenancy(store, [], paused, {}, now).ready
    return slots_needed(look(store, waiting), waiting, [wait])[wait]


def look(store: Store, waiting: Collection[Waiting]) -> Snapshot:
    """Take a snapshot that also covers the kinds that are due, but not ready yet."""
    return snapshot(store, also=[line.kind for line in waiting if line.state != "ready"])


def _why_held(seen: Snapshot, kind: Kind) -> str | None:
    if pause := seen.pause_of(kind):
        return f"its {pause[0]} is paused"
    if not seen.takers(kind):
        return "no worker that can run it is up"
    if seen.is_gated(kind):
        return "the gate on its queue is closed"
    if not seen.backlog.can_start(kind):
        return "every slot is reserved for priority 0 and above"
    return None


def _by_task(forecaster: Forecaster, counts: Mapping[Kind, int]) -> list[Ahead]:
    jobs, times = Counter[tuple[int, str]](), forecaster.times
    seconds: dict[tuple[int, str], float] = {}
    for kind, count in counts.items():
        jobs[key := (kind.priority, kind.task)] += count
        if times.known(kind):
            seconds[key] = seconds.get(key, 0.0) + count * times.mean(kind)
    ahead = [Ahead(str(key[0]), key[1], n, seconds.get(key)) for key, n in jobs.items() if n]
    return sorted(ahead, key=lambda each: (-(each.seconds or 0), -each.jobs))
