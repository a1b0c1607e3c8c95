"""Reads the waiting jobs in groups, at a cost that hardly grows with their number.

The ready jobs of one kind form a line. Lines are counted as far as a budget goes, and the rest are
estimated from one sample of the table. That sample is dense among the newest jobs and thin among
the old ones, so its size follows the logarithm of the table's.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, pairwise
from random import Random
from typing import NamedTuple

from msgspec import Struct, json

from sooner.core.kinds import NO_SIZE, Kind
from sooner.core.limits import EVERYONE
from sooner.core.records import State
from sooner.store.engines.database import Row, Session
from sooner.store.jobs import kinds
from sooner.store.jobs.kinds import kind_id
from sooner.store.jobs.lines import lines_of
from sooner.store.queries.history import seq_range
from sooner.store.vacuum.bookmarks import BLOCKED, READY, SCHEDULED, UNADMITTED

THINNING = 0.005  # the gap between two sampled jobs, as a fraction of the jobs that came later
TOP_TENANTS = 20  # this many of the tenants with most jobs are always counted


class Budget(NamedTuple):
    """The most lines and jobs that one reading counts. Whatever lies beyond is estimated."""

    lines: int
    jobs: int


EXACT = Budget(1000, 2**62)  # this counts every ready job, at the cost of a pass over the index
QUICK = Budget(150, 40_000)

# Why a job is not ready, as a key of `causes.TABLE`. A blocked job's row records the reason. A
# delayed job waits because of how its last attempt ended, unless it was since retried by hand.
DEFERRED_BY = """
    CASE WHEN state = 'blocked' OR blocked_by = 'suspension' THEN blocked_by
    WHEN attempt = 0 THEN 'scheduled'
    ELSE coalesce((
        SELECT CASE ending WHEN 'deferred' THEN 'defer' ELSE 'backoff' END
        FROM sooner.attempt AS last
        WHERE last.job = job.seq AND coalesce(last.retried_at, 0) = coalesce(job.retried_at, 0)
        ORDER BY number DESC LIMIT 1
    ), 'scheduled') END
"""
# These are the groups of jobs that are not ready and may deserve an alert. Jobs that are due, and
# jobs whose parents and keys are unchecked, pile up only while no worker runs to make them ready.
_DEFERRED_GROUPS = (
    f"{SCHEDULED.live()} AND ready_at <= {{now}}",
    f"{UNADMITTED} AND ready_at <= {{now}}",
    f"{SCHEDULED.live()} AND ready_at > {{now}} ORDER BY ready_at LIMIT 2000",
    BLOCKED.live("'lock'") + "ORDER BY seq LIMIT 2000",
)
# There may be very many tenants, so only the paused ones are told apart.
_DEFERRED = f"""
    SELECT queue, priority, task, '', {NO_SIZE}, paused_tenant, refused_by,
        state, min(ready_at), count(*), max(external), NULL, NULL, deferred_by, max(attempt)
    FROM (
        SELECT queue, priority, task, refused_by, state, ready_at, external, attempt,
            CASE WHEN tenant {{in :paused TEXT}} THEN tenant ELSE '' END AS paused_tenant,
            {DEFERRED_BY} AS deferred_by
        FROM %s
    ) AS chosen
    GROUP BY queue, priority, task, paused_tenant, refused_by, state, deferred_by
"""
_LINE = READY.live("each.tenant", "each.kind")
_LINES = f"""
    {{each tenant TEXT, kind BIGINT |
        SELECT {kinds.COLUMNS}, state, ready_at,
            (SELECT count(*) FROM (SELECT 1 FROM {_LINE} ORDER BY ready_at LIMIT :most) AS line),
            external, costs, CASE WHEN refused_by <> '' THEN error END
        FROM {_LINE} ORDER BY ready_at, seq LIMIT 1
    }}
"""
_AHEAD = f"""
    {{each tenant TEXT, kind BIGINT | SELECT count(*) FROM (
        SELECT 1 FROM {_LINE} AND (ready_at, seq) < (:ready_at, :seq) ORDER BY ready_at LIMIT :most
    ) AS line}}
"""
_TOTAL = "SELECT count(*) FROM (SELECT 1 FROM sooner.job WHERE state = 'ready' LIMIT :most) AS job"
_SAMPLE = f"""
    SELECT {kinds.COLUMNS}, seq, enqueued_at, CASE WHEN state = 'ready' THEN ready_at END, costs
    FROM sooner.job WHERE seq {{in :seqs BIGINT}} AND folded_into IS NULL
