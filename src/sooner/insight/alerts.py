"""What keeps jobs from starting or ending at this moment, worst first, each with its way out.

Most alerts sum up the waiting jobs that have one obstacle. The rest are about workers, and about
jobs that fail or overrun. Commands are in backticks.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import get_args

from msgspec import Struct

from sooner.core.kinds import Kind
from sooner.core.records import State
from sooner.insight.causes import ADVICE, NOTABLE_WAIT, TABLE, Severity, Wording
from sooner.insight.obstacles import Obstacle, no_workers, obstacle, worded
from sooner.store.queries.backlog import Waiting, by_tenant, jobs_in
from sooner.store.queries.present import MAX_FAILURES, Snapshot
from sooner.support.grouping import grouped
from sooner.support.text import count, duration, worker_command

LONG_WAIT = 60.0  # seconds
LATE_TICK = 5.0  # seconds; workers look at the schedules every second
OVERRUN = 10  # a job overruns at this many times its task's learned run time, once past LONG_WAIT
MANY = 5  # an alert needs this many recent failures, jobs in backoff, or attempts of a deferred job
NAMED_TENANTS = 10  # this many paused tenants get an alert each, and the others share one
DOMINANT = 0.8  # a tenant with this fraction of the ready jobs is pointed out
_HOLDERS = {
    "session": "The open transaction of PostgreSQL's process",
    "standby": "The standby that is fed by PostgreSQL's process",
    "prepared": "The prepared transaction",
    "slot": "The replication slot",
}

# Alerts of equal severity sort in this order. Alerts of TABLE that are not named here come last.
_ORDER = """
    no_worker silent_worker unserved refused abandoned stopping_worker missed_tick paused gate
    failing overrun limit lock backlog put_off one_tenant old_transaction
