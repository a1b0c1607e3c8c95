"""Reading the jobs that wait, as lines of one kind each.

The first lines in the index are counted. If there are more, the lines of a few chosen tenants
are counted too, and the rest are estimated from a sample of the table. The sample is dense among
the newest jobs and thin among the old ones, so its size follows the logarithm of the table's.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, pairwise
from random import Random
from typing import NamedTuple

from msgspec import Struct, json

from sooner.core.kinds import Kind
from sooner.core.limits import EVERYONE
from sooner.core.records import State
from sooner.store.engines.database import Session
from sooner.store.jobs import kinds
from sooner.store.jobs.kinds import kind_id
from sooner.store.jobs.lines import lines_of
from sooner.store.jobs.unserved import refusal
from sooner.store.queries import history

THINNING = 0.005  # the gap between sampled jobs, as a fraction of the jobs that have come since
TOP_TENANTS = 20  # so many of the tenants that seem to have most jobs are counted
SEGMENTS = 16  # a line is cut into at most so many
FRONT = 2000  # jobs whose costs are read, of all lines together
LOCKED = 2000  # the oldest jobs behind locks that are read


class Budget(NamedTuple):
    """The most that one reading counts. Whatever lies beyond is estimated."""

    lines: int
    jobs: int


EXACT = Budget(1000, 2**31 - 1)  # the total is exact, at the cost of a pass over the index
QUICK = Budget(150, 40_000)

_SAMPLE = """
    SELECT seq, kind, enqueued_at, CASE WHEN state = 'ready' THEN ready_at END FROM sooner.job
    WHERE seq {in :seqs BIGINT} AND folded_into IS NULL
"""
_LINE = """
    sooner.job WHERE state = 'ready' AND tenant = each.tenant AND kind = each.kind
    ORDER BY ready_at, seq LIMIT each.most
"""
_COUNTS = f"""
    {{each tenant TEXT, kind BIGINT, most INTEGER |
        SELECT CAST(each.kind AS BIGINT), count(*), max(ready_at)
        FROM (SELECT ready_at FROM {_LINE}) AS line
    }}
"""
_FRONTS = f"""
    {{each tenant TEXT, kind BIGINT, most INTEGER |
        SELECT ready_at, seq, kind, costs, external, CASE WHEN refused_by <> '' THEN error END
        FROM {_LINE}
    }}
"""
_TOTAL = """
    SELECT count(*) FROM (SELECT 1 FROM sooner.job WHERE state = 'ready' LIMIT :most) AS ready
"""
_AHEAD = """
    SELECT count(*) FROM (
        SELECT 1 FROM sooner.job
        WHERE state = 'ready' AND tenant = :tenant AND kind = :kind
            AND (ready_at, seq) < (:ready_at, :seq)
        ORDER BY ready_at, seq LIMIT :most
    ) AS line
"""
# Tenants may be very many, so only the paused ones are told apart.
_OVERDUE = """
    SELECT queue, priority, task, CASE WHEN tenant {in :paused TEXT} THEN tenant ELSE '' END,
        state, count(*), min(ready_at), max(external)
    FROM sooner.job WHERE %s AND ready_at <= {now} GROUP BY 1, 2, 3, 4, 5
"""
_LOCKED = f"""
    SELECT queue, priority, task, count(*), min(ready_at) FROM (
        SELECT queue, priority, task, ready_at FROM sooner.job
        WHERE state = 'blocked' AND blocked_by = 'lock' ORDER BY blocked_by, seq LIMIT {LOCKED}
    ) AS oldest
    WHERE ready_at <= {{now}} GROUP BY 1, 2, 3
