"""What must be true after any run. Each check names the jobs that break it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import msgspec
from msgspec import Struct

from benchmarks.chaos.tasks import CONCURRENCY, DELAY, RATE, Receipt
from sooner.store import Store

_JOBS = """
    SELECT job.id, task, state, attempt, enqueued_at, fold_key, folded_into IS NOT NULL,
        coalesce(worker.name, ''), payload, result, seq
    FROM sooner.job
    LEFT JOIN sooner.worker_session AS worker ON worker.id = job.worker
"""


class Job(Struct):
    id: str
    task: str
    state: str
    attempt: int
    enqueued_at: float
    key: str | None
    folded: bool
    worker: str  # host:pid of the last to claim it
    number: int | None
    receipt: Receipt | None
    parents: list[str]


Sighting = tuple[str, str, Receipt | None]  # a job's id, its final state and its result


class Evidence(Struct):
    began_at: float
    acknowledged: list[str]
    sightings: list[Sighting]  # made as the run went on
    jobs: dict[str, Job]  # the store's last word

    def runs(self, task: str | None = None) -> Iterator[tuple[Job, Receipt]]:
        """The runs whose results the store accepted."""
        for job in self.jobs.values():
            if job.receipt and not job.folded and task in (None, job.task):
                yield job, job.receipt


read_receipt = msgspec.json.Decoder(Receipt | None).decode


def read_jobs(store: Store) -> dict[str, Job]:
    with store.db.session() as session:
        rows = session.query(_JOBS)
        edges = session.query("SELECT child, parent FROM sooner.dependency ORDER BY position")
    jobs = {}
    for *fields, payload, result, seq in rows:
        fields += msgspec.json.decode(payload).get("number"), read_receipt(result or "null"), []
        jobs[seq] = Job(*fields)
    for child, parent in edges:
        jobs[child].parents.append(jobs[parent].id)
    return {job.id: job for job in jobs.values()}


def unsuccessful(evidence: Evidence) -> Iterator[str]:
    for id in evidence.acknowledged:
        if id not in evidence.jobs or evidence.jobs[id].state != "succeeded":
            yield id


def changed(evidence: Evidence) -> Iterator[str]:
    for id, state, receipt in evidence.sightings:
        job = evidence.jobs.get(id)
        if job is None or (job.state, job.receipt) != (state, receipt):
            yield id


def stale(evidence: Evidence) -> Iterator[str]:
    """A crash of PostgreSQL can undo a claim and so repeat an attempt's number, hence the pid."""
    for job, run in evidence.runs():
        last_claim = (job.id, job.attempt, job.worker.rpartition(":")[2])
        if (run.job, run.attempt, str(run.worker)) != last_claim:
            yield job.id


def early(evidence: Evidence) -> Iterator[str]:
    for job, run in evidence.runs():
        results = [evidence.jobs[parent].receipt for parent in job.parents]
        due_at = job.enqueued_at + (DELAY if job.task == "delayed" else 0)
        if run.parents != [r.nonce if r else "" for r in results] or run.started_at < due_at:
            yield job.id


def outdated(evidence: Evidence) -> Iterator[str]:
    """A key belongs to one producer, whose numbers only rise."""
    for job in evidence.jobs.values():
        if job.key and job.receipt and job.receipt.number < (job.number or 0):
            yield job.id


def overlapping(evidence: Evidence) -> Iterator[str]:
    keys = defaultdict(list)
    for job, run in evidence.runs("folded"):
        keys[job.key].append(run)
    for runs in keys.values():
        yield from _more_at_once_than(1, runs)


def over_a_limit(evidence: Evidence) -> Iterator[str]:
    yield from _more_at_once_than(CONCURRENCY, [run for _, run in evidence.runs("limited")])
    rated = list(evidence.runs("rated"))
    since = min((job.enqueued_at for job, _ in rated), default=0.0)
    yield from _faster_than(RATE, since, [(run.started_at, job.id) for job, run in rated])


def doubled_ticks(evidence: Evidence) -> Iterator[str]:
    ticks = [(job.enqueued_at, job.id) for job in evidence.jobs.values() if job.task == "tick"]
    return _faster_than(1.0, evidence.began_at, ticks)


def _more_at_once_than(limit: int, runs: list[Receipt]) -> Iterator[str]:
    ends: list[float] = []
    for run in sorted(runs, key=lambda run: run.started_at):
        ends = [run.finished_at, *(end for end in ends if end > run.started_at)]
        if len(ends) > limit:
            yield run.job


def _faster_than(rate: float, since: float, events: list[tuple[float, str]]) -> Iterator[str]:
    """A frozen worker can make any event late, and so bunch them, but can make none early."""
    for before, (at, id) in enumerate(sorted(events)):
        if before > (at - since) * rate + 1:
            yield id


CHECKS: dict[str, Callable[[Evidence], Iterable[str]]] = {
    "acknowledged jobs that did not succeed": unsuccessful,
    "outcomes that changed after they were seen": changed,
    "results accepted from a stale claim": stale,
    "jobs that ran before a parent or their time": early,
    "folded jobs answered with older arguments": outdated,
    "accepted runs of one key that overlapped": overlapping,
    "accepted runs beyond a limit": over_a_limit,
    "cron jobs beyond one a tick": doubled_ticks,
}


def audit(evidence: Evidence) -> dict[str, list[str]]:
    return {name: list(check(evidence)) for name, check in CHECKS.items()}
