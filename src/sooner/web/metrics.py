"""Prometheus metrics. They describe the store, so every server of one store reports the same."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from sooner.insight.alerts import CAUSES
from sooner.insight.causes import Cause
from sooner.insight.status import Status
from sooner.store.fleet.counters import BOUNDS, Totals
from sooner.waits import Report

WINDOW = 300  # The figures on waits cover the jobs of this many seconds.
MAX_VALUES = 100  # Users choose the names of queues and tasks, so each label has a bound.


class _Families(list[Metric], Collector):
    def collect(self) -> Iterable[Metric]:
        return self

    def add(
        self,
        name: str,
        text: str,
        labels: str,
        samples: Iterable[Sequence[Any]],
        combine: Callable[[list[float]], float] = sum,
    ) -> None:
        """Add a metric. A sample is a value for each of the `labels`, and then a number.

        Samples with the same labels are combined, and those whose number is None are left out.
        """
        make = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        self.append(family := make(f"sooner_{name}", text, labels=labels.split()))
        series: defaultdict[tuple[str, ...], list[float]] = defaultdict(list)
        for *values, number in samples:
            if number is not None:
                series[tuple(map(str, values))].append(number)
        for key, numbers in series.items():
            family.add_metric(key, combine(numbers))


def text(status: Status, report: Report, totals: Totals, requests: Counter[Any]) -> bytes:
    """Write every metric. `requests` counts this server's answers by operation and status code."""
    out = _Families()
    out.add("jobs", "Jobs in the store.", "state", status.jobs.items())
    none = [(cause, 0) for cause in CAUSES]
    alerts = [(alert.cause, 1) for alert in status.alerts]
    out.add("alerts", "What holds jobs at this moment.", "cause", none + alerts)
    jobs = [(alert.cause, alert.jobs) for alert in status.alerts]
    out.add("alert_jobs", "The jobs that those alerts concern.", "cause", none + jobs)
    for name, about, value in (
        ("workers", "Live workers.", len(status.workers)),
        ("slots", "The slots of live workers.", sum(w.slots or 0 for w in status.workers)),
        ("unserved_jobs", "Due jobs that no worker would take.", sum(status.unserved.values())),
        ("drain_seconds", "The predicted time to run the ready jobs.", status.drain.seconds),
    ):
        out.add(name, about, "", [[value]])
    _add_queues(out, status)
    _add_tasks(out, status, totals)
    for name in ("p50", "p99"):
        waits = [(lane.lane, getattr(lane.wait, name)) for lane in report.by_lane]
        out.add(f"wait_{name}_seconds", f"The {name} wait of recent jobs.", "lane", waits)
    causes = [(c.key, report.causes.get(c.key, 0) / (report.samples or 1)) for c in Cause]
    out.add("wait_mean_seconds", "Recent jobs' mean wait, by cause.", "cause", causes)
    answered = [(*key, count) for key, count in requests.items()]
    out.add("http_requests_total", "This server's answers to requests.", "operation code", answered)
    return generate_latest(out)


def _add_queues(out: _Families, status: Status) -> None:
    label = _labeller(queue.name for queue in status.queues)
    queues = [(label(queue.name), queue) for queue in status.queues]
    for name, about, field, combine in (
        ("ready_jobs", "Jobs that could start now.", "ready", sum),
        ("running_jobs", "Jobs in live workers' slots.", "running", sum),
        ("oldest_wait_seconds", "The longest wait so far.", "oldest_wait", max),
        ("workers", "Live workers that serve the queue.", "workers", min),
        ("paused", "1 if the queue is paused.", "paused", max),
    ):
        samples = [(key, getattr(queue, field) or 0) for key, queue in queues]
        out.add(f"queue_{name}", about, "queue", samples, combine)
    unknown = {key for key, queue in queues if queue.ready and queue.work is None}
    work = [(key, queue.work or 0) for key, queue in queues if key not in unknown]
    out.add("queue_work_seconds", "The predicted run time of ready jobs.", "queue", work)
    needed = [(key, *each) for key, queue in queues for each in queue.slots_needed.items()]
    about = "The slots that would start its jobs within `wait` seconds."
    out.add("queue_slots_needed", about, "queue wait", needed)


def _add_tasks(out: _Families, status: Status, totals: Totals) -> None:
    # Only the first so many tasks get their own label. `totals` is in the store's fixed order, so
    # every server labels the same tasks, even after a restart, and no count changes series.
    label = _labeller([*totals, *status.tasks])
    ready = [(label(kind.task), kind.ready) for kind in status.kinds]
    out.add("task_ready_jobs", "Jobs that could start now.", "task", ready)
    times = [(label(kind.task), kind.estimate) for kind in status.kinds if kind.runs]
    out.add("task_estimate_seconds", "Its slowest kind's learned run time.", "task", times, max)
    series: defaultdict[str, Counter[str]] = defaultdict(Counter)
    # A task's counters begin at zero, because `increase()` would miss the first count otherwise.
    for task in {*totals, *status.tasks}:
        series[label(task)].update(totals.get(task))
    successes = [(task, counts["succeeded"]) for task, counts in series.items()]
    out.add("task_successes_total", "Jobs that succeeded.", "task", successes)
    failures = [(task, counts["failed"]) for task, counts in series.items()]
    out.add("task_failures_total", "Jobs that failed or expired.", "task", failures)
    for name, about in (("wait", "From ready to start."), ("run", "From start to end.")):
        family = HistogramMetricFamily(f"sooner_task_{name}_seconds", about, labels=["task"])
        for task, counts in series.items():
            buckets = [(floatToGoString(at), counts[f"{name} {at}"]) for at in BOUNDS]  # type: ignore[no-untyped-call]
            family.add_metric([task], buckets, counts[f"{name} sum"])
        out.append(family)


def _labeller(names: Iterable[str]) -> Callable[[str], str]:
    """Make a function that keeps the first MAX_VALUES names, and turns the rest into `(other)`."""
    named = set(list(dict.fromkeys(names))[:MAX_VALUES])
    return lambda name: name if name in named else "(other)"
