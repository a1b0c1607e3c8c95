"""One possible future of a backlog: the live policy, run over it on a virtual clock.

The first picks are of single jobs. Later ones are of batches that grow with the time that has
passed, so the cost follows the logarithm of the backlog and the error stays a few percent.
"""

import math
from collections import Counter, deque
from collections.abc import Collection, Mapping
from heapq import heappop, heappush
from itertools import accumulate, count
from random import Random
from typing import NamedTuple

from msgspec import Struct

from sooner.core.kinds import Kind
from sooner.core.limits import LimitKey
from sooner.insight.forecast.backlog import Allowances, Backlog, WorkerPool
from sooner.insight.forecast.run_times import RunTimes
from sooner.scheduling.lanes import Lanes
from sooner.scheduling.policies import Settings, make_policy
from sooner.scheduling.policy import Run
from sooner.store.queries.backlog import Segment

SINGLE_STEPS = 200
MAX_STEPS = 6000  # past this, the answer is unknown
ABREAST = 16  # batches that run at once; in a larger fleet each takes several slots
DETAIL = 80  # a batch is about 1/DETAIL of what has been played so far


class Target(NamedTuple):
    """The job whose start is asked for. If it is not ready, it joins its line when it is `due`."""

    kind: Kind
    ahead: int = 0  # in its own line
    due: float | None = None


class Assumptions(Struct, frozen=True):
    seed: int = 0
    rates: Mapping[Kind, float] = {}  # of jobs yet to arrive, a second
    until: float = math.inf  # when those stop
    passing: Collection[str] = ()  # tenants whose arrivals come from made-up, new tenants
    stay: float = math.inf  # for how long each made-up tenant sends jobs
    unknown_seconds: float = math.inf  # for a job of a task that has never finished


class _Pool(Struct, eq=False):
    spec: WorkerPool
    policy: Lanes
    free: int
    background: int  # how many more slots negative priorities may take


class _Batch(Struct, eq=False):
    """Jobs of one kind that are played as one run."""

    run: Run
    pool: _Pool | None
    width: int  # slots
    seconds: float  # in each of them
    depth: int = 1  # jobs in each of them
    end: float | None = None  # if it is not quite `seconds` after its start


_Event = _Batch | LimitKey | Target | None  # an end, an opening, the job falling due, an arrival


