"""Simulates one possible future of the waiting jobs, with the workers' policy and a fake clock.

The first picks are of single jobs. Later picks are of batches, which grow with the time that has
passed. So the cost follows the logarithm of the backlog, and the error stays at a few percent.
"""

import math
from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping
from copy import deepcopy
from heapq import heappop, heappush
from itertools import accumulate, count
from random import Random
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from sooner.core.kinds import Kind
from sooner.core.limits import EVERYONE, Allowance, LimitKey, LimitRule
from sooner.insight.forecast.backlog import Backlog, Pool, Segment
from sooner.scheduling.division import SCARCE_SECONDS
from sooner.scheduling.lanes import Lanes
from sooner.scheduling.policies import Settings, make_policy
from sooner.scheduling.policy import Run
from sooner.scheduling.turns import Party, Turns, limit_groups, party_of, price_of

SINGLE_MOVES = 200  # a move is one pick or one arrival; at first, each is of a single job
MAX_MOVES = 6000
ABREAST = 16  # about this many batches run at once, so in a large fleet each takes several slots
DETAIL = 80  # a batch holds about 1/DETAIL of the work that has been simulated so far


class TooComplex(Exception):
    """A simulation has made MAX_MOVES picks and arrivals, and still has no answer."""


class Target(NamedTuple):
    """The job whose start is being forecast. If not ready yet, it becomes ready at `due`."""

    kind: Kind
    ahead: int = 0  # how many jobs of the same kind are before it
    due: float | None = None


class Traffic(NamedTuple):
    """The jobs that are assumed to arrive during a simulation."""

    rates: Mapping[Kind, float] = {}  # jobs a second
    seconds: float = math.inf  # for how long they keep arriving
    newcomers: Collection[str] = ()  # these tenants' jobs come from made-up, new tenants instead
    stay: float = math.inf  # for how long each made-up tenant sends jobs


class _Workers(Struct, eq=False):
    """The state of one pool of workers during a simulation."""

    pool: Pool
    policy: Lanes
    free: int
    background: int  # how many more slots negative priorities may take


class _Batch(NamedTuple):
    """Jobs of one kind that are simulated as one run."""

    run: Run
    workers: _Workers | None  # this is None if the job's worker will take no other
    seconds: float
    width: int = 1  # how many slots it takes
    depth: int = 1  # how many jobs run, one after another, in each of those slots


# An event is a batch that ends, the target falling due, a limit that opens, or None for an arrival.
_Event = _Batch | Target | LimitKey | None


