"""Turning acks and nacks into outcomes. The store checks each token, so any server can take one."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from sooner.client.app import App
from sooner.client.retries import retry_policy
from sooner.codec.codecs import untagged
from sooner.core.attempts import MAX_ERROR_TEXT, Failure, Key, Outcome
from sooner.core.options import TaskConfig
from sooner.dispatch.statistics import Statistics
from sooner.store.queries.tokens import StoredClaim, read_claims
from sooner.web.api.consumers import ConsumerGroup
from sooner.web.api.messages import Ack, Nack, ReceiptStatus, read_token

AckOrNack = Ack | Nack


def settle(
    app: App, groups: Collection[ConsumerGroup], reports: Sequence[AckOrNack]
) -> list[ReceiptStatus]:
    """Record the reports in one commit, and learn from those that the store had not seen."""
    keys = [read_token(report.token) for report in reports]
    with app.store.db.session() as session:
        claims, now = read_claims(session, set(keys)), session.now()
    outcomes: dict[Key, Outcome] = {}
    firsts: dict[Key, AckOrNack] = {}
    for key, report in zip(keys, reports, strict=True):
        if key in claims and firsts.setdefault(key, report) is report:
            outcomes[key] = _outcome(app, key, claims[key], report, now)
    for group in groups:
        for key in outcomes.keys() & group.delivered.keys():
            outcomes[key].predicted = group.delivered[key].predicted

    accepted: dict[Key, Outcome] = {}
    if outcomes:
        accepted, notification = app.store.claims.settle(list(outcomes.values()))
        # Statistics go by the run time that the consumer reported.
        timed = {
            key: replace(
                accepted[key], started_at=0.0, finished_at=_seconds(firsts[key], claims[key], now)
            )
            for key in accepted
        }
        for group in groups:
            own = timed.keys() & group.delivered.keys()
            group.ended([timed.pop(key) for key in own], notification)
        if timed:  # Another server delivered these jobs, so no group here has learned from them.
            statistics = Statistics(app.store)
            for key, outcome in timed.items():
                claim = claims[key]
                statistics.record(claim.kind, [outcome], [claim.started_at - claim.ready_at])
            statistics.save()

    if len(accepted) == len(reports):
        return ["accepted"] * len(reports)
    # The claims are read again, because another server may just have stored the same ack.
    with app.store.db.session() as session:
        claims = read_claims(session, outcomes.keys())
    return [
        "accepted"
        if key in accepted and firsts[key] is report
        else _refusal(report, claims.get(key))
        for key, report in zip(keys, reports, strict=True)
    ]


def _outcome(app: App, key: Key, claim: StoredClaim, report: AckOrNack, now: float) -> Outcome:
    """The stored start is never before the claim, however long a run the consumer reports."""
    end = max(now, claim.started_at)
    start = max(claim.started_at, end - _seconds(report, claim, now))
    if isinstance(report, Ack):
        return Outcome(*key, "succeeded", start, end, untagged(str(report.result, "utf-8")))
    if report.ending != "failed":
        delay = report.delay if report.ending == "deferred" else None
        return Outcome(*key, report.ending, start, end, retry_in=delay or 0.0)
    config = task.config if (task := app.tasks.get(claim.kind.task)) else TaskConfig()
    if report.retries is not None:
        config = replace(config, retries=report.retries)
    cause = report.error
    error = Failure(cause.type, cause.message[:MAX_ERROR_TEXT], cause.traceback[:MAX_ERROR_TEXT])
    policy = retry_policy(config, report.delay)
    return Outcome(*key, "failed", start, end, None, error.to_json(), 0.0, policy)


def _seconds(report: AckOrNack, claim: StoredClaim, now: float) -> float:
    return max(0.0, now - claim.started_at) if report.seconds is None else report.seconds


def _refusal(report: AckOrNack, claim: StoredClaim | None) -> ReceiptStatus:
    ended_by_it = claim is not None and claim.state in ("succeeded", "cancelled")
    return "repeated" if ended_by_it and isinstance(report, Ack) else "stale"