class Playout:
    """Times are seconds from the backlog's `now`. Each playout answers one question."""

    def __init__(self, backlog: Backlog, times: RunTimes, assumed: Assumptions) -> None:
        self._backlog, self._times, self._assumed = backlog, times, assumed
        self._random = Random(assumed.seed)
        self._now = 0.0
        self._lines = {
            kind: deque(Segment(n, a - backlog.now, b - backlog.now) for n, a, b in line)
            for kind, line in sorted(backlog.lines.items(), key=lambda item: item[1][0].first)
            if backlog.can_start(kind)
        }
        self._left = Counter({kind: backlog.jobs(kind) for kind in self._lines})
        self._waiting = self._left.total()
        self._pools = [self._open(pool) for pool in backlog.pools]
        self._slots = max(1, sum(pool.slots for pool in backlog.pools))
        self._width = math.ceil(self._slots / ABREAST)
        self._allowances = Allowances(backlog)
        self._limited: dict[LimitKey, list[Kind]] = {}  # out of sight until that limit opens
        self._events: list[tuple[float, int, _Event]] = []
        self._serials = count()
        self._arriving = list(assumed.rates)
        self._cumulative = list(accumulate(assumed.rates.values()))
        self._like: dict[Kind, Kind] = {}  # for a made-up tenant's kind, the real one
        self._target: Target | None = None
        self._last_end = 0.0
        self.steps = len(self._lines) + len(backlog.running) // 4
        self.started = Counter[Kind]()
        self.guessed = False  # some job's run time was `unknown_seconds`
        for kind in self._lines:
            self._show(kind)
        self._resume()

    @property
    def cut_off(self) -> bool:
        return self.steps > MAX_STEPS

    def start_of(self, target: Target) -> float:
        """When the job starts; inf if that cannot be told."""
        if target.due is None:
            self._target = target
        else:
            self._at(target.due - self._backlog.now, target)
        if self._arriving:
            self._at(self._random.expovariate(self._cumulative[-1]), None)
        while not (pool := self._fill()):
            if not self._advance():
                return math.inf
        return self._now + self._unstarted(pool)

    def drain(self) -> float:
        """When the last job that can start has ended; inf if that cannot be told."""
        self._fill()
        while self._waiting:
            if not self._advance():
                return math.inf
            self._fill()
        return self._last_end

    def _open(self, spec: WorkerPool) -> _Pool:
        policy = make_policy(Settings(spec.policy), self._times.estimator)
        for (lane, tenant), share in self._backlog.shares.items():
            policy.set_account(lane, tenant, share.weight, share.lead)
        return _Pool(spec, policy, spec.slots, spec.slots - spec.reserve)

    def _resume(self) -> None:
        """Put the running jobs in their slots. In a large fleet, neighbours end together."""
        now, batches = self._backlog.now, []
        for kind, ready_at, started_at, index in self._backlog.running:
            left = self._times.remainder(kind, now - started_at, self._random.random())
            pool = None if index is None else self._pools[index]
            batches.append(_Batch(Run(kind, ready_at - now, 0.0), pool, 1, self._timed(kind, left)))
        batches.sort(key=lambda batch: batch.seconds)
        together = self._width if self._waiting > SINGLE_STEPS + self._slots else 1
        for first in range(0, len(batches), together):
            group = batches[first : first + together]
            for batch in group:
                batch.seconds = group[len(group) // 2].seconds
                self._occupy(batch)

    def _fill(self) -> _Pool | None:
        """Fill the free slots. Stop at the target, and return the pool that takes it."""
        for pool in self._pools:
            while pool.free > 0 and (kind := pool.policy.pick(self._now, pool.background > 0)):
                self.steps += 1
                if self._at_limit(kind):
                    continue
                target = self._target
                ahead = (
                    target.ahead - self.started[kind] if target and target.kind == kind else None
                )
                if ahead == 0:
                    return pool
                self._start(pool, kind, ahead)
        return None

    def _start(self, pool: _Pool, kind: Kind, ahead: int | None) -> None:
        limits = self._allowances.of(kind, self._now)
        width, depth = self._shape(pool, kind, ahead)
        jobs, share = width * depth, self._random.random()
        each = self._timed(kind, self._times.quantile(kind, share, jobs))
        run = Run(kind, self._take(kind, jobs), self._now)
        batch = _Batch(run, pool, width, each * depth, depth)
        pool.policy.take(kind, 1, self._head(kind), self._now)
        if len(self._pools) > 1:
            self._show(kind)
        if width < self._width and batch.seconds < math.inf and not self._in_detail():
            self._align(batch)
        self._occupy(batch)
        self._last_end = max(self._last_end, self._now + batch.seconds)
        for _, allowance, cost in limits:
            allowance.take(cost * jobs)
            allowance.running += width - 1

    def _shape(self, pool: _Pool, kind: Kind, ahead: int | None) -> tuple[int, int]:
        """How many slots the next batch takes, and how many jobs it runs in each."""
        if self._in_detail():
            return 1, 1
        most = ahead or self._left[kind]
        if (lines := len(self._lines)) < DETAIL:  # a line that moves slowly keeps small batches
            most = min(most, max(1, self.started[kind] * max(lines, 5) // DETAIL))
        room = pool.free if kind.priority >= 0 else min(pool.free, pool.background)
        span = self._now * self._slots / self._width / DETAIL
        for _, allowance, cost in self._allowances.of(kind, self._now):
            limit = allowance.limit
            if limit.concurrency:
                room = min(room, limit.concurrency - allowance.running)
            if limit.rate and cost:
                paced = int(self._now / DETAIL * limit.rate / cost)
                most = min(most, max(1, min(paced, most // 2)))
        width = min(self._width, room, most)
        # Batches shrink towards the end, so that the slots finish together.
        depth = min(span / self._times.mean(kind), (ahead or self._waiting) / self._slots)
        return width, max(1, min(most // width, int(depth)))

    def _in_detail(self) -> bool:
        return self.steps < SINGLE_STEPS

    def _take(self, kind: Kind, jobs: int) -> float:
        """Remove jobs from the front of a line, and return when the first became ready."""
        line = self._lines[kind]
        ready_at = line[0].first
        self._left[kind] -= jobs
        self._waiting -= jobs
        self.started[kind] += jobs
        while line and line[0].jobs <= jobs:
            jobs -= line.popleft().jobs
        if jobs:
            had, first, last = line[0]
            line[0] = Segment(had - jobs, first + (last - first) * jobs / (had - 1), last)
        return ready_at

    def _align(self, batch: _Batch) -> None:
        """End a narrow batch at a round time, so that its slots join others in the next one."""
        tick = 2.0 ** math.frexp(batch.seconds / 8)[1]
        end = (self._now + batch.seconds) / tick + self._random.random()
        batch.end = math.floor(end) * tick

    def _occupy(self, batch: _Batch) -> None:
        if pool := batch.pool:
            pool.policy.started(batch.run)
            pool.free -= batch.width
            pool.background -= batch.width * (batch.run.kind.priority < 0)
        self._at(batch.end or self._now + batch.seconds, batch)

    def _release(self, batch: _Batch) -> None:
        kind = batch.run.kind
        if pool := batch.pool:
            pool.policy.stopped(batch.run, self._now, batch.seconds * batch.width)
            pool.free += batch.width
            pool.background += batch.width * (kind.priority < 0)
        for key, allowance, _ in self._allowances.of(kind, self._now):
            allowance.running -= batch.width
            self._lift(key)

    def _advance(self) -> bool:
        """Move on to the next instant at which something happens, if there is one."""
        if not self._events or self._events[0][0] == math.inf or self.cut_off:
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
                    self._arrive()
                case key:
                    self._lift(key)
        return True

    def _arrive(self) -> None:
        self.steps += 1
        rate = self._cumulative[-1]
        jobs = 1 if self._in_detail() else max(1, int(rate * self._now / DETAIL))
        [kind] = self._random.choices(self._arriving, cum_weights=self._cumulative)
        if kind.tenant in self._assumed.passing:
            like = kind
            kind = like._replace(tenant=f"{like.tenant}\t{self._now // self._assumed.stay}")
            self._like[kind] = like
        self._add(kind, jobs)
        if self._now < self._assumed.until:
            self._at(self._now + self._random.gammavariate(jobs, 1 / rate), None)

    def _add(self, kind: Kind, jobs: int) -> None:
        line = self._lines.setdefault(kind, deque())
        line.append(Segment(jobs, self._now, self._now))
        self._left[kind] += jobs
        self._waiting += jobs
        if len(line) == 1:
            self._show(kind)

    def _unstarted(self, pool: _Pool) -> float:
        """The delay from jobs that were picked as part of a batch, and have yet to start."""
        work = sum(
            max(0.0, end - self._now - batch.seconds / batch.depth) * batch.width
            for end, _, batch in self._events
            if isinstance(batch, _Batch) and batch.pool is pool and end < math.inf
            if batch.run.kind.task not in self._backlog.limits and batch.run.kind.priority >= 0
        )
        return work / pool.spec.slots

    def _at_limit(self, kind: Kind) -> bool:
        """If a limit holds the kind, hide it from the policies until that opens."""
        for key, allowance, cost in self._allowances.of(kind, self._now):
            if (opens := allowance.opens_at(cost)) > self._now:
                if key not in self._limited and opens < math.inf:
                    self._at(opens, key)
                self._limited.setdefault(key, []).append(kind)
                self._show(kind, hidden=True)
                return True
        return False

    def _lift(self, key: LimitKey) -> None:
        for kind in self._limited.pop(key, ()):
            self._show(kind)

    def _show(self, kind: Kind, *, hidden: bool = False) -> None:
        for pool in self._pools:
            if self._like.get(kind, kind) in pool.spec.kinds:
                pool.policy.set_head(kind, None if hidden else self._head(kind))

    def _head(self, kind: Kind) -> float | None:
        return self._lines[kind][0].first if self._lines[kind] else None

    def _timed(self, kind: Kind, seconds: float) -> float:
        if self._times.known(kind):
            return seconds
        self.guessed = True
        return self._assumed.unknown_seconds

    def _at(self, time: float, event: _Event) -> None:
        heappush(self._events, (time, next(self._serials), event))
