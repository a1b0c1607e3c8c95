"""What is ahead of a ready job, and when it should start."""

from collections.abc import Callable

from msgspec import Struct

from sooner.scheduling.estimator import Estimator
from sooner.scheduling.policies import Settings
from sooner.store import history, standing
from sooner.store.database import Session
from sooner.store.history import Timing
from sooner.store.kinds import KindRecord
from sooner.store.standing import Standing
from sooner.waits.ledger import Ledger, Line, Worker


class Ahead(Struct):
    """Ready jobs of one task that should start first, and their predicted run time together."""

    lane: str
    task: str
    jobs: int
    seconds: float | None


class Outlook(Struct):
    ahead: list[Ahead]
    starts_in: float | None  # None until some job has run


def predictor(kinds: dict[int, KindRecord]) -> Callable[[int], float | None]:
    """Predict a kind's run time as a worker that started now would."""
    estimator = Estimator()
    for record in kinds.values():
        if record.history:
            estimator.adopt(record.kind, record.history)
    return lambda kind: (kind in kinds and estimator.estimate(kinds[kind].kind, 0)) or None


def outlook(
    session: Session,
    job: Standing,
    kinds: dict[int, KindRecord],
    workers: list[Worker],
    ledger: Ledger,
) -> Outlook:
    """Estimate from the backlog as it is. Later arrivals that go first will add to the wait."""
    predict = predictor(kinds)
    rivals = [
        kind
        for kind in history.ready_kinds(session)
        if kind in kinds
        and kinds[kind].kind.priority >= job.priority
        and _competes(Line(*kinds[kind].kind[:4], ""), workers, ledger)
    ]
    learned = any(worker.policy == "learned" for worker in workers)
    higher = {kind for kind in rivals if kinds[kind].kind.priority > job.priority}
    own = predict(job.kind) or 0
    shorter = {k for k in rivals if learned and k not in higher and (predict(k) or 0) < own}
    older = standing.count_ready(session, rivals, job, older=True)
    newer = standing.count_ready(session, sorted(higher | shorter), job, older=False)

    def work(counts: dict[int, float]) -> float:
        return sum(count * (predict(kind) or 0) for kind, count in counts.items())

    def during(first: dict[int, float], other: dict[int, float], ratio: float) -> dict[int, float]:
        """Add the part of `other` that runs during `first`, given `ratio` times its slot time."""
        part = min(1, ratio * work(first) / work(other)) if work(other) else 1
        return {k: first.get(k, 0) + part * other.get(k, 0) for k in {*first, *other}}

    lane = {kind: float(older[kind]) for kind in rivals if kind not in higher}
    if learned:  # half of the time goes to the oldest and half to the shortest: one gets there
        quick = {k: lane[k] + newer.get(k, 0) for k in lane if k in shorter or k == job.kind}
        slow = {k: count for k, count in lane.items() if k not in quick}
        as_oldest = during(lane, {k: newer[k] for k in shorter}, 1)
        lane = min(as_oldest, during(quick, slow, 1), key=work)
    share = Settings().lane_share
    lane[job.kind] = lane.get(job.kind, 0) + 1  # its lane must earn the time for it, too
    counts = during(lane, {k: older[k] + newer[k] for k in higher}, (1 - share) / share)
    counts[job.kind] -= 1

    ahead: dict[tuple[int, str], Ahead] = {}
    for kind, count in counts.items():
        _, priority, task, *_ = kinds[kind].kind
        entry = ahead.setdefault((priority, task), Ahead(str(priority), task, 0, None))
        entry.jobs += round(count)
        if seconds := predict(kind):
            entry.seconds = (entry.seconds or 0) + round(count) * seconds
    listed = sorted(
        (a for a in ahead.values() if a.jobs), key=lambda a: (-(a.seconds or 0), -a.jobs)
    )
    if not own:
        return Outlook(listed, None)
    left = _time_left(session, workers, predict, ledger.until)
    slots = max(len(left), sum(worker.slots or 1 for worker in workers))
    left += [0.0] * (slots - len(left))
    return Outlook(listed, _level(sorted(left), work(counts)))


def _competes(line: Line, workers: list[Worker], ledger: Ledger) -> bool:
    """Say whether these workers would take the line's jobs now."""
    held = {
        key.worker
        for key, spans in ledger.holds.items()
        if key.name == (line.queue if key.scope == "queue" else line.task)
        and spans.ends[-1] >= ledger.until
    }
    return 0 not in held and any(w.serves(line.queue) and w.knows(line.task) and w.id not in held for w in workers)


def _time_left(
    session: Session, workers: list[Worker], predict: Callable[[int], float | None], now: float
) -> list[float]:
    """Predict the rest of each run. One that has outlasted its estimate gets its overrun again."""
    ids = {worker.id for worker in workers}
    runs = (Timing(*row) for row in history.running(session))
    return [
        abs((predict(run.kind) or 0) - (now - (run.started_at or now)))
        for run in runs
        if run.worker in ids
    ]


def _level(left: list[float], work: float) -> float:
    """Pour `work` into slots that come free after `left`, in order, and say how high it reaches."""
    for count, seconds in enumerate(left, 1):
        work += seconds
        if count == len(left) or work / count <= left[count]:
            return work / count
    return 0.0