"""
CAUSES = list(dict.fromkeys([*_ORDER.split(), *(row.alert for row in TABLE.values() if row.alert)]))


class Alert(Struct):
    cause: str  # one of CAUSES
    severity: Severity
    summary: str
    advice: str
    jobs: int = 0  # how many jobs it concerns
    state: State | None = None  # the state of most of those jobs
    scope: dict[str, str] = {}  # the queue, task or tenant that they belong to
    filters: list[dict[str, str]] = []  # for a limit: filters that list only jobs that it holds


def alerts(seen: Snapshot, slowest: Mapping[str, float], needed: Mapping[str, int]) -> list[Alert]:
    """List the alerts, worst first.

    `slowest` has each task's longest predicted run time, and `needed` the slots each queue needs.
    """
    found = [*_on_obstacles(seen, slowest, needed), *_on_workers(seen), *_on_failures(seen)]
    found += [*_on_put_off(seen), *_on_overruns(seen, slowest), *_on_one_tenant(seen)]
    found += [*_on_ticks(seen), *_on_old_transaction(seen)]
    order = get_args(Severity)
    return sorted(found, key=lambda a: (order.index(a.severity), CAUSES.index(a.cause), -a.jobs))


def _on_obstacles(
    seen: Snapshot, slowest: Mapping[str, float], needed: Mapping[str, int]
) -> Iterator[Alert]:
    groups: dict[tuple[Wording, tuple[str, str]], tuple[Obstacle, list[Waiting]]] = {}

    def add(found: Obstacle, *lines: Waiting) -> None:
        groups.setdefault((found.row, found.subject), (found, []))[1].extend(lines)

    for line in seen.ready + seen.deferred:
        add(obstacle(seen, line, needed), line)
    # Alert on a pause, or on there being no worker, even if no job is waiting because of it.
    for scope, name in sorted(seen.paused):
        add(worded("pause", scope, name))
    used = seen.sample or slowest or seen.next_ticks  # an empty store needs no worker yet
    if used and not seen.workers and all(row.alert != "no_worker" for row, _ in groups):
        all_external = slowest and slowest.keys() <= seen.external.keys()
        add(no_workers(seen.external[min(slowest)] if all_external else None))

    tenants = [key for key, (found, _) in groups.items() if found.subject[0] == "tenant"]
    tenants.sort(key=lambda key: -jobs_in(groups[key][1]))
    if unnamed := tenants[NAMED_TENANTS:]:
        lines = [line for key in unnamed for line in groups.pop(key)[1]]
        summary = f"{count(len(unnamed), 'more tenant')} paused{_how_long(seen, lines)}."
        yield Alert("paused", "info", summary, ADVICE["paused_tenants"], jobs_in(lines))
    for found, lines in groups.values():
        if found.row.alert and longest_wait(seen, lines) >= found.row.after:
            yield _alert(seen, found, lines)


def _alert(seen: Snapshot, found: Obstacle, lines: list[Waiting]) -> Alert:
    severity, (scope, name) = found.row.severity, found.subject
    if severity == "info" and longest_wait(seen, lines) > LONG_WAIT:
        severity = "warning"
    if severity == "critical" and not (lines or any(claim.abandoned for claim in seen.claims)):
        severity = "warning"
    if found.limit:  # jobs cannot be listed by limit, but they can by task, if there is only one
        name, *others = {line.kind.task for line in lines}
        scope = "" if others else "task"
    summary = f"{found.headline[0].upper()}{found.headline[1:]}{_how_long(seen, lines)}."
    state = max(lines, key=lambda line: line.jobs).state if lines else None
    within = {scope: name} if scope else {}
    alert = Alert(found.row.alert, severity, summary, found.advice, jobs_in(lines), state, within)
    alert.filters = _filters_for(seen, lines) if found.limit else []
    return alert


def _filters_for(seen: Snapshot, lines: list[Waiting]) -> list[dict[str, str]]:
    """Find a few filters that list some of these ready jobs and no others, the most jobs first."""

    def filters(kind: Kind) -> list[tuple[tuple[str, str], ...]]:
        task, queue = ("task", kind.task), ("queue", kind.queue)
        own = [(task, ("tenant", kind.tenant)), (task, queue, ("tenant", kind.tenant))]
        return [(task,), (task, queue), *(own if kind.tenant else [])]

    held, found = {line.kind for line in lines}, Counter[tuple[tuple[str, str], ...]]()
    mixed = {each for line in seen.ready if line.kind not in held for each in filters(line.kind)}
    for line in lines:
        if widest := next((each for each in filters(line.kind) if each not in mixed), None):
            found[widest] += line.jobs
    return [dict(each) for each, _ in found.most_common(3)]


def _on_workers(seen: Snapshot) -> Iterator[Alert]:
    if jobs := sum(claim.abandoned for claim in seen.claims):
        summary = f"A worker died or lost touch, and left {count(jobs, 'job')} unfinished."
        yield Alert("abandoned", "warning", summary, ADVICE["abandoned"], jobs, "running")
    for worker in (silent := seen.in_state("silent")):
        silence, held = duration(seen.now - worker.seen_at), count(worker.running, "job")
        name = worker.spec.name
        summary = f"Worker {name} has not been heard from for {silence}, and holds {held}."
        severity: Severity = "critical" if silent == seen.workers else "warning"
        yield Alert("silent_worker", severity, summary, ADVICE["silent"], worker.running)
    if stopping := seen.in_state("stopping"):
        name, jobs = stopping[0].spec.name, sum(worker.running for worker in stopping)
        who = f"{len(stopping)} workers are" if stopping[1:] else f"Worker {name} is"
        summary = f"{who} stopping, with {count(jobs, 'job')} still running."
        if seen.in_state("working"):
            yield Alert("stopping_worker", "info", summary, ADVICE["some_stopping"])
        else:
            advice = ADVICE["all_stopping"].format(command=worker_command())
            yield Alert("stopping_worker", "warning", summary, advice)


def _on_failures(seen: Snapshot) -> Iterator[Alert]:
    least = "at least " if sum(seen.failures.values()) >= MAX_FAILURES else ""
    for task, attempts in seen.failures.items():
        if attempts >= MANY:
            summary = f"Task {task} failed {least}{attempts:,} times in the last minute."
            advice = ADVICE["failing"]
            if task not in seen.external and ("task", task) not in seen.paused:
                advice += ADVICE["pause_failing"]
            yield Alert("failing", "warning", summary, advice, attempts, None, {"task": task})


def _on_put_off(seen: Snapshot) -> Iterator[Alert]:
    not_due = (line for line in seen.deferred if line.oldest > seen.now)
    groups = grouped(not_due, lambda line: (line.kind.task, line.deferred_by))
    for (task, deferred_by), lines in groups.items():
        jobs, attempts = jobs_in(lines), max(line.attempts for line in lines)
        summary = f"At least {count(jobs, 'job')} of {task} "
        if deferred_by == "backoff" and jobs >= MANY > seen.failures.get(task, 0):
            summary += "failed, and will be tried again."
            left = min(line.oldest for line in lines) - seen.now
            advice = ADVICE["backing_off"].format(left=duration(left))
        elif deferred_by == "defer" and attempts >= MANY:
            summary += f"deferred, and had up to {attempts:,} attempts."
            advice = TABLE["defer"].advice
        else:
            continue
        yield Alert("put_off", "info", summary, advice, jobs, "scheduled", {"task": task})


def _on_overruns(seen: Snapshot, slowest: Mapping[str, float]) -> Iterator[Alert]:
    newest_first = sorted(seen.running, key=lambda run: -run.started_at)
    for task, ran in {run.kind.task: seen.now - run.started_at for run in newest_first}.items():
        if (usual := slowest.get(task)) and ran > max(OVERRUN * usual, LONG_WAIT):
            summary = f"A job of {task} has run for {duration(ran)}; {duration(usual)} is usual."
            advice = ADVICE["overrun"]
            yield Alert("overrun", "warning", summary, advice, 1, "running", {"task": task})


def _on_one_tenant(seen: Snapshot) -> Iterator[Alert]:
    if longest_wait(seen, seen.ready) <= NOTABLE_WAIT:
        return
    [(tenant, jobs)] = by_tenant(seen.ready).most_common(1)
    share = jobs / jobs_in(seen.ready)
    if tenant and ("tenant", tenant) not in seen.paused and jobs >= 10 and share >= DOMINANT:
        running = Counter(run.kind.tenant for run in seen.running)
        summary = (
            f"Tenant {tenant} has {share:.0%} of the ready jobs, "
            f"and {running[tenant]:,} of the {running.total():,} that are running."
        )
        flood = max((x for x in seen.ready if x.kind.tenant == tenant), key=lambda x: x.jobs).kind
        others = (line.kind for line in seen.ready if line.kind.tenant != tenant)
        rivals = (k for k in others if seen.slots(k).open.keys() & seen.slots(flood).open)
        outranks = any(kind.priority < flood.priority for kind in rivals)
        severity: Severity = "warning" if outranks else "info"
        advice = ADVICE["flood_outranks" if outranks else "flood"]
        yield Alert("one_tenant", severity, summary, advice, jobs, "ready", {"tenant": tenant})


def _on_ticks(seen: Snapshot) -> Iterator[Alert]:
    for task, due in seen.next_ticks.items():
        if (late := seen.now - due) > LATE_TICK:
            summary = f"A schedule of {task} was due {duration(late)} ago, and has made no job."
            advice = ADVICE["missed_tick"].format(command=worker_command())
            yield Alert("missed_tick", "warning", summary, advice, scope={"task": task})


def _on_old_transaction(seen: Snapshot) -> Iterator[Alert]:
    if (old := seen.old_transaction) and old.seconds > LONG_WAIT:
        whose = f"{_HOLDERS[old.kind]} {old.name}" + f" ({old.who})" * bool(old.who)
        summary = f"{whose} has kept vacuum from freeing rows for {duration(old.seconds)}."
        yield Alert("old_transaction", "warning", summary, ADVICE["old_transaction"])


def longest_wait(seen: Snapshot, lines: Sequence[Waiting]) -> float:
    return max([0.0, *(seen.now - line.oldest for line in lines)])


def _how_long(seen: Snapshot, lines: list[Waiting]) -> str:
    jobs, wait = jobs_in(lines), duration(longest_wait(seen, lines))
    if jobs > 1:
        return f": {jobs:,} jobs have waited up to {wait}"
    return f": 1 job has waited {wait}" if jobs else ""
