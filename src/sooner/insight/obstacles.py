"""Deciding why jobs have not started. Everything that names a present cause asks `obstacle`."""

import math
import shlex
from typing import NamedTuple

from sooner.core.limits import Allowance
from sooner.core.records import Scope
from sooner.insight.causes import NOTABLE_WAIT, TABLE, Cause, Wording
from sooner.insight.snapshot import Slots, Snapshot
from sooner.store.queries.backlog import Waiting
from sooner.support.text import count, duration, limit_name, worker_command

PICK_UP = 1.0  # seconds for which a job may stand beside a free slot before that needs a reason


class Obstacle(NamedTuple):
    """What keeps some jobs from starting. Jobs with the same wording and subject share an alert."""

    wording: Wording
    subject: tuple[str, str]  # what to act on, such as ("queue", "mail") or ("limit", "crm")
    facts: dict[str, object]  # these fill the wording
    lasting: bool = False  # it stays until someone acts, so no start can be forecast

    @property
    def cause(self) -> Cause:
        return self.wording.cause

    @property
    def sentence(self) -> str:
        return self.wording.sentence.format_map(self.facts)

    @property
    def headline(self) -> str:
        return self.wording.headline.format_map(self.facts) or self.sentence

    @property
    def advice(self) -> str:
        return self.wording.advice.format_map(self.facts)

    @property
    def limit(self) -> str | None:
        return self.subject[1] if self.cause is Cause.LIMIT else None


def obstacle(snapshot: Snapshot, jobs: Waiting) -> Obstacle:
    """Name the one thing that must change first for these jobs to start."""
    lasting = lasting_obstacle(snapshot, jobs)
    if jobs.state == "ready":
        return lasting or _limit(snapshot, jobs) or _slots(snapshot, jobs)
    left = jobs.oldest - snapshot.now
    # A job that is due needs only a worker to make it ready.
    if lasting and left <= 0 and (jobs.state == "scheduled" or jobs.deferred_by == "admission"):
        return lasting
    due = f"is due in {duration(left)}" if left > 0 else f"fell due {duration(-left)} ago"
    return _about(jobs, jobs.deferred_by, "task", due=due)


def lasting_obstacle(snapshot: Snapshot, jobs: Waiting) -> Obstacle | None:
    """Name what would keep these jobs from starting for ever, even if they were ready."""
    slots = snapshot.slots(jobs.kind)
    if paused := snapshot.pause_of(jobs.kind):
        return pause(*paused)
    if not slots.takers:
        found = _no_taker(snapshot, jobs)
    elif not slots.open:
        found = _about(jobs, "gate", "queue")
    elif not slots.usable and not slots.consumers:
        found = _about(jobs, "reserved", "queue")
    else:
        return None
    return found._replace(lasting=True)


def pause(scope: Scope, name: str) -> Obstacle:
    facts: dict[str, object] = {"scope": scope, "name": name, "quoted": shlex.quote(name)}
    return Obstacle(TABLE["pause"], (scope, name), facts, lasting=True)


def no_workers(external: str | None) -> Obstacle:
    """`external` names the other queue, such as Celery, whose workers are the ones missing."""
    facts: dict[str, object] = {"system": (external or "").title(), "command": worker_command()}
    return Obstacle(TABLE["none_reporting" if external else "none_running"], ("", ""), facts)


def _no_taker(snapshot: Snapshot, jobs: Waiting) -> Obstacle:
    kind, command = jobs.kind, worker_command()
    if not snapshot.workers:
        return no_workers(jobs.external)
    if leaving := [worker for worker in snapshot.workers if worker.spec.serves(kind)]:
        silence = duration(snapshot.now - max(worker.seen_at for worker in leaving))
        told = {"stopping": "is stopping", "silent": f"has not been heard from for {silence}"}
        states = {snapshot.states[worker.id] for worker in leaving}
        state = "is stopping or silent" if len(states) > 1 else told[states.pop()]
        return _about(jobs, "leaving", "queue", state=state, command=command)
    if jobs.external:
        return _about(jobs, "external", "task", system=jobs.external.title())
    if any(worker.spec.serves(kind._replace(refused_by="")) for worker in snapshot.workers):
        refusal = f"In one, {jobs.refusal}. " if jobs.refusal else ""
        return _about(jobs, "refused", "task", refusal=refusal)
    if any(kind.queue in (worker.spec.queues or [kind.queue]) for worker in snapshot.workers):
        return _about(jobs, "unserved_task", "task")
    return _about(jobs, "unserved_queue", "queue", command=command, quoted=shlex.quote(kind.queue))


