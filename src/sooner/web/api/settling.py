"""Turns acks and nacks into outcomes. The store checks each token, so any server can take one."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from sooner.client.app import App
from sooner.client.retries import retry_policy
from sooner.codec.codecs import untagged
from sooner.core.attempts import MAX_ERROR_TEXT, Failure, Key, Outcome
from sooner.core.options import TaskConfig
from sooner.dispatch.statistics import Statistics
from sooner.store.queries.job_detail import StoredClaim, read_claims
from sooner.web.api.consumers import ConsumerGroup
from sooner.web.api.messages import Ack, Nack, ReceiptStatus, read_token


def settle(
    app: App, groups: Iterable[ConsumerGroup], reports: Sequence[Ack | Nack]
) -> list[ReceiptStatus]:
    """Record acks and nacks, and return a status for each. Only the first for a token counts."""
    keys = [read_token(report.token) for report in reports]
    firsts = dict(zip(reversed(keys), reversed(reports), strict=True))
    with app.store.db.session() as session:
        claims, now = read_claims(session, firsts), session.now()
    outcomes = {key: _outcome(app, key, claim, firsts[key], now) for key, claim in claims.items()}

    accepted: set[Key] = set()
    for group in groups:
        if own := [key for key in outcomes if key in group.delivered]:
            accepted |= group.settle([outcomes.pop(key) for key in own])
    if outcomes:  # These jobs were handed out by another server, or a group that has closed.
        stored, _ = app.store.claims.settle(list(outcomes.values()))
        accepted |= stored.keys()
        statistics = Statistics(app.store)
        for key, outcome in stored.items():
            claim = claims[key]
            statistics.record(claim.kind, [outcome], [claim.started_at - claim.ready_at])
        statistics.save()

    if len(accepted) < len(reports):  # Another server may just have stored the same ack.
        with app.store.db.session() as session:
            claims = read_claims(session, claims)
    ended = {key for key, claim in claims.items() if claim.state in ("succeeded", "cancelled")}

    def status(key: Key, report: Ack | Nack) -> ReceiptStatus:
        if key in accepted and firsts[key] is report:
            return "accepted"
        return "repeated" if key in ended and isinstance(report, Ack) else "stale"

    return list(map(status, keys, reports))


def _outcome(app: App, key: Key, claim: StoredClaim, report: Ack | Nack, now: float) -> Outcome:
    """Turn an ack or nack into an outcome, whose start time is never earlier than the claim."""
    end = max(now, claim.started_at)
    start = max(claim.started_at, 0.0 if report.seconds is None else end - report.seconds)
    ran = Outcome(*key, "succeeded", start, end, reported=report.seconds)
    if isinstance(report, Ack):
        return replace(ran, result=untagged(str(report.result, "utf-8")))
    if report.ending != "failed":
        delay = report.delay if report.ending == "deferred" else None
        return replace(ran, ending=report.ending, retry_in=delay or 0.0)
    config = task.config if (task := app.tasks.get(claim.kind.task)) else TaskConfig()
    if report.retries is not None:
        config = replace(config, retries=report.retries)
    cause = report.error
    error = Failure(cause.type, cause.message[:MAX_ERROR_TEXT], cause.traceback[:MAX_ERROR_TEXT])
    policy = retry_policy(config, report.delay)
    return replace(ran, ending="failed", error=error.to_json(), retry_in=0.0, policy=policy)
