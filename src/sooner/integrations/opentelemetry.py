"""OpenTelemetry spans for an app's jobs, named by the conventions for messaging."""

import time
from collections.abc import Iterator
from typing import Any
from weakref import WeakSet

import sooner
from sooner.client.context import KilledAttempt, is_error
from sooner.client.control_flow import cause_of
from sooner.core.attempts import Failure, type_name

try:
    from opentelemetry import context, propagate, trace
except ImportError as error:
    raise ImportError(f"tracing needs Sooner's 'opentelemetry' extra: {error}") from error

__all__ = ["install"]

_installed: WeakSet[sooner.App] = WeakSet()


def install(app: sooner.App, *, tracer_provider: trace.TracerProvider | None = None) -> None:
    """Make a span of each enqueue and each attempt. The provider is by default the global one."""
    if app in _installed:
        return
    _installed.add(app)
    tracer = trace.get_tracer("sooner", tracer_provider=tracer_provider)

    @app.on_enqueue
    def send(job: sooner.OutgoingJob) -> None:
        traced = trace.get_current_span().get_span_context().is_valid
        parent = context.get_current() if traced else _extract(job.meta, context.get_current())
        attributes = _attributes(job, "send")
        span = tracer.start_span(f"send {job.queue}", parent, trace.SpanKind.PRODUCER, attributes)
        # Drop the trace headers that `meta` inherited from the job that is enqueuing this one.
        for field in propagate.get_global_textmap().fields:
            job.meta.pop(field, None)
        propagate.inject(job.meta, trace.set_span_in_context(span, parent))
        span.end()

    @app.middleware
    def process(job: sooner.CurrentJob) -> Iterator[None]:
        parent = _extract(job.meta, context.Context())
        span = start(job, parent)
        token = context.attach(trace.set_span_in_context(span, parent))
        try:
            yield
        except BaseException as error:
            if is_error(job, error):
                told = Failure.of(error)  # This hides the job's secrets.
                texts = {"exception.message": told.message, "exception.stacktrace": told.traceback}
                span.record_exception(error, texts)
                _fail(span, "Timeout" if job.outcome == "timeout" else type_name(cause_of(error)))
            raise
        finally:
            context.detach(token)
            span.set_attribute("sooner.outcome", job.outcome or "")
            span.end()

    def killed(attempt: KilledAttempt) -> None:
        job, outcome = attempt
        nanoseconds = int((outcome.finished_at - outcome.started_at) * 1e9)
        span = start(job, _extract(job.meta, context.Context()), time.time_ns() - nanoseconds)
        if error := Failure.from_json(outcome.error):
            _fail(span, error.type)
        span.set_attribute("sooner.outcome", outcome.ending)
        span.end()

    def start(job: sooner.CurrentJob, parent: context.Context, at: int | None = None) -> trace.Span:
        attributes = _attributes(job, "process") | {"sooner.attempt": job.attempt}
        name = f"process {job.queue}"
        return tracer.start_span(name, parent, trace.SpanKind.CONSUMER, attributes, start_time=at)

    app.backend.hooks.on_killed.append(killed)


def _fail(span: trace.Span, error_type: str) -> None:
    span.set_attribute("error.type", error_type)
    span.set_status(trace.StatusCode.ERROR, error_type)


def _extract(meta: dict[str, Any], base: context.Context) -> context.Context:
    return propagate.extract({k: v for k, v in meta.items() if isinstance(v, str)}, base)


def _attributes(job: sooner.OutgoingJob | sooner.CurrentJob, operation: str) -> dict[str, Any]:
    return {
        "messaging.system": "sooner",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": job.queue,
        "messaging.message.id": job.id,
        "sooner.task": job.task,
        **({"sooner.tenant": job.tenant} if job.tenant else {}),
    }
