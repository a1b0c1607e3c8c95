"""Sentry for an app's jobs: one event for each job that fails, and a span for each attempt."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import sooner

try:
    import sentry_sdk
    from sentry_sdk.integrations.logging import ignore_logger_for_events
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
    ignore_logger_for_events("sooner.jobs")  # or each failure's line would be a second event
    app.on_enqueue(_pass_trace)
    app.middleware(_report_exception)
    app.on_failure(_report_other_failure)
    app.on_shutdown(sentry_sdk.flush)


def _pass_trace(job: sooner.OutgoingJob) -> None:
    # Not at the top level, where OpenTelemetry has a `baggage` of its own. Outside any span, a
    # process has one trace for its whole life, which its jobs should not all join.
    if sentry_sdk.get_current_span() is not None:
        job.meta["sentry"] = dict(sentry_sdk.get_current_scope().iter_trace_propagation_headers())


def _report_exception(job: sooner.CurrentJob) -> Iterator[None]:
    attributes: dict[str, Any] = {
        "sentry.op": "queue.process",
        "messaging.system": "sooner",
        "messaging.message.id": job.id,
        "messaging.destination.name": job.queue,
        "messaging.message.retry.count": job.attempt - 1,
    }
    with (
        _scope(job, job.attempt),
        sentry_sdk.start_span(name=job.task, attributes=attributes, parent_span=None) as span,
    ):
        try:
            yield
        except BaseException as error:  # it goes on all the same, without marking the span
            retry = job.outcome == "retry" and not isinstance(error, sooner.ControlFlow)
            if retry or job.outcome in ("failed", "timeout"):
                span.status = "error"
            # A suspension can end in a failure too, but its exception is not the cause.
            suspended = isinstance(error, sooner.ControlFlow) and not isinstance(error, Exception)
            if job.outcome == "failed" and not suspended:
                event, hint = event_from_exception(error, mechanism=_MECHANISM)
                event_id = sentry_sdk.capture_event(event, hint)
                error.add_note(_reported(job) + (f", as event {event_id}" if event_id else ""))


def _report_other_failure(job: sooner.FailedJob) -> None:
    """Report what ended with no exception to catch, such as a crash, a timeout or an expiry."""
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
    sentry_sdk.flush()  # once this returns, the store forgets the failure


def _reported(job: sooner.CurrentJob | sooner.FailedJob) -> str:
    """A note on the exception, which is stored with its traceback."""
    return f"Job {job.id!r} was passed to Sentry"


@contextmanager
def _scope(job: sooner.CurrentJob | sooner.FailedJob, attempt: int) -> Iterator[None]:
    with sentry_sdk.isolation_scope() as scope:
        scope.clear_breadcrumbs()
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
