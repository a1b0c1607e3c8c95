"""Choosing which ready jobs of a batched task go into each call.

Workers take turns at this, under a lock for each task. Otherwise each would lock some of the
oldest jobs, and none would find a full batch.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain, zip_longest
from zlib import crc32

import msgspec
from msgspec import Struct

from sooner.core.attempts import MAX_LOST, Split
from sooner.core.kinds import Kind
from sooner.core.limits import LimitRule
from sooner.core.records import BatchRule, Line
from sooner.store.engines.database import Session
from sooner.store.jobs.folding import NEWEST_CALL, NEWEST_PAYLOAD
from sooner.store.jobs.kinds import kind_id
from sooner.store.jobs.lines import CLAIMABLE, LINES, line_rows

# No call reports a job that takes its whole worker down, so after some losses each job goes alone.
_FRONT = f"""
    {{each {LINES} |
        SELECT ready_at, seq, kind, octet_length({NEWEST_PAYLOAD}),
            (SELECT costs FROM sooner.job AS newest WHERE newest.seq = {NEWEST_CALL}),
            CASE WHEN losses >= {MAX_LOST // 2} THEN -seq ELSE coalesce(split, 0) END,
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


class Call(Struct, eq=False):
    """The jobs that are to be claimed for one slot. The first stands for the call."""

    called: list[Ready]
    waiting: list[Ready]  # for the result of a probe

    @property
    def costs(self) -> dict[str, float]:
        names = {name for job in self.called for name in job.costs}
        return {name: sum(job.costs.get(name, 1.0) for job in self.called) for name in names}


class Batcher:
    """Forms the calls of one claim. Use it in one transaction, which keeps its jobs locked."""

    def __init__(
        self,
        session: Session,
        rules: Mapping[str, BatchRule],
        limits: Mapping[str, Sequence[LimitRule]],
    ) -> None:
        self._session = session
        self._rules = rules
        self._limits = limits
        self._ready: dict[Kind, list[Ready]] = {}  # the jobs that were read, and are in no call yet
        self._now = 0.0
        self.calls: defaultdict[Kind, list[Call]] = defaultdict(list)
        self.filling: dict[Kind, float] = {}  # until when each line waits for more jobs

    def form(self, picks: Sequence[Line], others: Mapping[Kind, list[Line]], most: int) -> None:
        """Form a call for each pick, until they hold `most` bytes of arguments.

        `others` has, for a picked kind, the lines of other tenants that may fill up its calls.
        """
        counts = Counter(pick.kind for pick in picks)
        self._read(list({pick.kind: pick for pick in picks}.values()), counts)
        for kind in (pick.kind for pick in picks):
            if not (own := self._ready[kind]) or kind in self.filling or most <= 0:
                continue
            jobs, full = self._fill(own)
            if not full and (lines := others.get(kind)):
                self._read([line for line in lines if line.kind not in self._ready], counts)
                in_turn = zip_longest(*(self._ready[line.kind] for line in lines))
                jobs, full = self._fill([*own, *filter(None, chain(*in_turn))])
            due = min(job.ready_at for job in jobs) + self._rules[kind.task].max_wait
            if not (full or jobs[0].split.group or due <= self._now):
                self.filling |= {job.kind: due for job in jobs}
                continue
            taken = {job.seq for job in jobs}
            for each in {job.kind for job in jobs}:
                self._ready[each] = [job for job in self._ready[each] if job.seq not in taken]
            self.calls[kind].append(_call(jobs))
            most -= sum(job.bytes for job in jobs)

    def _read(self, lines: list[Line], calls: Mapping[Kind, int]) -> None:
        kinds = {kind_id(line.kind): line.kind for line in lines}
        self._ready |= {kind: [] for kind in kinds.values()}
        for line in lines:
            line.count = self._rules[line.kind.task].max_size * calls.get(line.kind, 1)
        rows = sorted(self._session.query(_FRONT, each=line_rows(lines))) if lines else ()
        for ready_at, seq, id_, size, text, group, probe, failures, self._now in rows:
            costs = _decode_costs(text) if text else {}
            job = Ready(ready_at, seq, kinds[id_], size, costs, Split(group, probe), failures)
            self._ready[job.kind].append(job)

    def _fill(self, ready: list[Ready]) -> tuple[list[Ready], bool]:
        """Return the first job and those that may share its call, and whether no more would fit."""
        first, jobs = ready[0], list[Ready]()
        rule, limits = self._rules[first.kind.task], self._limits.get(first.kind.task, ())
        bytes_left = rule.max_bytes
        cost_left = {limit.name: limit.most or math.inf for limit in limits if limit.costed}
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


def _call(jobs: list[Ready]) -> Call:
    if not (probe := jobs[0].split.probe):
        return Call(jobs, [])
    # Bad jobs often come side by side, so probes go in a shuffled order that every worker repeats.
    jobs.sort(key=lambda job: crc32(f"{job.seq} {job.failures}".encode()))
    return Call([jobs.pop(min(probe, len(jobs)) - 1)], jobs)
