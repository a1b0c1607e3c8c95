"""Choosing which ready jobs of a batched task go into each call.

Workers take turns at this, under the locks of the task's limits or else one of its own. Otherwise
each would lock some of the oldest jobs, and none would find a full batch.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import chain, zip_longest
from zlib import crc32

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from sooner.core.attempts import SUSPECT_LOSSES, Batch, Claim, Split
from sooner.core.kinds import Kind, untenanted
from sooner.core.limits import Allowance, LimitKey, TaskLimits
from sooner.core.records import BatchRule, Line
from sooner.store.engines.database import Session
from sooner.store.jobs.folding import NEWEST_CALL, NEWEST_PAYLOAD
from sooner.store.jobs.kinds import kind_id
from sooner.store.jobs.lines import CLAIMABLE, LINES, line_rows

START_SECONDS = 0.01  # a call is claimed this long before `max_wait` ends, so as to begin by then

# No call can report a job that takes its whole worker down, so a suspect of that goes alone.
_FRONT = f"""
    {{each {LINES} |
        SELECT ready_at, seq, kind, octet_length({NEWEST_PAYLOAD}),
            (SELECT costs FROM sooner.job AS newest WHERE newest.seq = {NEWEST_CALL}),
            CASE WHEN losses >= {SUSPECT_LOSSES} THEN -seq ELSE coalesce(split, 0) END,
            coalesce(probe, 0), failures + crashes, {{now}}
        {CLAIMABLE} ORDER BY ready_at, seq LIMIT each.count {{skip locked}}
    }}
"""

_decode_costs = msgspec.json.Decoder(dict[str, float]).decode


class Ready(Struct, gc=False):
    ready_at: float
    seq: int
    kind: Kind
    bytes: int
    costs: dict[str, float]
    split: Split
    failures: int


class Call(Struct):
    """The jobs that are to be claimed for one slot. The first stands for them all."""

    jobs: list[Ready]
    waiting: list[Ready]  # for the result of a probe

    def costs(self) -> dict[str, float]:
        names = {name for job in self.jobs for name in job.costs}
        return {name: sum(job.costs.get(name, 1.0) for job in self.jobs) for name in names}

    def parts(self) -> dict[str, float]:
        """Return each tenant's fraction of the costs, or of the jobs if they cost nothing."""
        weights = [sum(job.costs.values()) for job in self.jobs]
        total, parts = sum(weights), dict.fromkeys((job.kind.tenant for job in self.jobs), 0.0)
        for job, weight in zip(self.jobs, weights, strict=True):
            parts[job.kind.tenant] += weight / total if total else 1 / len(weights)
        return parts

    def claim(self, kind: Kind, claims: Mapping[int, Claim]) -> Claim:
        """Combine the claims of its jobs into one, which counts as a job of `kind`."""
        called = [(job.kind, claims[job.seq]) for job in self.jobs]
        waiting = [(job.kind, replace(claims[job.seq], payload="")) for job in self.waiting]
        batch, linked = Batch(called, waiting, self.jobs[0].split), any(c.linked for _, c in called)
        return replace(called[0][1], kind_id=kind_id(kind), linked=int(linked), batch=batch)


