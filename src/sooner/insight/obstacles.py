"""Decides why jobs have not started. All code that says why a job waits now calls `obstacle`."""

import math
import shlex
from typing import NamedTuple

from sooner.core.limits import Allowance, LimitRule
from sooner.insight.causes import NOTABLE_WAIT, TABLE, Cause, Wording
from sooner.store.jobs.unserved import refusal
from sooner.store.queries.backlog import Waiting, cost_of
from sooner.store.queries.present import Snapshot
from sooner.support.text import count, duration, limit_name, quoted, worker_command

PICK_UP = 1.0  # a job may wait this many seconds despite a free slot before we look for a cause


class Obstacle(NamedTuple):
    """What keeps some jobs from starting. Jobs with the same row and subject share an alert."""

    row: Wording
    subject: tuple[str, str]  # what to act on, such as ("queue", "mail") or ("limit", "crm")
    sentence: str  # this and the next two are the row's texts, filled in
    headline: str
    advice: str

    @property
    def limit(self) -> str | None:
        return self.subject[1] if self.row.cause is Cause.LIMIT else None


def obstacle(seen: Snapshot, jobs: Waiting) -> Obstacle:
    """Name the one thing that must change first for these jobs to start."""
    lasting = lasting_obstacle(seen, jobs)
    if jobs.state == "ready":
        # Jobs of one kind start in order, so whatever blocks the oldest blocks them all.
        line = seen.lines.get(jobs.kind, jobs)
        return lasting or _limit(seen, line) or _slots(seen, line)
    if lasting and jobs.overdue(seen.now):
        return lasting
    left = jobs.oldest - seen.now
    due = f"is due in {duration(left)}" if left > 0 else f"fell due {duration(-left)} ago"
    return worded(jobs.deferred_by, "task", jobs.kind.task, due=due)


def lasting_obstacle(seen: Snapshot, jobs: Waiting) -> Obstacle | None:
    """Name what would block these jobs indefinitely even if they were ready, such as a pause."""
    slots = seen.slots(jobs.kind)
    for scope in ("queue", "task", "tenant"):
        if (scope, name := getattr(jobs.kind, scope)) in seen.paused:
            return worded("pause", scope, name)
    if not slots.takers:
        return _no_taker(seen, jobs)
    if not slots.open:
        return worded("gate", "queue", jobs.kind.queue)
    if not slots.usable and not slots.consumers:
        return worded("all_reserved", "queue", jobs.kind.queue)
    return None


def worded(key: str, scope: str, name: str, **facts: object) -> Obstacle:
    """Build an obstacle from the text templates in `TABLE[key]`, about e.g. queue `name`."""
    facts |= {scope: name, "scope": scope, "name": name, "quoted": shlex.quote(name)}
    row = TABLE[key]
    texts = row.sentence, row.headline or row.sentence, row.advice
    return Obstacle(row, (scope, name), *(text.format_map(facts) for text in texts))


def no_workers(external: str | None) -> Obstacle:
    """Report that no worker runs. `external` is their system, such as Celery, if not Sooner."""
    if external:
        return worded("none_reporting", "", "", system=external.title())
    return worded("none_running", "", "", command=worker_command())


def _no_taker(seen: Snapshot, jobs: Waiting) -> Obstacle:
    kind, specs = jobs.kind, [worker.spec for worker in seen.workers]
    if not specs:
        return no_workers(jobs.external)
    if leaving := [worker for worker in seen.workers if worker.spec.serves(kind)]:
        silence = duration(seen.now - max(worker.seen_at for worker in leaving))
        told = {"stopping": "is stopping", "silent": f"has not been heard from for {silence}"}
        states = {seen.states[worker.id] for worker in leaving}
        state = "is stopping or silent" if len(states) > 1 else told[states.pop()]
        return worded("leaving", "queue", kind.queue, state=state, command=worker_command())
    if jobs.external:
        return worded("external", "task", kind.task, queue=kind.queue, system=jobs.external.title())
    if any(spec.serves(kind._replace(refused_by="")) for spec in specs):
        reason = refusal(jobs.error)
        example = f"In one, {quoted(reason)}. " if reason else ""
        return worded("refused", "task", kind.task, refusal=example)
    if any(spec.takes_queue(kind.queue) for spec in specs):
        return worded("unserved_task", "task", kind.task, queue=kind.queue)
    return worded("unserved_queue", "queue", kind.queue, command=worker_command())


def _limit(seen: Snapshot, line: Waiting) -> Obstacle | None:
    """Return the limit that blocks these jobs longest, or None if they only lack a free slot."""
    if not (rules := seen.limits.get(line.kind.task)):
        return None

    def closed_for(allowance: Allowance) -> float:
        return allowance.opens_at(cost_of(line.costs, allowance.limit.name)) - allowance.now

    def may_be_saturated(rule: LimitRule) -> bool:
        if not rule.per_tenant:  # workers record when they meet a limit that all tenants share
            return kind.task in seen.lately_limited
        return bool(rule.rate or slots.consumers or (rule.concurrency or math.inf) < slots.total)

    kind, slots = line.kind, seen.slots(line.kind)
    allowances = (seen.allowances[rule.key(kind.tenant)] for rule in rules)
    allowance = max(allowances, key=lambda each: (closed_for(each), may_be_saturated(each.limit)))
    rule, seconds = allowance.limit, closed_for(allowance)
    if slots.free or slots.consumers:
        # A saturated limit may look open, if read between two starts. Blame it anyway if a worker
        # that is running other jobs has left a slot free while these jobs waited over PICK_UP.
        passed_over = slots.active and seen.now - line.oldest > PICK_UP
        blamed = seconds > 0 or (passed_over and may_be_saturated(rule))
    else:
        # A rate limit blocks briefly after every start, which delays nothing if no slot is free.
        blamed = seconds > NOTABLE_WAIT or allowance.running >= (rule.concurrency or math.inf)
    if not blamed:
        return None
    whose = f" for tenant {kind.tenant!r}" if rule.per_tenant and kind.tenant else ""
    closed = f"limit {rule.name} is closed{' to some tenants' * rule.per_tenant}"
    if rule.name == f"task {kind.task}":
        closed = f"{rule.name} is at its limit"
    state = f"{limit_name(rule.name)}{whose} {_limit_state(allowance, seconds)}"
    return worded("limit", "limit", rule.name, state=state, closed=closed)


def _limit_state(allowance: Allowance, closed_for: float) -> str:
    if closed_for == math.inf:
        return f"is full, with {count(allowance.running, 'job')} running, and opens when one ends"
    if not closed_for:
        return "lets jobs start only in turn"
    on_hold = allowance.held_until - allowance.now >= closed_for
    state = "is on hold" if on_hold else "has used up its rate"
    return f"{state}, and opens in {duration(closed_for)}"


def _slots(seen: Snapshot, line: Waiting) -> Obstacle:
    slots = seen.slots(line.kind)
    if slots.total and not slots.free:
        key = "reserved" if slots.busy < slots.total else "slots"
    elif seen.now - line.oldest <= PICK_UP:
        key = "pickup"
    elif not slots.total:
        key = "consumers"
    else:  # a slot looks free, but an active worker may only be between two short jobs
        key = "other_jobs" if slots.active else "idle"
    several = f"all {slots.total} slots that can run it are"
    return worded(
        key,
        "queue",
        line.kind.queue,
        slots_are=several if slots.total > 1 else "the slot that can run it is",
        slots=slots,
        mostly="".join(f", above all with {task}" for task, _ in slots.tasks.most_common(1)),
    )