"""


class Segment(NamedTuple):
    """Jobs that follow each other in a line, and became ready evenly from `first` to `last`."""

    jobs: int
    first: float
    last: float


class Waiting(Struct):
    """Jobs of one kind and state that have not started: a whole line, or a single job."""

    kind: Kind
    state: State
    jobs: int
    oldest: float  # when the first of them became ready, or is due
    external: str | None = None  # the other queue that runs them
    deferred_by: str = ""  # what keeps them from being ready: a key of the table of causes
    refusal: str | None = None  # why some worker did not understand the first of them
    costs: list[dict[str, float]] = []  # by limit, of each of the first few
    segments: list[Segment] = []  # when they became ready
    counted: bool = True  # otherwise `jobs` is an estimate


class Sampled(NamedTuple):
    """A job in the sample, with the number of jobs that it stands for."""

    seq: int
    kind: Kind
    enqueued_at: float
    ready_at: float | None  # None unless it is ready
    jobs: int


def probes(seqs: range) -> Iterator[tuple[int, int]]:
    """Cut a range into growing gaps, from its end, and yield one number of each with its length.

    The number is random, since a fixed stride could miss one of two producers that take turns.
    """
    random, seq = Random(0), seqs.stop - 1
    while seq >= seqs.start:
        gap = min(1 + int((seqs.stop - 1 - seq) * THINNING), seq - seqs.start + 1)
        yield seq - int(random.random() * gap), gap
        seq -= gap


def sample(session: Session) -> list[Sampled]:
    """Sample the jobs of every state, the newest first."""
    gaps = dict(probes(history.seq_range(session)))
    rows = sorted(session.query(_SAMPLE, seqs=list(gaps)), reverse=True)
    names = history.kinds_of(session, list({id_: seq for seq, id_, _, _ in rows}.values()))
    return [
        Sampled(seq, names[id_], enqueued_at, ready_at, gaps[seq])
        for seq, id_, enqueued_at, ready_at in rows
        if id_ in names
    ]


def ready(
    session: Session,
    sampled: Sequence[Sampled],
    budget: Budget,
    tenants: Collection[str],
    costed: Collection[str],
) -> list[Waiting]:
    """Read the lines of ready jobs. Those of `tenants` are always counted.

    `costed` names the tasks whose jobs differ in what they spend of a limit.
    """
    seen: defaultdict[Kind, list[Segment]] = defaultdict(list)
    for job in sampled:
        if job.ready_at is not None:
            seen[job.kind].append(Segment(job.jobs, job.ready_at, job.ready_at))
    heads = kinds.heads(session, budget.lines)
    if crowded := len(heads) == budget.lines:
        cut_short = max(kind.tenant for kind in heads)
        chosen = lines_of(session, {*tenants, cut_short, *_top_tenants(sampled)})
        heads |= {kind: head.ready_at for kind, head in chosen.items()}
    lines = _count(session, heads, seen, budget)
    if crowded:
        unseen = max(heads)._replace(tenant=EVERYONE)
        rest = {kind: jobs for kind, jobs in seen.items() if kind not in heads}
        total = session.value(_TOTAL, most=budget.jobs)
        if total == budget.jobs:
            total = max(total, sum(map(_total, seen.values())))
        # If the sample has missed all of the remaining jobs, they go under no tenant's name.
        rest = rest or {unseen: [Segment(1, newest := max(heads.values()), newest)]}
        shares = _scaled([_total(jobs) for jobs in rest.values()], total - _total(lines))
        lines += [
            _line(kind, rest[kind], jobs, counted=False)
            for kind, jobs in zip(rest, shares, strict=True)
            if jobs > 0
        ]
    _read_fronts(session, lines, costed)
    return lines


def ahead_of(session: Session, sampled: Sequence[Sampled], job: Waiting, seq: int) -> int:
    """Count the jobs before this one in its own line; none if it is not in line yet."""
    if job.state != "ready":
        return 0
    kind, most = job.kind, QUICK.jobs
    counted: int = session.value(
        _AHEAD, tenant=kind.tenant, kind=kind_id(kind), ready_at=job.oldest, seq=seq, most=most
    )
    estimate = sum(
        each.jobs
        for each in sampled
        if each.kind == kind and each.ready_at and (each.ready_at, each.seq) < (job.oldest, seq)
    )
    return counted if counted < most else max(counted, estimate)


def overdue(session: Session, paused_tenants: Collection[str]) -> list[Waiting]:
    """Read the jobs that are due, but that no worker has made ready yet."""
    lines = []
    for deferred_by, condition in (
        ("scheduled", "state = 'scheduled'"),
        ("admission", "state = 'blocked' AND blocked_by = 'admission'"),
    ):
        rows = session.query(_OVERDUE % condition, paused=list(paused_tenants))
        for queue, priority, task, tenant, state, jobs, oldest, external in rows:
            kind = Kind(queue, priority, task, tenant=tenant)
            lines.append(Waiting(kind, state, jobs, oldest, external, deferred_by))
    return lines


def locked(session: Session) -> list[Waiting]:
    """Read the oldest jobs that wait their turn for a lock, with all tenants together."""
    return [
        Waiting(Kind(queue, priority, task), "blocked", jobs, oldest, deferred_by="lock")
        for queue, priority, task, jobs, oldest in session.query(_LOCKED)
    ]


def _top_tenants(sampled: Sequence[Sampled]) -> list[str]:
    """A tenant's first job in the sample counts as one, since chance alone may put it there."""
    jobs = Counter[str]()
    for job in sampled:
        if job.ready_at is not None:
            jobs[job.kind.tenant] += job.jobs if job.kind.tenant in jobs else 1
    return [tenant for tenant, _ in jobs.most_common(TOP_TENANTS)]


