"""Reading the lines of ready jobs: all of them, or a sample when very many tenants wait."""

from collections import Counter
from collections.abc import Collection
from itertools import accumulate, pairwise

from sooner.scheduling.kind import Kind
from sooner.store import kinds
from sooner.store.engines.database import Row, Session
from sooner.store.queries.present import Waiting

MAX_LINES = 1000  # that are read in order, before the rest are sampled
SAMPLE = 2500  # jobs, at most
TOP_TENANTS = 20
_STRIDES = (1, 7, 13, 31, 61, 127, 251, 509, 1021, 4093, 16381)  # primes, to miss any pattern

# This reads only the index. One row of each line then gives its names.
_GROUPED = """
    SELECT count(*) AS jobs, min(ready_at) AS oldest, min(seq) AS one FROM sooner.job
    WHERE state = 'ready' AND %s GROUP BY tenant, kind ORDER BY tenant, kind %s
"""
_NAMED = f"""
    SELECT {kinds.COLUMNS}, jobs, oldest, external, CASE WHEN refused_by <> '' THEN error END, costs
    FROM (%s) AS line JOIN sooner.job ON job.seq {{is line.one}}
"""
_FIRST = _NAMED % (_GROUPED % ("tenant <> ''", "LIMIT :most"))
_SAMPLED = _NAMED % (_GROUPED % ("tenant >= :start AND seq % :stride = 0", ""))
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
    sample = _read(session, _SAMPLED, start=start, stride=stride)
    lines = untenanted + [line for line in first if line.kind.tenant < start]
    if stride == 1:
        return lines + sample, None

    chosen = {*wanted, *(name for name, _ in by_tenant(sample).most_common(TOP_TENANTS))}
    exact = _read(session, _OF_TENANTS, each=[(name,) for name in chosen if name >= start])
    left -= sum(line.jobs for line in exact)
    others = [line for line in sample if line.kind.tenant not in chosen] or sample[:1]
    whole = {*chosen, *(line.kind.tenant for line in lines)}
    return lines + exact + _scaled(others, left), whole


def by_tenant(lines: list[Waiting]) -> Counter[str]:
    jobs = Counter[str]()
    for line in lines:
        jobs[line.kind.tenant] += line.jobs
    return jobs


def _scaled(lines: list[Waiting], total: int) -> list[Waiting]:
    """Make the lines' jobs add up to `total`."""
    sums = list(accumulate((line.jobs for line in lines), initial=0))
    for line, (before, after) in zip(lines, pairwise(sums), strict=True):
        line.jobs = after * total // sums[-1] - before * total // sums[-1]
    return [line for line in lines if line.jobs > 0]


def _read(session: Session, sql: str, **parameters: object) -> list[Waiting]:
    rows: list[Row] = session.query(sql, **parameters)
    return [Waiting(Kind._make(row[:7]), "ready", *row[7:]) for row in rows]