class Batcher:
    """Forms the calls of one claim. Their jobs stay locked until the transaction ends."""

    def __init__(
        self,
        session: Session,
        rules: Mapping[str, BatchRule],
        limits: TaskLimits,
        mixable: Sequence[Line],
    ) -> None:
        """The jobs of the `mixable` lines may fill up other tenants' calls."""
        self._session = session
        self._rules = rules
        self._limits = limits
        self._mixable = mixable
        self._ready: dict[Kind, list[Ready]] = {}  # the jobs that were read, and are in no call yet
        self._full: set[Kind] = set()  # the lines that can fill a call by themselves
        self._most: dict[LimitKey, float | None] = {}  # tenants may have bursts of their own
        self._now = 0.0
        self.calls: dict[Kind, list[Call]] = {}
        self.filling: dict[Kind, float] = {}  # until when each line waits for more jobs

    def form(
        self, lines: Sequence[Line], allowances: Mapping[LimitKey, Allowance]
    ) -> dict[Kind, list[Call]]:
        """Form up to `count` calls for each line of a batched task, and return all calls so far."""
        lines = [line for line in lines if line.kind.task in self._rules]
        self._most = {key: allowance.limit.most for key, allowance in allowances.items()}
        self._read(lines)
        for line in lines:
            calls = self.calls[line.kind] = []
            while len(calls) < line.count and (jobs := self._next(line.kind)):
                # Bad jobs often come side by side, so probes go in an order that looks random.
                if probe := jobs[0].split.probe:
                    jobs.sort(key=lambda job: crc32(f"{job.seq} {job.failures}".encode()))
                    calls.append(Call([jobs.pop(min(probe, len(jobs)) - 1)], jobs))
                else:
                    calls.append(Call(jobs, []))
        self.filling = {kind: at for kind, at in self.filling.items() if not self.calls.get(kind)}
        return self.calls

    def _next(self, kind: Kind) -> list[Ready]:
        """Take the jobs of this line's next call. Return none if they should wait for more."""
        if not (own := self._ready[kind]):
            return []
        (jobs, full), split = self._fill(own), own[0].split.group
        alike = [n for n in self._mixable if untenanted(n.kind) == untenanted(kind)]
        if alike and not full:
            self._read([line for line in alike if line.kind not in self._ready])
            # A tenant that can fill calls waits for its own turn, and takes no ride in this one's.
            kinds = (
                n.kind for n in alike if n.kind != kind and (split or n.kind not in self._full)
            )
            in_turn = chain(*zip_longest(*(self._ready[each] for each in kinds)))
            jobs, full = self._fill([*own, *filter(None, in_turn)])
        wait = self._rules[kind.task].max_wait
        due = min(job.ready_at for job in jobs) + wait - min(START_SECONDS, wait / 5)
        if not (full or split or due <= self._now):
            self.filling |= {job.kind: due for job in jobs}
            return []
        taken = {job.seq for job in jobs}
        for each in {job.kind for job in jobs}:
            self._ready[each] = [job for job in self._ready[each] if job.seq not in taken]
        return jobs

    def _read(self, lines: list[Line]) -> None:
        lines = [replace(n, count=n.count * self._rules[n.kind.task].max_size) for n in lines]
        kinds = {kind_id(line.kind): line.kind for line in lines}
        self._ready |= {kind: [] for kind in kinds.values()}
        rows = sorted(self._session.query(_FRONT, each=line_rows(lines))) if lines else []
        for ready_at, seq, id_, size, text, group, probe, failures, now in rows:
            costs, self._now = _decode_costs(text) if text else {}, now
            job = Ready(ready_at, seq, kinds[id_], size, costs, Split(group, probe), failures)
            self._ready[job.kind].append(job)
        if self._mixable:
            self._full |= {
                k for k in kinds.values() if (own := self._ready[k]) and self._fill(own)[1]
            }

    def _fill(self, ready: list[Ready]) -> tuple[list[Ready], bool]:
        """Return the first job and those that may share its call, and whether no more would fit."""
        first, jobs = ready[0], list[Ready]()
        rule, limits = self._rules[first.kind.task], self._limits.get(first.kind.task, ())
        bytes_left = rule.max_bytes
        keys = (limit.key(first.kind.tenant) for limit in limits if limit.costed)
        cost_left = {key[0]: self._most.get(key) or math.inf for key in keys}
        for job in ready:
            if job.split == first.split:
                bytes_left -= job.bytes
                for name in cost_left:
                    cost_left[name] -= job.costs.get(name, 1.0)
                if jobs and min([bytes_left, *cost_left.values()]) < 0:
                    return jobs, True
                jobs.append(job)
                if len(jobs) == rule.max_size:
                    return jobs, True
        return jobs, False
