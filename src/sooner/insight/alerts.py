"""What keeps jobs from starting or ending at this moment, worst first, each with its way out.

Most alerts sum up the waiting jobs that have one obstacle. The rest are about workers, and about
jobs that fail or overrun. Commands are in backticks.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, get_args

from msgspec import Struct

from sooner.core.records import State
from sooner.insight.causes import NOTABLE_WAIT, TABLE, Severity, Wording
from sooner.insight.obstacles import Obstacle, no_workers, pause
from sooner.insight.snapshot import Snapshot
from sooner.store.queries.backlog import Waiting
from sooner.store.queries.present import SAMPLE, PutOff
from sooner.support.text import count, duration, worker_command

LONG_WAIT = 60.0
OVERRUN = 10  # a job overruns at so many times its task's learned run time, and past LONG_WAIT
MANY = 5  # failures in a minute, jobs backing off, or deferrals of one job
NAMED_TENANTS = 10  # so many paused tenants get an alert each
DOMINANT = 0.8  # of the ready jobs

# Among alerts of one severity, the earlier cause is the worse.
_ORDER = """
    no_worker silent_worker unserved refused abandoned stopping_worker paused gate failing overrun
    limit lock backlog put_off one_tenant
"""
CAUSES = list(dict.fromkeys([*_ORDER.split(), *(row.alert for row in TABLE.values() if row.alert)]))


class Alert(Struct):
    cause: str  # one of CAUSES
    severity: Severity
    summary: str
    advice: str
    jobs: int = 0  # how many it concerns
    state: State | None = None  # most of them are in this state, and within `scope`
    scope: dict[str, str] = {}  # a queue, a task or a tenant


class Past(NamedTuple):
    """What alerts need to know of the jobs that have already run."""

    put_off: list[PutOff]
    failures: dict[str, int]  # by task: failed attempts in the last minute
    slowest: dict[str, float]  # by task: the learned run time of its slowest kind
    external: dict[str, str]  # by task that is only recorded here: the other queue that runs it
    used: bool  # whether the store has ever had a job


def alerts(
    snapshot: Snapshot, waiting: Sequence[tuple[Waiting, Obstacle]], past: Past
) -> list[Alert]:
    found = [
        *_on_obstacles(snapshot, waiting, past),
        *_on_workers(snapshot),
        *_on_failures(snapshot, past),
        *_on_overruns(snapshot, past),
        *_on_one_tenant(snapshot),
    ]
    severities = get_args(Severity)
    return sorted(
        found, key=lambda a: (severities.index(a.severity), CAUSES.index(a.cause), -a.jobs)
    )


def _on_obstacles(
    snapshot: Snapshot, waiting: Sequence[tuple[Waiting, Obstacle]], past: Past
) -> Iterator[Alert]:
    groups: dict[tuple[Wording, tuple[str, str]], tuple[Obstacle, list[Waiting]]] = {}
    for line, found in waiting:
        if found.wording.alert:
            groups.setdefault((found.wording, found.subject), (found, []))[1].append(line)
    # A pause, or the lack of any worker, is worth an alert even while no job waits for it.
    standing = [pause(*each) for each in sorted(snapshot.paused)]
    if (
        past.used
        and not snapshot.workers
        and not any(row.alert == "no_worker" for row, _ in groups)
    ):
        theirs = past.slowest and past.slowest.keys() <= past.external.keys()
        standing.append(no_workers(past.external[min(past.slowest)] if theirs else None))
    for found in standing:
        groups.setdefault((found.wording, found.subject), (found, []))

    tenants = [key for key in groups if key[1][0] == "tenant"]
    tenants.sort(key=lambda key: (-_total(groups[key][1]), key[1]))
    if unnamed := tenants[NAMED_TENANTS:]:
        lines = [line for key in unnamed for line in groups.pop(key)[1]]
        summary = f"{count(len(unnamed), 'more tenant')} paused{_how_long(snapshot, lines)}."
        advice = "`sooner jobs resume --tenant NAME` resumes one."
        yield Alert("paused", "info", summary, advice, _total(lines))
    for found, lines in groups.values():
        if _longest_wait(snapshot, lines) >= found.wording.after:
            yield _alert(snapshot, found, lines)


def _alert(snapshot: Snapshot, found: Obstacle, lines: list[Waiting]) -> Alert:
    severity, (scope, name) = found.wording.severity, found.subject
    if severity == "info" and _longest_wait(snapshot, lines) > LONG_WAIT:
        severity = "warning"
    if severity == "critical" and not (lines or any(c.abandoned for c in snapshot.claims)):
        severity = "warning"
    if scope == "limit":  # jobs cannot be listed by limit, but they can by its only task
        name, *others = {line.kind.task for line in lines}
        scope = "" if others else "task"
    headline = found.headline
    summary = f"{headline[0].upper()}{headline[1:]}{_how_long(snapshot, lines)}."
    state = max(lines, key=lambda line: line.jobs).state if lines else None
    within = {scope: name} if scope else {}
    return Alert(found.wording.alert, severity, summary, found.advice, _total(lines), state, within)


def _on_workers(snapshot: Snapshot) -> Iterator[Alert]:
    silent, stopping = snapshot.in_state("silent"), snapshot.in_state("stopping")
    if jobs := sum(claim.abandoned for claim in snapshot.claims):
        summary = f"A worker died or lost touch, and left {count(jobs, 'job')} unfinished."
        advice = "Any running worker puts such jobs back in line within seconds."
        yield Alert("abandoned", "warning", summary, advice, jobs, "running")
    for worker in silent:
        summary = (
            f"Worker {worker.spec.name} has not been heard from for "
            f"{duration(snapshot.now - worker.seen_at)}, and holds {count(worker.running, 'job')}."
        )
        advice = "It is dead, frozen or cut off. Its jobs run again once their lease has run out."
        severity: Severity = "critical" if silent == snapshot.workers else "warning"
        yield Alert("silent_worker", severity, summary, advice, worker.running)
    if stopping:
        who = (
            f"{len(stopping)} workers are" if stopping[1:] else f"Worker {stopping[0].spec.name} is"
        )
        jobs = sum(worker.running for worker in stopping)
        summary = f"{who} stopping, with {count(jobs, 'job')} still running."
        if snapshot.in_state("working"):
            yield Alert("stopping_worker", "info", summary, "Other workers go on.")
        else:
            advice = f"No worker is taking new jobs. Start one with `{worker_command()}`."
            yield Alert("stopping_worker", "warning", summary, advice)


def _on_failures(snapshot: Snapshot, past: Past) -> Iterator[Alert]:
    least = "at least " if sum(past.failures.values()) >= SAMPLE else ""
    for task, attempts in past.failures.items():
        if attempts >= MANY:
            summary = f"Task {task} failed {least}{attempts:,} times in the last minute."
            advice = "Read its errors."
            if task not in past.external and ("task", task) not in snapshot.paused:
                advice += " Pausing the task keeps its jobs from spending their retries."
            yield Alert("failing", "warning", summary, advice, attempts, None, {"task": task})
    for each in past.put_off:
        jobs = f"At least {count(each.jobs, 'job')} of {each.task}"
        if each.failed and each.jobs >= MANY and past.failures.get(each.task, 0) < MANY:
            summary = f"{jobs} failed, and will be tried again."
            advice = f"Read the errors. The next try is in {duration(each.next_at - snapshot.now)}."
        elif not each.failed and each.attempts >= MANY:
            summary = f"{jobs} deferred, up to {each.attempts:,} times."
            advice = TABLE["defer"].advice
        else:
            continue
        yield Alert("put_off", "info", summary, advice, each.jobs, "scheduled", {"task": each.task})


def _on_overruns(snapshot: Snapshot, past: Past) -> Iterator[Alert]:
    longest: defaultdict[str, float] = defaultdict(float)
    for run in snapshot.running:
        longest[run.kind.task] = max(longest[run.kind.task], snapshot.now - run.started_at)
    for task, seconds in longest.items():
        if (usual := past.slowest.get(task)) and seconds > max(OVERRUN * usual, LONG_WAIT):
            summary = (
                f"A job of {task} has run for {duration(seconds)}, "
                f"where {duration(usual)} is usual."
            )
            advice = "It may be stuck. A `timeout=` on the task would free its slot."
            yield Alert("overrun", "warning", summary, advice, 1, "running", {"task": task})


def _on_one_tenant(snapshot: Snapshot) -> Iterator[Alert]:
    if _longest_wait(snapshot, snapshot.ready) <= NOTABLE_WAIT:
        return
    [(tenant, jobs)] = snapshot.ready_by_tenant().most_common(1)
    share = jobs / _total(snapshot.ready)
    if tenant and ("tenant", tenant) not in snapshot.paused and jobs >= 10 and share >= DOMINANT:
        running = Counter(run.kind.tenant for run in snapshot.running)
        summary = (
            f"Tenant {tenant} has {share:.0%} of the ready jobs, "
            f"and {running[tenant]:,} of the {running.total():,} that are running."
        )
        advice = "Other tenants still get their share. If that work is not meant, cancel it."
        yield Alert("one_tenant", "info", summary, advice, jobs, "ready", {"tenant": tenant})


def _total(lines: list[Waiting]) -> int:
    return sum(line.jobs for line in lines)


def _longest_wait(snapshot: Snapshot, lines: list[Waiting]) -> float:
    return max([0.0, *(snapshot.now - line.oldest for line in lines)])


def _how_long(snapshot: Snapshot, lines: list[Waiting]) -> str:
    if not (jobs := _total(lines)):
        return ""
    wait = duration(_longest_wait(snapshot, lines))
    return (
        f": 1 job has waited {wait}" if jobs == 1 else f": {jobs:,} jobs have waited up to {wait}"
    )
