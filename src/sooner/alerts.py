"""What holds jobs at this moment, worst first, each with its way out.

A cause is a function from `Facts` to alerts, listed in `CAUSES`. Commands are in backticks.
"""

import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, get_args

from msgspec import Struct

from sooner.scheduling.kind import Kind
from sooner.store.queries.present import MAX_FAILURES, HoldInForce, Running, Waiting
from sooner.store.records import Scope, State, WorkerRecord
from sooner.text import count, duration, worker_command

Severity = Literal["critical", "warning", "info"]

SILENT = 5.0  # seconds; a worker renews its lease every second
NOTABLE_WAIT = 3.0  # seconds; a shorter line is ordinary queueing
LONG_WAIT = 60.0
OVERRUN = 10  # times its task's learned run time, and at least LONG_WAIT
MANY_FAILURES = 5  # in a minute
DOMINANT = 0.8  # of the ready jobs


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
    workers: list[WorkerRecord]
    paused: set[tuple[Scope, str]]
    holds: list[HoldInForce]
    slowest: dict[str, float]  # by task: the learned run time of its slowest kind
    failures: dict[str, int]  # by task: attempts in the last minute
    tenants: dict[str, int]  # the ready jobs of the busiest
    external: dict[str, str]  # by task that is only recorded here: the other queue that runs it
    used: bool  # whether the store has ever had a job

    def takers(self, kind: Kind) -> list[WorkerRecord]:
        return [w for w in self.workers if w.spec.serves(kind) and w.stopping_at is None]

    def within(self, scope: str, name: str) -> list[Waiting]:
        return [line for line in self.waiting if getattr(line.kind, scope, None) == name]

    def is_held(self, kind: Kind) -> bool:
        """Whether a pause, a gate or a limit keeps these jobs from every worker."""
        names = {(scope, getattr(kind, scope)) for scope in ("queue", "task")}
        holds = [hold for hold in self.holds if (hold.scope, hold.name) in names]
        gated = {hold.worker for hold in holds if hold.reason == "gate"}
        return (
            not names.isdisjoint(self.paused)
            or any(hold.reason != "gate" for hold in holds)
            or all(worker.id in gated for worker in self.takers(kind))
        )


def alerts(facts: Facts) -> list[Alert]:
    found = [alert for cause in CAUSES.values() for alert in cause(facts)]
    severities, causes = get_args(Severity), list(CAUSES)
    return sorted(
        found, key=lambda a: (severities.index(a.severity), causes.index(a.cause), -a.jobs)
    )


def worker_state(worker: WorkerRecord, now: float) -> str:
    if now - worker.seen_at > SILENT:
        return "silent"
    return "working" if worker.stopping_at is None else "stopping"


def _total(lines: Iterable[Waiting | Running]) -> int:
    return sum(line.jobs for line in lines)


def _state(lines: list[Waiting]) -> State | None:
    return max(lines, key=lambda line: line.jobs).state if lines else None


def _waits(facts: Facts, lines: list[Waiting]) -> str:
    if not (jobs := _total(lines)):
        return "no job is waiting"
    wait = duration(max(0.0, facts.now - min(line.oldest for line in lines)))
    return f"1 job has waited {wait}" if jobs == 1 else f"{jobs:,} jobs have waited up to {wait}"


def _no_worker(facts: Facts) -> Iterator[Alert]:
    if facts.workers or not facts.used:
        return
    lines, tasks = facts.waiting, {*facts.slowest, *(line.kind.task for line in facts.waiting)}
    stuck = lines or any(run.abandoned for run in facts.running)
    summary, advice = "No worker is running", f"Start one with `{worker_command()}`."
    if tasks and tasks <= facts.external.keys():
        summary = f"No {facts.external[min(tasks)].title()} worker is reporting"
        advice = "Start one that has Sooner installed."
    summary += f": {_waits(facts, lines)}." if lines else "."
    severity: Severity = "critical" if stuck else "warning"
    yield Alert("no_worker", severity, summary, advice, _total(lines), _state(lines))


