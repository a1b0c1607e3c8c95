"""OpenTelemetry spans for an app's jobs, named by the conventions for messaging."""

from collections.abc import Iterator
from typing import Any
from weakref import WeakSet

import sooner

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
        for field in propagate.get_global_textmap().fields:  # inherited, and so out of date
            job.meta.pop(field, None)
        propagate.inject(job.meta, trace.set_span_in_context(span, parent))
        span.end()

    @app.middleware
    def process(job: sooner.CurrentJob) -> Iterator[None]:
        parent = _extract(job.meta, context.Context())
        attributes = _attributes(job, "process") | {"sooner.attempt": job.attempt}
        name = f"process {job.queue}"
        span = tracer.start_span(name, parent, trace.SpanKind.CONSUMER, attributes)
        token = context.attach(trace.set_span_in_context(span, parent))
        try:
            yield
        except BaseException as error:
            retry = job.outcome == "retry" and not isinstance(error, sooner.ControlFlow)
            if retry or job.outcome in ("failed", "timeout"):
                cause = "Timeout" if job.outcome == "timeout" else type(error).__qualname__
                span.record_exception(error)
                span.set_attribute("error.type", cause)
                span.set_status(trace.StatusCode.ERROR, cause)
            raise
        finally:
            context.detach(token)
            span.set_attribute("sooner.outcome", job.outcome or "")
            span.end()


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
