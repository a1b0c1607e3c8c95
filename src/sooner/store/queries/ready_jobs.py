"""Reading ready jobs and recent arrivals for a forecast, at a cost that no backlog raises.

A short backlog is read whole. Of a long one, the short lines are counted and the rest is sampled
by `seq`, densely among the newest jobs and ever more thinly among the older ones.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from random import Random
from typing import NamedTuple

from sooner.core.kinds import Kind
from sooner.scheduling.backlog import Arrival, Stretch
from sooner.store.engines.database import Session
from sooner.store.jobs import kinds
from sooner.store.jobs.kinds import kind_id
from sooner.store.jobs.lines import lines_of
from sooner.store.queries import history

WHOLE = 3000  # ready jobs
COUNTED = 40_000  # index entries, for the lines together, and again for each of two other counts
MAX_LINES = 150  # of more, KEPT_LINES stand for all
KEPT_LINES = 64
KEPT_KINDS = 200  # of arrivals
TENANT_LINES = 6  # a sampled tenant with no more than these is read whole
STRETCHES = 16  # of one line
THINNING = 0.005  # the gap between sampled jobs, as a part of the jobs that have come since

_FIRST = """
    SELECT ready_at, seq, kind FROM sooner.job WHERE state = 'ready'
    ORDER BY tenant, kind, ready_at, seq LIMIT :most
"""
_SAMPLE = """
    SELECT ready_at, seq, kind, enqueued_at, state = 'ready' FROM sooner.job
    WHERE seq {in :seqs BIGINT} AND folded_into IS NULL
"""
_LINE = """
    {each tenant TEXT, kind BIGINT, most INTEGER |
        SELECT CAST(each.kind AS BIGINT), count(*), min(ready_at), max(ready_at) FROM (
            SELECT ready_at FROM sooner.job
            WHERE state = 'ready' AND tenant = each.tenant AND kind = each.kind
            ORDER BY ready_at, seq LIMIT each.most
        ) AS line
    }
"""
_AHEAD = """
    SELECT count(*) FROM (
        SELECT 1 FROM sooner.job
        WHERE state = 'ready' AND tenant = :tenant AND kind = :kind
            AND (ready_at, seq) < (:ready_at, :seq)
        ORDER BY ready_at, seq LIMIT :most
    ) AS line
"""
_OF_TENANT = """
    {each tenant TEXT, most INTEGER |
        SELECT CAST(each.tenant AS TEXT), kind, min(seq), count(*), min(ready_at), max(ready_at)
        FROM (
            SELECT kind, seq, ready_at FROM sooner.job
            WHERE state = 'ready' AND tenant = each.tenant
            ORDER BY kind, ready_at, seq LIMIT each.most
        ) AS own GROUP BY kind
    }
"""

Lines = dict[Kind, list[Stretch]]


class Sampled(NamedTuple):
    at: float
    seq: int
    kind_id: int
    jobs: int  # that it stands for


class Position(NamedTuple):
    """Of a job, in its kind's line."""

    kind: Kind
    ready_at: float
    seq: int


class ReadyJobs(NamedTuple):
    lines: Lines
    stands_for: dict[str, int]  # by tenant whose lines hold the jobs of several
    arrivals: list[Arrival]
    ahead: int  # of the job that was asked about, in its own line


def read(session: Session, job: Position | None = None) -> ReadyJobs:
    recent, sampled = _sample(session)
    first = [Sampled(at, seq, id_, 1) for at, seq, id_ in session.query(_FIRST, most=WHOLE + 1)]
    whole = len(first) <= WHOLE
    found: defaultdict[int, list[Sampled]] = defaultdict(list)
    for each in sorted(first if whole else sampled):
        found[each.kind_id].append(each)

    # The lines that are sure to be kept: all if they are few, and else those of the job's tenant.
    certain = {job.kind} if job else set()
    if not whole and len(heads := kinds.heads(session, MAX_LINES)) < MAX_LINES:
        certain.update(heads)
    elif job and job.kind.tenant:
        certain.update(list(lines_of(session, [job.kind.tenant]))[:KEPT_LINES])
    lines = {kind: _stretches(found.pop(kind_id(kind), [])) for kind in sorted(certain)}
    if not whole:
        lines |= _counted(session, lines)
    ahead = _ahead(session, job, sampled) if job else 0
    if job and (missing := ahead + 1 - _total(lines[job.kind])) > 0:
        lines[job.kind].append(Stretch(missing, job.ready_at, job.ready_at))

    kept = _thinned(found)
    recent = of_few_kinds(recent)
    names = _names(session, [*recent, *(found[id_][0] for id_ in kept)])
    others = {names[id_]: line for id_, line in kept.items() if id_ in names}
    seen = {names[id_]: _total(found[id_]) for id_ in kept if id_ in names}
    stands_for: dict[str, int] = {}
    if not whole or len(kept) < len(found):
        others, stands_for = _representatives(session, others, seen)
    return ReadyJobs(
        {kind: line for kind, line in (lines | others).items() if line},
        stands_for,
        [Arrival(at, names[id_], jobs) for at, _, id_, jobs in recent if id_ in names],
        ahead,
    )


