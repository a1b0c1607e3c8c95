"""A forecast's input: the store's present state, made small enough to simulate many times.

A line is the waiting jobs of one `Kind`. Past MAX_LINES, each task's short lines merge into one, of
the made-up tenant EVERYONE, whose weight is the number of tenants that it stands for.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, partial
from statistics import fmean, median
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from sooner.core.kinds import NO_SIZE, Kind
from sooner.core.limits import EVERYONE, Allowance, LimitKey, LimitRule
from sooner.insight.causes import Cause
from sooner.insight.forecast.run_times import RunTimes
from sooner.insight.obstacles import lasting_obstacle
from sooner.scheduling.policies import LIVE_POLICIES
from sooner.scheduling.turns import LimitGroup, Turns
from sooner.store import Store
from sooner.store.queries import present
from sooner.store.queries.backlog import Sampled, Waiting, apportion, by_tenant, cost_of, jobs_in
from sooner.store.queries.present import Running, Snapshot
from sooner.support.grouping import grouped

MAX_LINES = 150
LONG_LINE = 1 / 64  # a line with this fraction of all the jobs is never merged
PARTS = 5  # the period over which arrivals are averaged is cut into this many parts
BURST = 2.0  # a part's arrivals are capped at this many times those of the median part


class Segment(NamedTuple):
    """Jobs that follow each other in a line, and became ready evenly from `first` to `last`."""

    first: float
    last: float
    jobs: int


class Pool(Struct):
    """Workers that would take the same jobs, and so are simulated as one worker."""

    kinds: Collection[Kind]
    workers: list[int]
    slots: int = 0
    reserve: int = 0
    policy: str = "learned"


class Backlog(Struct, kw_only=True):
    """The jobs that wait, run and have lately arrived, with the workers and limits they meet."""

    now: float
    times: RunTimes
    lines: dict[Kind, list[Segment]]
    pools: Sequence[Pool]
    running: Sequence[Running] = ()
    arrivals: Sequence[Sampled] = ()
    gated: Collection[str] = ()  # queues with waiting jobs that workers' gates now keep shut
    weights: Mapping[str, float] = {}  # by tenant
    leads: dict[tuple[int, str], float] = {}  # by priority and tenant; see `present.leads`
    limits: Mapping[str, Sequence[LimitRule]] = {}  # by task
    allowances: Mapping[LimitKey, Allowance] = {}
    turns: Mapping[LimitGroup, Turns] = {}
    costs: dict[tuple[Kind, str], float] = {}  # what a kind's mean job spends of a limit's rate
    # For a batched kind, the other fields count calls, and this is how many jobs fill one.
    call_sizes: Mapping[Kind, int] = {}

    def jobs(self, kind: Kind) -> int:
        return sum(segment.jobs for segment in self.lines.get(kind, ()))

    def can_start(self, kind: Kind) -> bool:
        return any(kind in pool.kinds for pool in self.pools)

    def limits_of(self, kind: Kind) -> list[tuple[LimitRule, float]]:
        """List the limits on these jobs, each with how much of its rate one job uses.

        The tenant EVERYONE stands for many tenants, so a per-tenant limit is scaled by their count.
        """
        found, tenants = [], self.weights.get(EVERYONE, 1)
        for rule in self.limits.get(kind.task, ()):
            if rule.per_tenant and (stored := self.allowances.get(rule.key(kind.tenant))):
                rule = stored.limit  # the tenant may have sizes of its own
            sizes = {name: getattr(rule, name) for name in ("concurrency", "rate", "burst")}
            factor = tenants if rule.per_tenant and kind.tenant == EVERYONE else 1
            scaled = replace(rule, **{name: size and size * factor for name, size in sizes.items()})
            found.append((scaled, self.costs.get((kind, rule.name), 1.0)))
        return found

    def rates(self, window: float) -> dict[Kind, float]:
        """Give the recent arrivals per second of each kind of job whose run time is known.

        The last `window` seconds are cut into PARTS periods. Each is capped at BURST times the
        median period's arrivals, so that one bulk enqueue is not mistaken for a steady rate.
        """
        ages = ((max(0.0, self.now - job.enqueued_at) / window, job) for job in self.arrivals)
        recent = [(int(age * PARTS), job) for age, job in ages if age < 1]
        totals, rates = Counter[int](), defaultdict[Kind, float](float)
        for part, job in recent:
            totals[part] += job.jobs
        most = BURST * median(totals[part] for part in range(PARTS))
        for part, job in recent:
            if most and self.times.known(job.kind):
                rates[job.kind] += job.jobs * min(1.0, most / totals[part]) / window
        return {kind: rate / self.call_sizes.get(kind, 1) for kind, rate in rates.items()}


def backlog_of(store: Store, seen: Snapshot, job: Waiting | None = None) -> Backlog:
    """Build a forecast's input from the store's state. `job` is the job to forecast, if any.

    Jobs that more workers would not let start, such as paused ones, are left out.
    """

    @cache
    def held_by(kind: Kind) -> Cause | None:
        found = lasting_obstacle(seen, Waiting(kind, "ready", seen.now))
        return found.row.cause if found else None

    needs_slots = (None, Cause.NO_WORKER, Cause.RESERVED)
    waiting = [line for line in seen.due if held_by(line.kind) in needs_slots]
    arrivals = [each for each in seen.sample if held_by(each.kind) in needs_slots]
    sampled = grouped(arrivals, lambda each: each.kind)
    kinds = {*sampled, *(claim.kind for claim in seen.claims), *([job.kind] if job else [])}
    with store.db.session() as session:
        times = RunTimes(present.histories(session, kinds.union(line.kind for line in waiting)))

    def cost(line: Waiting, limit: str) -> float:
        texts = [each.costs for each in sampled[line.kind]] or [line.costs]
        return fmean(cost_of(text, limit) for text in texts)

    sizes = {kind: seen.batches[kind.task].max_size for kind in kinds if kind.task in seen.batches}
    items, waiting = _as_calls(seen, waiting, sizes, cost)
    for kind, count in items.items():
        times.resize(kind, count)
    merged = _to_merge(waiting, job, times)
    for into, parts in grouped(waiting, lambda line: merged.get(line.kind)).items():
        if into and times.known(into):
            times.blend(into, [line.kind for line in parts], [line.jobs for line in parts])
    lines, costs = defaultdict[Kind, list[Segment]](list), {}
    for line in waiting:
        kind = merged.get(line.kind, line.kind)
        lines[kind] += _segments(line, sampled[line.kind])
        for rule in seen.limits.get(kind.task, ()):
            jobs = items.get(line.kind, 1) if rule.costed else 1
            costs[kind, rule.name] = jobs * cost(line, rule.name)
    for kind in kinds.difference(lines):  # jobs of these may arrive, though none waits
        for rule in seen.limits.get(kind.task, ()) if sampled[kind] else ():
            jobs = sizes.get(kind, 1) if rule.costed else 1
            costs[kind, rule.name] = jobs * cost(Waiting(kind, "ready", seen.now), rule.name)

    kinds.update(lines)
    with store.db.session() as session:
        leads = present.leads(session, kinds)
    weights = store.shares.weights({tenant for _, tenant in leads})
    if crowd := [line for line in waiting if line.kind in merged and line.kind.tenant]:
        counted = by_tenant(crowd)  # assume the uncounted tenants have the median job count
        others = (jobs_in(crowd) - counted.total()) / median(counted.values() or [1])
        weights[EVERYONE] = max(1, len(counted) + round(others))
        if job and (own := (job.kind.priority, job.kind.tenant)) in leads:
            # Tenants with equal slot time go in arrival order, but `crowd` is simulated as one
            # tenant. If half its jobs are older than `job`, charging `job`'s tenant half a run
            # makes `job` wait for that half.
            older = jobs_in([line for line in crowd if line.oldest < job.oldest])
            level = jobs_in([line for line in crowd if line.oldest == job.oldest])
            leads[own] += times.mean(job.kind) * (older + level / 2) / jobs_in(crowd)
    return Backlog(
        now=seen.now,
        times=times,
        lines={kind: sorted(line) for kind, line in lines.items()},
        pools=_pools(seen, [kind for kind in kinds if not held_by(kind)]),
        running=[claim for claim in seen.claims if not claim.rides],
        arrivals=arrivals,
        gated={line.kind.queue for line in seen.due if held_by(line.kind) is Cause.GATE},
        weights=weights,
        leads=leads,
        limits=seen.limits,
        allowances=seen.allowances,
        turns=store.limits.turns(seen.limits, kinds) if seen.limits else {},
        costs=costs,
        call_sizes=sizes,
    )


def _as_calls(
    seen: Snapshot,
    waiting: list[Waiting],
    sizes: dict[Kind, int],
    cost: Callable[[Waiting, str], float],
) -> tuple[dict[Kind, int], list[Waiting]]:
    """Return how many items each batched line's calls will have, and the lines counted in calls.

    This lowers `sizes` to what the limits' bursts allow.
    """
    items, lines, spare = {}, [], Counter[str]()
    for line in waiting:
        if rule := seen.batches.get(task := line.kind.task):
            size = sizes[line.kind] = seen.call_size(line.kind, partial(cost, line))
            items[line.kind] = min(size, line.jobs)
            # Where tenants mix, a line first takes the places that other lines have left empty.
            calls = max(0, math.ceil((line.jobs - spare[task]) / size))
            spare[task] += (calls * size - line.jobs) * rule.mix_tenants
            line = replace(line, jobs=calls)
        lines += [line] if line.jobs else []
    return items, lines


def _segments(line: Waiting, sampled: list[Sampled]) -> list[Segment]:
    """Estimate when a group's waiting jobs became ready, from the times of a sample of them."""
    known = sorted((job.ready_at, job.jobs) for job in sampled if job.ready_at is not None)
    starts = [line.oldest, *(ready_at for ready_at, _ in known[1:])]
    counts = apportion(line.jobs, [jobs for _, jobs in known] or [1])
    segments = map(Segment, starts, starts[1:] + starts[-1:], counts)
    return [segment for segment in segments if segment.jobs]


