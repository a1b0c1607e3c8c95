"""What must be true after any run. Each check names the jobs that break it."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import combinations, islice

import msgspec
from msgspec import Struct

from sooner.core.attempts import Failure
from sooner.store import Store
from tests.chaos.tasks import DELAY, DOOMED, FLOWS, RATE, Call, Noted, Receipt
from tests.chaos.workloads import PARCEL
from tests.flows.programs import History, generate, named_error

UNSYNCED_SECONDS = 2.0  # a crash of PostgreSQL may undo a claim that is this recent

_FAILED = ("failed", "expired")
_JOBS = """
    SELECT job.id, task, state, attempt, enqueued_at, fold_key, folded_into IS NOT NULL,
        coalesce(worker.name, ''), payload,
        coalesce(result, (SELECT result FROM sooner.job AS run WHERE run.seq = job.folded_into)),
        error, seq
    FROM sooner.job
    LEFT JOIN sooner.worker_session AS worker ON worker.id = job.worker
    ORDER BY seq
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
    call: Call | None
    receipt: Receipt | None
    parents: list[str]
    error: Failure | None
    events: list[str]
    place: str | None  # of a flow's child: the flow, and where in its program it was enqueued


Sighting = tuple[str, str, Receipt | None]  # a job's id, its final state and its result


class Excuse(Struct):
    """A span in which a worker was frozen or dead, or one that the store has forgotten."""

    worker: int | None  # None for every worker
    since: float
    until: float

    def covers(self, since: float, until: float, worker: int | None = None) -> bool:
        return self.worker in (None, worker) and since <= self.until and until >= self.since


class Evidence(Struct):
    began_at: float
    acknowledged: list[str]  # but not in a span that the store has forgotten
    sightings: list[Sighting]  # made as the run went on, and likewise
    jobs: dict[str, Job]  # the store's last word
    effects: list[Receipt]  # every run, whether or not the store accepted its result
    excuses: list[Excuse]
    timed_out: list[str]
    clock_steps: int
    heard: dict[str, str]  # the type of each error that `on_failure` was told of, by job
    notes: list[Noted]  # what the runs of flows saw
    returned_at: dict[str, list[float]]  # by producer, when the enqueue of each parcel returned
    crashes: list[float] = []  # when PostgreSQL was stopped with no checkpoint
    outlasted: dict[str, tuple[float, float]] = {}  # by long job: the outage that it had to outlast

    def runs(self, task: str | None = None) -> Iterator[tuple[Job, Receipt]]:
        """The runs whose results the store accepted."""
        for job in self.jobs.values():
            if job.receipt and not job.folded and task in (None, job.task):
                yield job, job.receipt

    def histories(self) -> Iterator[tuple[Job, History]]:
        """Only a restore or a failover may take back what a run has stored."""
        by_job = defaultdict(list)
        for noted in self.notes:
            by_job[noted.job].append(noted)
        for id in by_job.keys() & self.jobs.keys():
            spans: dict[str, tuple[float, float]] = {}
            for each in by_job[id]:
                spans[each.note.run] = spans.get(each.note.run, (each.at,))[0], each.at
            undone = [
                run
                for run, (since, until) in spans.items()
                if any(excuse.covers(since, until) for excuse in self.excuses)
            ]
            yield self.jobs[id], History([each.note for each in by_job[id]], undone)


read_receipt = msgspec.json.Decoder(Receipt | None).decode


def read_jobs(store: Store) -> dict[str, Job]:
    with store.db.session() as session:
        rows = session.query(_JOBS)
        edges = session.query(
            "SELECT child, parent FROM sooner.dependency WHERE position >= 0 ORDER BY position"
        )
        events = session.query("SELECT job, value FROM sooner.event")
    jobs = {}
    for *fields, payload, result, error, seq in rows:
        given = msgspec.json.decode(payload)
        call = msgspec.convert(given.get("call") or given.get("calls"), Call | None)
        place = f"{given['flow']} {given['path']}" if "flow" in given else None
        fields += call, read_receipt(result or "null"), [], Failure.from_json(error), [], place
        jobs[seq] = Job(*fields)
    for child, parent in edges:
        jobs[child].parents.append(jobs[parent].id)
    for seq, value in events:
        jobs[seq].events.append(msgspec.json.decode(value))
    return {job.id: job for job in jobs.values()}


