"""Sentry for an app's jobs: one event for each job that fails, and a span for each attempt."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import sooner
from sooner.client.context import KilledAttempt, is_error
from sooner.codec.secrets import scrubbed, seen

try:
    import sentry_sdk
    from sentry_sdk.integrations.logging import ignore_logger_for_events
    from sentry_sdk.traces import Span
    from sentry_sdk.utils import event_from_exception
except ImportError as error:
    raise ImportError(f"this needs Sooner's 'sentry' extra: {error}") from error

__all__ = ["install"]

_MECHANISM = {"type": "sooner", "handled": False}
_installed: WeakSet[sooner.App] = WeakSet()


def install(app: sooner.App) -> None:
    """Report the app's failures through the client that `sentry_sdk.init` has set up."""
    if app in _installed:
        return
    _installed.add(app)
    ignore_logger_for_events("sooner.jobs")  # Each failure's log line would be a second event.
    app.on_enqueue(_publish)
    app.middleware(_process)
    app.backend.hooks.on_killed.append(_process_killed)
    app.on_failure(_report_other_failure)
    app.on_shutdown(sentry_sdk.flush)


def _publish(job: sooner.OutgoingJob) -> None:
    # Outside a span, Sentry uses one trace for the process's whole life; jobs should not join it.
    if sentry_sdk.get_current_span() is not None:
        with sentry_sdk.start_span(name=job.task, attributes=_attributes(job, "queue.publish")):
            # The headers get a key of their own, since OpenTelemetry also has a `baggage`.
            headers = sentry_sdk.get_current_scope().iter_trace_propagation_headers()
            job.meta["sentry"] = dict(headers)


def _process(job: sooner.CurrentJob) -> Iterator[None]:
    with _scope(job, job.attempt), _span(job) as span:
        try:
            yield
        except BaseException as error:  # Middleware cannot swallow it, so it need not be re-raised.
            if is_error(job, error):
                span.status = "error"
            # A flow that suspends itself can also end as failed, but not because of this exception.
            suspended = isinstance(error, sooner.ControlFlow) and not isinstance(error, Exception)
            if job.outcome == "failed" and not suspended:
                event, hint = event_from_exception(error, mechanism=_MECHANISM)
                event_id = sentry_sdk.capture_event(event, hint)
                error.add_note(_reported(job) + (f", as event {event_id}" if event_id else ""))


def _process_killed(attempt: KilledAttempt) -> None:
    job, outcome = attempt
    with _scope(job, job.attempt), _span(job, outcome.finished_at - outcome.started_at) as span:
        if outcome.error:
            span.status = "error"


def _span(job: sooner.CurrentJob, seconds_ago: float = 0.0) -> Span:
    waited = job.host.now() - seconds_ago - job.host.claim.ready_at
    attributes = _attributes(job, "queue.process") | {
        "messaging.message.retry.count": job.attempt - 1,
        "messaging.message.receive.latency": 1000 * max(0.0, waited),
    }
    start = time.time() - seconds_ago if seconds_ago else None
    return sentry_sdk.start_span(
        name=job.task, attributes=attributes, parent_span=None, start_timestamp=start
    )


def _attributes(job: sooner.OutgoingJob | sooner.CurrentJob, operation: str) -> dict[str, Any]:
    return {
        "sentry.op": operation,
        "messaging.system": "sooner",
        "messaging.message.id": job.id,
        "messaging.destination.name": job.queue,
    }


def _report_other_failure(job: sooner.FailedJob) -> None:
    """Report a job that failed with no exception to catch: a crash, a timeout or an expiry."""
    if job.folded_into or _reported(job) in job.error.traceback:
        return
    exception = {"type": job.error.type, "value": job.error.message, "mechanism": _MECHANISM}
    with _scope(job, job.attempts):
        sentry_sdk.capture_event(
            {
                "level": "error",
                "exception": {"values": [exception]},
                "fingerprint": ["sooner", job.task, job.error.type],
                "extra": {"traceback": job.error.traceback},
            }
        )
    sentry_sdk.flush()  # Send it now: once this hook returns, it is not called for this job again.


def _scrubbed(value: Any) -> Any:
    """Hide the job's secrets in an event, which has its messages and its local variables."""
    if isinstance(value, dict):
        return {key: _scrubbed(part) for key, part in value.items()}
    if isinstance(value, list):
        return [_scrubbed(part) for part in value]
    return scrubbed(value) if isinstance(value, str) else value


def _reported(job: sooner.CurrentJob | sooner.FailedJob) -> str:
    """Return the note added to an exception's traceback to mark it as already sent to Sentry."""
    return f"Job {job.id!r} was passed to Sentry"


@contextmanager
def _scope(job: sooner.CurrentJob | sooner.FailedJob, attempt: int) -> Iterator[None]:
    with sentry_sdk.isolation_scope() as scope:
        scope.clear_breadcrumbs()
        scope.add_event_processor(lambda event, _: _scrubbed(event) if seen.get() else event)
        headers = job.meta.get("sentry")
        if isinstance(headers, dict) and all(isinstance(text, str) for text in headers.values()):
            sentry_sdk.continue_trace(headers)
        else:
            sentry_sdk.new_trace()
        sentry_sdk.set_transaction_name(job.task, "task")
        scope.set_tags({"sooner.task": job.task, "sooner.queue": job.queue})
        if job.tenant:
            scope.set_tag("sooner.tenant", job.tenant)
        scope.set_context("job", {"id": job.id, "attempt": attempt})
        yield