def _count(
    session: Session, heads: dict[Kind, float], seen: dict[Kind, list[Segment]], budget: Budget
) -> list[Waiting]:
    by_id = {kind_id(kind): kind for kind in heads}
    most = budget.jobs if budget is EXACT else budget.jobs // max(1, len(heads))
    each = [(kind.tenant, id_, most) for id_, kind in by_id.items()]
    lines = []
    for id_, jobs, last in session.query(_COUNTS, each=each) if each else ():
        if jobs:  # it may have emptied since its head was read
            kind = by_id[id_]
            found = seen.get(kind) or [Segment(1, heads[kind], last)]
            lines.append(_line(kind, found, jobs if jobs < most else max(jobs, _total(found))))
    return lines


def _line(kind: Kind, found: list[Segment], jobs: int, *, counted: bool = True) -> Waiting:
    """Make a line of so many jobs, which are spread in time as its sampled ones are."""
    found, size = sorted(found, key=lambda segment: segment.first), 1 + len(found) // SEGMENTS
    parts = [found[start : start + size] for start in range(0, len(found), size)]
    shares = _scaled([_total(part) for part in parts], jobs)
    segments = [
        Segment(share, part[0].first, part[-1].last)
        for part, share in zip(parts, shares, strict=True)
        if share
    ]
    return Waiting(kind, "ready", jobs, found[0].first, segments=segments, counted=counted)


def _read_fronts(session: Session, lines: list[Waiting], costed: Collection[str]) -> None:
    """Complete each line from the rows of its first jobs."""
    by_id = {kind_id(line.kind): line for line in lines}
    most = min(20, 1 + FRONT // max(1, len(lines)))
    each = [(a.kind.tenant, id_, most if a.kind.task in costed else 1) for id_, a in by_id.items()]
    rows = session.query(_FRONTS, each=each) if each else []
    for ready_at, _, id_, costs, external, error in sorted(rows):
        if not (line := by_id[id_]).costs:
            line.oldest, line.external, line.refusal = ready_at, external, refusal(error)
        line.costs.append(json.decode(costs) if costs else {})


def _scaled(parts: list[int], total: int) -> list[int]:
    """Scale numbers to whole ones that add up to `total`."""
    sums = list(accumulate(parts, initial=0))
    return [end * total // sums[-1] - start * total // sums[-1] for start, end in pairwise(sums)]


def _total(parts: Sequence[Segment | Waiting]) -> int:
    return sum(part.jobs for part in parts)
