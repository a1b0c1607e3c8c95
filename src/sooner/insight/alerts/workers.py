"""Alerts on workers that are missing, silent or stopping."""

import shlex
from collections import defaultdict
from collections.abc import Iterator

from sooner.insight.alerts.facts import Alert, Facts, Severity, how_long, main_state, total
from sooner.store.jobs.unserved import refusal
from sooner.store.queries.present import Waiting, worker_state
from sooner.support.text import count, duration, worker_command


def no_worker(facts: Facts) -> Iterator[Alert]:
    if facts.workers or not facts.used:
        return
    lines, tasks = facts.waiting, {*facts.slowest, *(line.kind.task for line in facts.waiting)}
    stuck = lines or any(run.abandoned for run in facts.running)
    summary, advice = "No worker is running", f"Start one with `{worker_command()}`."
    if tasks and tasks <= facts.external.keys():
        summary = f"No {facts.external[min(tasks)].title()} worker is reporting"
        advice = "Start one that has Sooner installed."
    summary += f": {how_long(facts, lines)}." if lines else "."
    severity: Severity = "critical" if stuck else "warning"
    yield Alert("no_worker", severity, summary, advice, total(lines), main_state(lines))


def unserved(facts: Facts) -> Iterator[Alert]:
    groups: defaultdict[tuple[str, str], list[Waiting]] = defaultdict(list)
    staying = [worker.spec.queues for worker in facts.workers if worker.stopping_at is None]
    for line in facts.waiting if facts.workers else ():
        if not facts.takers(kind := line.kind) and not _is_refused(facts, line):
            served = any(queues is None or kind.queue in queues for queues in staying)
            groups[("task", kind.task) if served else ("queue", kind.queue)].append(line)
    for (scope, name), lines in groups.items():
        advice = "Check its name, or deploy the code that defines it and restart the workers."
        if (system := lines[0].external) and all(line.external for line in lines):
            advice = f"Start a {system.title()} worker that does."
        elif scope == "queue":
            advice = f"Start one with `{worker_command()} --queue {shlex.quote(name)}`."
        summary = f"No worker takes {scope} {name}: {how_long(facts, lines)}."
        jobs, state = total(lines), main_state(lines)
        yield Alert("unserved", "critical", summary, advice, jobs, state, {scope: name})


def refused(facts: Facts) -> Iterator[Alert]:
    by_task: defaultdict[str, list[Waiting]] = defaultdict(list)
    for line in facts.waiting:
        if _is_refused(facts, line):
            by_task[line.kind.task].append(line)
    for task, lines in by_task.items():
        summary = f"No worker understands some calls of {task}: {how_long(facts, lines)}."
        advice = f"In one, {cause}. " if (cause := refusal(lines[0].refusal)) else ""
        advice += "They run once a worker has the code that made them, or else expire."
        yield Alert("refused", "critical", summary, advice, total(lines), "ready", {"task": task})


def _is_refused(facts: Facts, line: Waiting) -> bool:
    """Whether workers would take these jobs, had they not refused them."""
    return not facts.takers(line.kind) and bool(facts.takers(line.kind._replace(refused_by="")))


def abandoned(facts: Facts) -> Iterator[Alert]:
    if jobs := total(run for run in facts.running if run.abandoned):
        summary = f"A worker died or lost touch, and left {count(jobs, 'job')} unfinished."
        advice = "Any running worker puts such jobs back in line within seconds."
        yield Alert("abandoned", "warning", summary, advice, jobs, "running")


def silent_worker(facts: Facts) -> Iterator[Alert]:
    silent = [w for w in facts.workers if worker_state(w, facts.now) == "silent"]
    for worker in silent:
        summary = (
            f"Worker {worker.spec.name} has not been heard from for "
            f"{duration(facts.now - worker.seen_at)}, and holds {count(worker.running, 'job')}."
        )
        advice = "It is dead, frozen or cut off. Its jobs run again once their lease has run out."
        severity: Severity = "critical" if len(silent) == len(facts.workers) else "warning"
        yield Alert("silent_worker", severity, summary, advice, worker.running)


def stopping_worker(facts: Facts) -> Iterator[Alert]:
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