"""


class Waiting(Struct):
    """Jobs of one kind and state that have not started: a whole line, or a single job."""

    kind: Kind
    state: State
    oldest: float  # when the first of them became ready, or is due
    jobs: int = 1
    external: str | None = None  # the other queue that runs them, such as "celery"
    costs: str | None = None  # the first job's cost under each limit, as a JSON object
    error: str | None = None  # the first job's last error, which may say why a worker refused it
    deferred_by: str = ""  # why they are not ready; see DEFERRED_BY
    attempts: int = 0  # the most that any of them has had
    counted: bool = True  # if this is false, `jobs` is an estimate

    def overdue(self, now: float) -> bool:
        """Say whether the jobs are due, and wait only for a worker to check and mark them ready."""
        return self.oldest <= now and (self.state == "scheduled" or self.deferred_by == "admission")


class Sampled(NamedTuple):
    """A job in the sample of the table."""

    kind: Kind
    seq: int
    enqueued_at: float
    ready_at: float | None = None  # this is None unless the job is ready now
    costs: str | None = None
    jobs: int = 1  # how many jobs it stands for


def probes(seqs: range) -> Iterator[tuple[int, int]]:
    """Sample a range, most densely at its end. Yield each pick, and how many it stands for.

    Picks are random, since a fixed stride could miss one of two producers that take turns.
    """
    random, seq = Random(0), seqs.stop - 1
    while seq >= seqs.start:
        gap = min(1 + int((seqs.stop - 1 - seq) * THINNING), seq - seqs.start + 1)
        yield seq - int(random.random() * gap), gap
        seq -= gap


def sample(session: Session) -> list[Sampled]:
    """Sample the jobs of every state, and list the newest first."""
    gaps = dict(probes(seq_range(session)))
    rows = {row[1]: row for row in with_kinds(session.query(_SAMPLE, seqs=list(gaps)))}
    return [Sampled._make((*rows[seq], gap)) for seq, gap in gaps.items() if seq in rows]


def ready(
    session: Session, sampled: Sequence[Sampled], budget: Budget, tenants: Collection[str]
) -> list[Waiting]:
    """Count the ready jobs in groups by task, tenant and so on, estimating those past `budget`.

    The groups of `tenants` are always read, however many other tenants have jobs waiting.
    """
    estimates, sizes = Counter[Kind](), Counter[str]()
    for job in sampled:
        if job.ready_at is not None:
            estimates[job.kind] += job.jobs
            # A tenant may be sampled once by chance, so its first sampled job is not scaled up.
            sizes[job.kind.tenant] += job.jobs if job.kind.tenant in sizes else 1
    counted = set(kinds.heads(session, budget.lines))
    if crowded := len(counted) == budget.lines:
        busiest = dict(sizes.most_common(TOP_TENANTS))
        cut_short = max(kind.tenant for kind in counted)  # the tenant that was only partly read
        counted |= lines_of(session, {*tenants, *busiest, cut_short}).keys()
    lines = _lines(session, counted, most := budget.jobs // max(1, len(counted)))
    for line in lines:
        if line.jobs == most:
            line.jobs = max(most, estimates[line.kind])
    if not (crowded and lines):
        return lines

    total = session.value(_TOTAL, most=budget.jobs)
    if total == budget.jobs:
        total = max(total, estimates.total())
    # If the sample has none of the uncounted jobs, list them under the placeholder tenant EVERYONE.
    unseen = Waiting(lines[-1].kind._replace(tenant=EVERYONE), "ready", lines[-1].oldest)
    rest = _lines(session, estimates.keys() - counted, 1) or [unseen]
    weights = [estimates[line.kind] or 1 for line in rest]
    for line, jobs in zip(rest, apportion(total - jobs_in(lines), weights), strict=True):
        line.jobs, line.counted = jobs, False
    return lines + [line for line in rest if line.jobs > 0]


def deferred(session: Session, paused_tenants: list[str]) -> list[Waiting]:
    """Group the unready jobs: all overdue ones, and the first few delayed or waiting for locks."""
    groups = (session.query(_DEFERRED % each, paused=paused_tenants) for each in _DEFERRED_GROUPS)
    return [Waiting(*row) for rows in groups for row in with_kinds(rows)]


def ahead_of(session: Session, sampled: Sequence[Sampled], job: Waiting, seq: int) -> int:
    """Count the ready jobs of the same kind ahead of `job`. Past `QUICK.jobs`, estimate them."""
    kind, most = job.kind, QUICK.jobs
    own = [(kind.tenant, kind_id(kind))]
    counted: int = session.value(_AHEAD, each=own, ready_at=job.oldest, seq=seq, most=most)
    line = (each for each in sampled if each.kind == kind and each.ready_at is not None)
    estimate = sum(each.jobs for each in line if (each.ready_at, each.seq) < (job.oldest, seq))
    return counted if counted < most else max(counted, estimate)


def with_kinds(rows: list[Row]) -> list[Row]:
    """Replace each row's leading columns (queue, priority, task...) with one `Kind` tuple."""
    width = len(Kind._fields)
    return [(Kind._make(row[:width]), *row[width:]) for row in rows]


def cost_of(costs: str | None, limit: str) -> float:
    """Return how many units of a rate limit a job uses: its value in the JSON `costs`, or 1."""
    return float(json.decode(costs).get(limit, 1.0)) if costs else 1.0


def jobs_in(lines: Collection[Waiting]) -> int:
    return sum(line.jobs for line in lines)


def by_tenant(lines: Collection[Waiting]) -> Counter[str]:
    """Count each tenant's waiting jobs, leaving out the groups whose size was only estimated."""
    jobs = Counter[str]()
    for line in lines:
        if line.counted:
            jobs[line.kind.tenant] += line.jobs
    return jobs


def apportion(total: int, weights: list[int]) -> list[int]:
    """Split `total` into whole numbers, in proportion to the weights."""
    sums = list(accumulate(weights, initial=0))
    return [end * total // sums[-1] - start * total // sums[-1] for start, end in pairwise(sums)]


def _lines(session: Session, wanted: Collection[Kind], most: int) -> list[Waiting]:
    """For each wanted kind of job, read its oldest ready job and count up to `most` ready ones."""
    each = [(kind.tenant, kind_id(kind)) for kind in sorted(wanted)]
    rows = session.query(_LINES, each=each, most=most) if each else []
    return [Waiting(*row) for row in with_kinds(rows)]