class Playout:
    """One simulation, which answers one question in seconds from the backlog's `now`.

    A job of a task that has never finished is taken to run for `unlearned` seconds.
    """

    def __init__(self, backlog: Backlog, seed: int = 0, unlearned: float = math.inf) -> None:
        self._backlog, self._times, self._now = backlog, backlog.times, backlog.now
        self._random, self._unlearned = Random(seed), unlearned
        oldest_first = sorted(backlog.lines.items(), key=lambda item: item[1][0].first)
        self._lines = {kind: deque(line) for kind, line in oldest_first if backlog.can_start(kind)}
        self._left = Counter({kind: backlog.jobs(kind) for kind in self._lines})
        self._workers = [self._open(pool) for pool in backlog.pools]
        self._slots = max(1, sum(pool.slots for pool in backlog.pools))
        self._width = math.ceil(self._slots / ABREAST)
        self._allowances: dict[LimitKey, Allowance] = {}
        self._limited: dict[LimitKey, list[Kind]] = {}  # the jobs waiting for each limit to open
        self._groups, self._turns = limit_groups(backlog.limits), deepcopy(dict(backlog.turns))
        self._scarce: dict[str, float] = {}  # until when each shared limit sets the order
        self._events: list[tuple[float, int, _Event]] = []
        self._serials = count()
        self._arrivals: Iterator[None] = iter(())
        self._real: dict[Kind, Kind] = {}  # maps made-up tenants' jobs to the real ones they copy
        self._target: Target | None = None
        self._last_end = self._now
        self.moves = len(self._lines) + len(backlog.running) // 4
        self.started = Counter[Kind]()
        self.guessed = False  # whether `unlearned` stood in for some job's unknown run time
        for kind in self._lines:
            self._show(kind)
        pools = {id_: each for each in self._workers for id_ in each.pool.workers}
        for job in backlog.running:
            elapsed = self._now - job.started_at
            left = self._times.remainder(job.kind, elapsed, self._random.random())
            run = Run(job.kind, job.ready_at, self._now)
            # The limits were read after these jobs were, so their own counts may differ.
            for _, allowance, _ in self._limits(job.kind):
                allowance.running += 1
            self._occupy(_Batch(run, pools.get(job.worker), self._timed(job.kind, left)))

    def start_of(self, target: Target, traffic: Traffic | None = None) -> float:
        """Simulate until `target` starts, and return the seconds taken, or inf if it never does."""
        if target.due is None:
            self._target = target
        else:
            self._at(target.due, target)
        if traffic and traffic.rates:
            self._arrivals = self._arrive(traffic)
            next(self._arrivals)
        while not (workers := self._fill()):
            if not self._advance():
                return math.inf
        return self._elapsed + self._unstarted(workers)

    def drain(self) -> float:
        """Return the seconds until every startable job has ended, or inf if one never ends."""
        self._fill()
        while any(self._lines.values()):
            if not self._advance():
                return math.inf
            self._fill()
        return self._last_end - self._backlog.now

    @property
    def _elapsed(self) -> float:
        return self._now - self._backlog.now

    def _open(self, pool: Pool) -> _Workers:
        policy = make_policy(Settings(pool.policy), self._times.estimator)
        for (lane, tenant), lead in sorted(self._backlog.leads.items()):
            policy.set_account(lane, tenant, self._backlog.weights.get(tenant, 1.0), lead)
        return _Workers(pool, policy, pool.slots, pool.slots - pool.reserve)

    def _fill(self) -> _Workers | None:
        """Start jobs in free slots. If a pool picks the job being forecast, return that pool."""
        for each in self._workers:
            while each.free > 0 and (kind := each.policy.pick(self._now, each.background > 0)):
                self.moves += 1
                workers, rivals = each, self._rivals(kind, each)
                if prices := {party: self._price(rival) for party, (rival, _) in rivals.items()}:
                    kind, workers = rivals[self._turns_of(kind, rivals).first(prices)]
                if self._at_limit(kind):
                    continue
                ahead = None
                if self._target and self._target.kind == kind:
                    ahead = self._target.ahead - self.started[kind]
                if ahead == 0:
                    return workers
                width, depth = self._shape(workers, kind, ahead)
                self._start(workers, kind, width, depth)
                if rivals:
                    party = party_of(kind)
                    self._turns_of(kind, ()).serve(party, width * depth * prices[party], rivals)
        return None

    def _rivals(self, kind: Kind, workers: _Workers) -> dict[Party, tuple[Kind, _Workers]]:
        """If `kind` is under a scarce limit, find each party's next job there that has a slot."""
        rules = self._backlog.limits.get(kind.task, ())
        if not self._scarce_of(kind) or any(
            rule.key(kind.tenant) in self._limited for rule in rules
        ):
            return {}
        found, tasks = {party_of(kind): (kind, workers)}, self._groups[kind.task].tasks
        hidden = {each for kinds in self._limited.values() for each in kinds}
        for other, line in self._lines.items():
            if line and other.task in tasks and other not in hidden and self._scarce_of(other):
                for each in self._workers:
                    room = each.free if other.priority >= 0 else min(each.free, each.background)
                    if room > 0 and self._real.get(other, other) in each.pool.kinds:
                        found.setdefault(party_of(other), (other, each))
        return found

    def _scarce_of(self, kind: Kind) -> list[LimitRule]:
        rules = self._backlog.limits.get(kind.task, ())
        return [rule for rule in rules if self._scarce.get(rule.name, -math.inf) >= self._now]

    def _price(self, kind: Kind) -> float:
        real, rules = self._real.get(kind, kind), self._scarce_of(kind)
        costs = {rule.name: self._backlog.costs.get((real, rule.name), 1.0) for rule in rules}
        seconds = self._times.mean(kind) if self._times.known(kind) else 0.0
        return price_of(rules, costs, seconds, self._slots)

    def _turns_of(self, kind: Kind, parties: Collection[Party]) -> Turns:
        """Return the order at this kind's shared limits, with the weights of `parties`."""
        turns = self._turns.setdefault(
            self._groups[kind.task], Turns({}, {}, Settings().lane_share)
        )
        for party in parties:
            turns.usage(party).weight = self._backlog.weights.get(party[1], 1.0)
        return turns

    def _shape(self, workers: _Workers, kind: Kind, ahead: int | None) -> tuple[int, int]:
        """Size a batch of jobs simulated as one run: (slots used, jobs in turn in each slot).

        The batch has at most `ahead` jobs, so that it stops short of the job being forecast.
        """
        if self.moves < SINGLE_MOVES:
            return 1, 1
        most = ahead or self._left[kind]
        if (lines := len(self._lines)) < DETAIL:  # keep batches small if few such jobs started
            most = min(most, max(1, self.started[kind] * max(lines, 5) // DETAIL))
        room = workers.free if kind.priority >= 0 else min(workers.free, workers.background)
        for _, allowance, cost in self._limits(kind):
            if concurrency := allowance.limit.concurrency:
                room = min(room, concurrency - allowance.running)
            if (rate := allowance.limit.rate) and cost:
                most = min(most, max(1, min(int(self._elapsed / DETAIL * rate / cost), most // 2)))
        width = min(self._width, room, most)
        seconds = self._elapsed * self._slots / self._width / DETAIL
        # Batches shrink towards the end, so that the slots finish together.
        depth = min(seconds / self._times.mean(kind), (ahead or self._left.total()) / self._slots)
        return width, max(1, min(most // width, int(depth)))

    def _start(self, workers: _Workers, kind: Kind, width: int, depth: int) -> None:
        jobs, run = width * depth, Run(kind, self._lines[kind][0].first, self._now)
        seconds = depth * self._timed(kind, self._times.quantile(kind, self._random.random(), jobs))
        self._remove(kind, jobs)
        workers.policy.take(kind, 1, self._head(kind), self._now)
        if len(self._workers) > 1:
            self._show(kind)
        self._occupy(_Batch(run, workers, seconds, width, depth))
        self._last_end = max(self._last_end, self._now + seconds)
        for _, allowance, cost in self._limits(kind):
            allowance.take(cost)
            allowance.debt += cost * (jobs - 1) if allowance.limit.rate else 0.0
            allowance.running += width - 1

    def _remove(self, kind: Kind, jobs: int) -> None:
        """Remove this kind's oldest `jobs` waiting jobs, and count them as started."""
        line = self._lines[kind]
        self._left[kind] -= jobs
        self.started[kind] += jobs
        while line and line[0].jobs <= jobs:
            jobs -= line.popleft().jobs
        if jobs:
            first, last, had = line[0]
            line[0] = Segment(first + (last - first) * jobs / had, last, had - jobs)

    def _occupy(self, batch: _Batch) -> None:
        if workers := batch.workers:
            workers.policy.started(batch.run)
            workers.free -= batch.width
            workers.background -= batch.width * (batch.run.kind.priority < 0)
        end = self._now + batch.seconds
        if batch.width < self._width and end < math.inf and self.moves >= SINGLE_MOVES:
            # Round the end times of batches with few slots, so that several end at once and
            # one larger batch can take their slots.
            tick = 2.0 ** math.frexp(batch.seconds / 8)[1]
            end = math.floor(end / tick + self._random.random()) * tick
        self._at(end, batch)

    def _release(self, batch: _Batch) -> None:
        if workers := batch.workers:
            workers.policy.stopped(batch.run, self._now, batch.seconds * batch.width)
            workers.free += batch.width
            workers.background += batch.width * (batch.run.kind.priority < 0)
        for key, allowance, _ in self._limits(batch.run.kind):
            allowance.running -= batch.width
            self._lift(key)

    def _advance(self) -> bool:
        """Move on to the next instant at which something happens, if there is one."""
        if self.moves > MAX_MOVES:
            raise TooComplex
        if not self._events or self._events[0][0] == math.inf:
            return False
        self._now = self._events[0][0]
        while self._events and self._events[0][0] == self._now:
            match heappop(self._events)[2]:
                case _Batch() as batch:
                    self._release(batch)
                case Target(kind):
                    self._target = Target(kind, self.started[kind] + self._left[kind])
                    self._add(kind, 1)
                case None:
                    next(self._arrivals, None)
                case key:
                    self._lift(key)
        return True

    def _arrive(self, traffic: Traffic) -> Iterator[None]:
        """Schedule the next simulated arrival, yield, and add its jobs when that time comes."""
        kinds, cumulative = list(traffic.rates), list(accumulate(traffic.rates.values()))
        jobs, rate = 1, cumulative[-1]
        while self._elapsed < traffic.seconds:
            self._at(self._now + self._random.gammavariate(jobs, 1 / rate), None)
            yield
            self.moves += 1
            jobs = 1 if self.moves < SINGLE_MOVES else max(1, int(rate * self._elapsed / DETAIL))
            kind = real = self._random.choices(kinds, cum_weights=cumulative)[0]
            if real.tenant in traffic.newcomers:
                kind = real._replace(tenant=f"{real.tenant}\t{self._elapsed // traffic.stay}")
                self._real[kind] = real
            self._add(kind, jobs)

    def _add(self, kind: Kind, jobs: int) -> None:
        line = self._lines.setdefault(kind, deque())
        line.append(Segment(self._now, self._now, jobs))
        self._left[kind] += jobs
        if len(line) == 1:
            for rule in self._scarce_of(kind):  # it may go before the job that they wait for
                self._lift((rule.name, EVERYONE))
            self._show(kind)

    def _unstarted(self, workers: _Workers) -> float:
        """Estimate the extra wait caused by jobs in running batches that have yet to start."""
        work = sum(
            max(0.0, end - self._now - batch.seconds / batch.depth) * batch.width
            for end, _, batch in self._events
            if isinstance(batch, _Batch) and batch.workers is workers and batch.depth > 1
            if batch.run.kind.task not in self._backlog.limits and batch.run.kind.priority >= 0
            if end < math.inf
        )
        return work / workers.pool.slots

    def _limits(self, kind: Kind) -> Iterator[tuple[LimitKey, Allowance, float]]:
        """Yield each limit on these jobs: its key, its state now, and one job's use of its rate."""
        for rule, cost in self._backlog.limits_of(self._real.get(kind, kind)):
            if (key := rule.key(kind.tenant)) not in self._allowances:
                stored = self._backlog.allowances.get(key) or Allowance(rule, self._backlog.now)
                self._allowances[key] = replace(stored, running=0, limit=rule)
            allowance = self._allowances[key]
            since, allowance.now = allowance.now, self._now
            allowance.refill(allowance.debt, since)
            yield key, allowance, cost

    def _at_limit(self, kind: Kind) -> bool:
        """Say whether a limit blocks these jobs. If so, hide them from workers until it opens."""
        for key, allowance, cost in self._limits(kind):
            shared = key[1] == EVERYONE and not allowance.limit.per_tenant
            # A shared limit that has refused a job is kept for that one.
            if (opens := allowance.opens_at(cost)) > self._now or (shared and key in self._limited):
                if key not in self._limited and opens < math.inf:
                    self._at(opens, key)
                self._limited.setdefault(key, []).append(kind)
                if shared:
                    self._scarce[key[0]] = math.inf
                self._show(kind, hidden=True)
                return True
        return False

    def _lift(self, key: LimitKey) -> None:
        if self._scarce.get(key[0]) == math.inf:
            self._scarce[key[0]] = self._now + SCARCE_SECONDS
        for kind in self._limited.pop(key, ()):
            self._show(kind)

    def _show(self, kind: Kind, *, hidden: bool = False) -> None:
        for workers in self._workers:
            if self._real.get(kind, kind) in workers.pool.kinds:
                workers.policy.set_head(kind, None if hidden else self._head(kind))

    def _head(self, kind: Kind) -> float | None:
        return self._lines[kind][0].first if self._lines[kind] else None

    def _timed(self, kind: Kind, seconds: float) -> float:
        self.guessed |= not self._times.known(kind)
        return seconds if self._times.known(kind) else self._unlearned

    def _at(self, time: float, event: _Event) -> None:
        heappush(self._events, (time, next(self._serials), event))