def _to_merge(waiting: list[Waiting], job: Waiting | None, times: RunTimes) -> dict[Kind, Kind]:
    """Map each small group of waiting jobs to a merged group, if there are too many groups.

    Merging ignores label, size and tenant. The groups of `job` and its tenant are never merged.
    """

    def label(kind: Kind) -> str:
        # Among jobs with no tenant, the shorter go first, so keep apart those that go before `job`.
        # The tab keeps these labels from being any real job's.
        gap = times.mean(kind) - times.mean(job.kind) if job and not kind.tenant else 0
        return "\tshorter" if gap < 0 else "\tlonger" if gap > 0 else "\t"

    long, own = LONG_LINE * jobs_in(waiting), job and (job.kind.tenant or job.kind)
    short = [line.kind for line in waiting if line.jobs < long or not line.counted]
    return {
        kind: kind._replace(label=label(kind), size_bin=NO_SIZE, tenant=kind.tenant and EVERYONE)
        for kind in short
        if len(waiting) > MAX_LINES and own not in (kind, kind.tenant)
    }


def _pools(seen: Snapshot, kinds: list[Kind]) -> list[Pool]:
    taken = defaultdict[int, set[Kind]](set)
    for kind in kinds:
        for worker_id in seen.slots(kind).open:
            taken[worker_id].add(kind)
    background = Counter(run.worker for run in seen.running if run.kind.priority < 0)
    pools: dict[tuple[object, ...], Pool] = {}
    for worker in seen.workers:
        if own := frozenset(taken[worker.id]):
            spec = worker.spec
            policy = spec.policy if spec.policy in LIVE_POLICIES else "fifo"
            # Pool a worker with only reserved slots left separately, or low-priority jobs would
            # seem able to use those slots.
            at_reserve = spec.reserve and background[worker.id] + spec.reserve >= (spec.slots or 0)
            pool = pools.setdefault((own, policy, at_reserve), Pool(own, [], policy=policy))
            pool.workers.append(worker.id)
            # An HTTP client that pulls jobs declares no slots, so assume one per running job.
            pool.slots += spec.slots or worker.running or 1
            pool.reserve += spec.reserve
    return list(pools.values())