def _sample(session: Session) -> tuple[list[Sampled], list[Sampled]]:
    """Return a sample of all jobs, by when they were enqueued, and those of it that are ready."""
    seqs = history.seq_range(session)
    gaps = dict(probes(seqs.start, seqs.stop - 1))
    rows = session.query(_SAMPLE, seqs=list(gaps))
    return (
        [Sampled(enqueued_at, seq, id_, gaps[seq]) for _, seq, id_, enqueued_at, _ in rows],
        [Sampled(at, seq, id_, gaps[seq]) for at, seq, id_, _, ready in rows if ready],
    )


def probes(least: int, most: int) -> Iterator[tuple[int, int]]:
    """One seq from each gap, and the gap. It is random, as producers may take turns."""
    random, seq = Random(0), most
    while seq >= least:
        gap = min(1 + int((most - seq) * THINNING), seq - least + 1)
        yield seq - int(random.random() * gap), gap
        seq -= gap


def _counted(session: Session, lines: Lines) -> Lines:
    """Count the lines, and return those of which that tells more than the sample did."""
    by_id, most = {kind_id(kind): kind for kind in lines}, COUNTED // max(1, len(lines))
    each = [(kind.tenant, id_, most) for id_, kind in by_id.items()]
    return {
        by_id[id_]: [Stretch(jobs, first, last)] if jobs else []
        for id_, jobs, first, last in (session.query(_LINE, each=each) if each else ())
        if jobs < most or _total(lines[by_id[id_]]) < most
    }


def _ahead(session: Session, job: Position, sampled: list[Sampled]) -> int:
    own, place = kind_id(job.kind), (job.ready_at, job.seq)
    ahead: int = session.value(
        _AHEAD, tenant=job.kind.tenant, kind=own, ready_at=job.ready_at, seq=job.seq, most=COUNTED
    )
    older = (each for each in sampled if each.kind_id == own and each[:2] < place)
    return ahead if ahead < COUNTED else max(ahead, _total(older))


def _thinned(found: Mapping[int, list[Sampled]]) -> dict[int, list[Stretch]]:
    """Of many lines, keep the long ones, and some short ones that take the jobs of the rest."""
    if len(found) <= MAX_LINES:
        return {id_: _stretches(jobs) for id_, jobs in found.items()}
    stride = sum(map(_total, found.values())) // KEPT_LINES
    kept, passed = {}, stride // 2
    for id_, jobs in found.items():
        if (total := _total(jobs)) >= stride:
            kept[id_] = _stretches(jobs)
        elif (passed := passed + total) >= stride:
            kept[id_] = [Stretch(stride, jobs[0].at, jobs[-1].at)]
            passed -= stride
    return kept


def _representatives(
    session: Session, lines: Lines, seen: Mapping[Kind, int]
) -> tuple[Lines, dict[str, int]]:
    """Find for how many tenants each one stands, and give it so many times its real lines."""
    given, sampled = Counter[str](), Counter[str]()
    for kind, line in lines.items():
        given[kind.tenant] += _total(line)
        sampled[kind.tenant] += seen[kind]
    most = COUNTED // max(1, len(given))
    each = [(tenant, most) for tenant in given if tenant]
    own: defaultdict[str, dict[Sampled, Stretch]] = defaultdict(dict)
    for tenant, id_, seq, jobs, first, last in session.query(_OF_TENANT, each=each) if each else ():
        own[tenant][Sampled(0.0, seq, id_, 1)] = Stretch(jobs, first, last)
    stands_for: dict[str, int] = {}
    real: dict[Sampled, Stretch] = {}
    for tenant, found in own.items():
        jobs = _total(found.values())
        tenants = round(given[tenant] / (jobs if jobs < most else max(jobs, sampled[tenant])))
        if tenants > 1:
            stands_for[tenant] = tenants
            if jobs < most and len(found) <= TENANT_LINES:
                real |= {
                    one: line._replace(jobs=line.jobs * tenants) for one, line in found.items()
                }
    names = _names(session, real)
    added = {names[one.kind_id]: [line] for one, line in real.items() if one.kind_id in names}
    replaced = {kind.tenant for kind in added}
    return {k: line for k, line in lines.items() if k.tenant not in replaced} | added, stands_for


def of_few_kinds(sample: list[Sampled]) -> list[Sampled]:
    """Keep the kinds of the latest jobs, and let those jobs stand for the other kinds' too."""
    sample = sorted(sample, reverse=True)
    kept = set(list(dict.fromkeys(each.kind_id for each in sample))[:KEPT_KINDS])
    models = [each for each in sample if each.kind_id in kept]
    return [
        each if each.kind_id in kept else Sampled(each.at, *models[n % len(models)][1:3], each.jobs)
        for n, each in enumerate(sample)
    ]


def _names(session: Session, sample: Iterable[Sampled]) -> dict[int, Kind]:
    return history.kinds_of(session, list({each.kind_id: each.seq for each in sample}.values()))


def _stretches(jobs: list[Sampled]) -> list[Stretch]:
    size = 1 + len(jobs) // STRETCHES
    parts = (jobs[first : first + size] for first in range(0, len(jobs), size))
    return [Stretch(_total(part), part[0].at, part[-1].at) for part in parts]


def _total(parts: Iterable[Sampled | Stretch]) -> int:
    return sum(part.jobs for part in parts)
