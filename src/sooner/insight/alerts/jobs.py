"""Alerts on jobs that are held, failing, stuck or in a long line."""

import shlex
from collections import defaultdict
from collections.abc import Iterator

from sooner.core.records import WorkerRecord
from sooner.insight.alerts.facts import Alert, Facts, Severity, how_long, main_state, total
from sooner.store.queries.present import SAMPLE, Waiting, in_slots, worker_state
from sooner.store.queries.ready_counts import by_tenant
from sooner.support.text import count, duration

NOTABLE_WAIT = 3.0  # seconds; a shorter line is ordinary queueing
LONG_WAIT = 60.0
OVERRUN = 10  # times its task's learned run time, and at least LONG_WAIT
MANY = 5  # failures in a minute, jobs backing off, or deferrals of one job
NAMED_TENANTS = 10  # paused ones that get an alert each
DOMINANT = 0.8  # of the ready jobs


def paused(facts: Facts) -> Iterator[Alert]:
    jobs = by_tenant(facts.waiting)
    tenants = sorted(
        (n for scope, n in facts.paused if scope == "tenant"), key=lambda n: (-jobs[n], n)
    )
    if unnamed := set(tenants[NAMED_TENANTS:]):
        lines = [line for line in facts.waiting if line.kind.tenant in unnamed]
        summary = f"{count(len(unnamed), 'more tenant')} paused: {how_long(facts, lines)}."
        advice = "`sooner jobs resume --tenant NAME` resumes one."
        yield Alert("paused", "info", summary, advice, total(lines))
    for scope, name in sorted(facts.paused - {("tenant", name) for name in unnamed}):
        lines = facts.within(scope, name)
        summary = f"{scope.capitalize()} {name} is paused: {how_long(facts, lines)}."
        advice = f"Resume it with `sooner jobs resume --{scope} {shlex.quote(name)}`."
        yield Alert(
            "paused", "warning", summary, advice, total(lines), main_state(lines), {scope: name}
        )


def gate(facts: Facts) -> Iterator[Alert]:
    for scope, name in sorted({(h.scope, h.name) for h in facts.holds if h.reason == "gate"}):
        lines = [line for line in facts.within(scope, name) if facts.is_held(line.kind)]
        if lines and (scope, name) not in facts.paused:
            summary = f"The gate on {scope} {name} is closed: {how_long(facts, lines)}."
            advice = "Relieve what the gate watches, or loosen it. More slots will not help."
            yield Alert("gate", "warning", summary, advice, total(lines), "ready", {scope: name})


def limit(facts: Facts) -> Iterator[Alert]:
    # A busy limit is often caught open, so those that workers have just reported count too.
    reported = {
        hold.name: next(
            (rule.name for rule in facts.limits.get(hold.name, ()) if not rule.per_tenant),
            f"task {hold.name}",
        )
        for hold in facts.holds
        if hold.reason == "limit"
    }
    held: defaultdict[str, list[Waiting]] = defaultdict(list)
    for line in facts.waiting:
        name = line.limit or reported.get(line.kind.task)
        if name and not facts.is_paused(line.kind) and facts.takers(line.kind):
            held[name].append(line)
    per_tenant = {rule.name for own in facts.limits.values() for rule in own if rule.per_tenant}
    for name, lines in sorted(held.items()):
        task, *more = {line.kind.task for line in lines}
        if name == f"task {task}":
            state = f"Task {task} is at its limit"
            way_out = "Raise the limit"
        else:
            state = f"Limit {name} is closed{' to some tenants' * (name in per_tenant)}"
            way_out = "Unless it is on hold, raise the limit"
        summary = f"{state}: {how_long(facts, lines)}."
        advice = f"{way_out} if what it protects can bear it. More slots will not help."
        scope = {} if more else {"task": task}
        yield Alert("limit", _by_wait(facts, lines), summary, advice, total(lines), "ready", scope)


def _by_wait(facts: Facts, lines: list[Waiting]) -> Severity:
    return "warning" if facts.now - min(line.oldest for line in lines) > LONG_WAIT else "info"


def failing(facts: Facts) -> Iterator[Alert]:
    least = "at least " if sum(facts.failures.values()) >= SAMPLE else ""
    for task, attempts in facts.failures.items():
        if attempts >= MANY:
            summary = f"Task {task} failed {least}{attempts:,} times in the last minute."
            advice = "Read its errors."
            if task not in facts.external and ("task", task) not in facts.paused:
                advice += " Pausing the task keeps its jobs from spending their retries."
            yield Alert("failing", "warning", summary, advice, attempts, None, {"task": task})


def put_off(facts: Facts) -> Iterator[Alert]:
    for each in facts.put_off:
        jobs = f"At least {count(each.jobs, 'job')} of {each.task}"
        if each.failed and each.jobs >= MANY and facts.failures.get(each.task, 0) < MANY:
            summary = f"{jobs} failed, and will be tried again."
            advice = f"Read the errors. The next try is in {duration(each.next_at - facts.now)}."
        elif not each.failed and each.attempts >= MANY:
            summary = f"{jobs} deferred, up to {each.attempts:,} times."
            advice = "Look at what the task waits for. More slots will not help."
        else:
            continue
        yield Alert("put_off", "info", summary, advice, each.jobs, "scheduled", {"task": each.task})


def overrun(facts: Facts) -> Iterator[Alert]:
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


def backlog(facts: Facts) -> Iterator[Alert]:
    """Jobs that nothing holds, and that wait all the same."""
    queues: defaultdict[str, list[Waiting]] = defaultdict(list)
    for line in facts.waiting:
        if line.state == "ready" and not line.limit and not facts.is_held(line.kind):
            queues[line.kind.queue].append(line)
    for queue, lines in queues.items():
        takers = {worker.id: worker for line in lines for worker in facts.takers(line.kind)}
        workers = [w for w in takers.values() if worker_state(w, facts.now) == "working"]
        if workers and facts.now - min(line.oldest for line in lines) > NOTABLE_WAIT:
            summary = f"Queue {queue} is behind: {how_long(facts, lines)}."
            advice, severity = _on_slots(facts, workers, lines), _by_wait(facts, lines)
            yield Alert(
                "backlog", severity, summary, advice, total(lines), "ready", {"queue": queue}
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
    ids = {worker.id for worker in workers}
    tasks = in_slots((run for run in facts.running if run.worker in ids), "task")
    most = "".join(f", above all with {task}" for task, _ in tasks.most_common(1))
    return f"Too few slots: {busy} of {slots} busy{most}. Add slots or workers."


def one_tenant(facts: Facts) -> Iterator[Alert]:
    ready = [line for line in facts.waiting if line.state == "ready"]
    if not ready or facts.now - min(line.oldest for line in ready) <= NOTABLE_WAIT:
        return
    for tenant, jobs in facts.tenants.items():
        if (
            tenant
            and ("tenant", tenant) not in facts.paused
            and jobs >= max(DOMINANT * total(ready), 10)
        ):
            running = in_slots(facts.running, "tenant")
            summary = (
                f"Tenant {tenant} has {min(1, jobs / total(ready)):.0%} of the ready jobs, "
                f"and {running[tenant]:,} of the {running.total():,} that are running."
            )
            advice = "Other tenants still get their share. If that work is not meant, cancel it."
            yield Alert("one_tenant", "info", summary, advice, jobs, "ready", {"tenant": tenant})
