"""Decides why jobs have not started. All code that says why a job waits now calls `obstacle`."""

import math
import shlex
from collections.abc import Mapping
from typing import NamedTuple

from sooner.core.limits import EVERYONE, Allowance, LimitRule
from sooner.insight.causes import NOTABLE_WAIT, TABLE, Cause, Wording
from sooner.scheduling.planner import TINY
from sooner.store.jobs.unserved import lacks_key, refusal
from sooner.store.queries.backlog import Waiting
from sooner.store.queries.present import ACTIVE, Slots, Snapshot
from sooner.support.text import count, duration, limit_name, quoted, worker_command

PICK_UP = 1.0  # a job may wait this many seconds despite a free slot before we look for a cause
FULL = 0.75  # slots count as full if this fraction of them has lately been busy
USED_UP = 0.85  # and a limit as used up at this fraction of what it allows
MARGIN = 1.1  # a limit and the slots allow about as much if they are within this factor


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


def obstacle(seen: Snapshot, jobs: Waiting, needed: Mapping[str, int] | None = None) -> Obstacle:
    """Name the one thing that must change first for these jobs to start.

    `needed` has the slots that each queue needs. It changes only the advice.
    """
    lasting = lasting_obstacle(seen, jobs)
    if jobs.state == "ready":
        # Jobs of one kind start in order, so whatever blocks the oldest blocks them all.
        line = seen.lines.get(jobs.kind, jobs)
        if not lasting and (until := seen.fills_at(line)):
            return worded("batch", "task", jobs.kind.task, left=duration(until - seen.now))
        return lasting or _limit(seen, line) or _slots(seen, line, needed)
    if lasting and jobs.overdue(seen.now):
        return lasting
    if jobs.deferred_by == "lock":
        holders = (line for line in seen.ready if line.kind.task == jobs.kind.task)
        if any(seen.now - line.oldest > NOTABLE_WAIT for line in holders):
            return worded("lock_in_line", "task", jobs.kind.task)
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
        row = "missing_key" if lacks_key(jobs.error) else "refused"
        return worded(row, "task", kind.task, refusal=example)
    if any(spec.takes_queue(kind.queue) for spec in specs):
        return worded("unserved_task", "task", kind.task, queue=kind.queue)
    dedicated = any(kind.queue in spec.avoids for spec in specs)
    return worded(
        "dedicated" if dedicated else "unserved_queue",
        "queue",
        kind.queue,
        command=worker_command(),
    )


def slots_allowed(rule: LimitRule, seconds: float, cost: float = 1.0) -> float:
    """Return how many slots a limit lets jobs of this run time and cost keep busy."""
    by_rate = rule.rate * seconds / cost if rule.rate and cost else math.inf
    return min(by_rate, rule.concurrency or math.inf)


def _full(slots: Slots) -> bool:
    """Say whether the slots are all busy, even if the reading fell between two jobs."""
    return bool(slots.total) and (
        not slots.free or (slots.active and slots.mean_busy >= FULL * slots.usable)
    )


def _limit(seen: Snapshot, line: Waiting) -> Obstacle | None:
    """Return the limit that blocks these jobs longest, or None if they only lack a free slot."""
    if not (rules := seen.limits.get(line.kind.task)):
        return None
    kind = line.kind
    allowances = (seen.allowances[rule.key(kind.tenant)] for rule in rules)
    if not (blamed := [each for each in allowances if _holds_up(seen, line, each)]):
        return None
    allowance = max(
        blamed, key=lambda it: (_closed_for(seen, line, it), _tightness(seen, line, it))
    )
    rule, closed = allowance.limit, _closed_for(seen, line, allowance)
    whose = f" for tenant {kind.tenant!r}" if rule.per_tenant and kind.tenant else ""
    headline = f"limit {rule.name} is closed{' to some tenants' * rule.per_tenant}"
    if rule.name == f"task {kind.task}":
        headline = f"{rule.name} is at its limit"
    key = (
        "limit_and_slots" if 1 / MARGIN < _tightness(seen, line, allowance) < MARGIN else "at_limit"
    )
    if allowance.held_until > allowance.now:
        for_all = seen.allowances[rule.name, EVERYONE].held_until > allowance.now
        key, headline = "hold", f"{limit_name(rule.name)} is on hold"
        headline += "" if for_all else " for some tenants"
    state = f"{limit_name(rule.name)}{whose} {_limit_state(allowance, closed)}"
    return worded(key, "limit", rule.name, state=state, closed=headline)


