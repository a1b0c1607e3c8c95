"""Counting the ready jobs of each line, for `status`: from a sample when very many tenants wait.

Totals are exact, at the cost of one pass over the index. Forecasts use `ready_jobs`, which has a
fixed cost and tells how a line's jobs are spread in time.
"""

from collections import Counter
from collections.abc import Collection
from itertools import accumulate, pairwise

from msgspec.structs import replace

from sooner.core.kinds import Kind
from sooner.core.limits import EVERYONE
from sooner.store.engines.database import Session
from sooner.store.jobs import kinds
from sooner.store.queries import history
from sooner.store.queries.present import Waiting

MAX_LINES = 1000  # that are read in order, before the rest are sampled
SAMPLE = 2500  # jobs, at most
TOP_TENANTS = 20
LOOKUP = 50  # index entries that are passed over in the time that it takes to look one job up
_STRIDES = (1, 7, 13, 31, 61, 127, 251, 509, 1021, 4093, 16381)  # primes, to miss any pattern

# This reads only the index. One row of each line then gives its names.
_GROUPED = """
    SELECT count(*) AS jobs, min(ready_at) AS oldest, min(seq) AS one FROM sooner.job
    WHERE state = 'ready' AND %s GROUP BY tenant, kind ORDER BY tenant, kind %s
"""
_ABOUT = "external, CASE WHEN refused_by <> '' THEN error END, costs"
_NAMED = f"""
    SELECT {kinds.COLUMNS}, jobs, oldest, {_ABOUT}
    FROM (%s) AS line JOIN sooner.job ON job.seq {{is line.one}}
"""
_FIRST = _NAMED % (_GROUPED % ("tenant <> ''", "LIMIT :most"))
_SCANNED = _NAMED % (_GROUPED % ("tenant >= :start AND seq % :stride = 0", ""))
# The concatenation keeps the planner off the index of ready jobs.
_LOOKED_UP = f"""
    SELECT {kinds.COLUMNS}, 1, ready_at, {_ABOUT} FROM sooner.job
    WHERE seq {{in :seqs BIGINT}} AND state || '' = 'ready'
"""
_OF_TENANTS = _NAMED % f"{{each tenant TEXT | {_GROUPED % ('tenant = each.tenant', '')}}}"
_COUNT = "SELECT count(*) FROM sooner.job WHERE state = 'ready' AND tenant >= :start"


def ready(session: Session, wanted: Collection[str]) -> tuple[list[Waiting], set[str] | None]:
    """Return the lines, and if some are estimates, the tenants whose lines are exact.

    Those include `wanted` and the ones that seem to have most jobs. The total is always exact.
    """
    untenanted = _read(session, _OF_TENANTS, each=[("",)])
    first = _read(session, _FIRST, most=MAX_LINES)
    if len(first) < MAX_LINES:
        return untenanted + first, None
    start = max(line.kind.tenant for line in first)
    left = session.value(_COUNT, start=start)
    stride = next((each for each in _STRIDES if left <= each * SAMPLE), _STRIDES[-1])
    sample = _sample(session, start, stride, left)
    lines = untenanted + [line for line in first if line.kind.tenant < start]
    if stride == 1:
        return lines + sample, None

    chosen = {*wanted, *(name for name, _ in by_tenant(sample).most_common(TOP_TENANTS))}
    exact = _read(session, _OF_TENANTS, each=[(name,) for name in chosen if name >= start])
    left -= sum(line.jobs for line in exact)
    others = [line for line in sample if line.kind.tenant not in chosen]
    if not others:  # the sample missed the few jobs that are left, which are no named tenant's
        others = [replace(first[-1], kind=first[-1].kind._replace(tenant=EVERYONE))]
    whole = {*chosen, *(line.kind.tenant for line in lines)}
    return lines + exact + _scaled(others, left), whole


def by_tenant(lines: list[Waiting]) -> Counter[str]:
    jobs = Counter[str]()
    for line in lines:
        jobs[line.kind.tenant] += line.jobs
    return jobs


def _sample(session: Session, start: str, stride: int, entries: int) -> list[Waiting]:
    """Read the ready jobs whose seq is a multiple of `stride`, of the tenants from `start` on."""
    seqs = history.seq_range(session)
    multiples = seqs[-seqs.start % stride :: stride]
    if len(multiples) * LOOKUP > entries:
        return _read(session, _SCANNED, start=start, stride=stride)
    jobs = _read(session, _LOOKED_UP, seqs=list(multiples))
    return [job for job in jobs if job.kind.tenant >= start]


def _scaled(lines: list[Waiting], total: int) -> list[Waiting]:
    """Make the lines' jobs add up to `total`."""
    sums = list(accumulate((line.jobs for line in lines), initial=0))
    for line, (before, after) in zip(lines, pairwise(sums), strict=True):
        line.jobs = after * total // sums[-1] - before * total // sums[-1]
    return [line for line in lines if line.jobs > 0]


def _read(session: Session, sql: str, **parameters: object) -> list[Waiting]:
    rows = session.query(sql, **parameters)
    return [Waiting(Kind._make(row[:7]), "ready", *row[7:]) for row in rows]