def unsuccessful(evidence: Evidence) -> Iterator[str]:
    for id in evidence.acknowledged:
        job = evidence.jobs.get(id)
        if not job or job.state not in _ends(job):
            yield f"{id}: {job.error}" if job and job.error else id


def unheard(evidence: Evidence) -> Iterator[str]:
    for job in evidence.jobs.values():
        if job.state in _FAILED and job.id not in evidence.heard:
            yield job.id


def changed(evidence: Evidence) -> Iterator[str]:
    for id, state, receipt in evidence.sightings:
        job = evidence.jobs.get(id)
        if job is None or (job.state, job.receipt) != (state, receipt):
            yield id


def stale(evidence: Evidence) -> Iterator[str]:
    """A crash of PostgreSQL can undo a claim and so repeat an attempt's number, hence the pid."""
    for job, run in evidence.runs():
        pid = job.worker.rpartition(":")[2] or str(run.worker)  # a restore may forget a worker
        if (run.job, run.attempt, str(run.worker)) != (job.id, job.attempt, pid):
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
        if job.key and job.call and job.receipt and job.receipt.call.number < job.call.number:
            yield job.id


def as_another_task(evidence: Evidence) -> Iterator[str]:
    yield from (run.job for run in evidence.effects if run.task != run.call.task)
    for job, run in evidence.runs():
        if run.task != job.task or not (job.key or job.call in (None, run.call)):
            yield job.id


def over_a_limit(evidence: Evidence) -> Iterator[str]:
    return _over_their_limits(run for _, run in evidence.runs())


def breached(evidence: Evidence) -> Iterator[str]:
    """Here a run counts even if its result was refused, or it was stopped before it had one."""
    return _over_their_limits(
        run
        for run in evidence.effects
        if run.limits
        and not any(e.covers(run.started_at, run.finished_at, run.worker) for e in evidence.excuses)
    )


def overlapped(evidence: Evidence) -> Iterator[str]:
    """A killed or cut-off worker is no excuse. A frozen one is, as is a claim that was undone."""
    by_job = defaultdict(list)
    for run in evidence.effects:
        by_job[run.job].append(run)
    excuses = [excuse for excuse in evidence.excuses if excuse.until < math.inf]
    for runs in by_job.values():
        for first, second in combinations(sorted(runs, key=lambda run: run.started_at), 2):
            span = first.started_at, first.finished_at
            undone = any(0 <= at - first.started_at < UNSYNCED_SECONDS for at in evidence.crashes)
            excused = any(e.covers(*span, run.worker) for e in excuses for run in (first, second))
            if second.started_at < first.finished_at and not (undone or excused):
                yield first.job


def restarted(evidence: Evidence) -> Iterator[str]:
    for id, (since, until) in evidence.outlasted.items():
        runs = [run for run in evidence.effects if run.job == id]
        if not any(run.started_at < since and run.finished_at > until for run in runs):
            yield id


def over_a_rate(evidence: Evidence) -> Iterator[str]:
    starts = [(run.started_at, job.id) for job, run in evidence.runs("rated")]
    return _faster_than(RATE, evidence, starts)


def over_a_tenants_rate(evidence: Evidence) -> Iterator[str]:
    starts = defaultdict(list)
    for job, run in evidence.runs("costly"):
        starts[run.call.key].append((run.started_at, job.id))
    for own in starts.values():
        yield from _faster_than(RATE, evidence, sorted(own)[1:])  # its burst is two jobs


def out_of_turn(evidence: Evidence) -> Iterator[str]:
    """The jobs are in the order in which the store took them. Overlapping enqueues have none."""
    lines: dict[str, list[tuple[str, float, float]]] = defaultdict(list)
    for job, run in evidence.runs("locking"):
        producer, parcel = job.id.partition("-")[0], run.call.number // PARCEL
        # A parcel is first sent after the one before it has returned.
        sent_after, returned_at = [0.0, *evidence.returned_at[producer], math.inf][parcel:][:2]
        if any(
            run.started_at < finished_at and (by == producer or enqueued_by <= sent_after)
            for by, enqueued_by, finished_at in lines[run.call.key]
        ):
            yield job.id
        lines[run.call.key].append((producer, returned_at, run.finished_at))


def doubled_ticks(evidence: Evidence) -> Iterator[str]:
    starts = [(run.started_at, job.id) for job, run in evidence.runs("tick")]
    return _faster_than(1.0, evidence, starts)


def flows_misled(evidence: Evidence) -> Iterator[str]:
    return _faults_of_flows(evidence, History.disagreements)