def _limit(snapshot: Snapshot, jobs: Waiting) -> Obstacle | None:
    """Blame a limit only if one more slot would not let the jobs start."""
    if not (rules := snapshot.limits.get(jobs.kind.task)):
        return None
    kind, slots = jobs.kind, snapshot.slots(jobs.kind)
    costs = jobs.costs[0] if jobs.costs else {}
    allowance = max(
        (snapshot.allowances[rule.key(kind.tenant)] for rule in rules),
        key=lambda each: each.opens_at(costs.get(each.limit.name, 1.0)),
    )
    rule = allowance.limit
    closed_for = allowance.opens_at(costs.get(rule.name, 1.0)) - allowance.now
    if slots.free or slots.consumers:
        # A busy limit is often caught open, between two starts. It still shows in an active
        # worker that has left a slot free.
        blamed = closed_for > 0 or (slots.active and snapshot.now - jobs.oldest > PICK_UP)
    else:
        # Every start closes a rate for a moment, which delays nothing while no slot is free.
        blamed = closed_for > NOTABLE_WAIT or _is_full(allowance)
    if not blamed:
        return None
    whose = f" for tenant {kind.tenant!r}" if rule.per_tenant and kind.tenant else ""
    closed = f"limit {rule.name} is closed{' to some tenants' * rule.per_tenant}"
    facts: dict[str, object] = {
        "limit": limit_name(rule.name) + whose,
        "state": _limit_state(allowance, closed_for),
        "closed": f"{rule.name} is at its limit" if rule.name == f"task {kind.task}" else closed,
    }
    return Obstacle(TABLE["limit"], ("limit", rule.name), facts)


def _is_full(allowance: Allowance) -> bool:
    return allowance.running >= (allowance.limit.concurrency or math.inf)


def _limit_state(allowance: Allowance, closed_for: float) -> str:
    if closed_for == math.inf:
        return f"is full, with {count(allowance.running, 'job')} running, and opens when one ends"
    if not closed_for:
        return "lets jobs start only in turn"
    on_hold = allowance.held_until - allowance.now >= closed_for
    state = "is on hold" if on_hold else "has used up its rate"
    return f"{state}, and opens in {duration(closed_for)}"


def _slots(snapshot: Snapshot, jobs: Waiting) -> Obstacle:
    slots = snapshot.slots(jobs.kind)
    if not slots.free and slots.total:
        return _about(jobs, "reserved", "queue") if slots.busy < slots.total else _full(jobs, slots)
    if snapshot.now - jobs.oldest <= PICK_UP:
        return _about(jobs, "pickup", "queue")
    if not slots.total:
        return _about(jobs, "consumers", "queue")
    # A worker at its top speed is often caught between two jobs.
    return _full(jobs, slots) if slots.active else _about(jobs, "idle", "queue")


def _full(jobs: Waiting, slots: Slots) -> Obstacle:
    several = f"all {slots.total} slots that can run it are"
    return _about(
        jobs,
        "slots",
        "queue",
        slots_are=several if slots.total > 1 else "the slot that can run it is",
        busy=slots.busy,
        slots=slots.total,
        mostly=f", above all with {slots.main_task}" if slots.main_task else "",
    )


def _about(jobs: Waiting, row: str, scope: Scope, **facts: object) -> Obstacle:
    """Make an obstacle whose subject is the jobs' queue or task."""
    names = {"queue": jobs.kind.queue, "task": jobs.kind.task}
    return Obstacle(TABLE[row], (scope, names[scope]), {**names, **facts})