def _unserved(facts: Facts) -> Iterator[Alert]:
    groups: defaultdict[tuple[str, str], list[Waiting]] = defaultdict(list)
    staying = [worker.spec.queues for worker in facts.workers if worker.stopping_at is None]
    for line in facts.waiting if facts.workers else ():
        if not facts.takers(kind := line.kind):
            served = any(queues is None or kind.queue in queues for queues in staying)
            groups[("task", kind.task) if served else ("queue", kind.queue)].append(line)
    for (scope, name), lines in groups.items():
        advice = "Check its name, or deploy the code that defines it and restart the workers."
        if (system := lines[0].external) and all(line.external for line in lines):
            advice = f"Start a {system.title()} worker that does."
        elif scope == "queue":
            advice = f"Start one with `{worker_command()} --queue {shlex.quote(name)}`."
        summary = f"No worker takes {scope} {name}: {_waits(facts, lines)}."
        jobs, state = _total(lines), _state(lines)
        yield Alert("unserved", "critical", summary, advice, jobs, state, {scope: name})


def _abandoned(facts: Facts) -> Iterator[Alert]:
    if jobs := _total(run for run in facts.running if run.abandoned):
        summary = f"A worker died or lost touch, and left {count(jobs, 'job')} unfinished."
        advice = "Any running worker puts such jobs back in line within seconds."
        yield Alert("abandoned", "warning", summary, advice, jobs, "running")


def _silent_worker(facts: Facts) -> Iterator[Alert]:
    silent = [w for w in facts.workers if worker_state(w, facts.now) == "silent"]
    for worker in silent:
        summary = (
            f"Worker {worker.spec.name} has not been heard from for "
            f"{duration(facts.now - worker.seen_at)}, and holds {count(worker.running, 'job')}."
        )
        advice = "It is dead, frozen or cut off. Its jobs run again once their lease has run out."
        severity: Severity = "critical" if len(silent) == len(facts.workers) else "warning"
        yield Alert("silent_worker", severity, summary, advice, worker.running)


def _stopping_worker(facts: Facts) -> Iterator[Alert]:
    stopping = [w for w in facts.workers if worker_state(w, facts.now) == "stopping"]
    if stopping:
        who = (
            f"{len(stopping)} workers are" if stopping[1:] else f"Worker {stopping[0].spec.name} is"
        )
        jobs = sum(worker.running for worker in stopping)
        summary = f"{who} stopping, with {count(jobs, 'job')} still running."
        if len(stopping) < len(facts.workers):
            yield Alert("stopping_worker", "info", summary, "Other workers go on.")
        else:
            advice = f"No worker is taking new jobs. Start one with `{worker_command()}`."
            yield Alert("stopping_worker", "warning", summary, advice)


def _paused(facts: Facts) -> Iterator[Alert]:
    for scope, name in sorted(facts.paused):
        lines = facts.within(scope, name)
        summary = f"{scope.capitalize()} {name} is paused: {_waits(facts, lines)}."
        advice = f"Resume it with `sooner jobs resume --{scope} {shlex.quote(name)}`."
        yield Alert(
            "paused", "warning", summary, advice, _total(lines), _state(lines), {scope: name}
        )


def _held(facts: Facts, reason: str) -> Iterator[tuple[str, str, list[Waiting]]]:
    for scope, name in sorted({(h.scope, h.name) for h in facts.holds if h.reason == reason}):
        lines = [line for line in facts.within(scope, name) if facts.is_held(line.kind)]
        if lines and (scope, name) not in facts.paused:
            yield scope, name, lines


def _gate(facts: Facts) -> Iterator[Alert]:
    for scope, name, lines in _held(facts, "gate"):
        summary = f"The gate on {scope} {name} is closed: {_waits(facts, lines)}."
        advice = "Relieve what the gate watches, or loosen it. More slots will not help."
        yield Alert("gate", "warning", summary, advice, _total(lines), "ready", {scope: name})


def _limit(facts: Facts) -> Iterator[Alert]:
    for scope, name, lines in _held(facts, "limit"):
        summary = f"{scope.capitalize()} {name} is at its limit: {_waits(facts, lines)}."
        advice = "Raise the limit if what it protects can bear it. More slots will not help."
        severity = _by_wait(facts, lines)
        yield Alert("limit", severity, summary, advice, _total(lines), "ready", {scope: name})


def _by_wait(facts: Facts, lines: list[Waiting]) -> Severity:
    return "warning" if facts.now - min(line.oldest for line in lines) > LONG_WAIT else "info"


