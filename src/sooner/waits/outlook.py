"""What is ahead of a ready job, and when it should start."""

from functools import partial

from msgspec import Struct

from sooner.scheduling.estimator import Estimator
from sooner.scheduling.kind import Kind
from sooner.scheduling.policies import Settings
from sooner.store import kinds
from sooner.store.engines.database import Session
from sooner.store.queries import history, job_detail
from sooner.store.queries.history import Timing
from sooner.store.queries.job_detail import JobDetail
from sooner.waits.ledger import Ledger, Worker

MAX_LINES = 2000  # with more, counting what is ahead would take seconds, so it is left unsaid

Counts = dict[Kind, float]  # jobs of each kind


class Ahead(Struct):
    """Ready jobs of one task that should start first, and their predicted run time together."""

    lane: str
    task: str
    jobs: int
    seconds: float | None


class Predictions:
    """Run times, as a worker that started now would predict them."""

    def __init__(self, estimator: Estimator) -> None:
        self._estimator = estimator

    def guess(self, kind: Kind) -> float:
        """A task that has never run borrows from the others. Give 0 if none has."""
        return self._estimator.estimate(kind, 0)

    def learned(self, kind: Kind) -> float | None:
        return self.guess(kind) if self._estimator.known(kind) else None


def outlook(
    session: Session,
    job: JobDetail,
    predictions: Predictions,
    workers: list[Worker],
    ledger: Ledger,
) -> tuple[list[Ahead], float | None]:
    """Give the work ahead, and the seconds to the start if those can be told.

    This takes the backlog as it is. Later arrivals that go first will add to the wait.
    """
    if len(lines := kinds.heads(session, MAX_LINES)) == MAX_LINES:
        return [], None
    rivals = [
        kind for kind in lines if kind.priority >= job.priority and _competes(kind, workers, ledger)
    ]
    learned = any(worker.policy == "learned" for worker in workers)
    counts = _going_first(session, job, rivals, predictions, learned=learned)
    ahead: dict[tuple[int, str], Ahead] = {}
    for kind, count in counts.items():
        if jobs := round(count):
            priority, task = kind.priority, kind.task
            entry = ahead.setdefault((priority, task), Ahead(str(priority), task, 0, None))
            entry.jobs += jobs
            if seconds := predictions.learned(kind):
                entry.seconds = (entry.seconds or 0) + jobs * seconds
    listed = sorted(ahead.values(), key=lambda each: (-(each.seconds or 0), -each.jobs))
    if not predictions.guess(job.kind) or any(job.task in w.limited for w in workers):
        return listed, None
    left = _time_left(session, workers, predictions, ledger.until)
    left += [0.0] * (sum(worker.slots or 1 for worker in workers) - len(left))
    seconds = _level(sorted(left), _work(counts, predictions))
    if job.priority < 0:
        background = {kind: count for kind, count in counts.items() if kind.priority < 0}
        unreserved = sum((worker.slots or 1) - worker.reserve for worker in workers)
        seconds = max(seconds, _work(background, predictions) / unreserved)
    return listed, seconds


def _work(counts: Counts, predictions: Predictions) -> float:
    return sum(count * predictions.guess(kind) for kind, count in counts.items())


def _going_first(
    session: Session, job: JobDetail, rivals: list[Kind], predictions: Predictions, *, learned: bool
) -> Counts:
    own, guess, work = job.kind, predictions.guess, partial(_work, predictions=predictions)
    higher = {kind for kind in rivals if kind.priority > job.priority}
    shorter = {k for k in rivals if learned and k not in higher and guess(k) < guess(own)}
    older = job_detail.count_ready(session, rivals, job, older=True)
    newer = job_detail.count_ready(session, sorted(higher | shorter), job, older=False)

    def during(first: Counts, other: Counts, ratio: float) -> Counts:
        """Add the part of `other` that runs during `first`, given `ratio` times its slot time."""
        part = min(1, ratio * work(first) / work(other)) if work(other) else 1
        return {k: first.get(k, 0) + part * other.get(k, 0) for k in {*first, *other}}

    lane = {kind: float(older[kind]) for kind in rivals if kind not in higher}
    if learned:  # half of the time goes to the oldest and half to the shortest: one gets there
        quick = {k: lane[k] + newer.get(k, 0) for k in lane if k in shorter or k == own}
        slow = {k: count for k, count in lane.items() if k not in quick}
        as_oldest = during(lane, {k: newer[k] for k in shorter}, 1)
        lane = min(as_oldest, during(quick, slow, 1), key=work)
    share = Settings().lane_share
    lane[own] = lane.get(own, 0) + 1  # its lane must earn the time for it, too
    counts = during(lane, {k: older[k] + newer[k] for k in higher}, (1 - share) / share)
    counts[own] -= 1
    return counts


def _competes(kind: Kind, workers: list[Worker], ledger: Ledger) -> bool:
    """Say whether these workers would take the kind's jobs now."""
    held = {key.worker for key in ledger.holds_now(kind.queue, kind.task)}
    return 0 not in held and any(
        w.serves(kind.queue) and w.knows(kind.task, kind.refused_by) and w.id not in held
        for w in workers
    )


def _time_left(
    session: Session, workers: list[Worker], predictions: Predictions, now: float
) -> list[float]:
    """Predict the rest of each run. One that has outlasted its estimate gets its overrun again."""
    ids = {worker.id for worker in workers}
    runs = [Timing(*row) for row in history.running(session)]
    names = history.kinds_of(session, [run.seq for run in runs])
    return [
        abs(predictions.guess(names[run.kind]) - (now - (run.started_at or now)))
        for run in runs
        if run.worker in ids and run.kind in names
    ]


def _level(left: list[float], work: float) -> float:
    """Pour `work` into slots that come free after `left`, in order, and say how high it reaches."""
    for count, seconds in enumerate(left, 1):
        work += seconds
        if count == len(left) or work / count <= left[count]:
            return work / count
    return 0.0