def _holds_up(seen: Snapshot, line: Waiting, allowance: Allowance) -> bool:
    """Say whether these jobs would start sooner without this limit."""
    kind, slots, rule = line.kind, seen.slots(line.kind), allowance.limit
    closed, tightness = _closed_for(seen, line, allowance), _tightness(seen, line, allowance)
    if allowance.held_until > allowance.now:
        return True
    if slots.consumers or not _full(slots):
        # A saturated limit may look open, if read between two starts. Blame it anyway if a worker
        # that is running other jobs has left a slot free while these jobs waited over PICK_UP.
        passed_over = slots.active and seen.now - line.oldest > PICK_UP
        # Workers record when they meet a limit, but only one that all tenants share.
        unlearned = bool(rule.rate) and kind.task not in seen.mean_runs
        may_be_met = slots.consumers or tightness > 1 or unlearned
        met = may_be_met if rule.per_tenant else kind.task in seen.lately_limited
        return closed > 0 or (passed_over and met)
    # A rate limit closes after every start, which delays nothing if no slot is free. So blame a
    # limit only if it stays closed for longer than a job runs, or has lately been used up.
    if max(NOTABLE_WAIT, seen.mean_runs.get(kind.task, 0.0)) < closed < math.inf:
        return True
    use, cost = seen.use[rule.key(kind.tenant)], seen.next_cost(line, rule)
    at_once = use.slots if use.ended else allowance.running
    if at_once >= USED_UP * (rule.concurrency or math.inf):
        return closed == math.inf or tightness > 1 / MARGIN
    if not rule.rate or allowance.debt + cost + rule.rate < (rule.burst or 0.0):
        return False
    spent = use.rate + cost / ACTIVE if use.rate or closed else 0.0
    return spent >= USED_UP * rule.rate and tightness > 1 / MARGIN


def _closed_for(seen: Snapshot, line: Waiting, allowance: Allowance) -> float:
    return allowance.opens_at(seen.next_cost(line, allowance.limit)) - allowance.now


def _tightness(seen: Snapshot, line: Waiting, allowance: Allowance) -> float:
    """Divide what the slots could do of these jobs by what a limit allows."""
    rule, run = allowance.limit, seen.mean_runs.get(line.kind.task, math.inf)
    allowed = slots_allowed(rule, run, seen.next_cost(line, rule))
    return seen.slots(line.kind).usable / allowed


def _limit_state(allowance: Allowance, closed_for: float) -> str:
    if closed_for == math.inf:
        return f"is full, with {count(allowance.running, 'job')} running, and opens when one ends"
    if not closed_for:
        return "lets jobs start only in turn"
    on_hold = allowance.held_until - allowance.now >= closed_for
    state = "is on hold" if on_hold else "has used up its rate"
    return f"{state}, and opens in {duration(closed_for)}"


def _slots(seen: Snapshot, line: Waiting, needed: Mapping[str, int] | None) -> Obstacle:
    slots, waited = seen.slots(line.kind), seen.now - line.oldest
    busy = max(slots.busy, min(slots.total, round(slots.mean_busy)))
    # Tiny jobs are claimed ahead, so their slots look full though they are mostly empty.
    tiny = slots.pace > 10 and slots.mean_busy < min(TINY * slots.pace, FULL * slots.usable)
    if waited <= PICK_UP and (slots.free or not slots.total):
        key = "pickup"
    elif not slots.total:
        key = "consumers"
    elif slots.suspect and not slots.free:
        key = "suspect"
    elif tiny or not _full(slots):
        key = "other_jobs" if slots.active else "idle"
    elif slots.usable < slots.total and busy < slots.total:
        key = "reserved"
    else:
        specs = [worker.spec for worker in slots.open.values()]
        shared = (n for q, n in (needed or {}).items() if any(s.takes_queue(q) for s in specs))
        key = "enough_slots" if needed and sum(shared) <= slots.total else "slots"
    # With no majority, the commonest task would change at each reading.
    most = (task for task, jobs in slots.tasks.items() if 2 * jobs > slots.tasks.total())
    several = f"all {slots.total} slots that can run it are"
    return worded(
        key,
        "queue",
        line.kind.queue,
        slots_are=several if slots.total > 1 else "the slot that can run it is",
        busy=busy,
        suspect=slots.suspect,
        total=slots.total,
        mostly="".join(f", above all with {task}" for task in most),
    )