def _failing(facts: Facts) -> Iterator[Alert]:
    least = "at least " if sum(facts.failures.values()) >= MAX_FAILURES else ""
    for task, attempts in facts.failures.items():
        if attempts >= MANY_FAILURES:
            summary = f"Task {task} failed {least}{attempts:,} times in the last minute."
            advice = "Read its errors. Pausing the task keeps its jobs from spending their retries."
            yield Alert("failing", "warning", summary, advice, attempts, None, {"task": task})


def _overrun(facts: Facts) -> Iterator[Alert]:
    longest: dict[str, float] = {}
    for run in facts.running:
        if not run.abandoned:
            longest[run.task] = max(longest.get(run.task, 0), facts.now - run.oldest)
    for task, seconds in longest.items():
        if (usual := facts.slowest.get(task)) and seconds > max(OVERRUN * usual, LONG_WAIT):
            summary = (
                f"A job of {task} has run for {duration(seconds)}, "
                f"where {duration(usual)} is usual."
            )
            advice = "It may be stuck. A `timeout=` on the task would free its slot."
            yield Alert("overrun", "warning", summary, advice, 1, "running", {"task": task})


def _backlog(facts: Facts) -> Iterator[Alert]:
    """Jobs that nothing holds, and that wait all the same."""
    queues: defaultdict[str, list[Waiting]] = defaultdict(list)
    for line in facts.waiting:
        if line.state == "ready" and not facts.is_held(line.kind):
            queues[line.kind.queue].append(line)
    for queue, lines in queues.items():
        takers = {worker.id: worker for line in lines for worker in facts.takers(line.kind)}
        workers = [w for w in takers.values() if worker_state(w, facts.now) == "working"]
        if workers and facts.now - min(line.oldest for line in lines) > NOTABLE_WAIT:
            summary = f"Queue {queue} is behind: {_waits(facts, lines)}."
            advice, severity = _on_slots(facts, workers, lines), _by_wait(facts, lines)
            yield Alert(
                "backlog", severity, summary, advice, _total(lines), "ready", {"queue": queue}
            )


def _on_slots(facts: Facts, workers: list[WorkerRecord], lines: list[Waiting]) -> str:
    slots = sum(worker.spec.slots or 0 for worker in workers)
    busy = sum(min(worker.running, worker.spec.slots or 0) for worker in workers)
    if not slots:
        return "Its consumers are not keeping up. Add more, or let each take more jobs."
    reserved = sum(worker.spec.reserve for worker in workers)
    if all(line.kind.priority < 0 for line in lines) and 0 < slots - busy <= reserved:
        return (
            "The free slots are reserved for priority 0 and above. Lower `--reserve`, or add slots."
        )
    if busy < 0.75 * slots:  # a busy worker is often caught between two jobs
        return f"Only {busy} of {count(slots, 'slot')} are busy. A job's page says what holds it."
    tasks, ids = Counter[str](), {worker.id for worker in workers}
    for run in facts.running:
        tasks[run.task] += run.jobs * (run.worker in ids)
    most = "".join(f", above all with {task}" for task, _ in tasks.most_common(1))
    return f"Too few slots: {busy} of {slots} busy{most}. Add slots or workers."


def _one_tenant(facts: Facts) -> Iterator[Alert]:
    ready = [line for line in facts.waiting if line.state == "ready"]
    if not ready or facts.now - min(line.oldest for line in ready) <= NOTABLE_WAIT:
        return
    for tenant, jobs in facts.tenants.items():
        if tenant and jobs >= max(DOMINANT * _total(ready), 10):
            own = _total(run for run in facts.running if run.tenant == tenant)
            summary = (
                f"Tenant {tenant} has {min(1, jobs / _total(ready)):.0%} of the ready jobs, "
                f"and {own:,} of the {_total(facts.running):,} that are running."
            )
            advice = "If that work is not meant, cancel its jobs."
            yield Alert("one_tenant", "info", summary, advice, jobs, "ready", {"tenant": tenant})


# Among alerts of one severity, the earlier cause is the worse.
CAUSES: dict[str, Callable[[Facts], Iterator[Alert]]] = {
    "no_worker": _no_worker,
    "silent_worker": _silent_worker,
    "unserved": _unserved,
    "abandoned": _abandoned,
    "stopping_worker": _stopping_worker,
    "paused": _paused,
    "gate": _gate,
    "failing": _failing,
    "overrun": _overrun,
    "limit": _limit,
    "backlog": _backlog,
    "one_tenant": _one_tenant,
}