def steps_repeated(evidence: Evidence) -> Iterator[str]:
    return _faults_of_flows(evidence, History.repeated_steps)


def messages_repeated(evidence: Evidence) -> Iterator[str]:
    return _faults_of_flows(evidence, History.repeated_messages)


def events_miscounted(evidence: Evidence) -> Iterator[str]:
    for job, history in evidence.histories():
        stored = Counter(job.events)
        emitted = {note.path for note in history.last if note.what == "emitted"}
        lost = job.state == "succeeded" and not history.undone and emitted - stored.keys()
        if lost or stored.total() > len(stored):
            yield job.id


def children_doubled(evidence: Evidence) -> Iterator[str]:
    children = Counter(job.place for job in evidence.jobs.values() if job.place)
    return (place for place, count in children.items() if count > 1)


def clean_ups_missed(evidence: Evidence) -> Iterator[str]:
    for job, history in evidence.histories():
        has_cleaned = any(note.path == "cleaned" for note in history.notes)
        # A run that the store has forgotten may cancel its job, which then has no step to undo.
        unbegun = history.undone and "withdrew it as it waited" in str(job.error)
        if job.state == "cancelled" and not (has_cleaned or unbegun or named_error(job.error)):
            yield f"{job.id}: {job.error}"


def _faults_of_flows(
    evidence: Evidence, check: Callable[[History], Iterable[str]]
) -> Iterator[str]:
    for job, history in evidence.histories():
        yield from (f"{job.id}: {fault}" for fault in islice(check(history), 1))


def _ends(job: Job) -> tuple[str, ...]:
    """Return the states in which a job may end."""
    if job.task in FLOWS and job.call:
        program = generate(job.call.key, job.task == "aflow")
        if program.has_io and named_error(job.error):
            return "failed", "cancelled"
        return ("cancelled",) if program.is_cancelled else ("succeeded",)
    bad = job.task == "batched" and job.call and job.call.key == "bad"
    return _FAILED if bad or job.task in DOOMED else ("succeeded",)


def _over_their_limits(runs: Iterable[Receipt]) -> Iterator[str]:
    sharers = defaultdict(list)
    for run in runs:
        for name_and_limit in run.limits.items():
            sharers[name_and_limit].append(run)
    for (_, limit), group in sharers.items():
        yield from _more_at_once_than(limit, group)


def _more_at_once_than(limit: int, runs: list[Receipt]) -> Iterator[str]:
    ends: list[float] = []
    for run in sorted(runs, key=lambda run: run.started_at):
        ends = [run.finished_at, *(end for end in ends if end > run.started_at)]
        if len(ends) > limit:
            yield run.job


def _faster_than(rate: float, evidence: Evidence, events: list[tuple[float, str]]) -> Iterator[str]:
    """A frozen worker can make any event late, and so bunch them, but can make none early."""
    spare = 1 + evidence.clock_steps  # a step may bring one event forward
    for before, (at, id) in enumerate(sorted(events)):
        if before > (at - evidence.began_at) * rate + spare:
            yield id


CHECKS: dict[str, Callable[[Evidence], Iterable[str]]] = {
    "acknowledged jobs that did not succeed, or fail if meant to": unsuccessful,
    "failures that on_failure never heard of": unheard,
    "outcomes that changed after they were seen": changed,
    "results accepted from a stale claim": stale,
    "jobs that ran before a parent or their time": early,
    "folded jobs answered with older arguments": outdated,
    "jobs that ran as another task or call": as_another_task,
    "accepted runs beyond a limit or a key": over_a_limit,
    "limits and keys breached by a live worker": breached,
    "attempts of one job that overlapped": overlapped,
    "long jobs that an outage restarted": restarted,
    "accepted runs beyond a rate": over_a_rate,
    "accepted runs beyond a tenant's costs": over_a_tenants_rate,
    "jobs of a lock that ran out of turn": out_of_turn,
    "jobs timed out before their time": lambda evidence: evidence.timed_out,
    "flows that saw something else on a resume": flows_misled,
    "checkpointed steps that ran again": steps_repeated,
    "messages received twice": messages_repeated,
    "events lost or emitted twice": events_miscounted,
    "flows with a child too many": children_doubled,
    "cancelled flows that did not clean up": clean_ups_missed,
    "cron jobs beyond one a tick": doubled_ticks,
}


def audit(evidence: Evidence) -> dict[str, list[str]]:
    return {name: list(check(evidence)) for name, check in CHECKS.items()}
