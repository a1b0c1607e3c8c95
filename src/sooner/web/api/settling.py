"""Acks and nacks as outcomes. The store alone says whose token holds, so any server will do."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from sooner.client.app import App
from sooner.client.options import TaskConfig
from sooner.scheduling.estimator import Estimator
from sooner.scheduling.kind import Kind
from sooner.store.queries.tokens import StoredClaim, read_claims
from sooner.store.records import MAX_ERROR_TEXT, Failure, Key, Outcome
from sooner.web.api.consumers import Pool
from sooner.web.api.messages import Ack, Nack, Status, read_token
from sooner.worker.attempt import retry_delay

Report = Ack | Nack


def settle(app: App, pools: Collection[Pool], reports: Sequence[Report]) -> list[Status]:
    """Record the reports in one commit, and learn from those that the store had not seen."""
    keys = [read_token(report.token) for report in reports]
    with app.store.db.session() as session:
        claims, now = read_claims(session, set(keys)), session.now()
    outcomes: dict[Key, Outcome] = {}
    firsts: dict[Key, Report] = {}
    for key, report in zip(keys, reports, strict=True):
        if key in claims and firsts.setdefault(key, report) is report:
            outcomes[key] = _outcome(app, key, claims[key], report, now)
    held = {pool: outcomes.keys() & pool.dispatcher.ledger.held.keys() for pool in pools}
    for pool, own in held.items():
        for key in own:
            outcomes[key].predicted = pool.dispatcher.ledger.held[key].predicted

    accepted: set[Key] = set()
    if outcomes:
        accepted, news = app.store.claims.settle(list(outcomes.values()))
        for pool, own in held.items():
            own &= accepted
            pool.dispatcher.ledger.close([outcomes[key] for key in own], pool.dispatcher.now())
            pool.dispatcher.hear(news)
            pool.chores.settled(len(own))
            _learn(pool.dispatcher.estimator, own, firsts, claims, now)
    if foreign := accepted.difference(*held.values()):
        estimator = Estimator()
        _learn(estimator, foreign, firsts, claims, now)
        if samples := estimator.unshared():
            app.store.estimates.save(samples)

    if len(accepted) == len(reports):
        return ["accepted"] * len(reports)
    with app.store.db.session() as session:  # again: another server may have had the same ack
        claims = read_claims(session, outcomes.keys())
    return [
        "accepted"
        if key in accepted and firsts[key] is report
        else _refusal(report, claims.get(key))
        for key, report in zip(keys, reports, strict=True)
    ]


def _outcome(app: App, key: Key, claim: StoredClaim, report: Report, now: float) -> Outcome:
    """Whatever run time is reported, the record keeps within the time that the job was held."""
    end = max(now, claim.started_at)
    start = max(claim.started_at, end - _seconds(report, claim, now))
    if isinstance(report, Ack):
        return Outcome(*key, "succeeded", start, end, str(report.result, "utf-8"))
    if report.ending != "failed":
        delay = report.delay if report.ending == "deferred" else None
        return Outcome(*key, report.ending, start, end, retry_in=delay or 0.0)
    rules = task.config if (task := app.tasks.get(claim.kind.task)) else TaskConfig()
    if report.retries is not None:
        rules = replace(rules, retries=report.retries)
    retry_in = retry_delay(rules, claim.failures)
    if retry_in is not None and report.delay is not None:
        retry_in = report.delay
    cause = report.error
    error = Failure(cause.type, cause.message[:MAX_ERROR_TEXT], cause.traceback[:MAX_ERROR_TEXT])
    return Outcome(*key, "failed", start, end, None, error.to_json(), retry_in)


def _seconds(report: Report, claim: StoredClaim, now: float) -> float:
    return max(0.0, now - claim.started_at) if report.seconds is None else report.seconds


def _learn(
    estimator: Estimator,
    keys: set[Key],
    reports: dict[Key, Report],
    claims: dict[Key, StoredClaim],
    now: float,
) -> None:
    runs: defaultdict[Kind, list[float]] = defaultdict(list)
    for key in keys:
        if isinstance(report := reports[key], Ack):
            runs[claims[key].kind].append(_seconds(report, claims[key], now))
    for kind, seconds in runs.items():
        estimator.learn(kind, seconds)


def _refusal(report: Report, claim: StoredClaim | None) -> Status:
    ended_by_it = claim is not None and claim.state in ("succeeded", "cancelled")
    return "repeated" if ended_by_it and isinstance(report, Ack) else "stale"
