"""Prometheus metrics. They describe the store, so every server of one store reports the same."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from sooner.insight.alerts import CAUSES
from sooner.insight.causes import Cause
from sooner.insight.status import Status
from sooner.store.fleet.counters import BOUNDS, Totals
from sooner.waits import Report

WINDOW = 300  # seconds of jobs that the figures on waits cover
MAX_VALUES = 100  # of the labels `queue` and `task`; users choose those names
OTHER = "(other)"


class Metrics(Collector):
    def __init__(self) -> None:
        self._families: list[Metric] = []
        self.requests: Counter[tuple[str, int]] = Counter()  # by operation and status code

    def collect(self) -> Iterable[Metric]:
        return self._families

    def text(self, status: Status, report: Report, totals: Totals) -> bytes:
        # Counted tasks go first and in the store's order, so no count moves between two series.
        task = _labeller([*totals, *status.tasks])
        self._families = [
            *_totals(status),
            *_by_queue(status),
            *_by_task(status, task),
            *_counted(status, totals, task),
            *_waits(report),
            _family(
                "http_requests_total",
                "Requests that this server has answered.",
                ["operation", "code"],
                [(name, str(code), count) for (name, code), count in self.requests.items()],
            ),
        ]
        return generate_latest(self)


def _by_queue(status: Status) -> Iterator[Metric]:
    label = _labeller(queue.name for queue in status.queues)
    queues = [(label(queue.name), queue) for queue in status.queues]
    ready = [(name, queue.ready) for name, queue in queues]
    running = [(name, queue.running) for name, queue in queues]
    unknown = {name for name, queue in queues if queue.ready and queue.work is None}
    work = [(name, queue.work or 0) for name, queue in queues if name not in unknown]
    oldest = [(name, queue.oldest_wait or 0) for name, queue in queues]
    workers = [(name, queue.workers) for name, queue in queues]
    paused = [(name, queue.paused) for name, queue in queues]
    by = ["queue"]
    yield _family("queue_ready_jobs", "Jobs that could start now.", by, ready)
    yield _family("queue_running_jobs", "Jobs in live workers' slots.", by, running)
    yield _family("queue_work_seconds", "The predicted run time of ready jobs.", by, work)
    yield _family("queue_oldest_wait_seconds", "The longest wait so far.", by, oldest, max)
    yield _family("queue_workers", "Live workers that serve the queue.", by, workers, min)
    yield _family("queue_paused", "1 if the queue is paused.", by, paused, max)
    needed = [(name, str(wait), n) for name, q in queues for wait, n in q.slots_needed.items()]
    about = "The slots that would start its jobs within `wait` seconds."
    yield _family("queue_slots_needed", about, [*by, "wait"], needed)


def _by_task(status: Status, label: Callable[[str], str]) -> Iterator[Metric]:
    kinds = [(label(kind.task), kind) for kind in status.kinds]
    ready = [(name, kind.ready) for name, kind in kinds]
    estimates = [(name, kind.estimate) for name, kind in kinds if kind.runs]
    by = ["task"]
    yield _family("task_ready_jobs", "Jobs that could start now.", by, ready)
    yield _family(
        "task_estimate_seconds", "The learned run time of its slowest kind.", by, estimates, max
    )


def _counted(status: Status, totals: Totals, label: Callable[[str], str]) -> Iterator[Metric]:
    series: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for task in {*totals, *status.tasks}:  # at zero before the first failure, for `increase`
        series[label(task)].update(totals.get(task))
    successes = [(task, counts["succeeded"]) for task, counts in series.items()]
    yield _family("task_successes_total", "Jobs that succeeded.", ["task"], successes)
    failures = [(task, counts["failed"]) for task, counts in series.items()]
    yield _family("task_failures_total", "Jobs that failed or expired.", ["task"], failures)
    for name, text in (("wait", "From ready to start."), ("run", "From start to end.")):
        family = HistogramMetricFamily(f"sooner_task_{name}_seconds", text, labels=["task"])
        for task, counts in series.items():
            buckets = [(floatToGoString(at), counts[f"{name} {at}"]) for at in BOUNDS]  # type: ignore[no-untyped-call]
            family.add_metric([task], buckets, counts[f"{name} sum"])
        yield family


def _totals(status: Status) -> Iterator[Metric]:
    yield _family("jobs", "Jobs in the store.", ["state"], list(status.jobs.items()))
    none = [(cause, 0) for cause in CAUSES]
    alerts = [(alert.cause, 1) for alert in status.alerts]
    jobs = [(alert.cause, alert.jobs) for alert in status.alerts]
    yield _family("alerts", "What holds jobs at this moment.", ["cause"], none + alerts)
    yield _family("alert_jobs", "The jobs that those alerts concern.", ["cause"], none + jobs)
    totals = [
        ("workers", "Live workers.", len(status.workers)),
        ("slots", "The slots of live workers.", sum(w.slots or 0 for w in status.workers)),
        ("unserved_jobs", "Due jobs that no worker would take.", sum(status.unserved.values())),
        ("drain_seconds", "The predicted time to run the ready jobs.", status.drain.seconds),
    ]
    for name, text, value in totals:
        yield _family(name, text, [], [] if value is None else [(value,)])


def _waits(report: Report) -> Iterator[Metric]:
    lanes = [(lane.lane, lane.wait) for lane in report.by_lane]  # at most 201: one a priority
    for name in ("p50", "p99"):
        waits = [(lane, getattr(wait, name)) for lane, wait in lanes]
        yield _family(f"wait_{name}_seconds", f"The {name} wait of recent jobs.", ["lane"], waits)
    causes = [(c.key, report.causes.get(c.key, 0) / (report.samples or 1)) for c in Cause]
    yield _family("wait_mean_seconds", "Recent jobs' mean wait, by cause.", ["cause"], causes)


def _labeller(names: Iterable[str]) -> Callable[[str], str]:
    """The first of these names have series of their own, and the rest share one."""
    named = set(list(dict.fromkeys(names))[:MAX_VALUES])
    return lambda name: name if name in named else OTHER


def _family(
    name: str,
    text: str,
    labels: list[str],
    samples: Sequence[tuple[Any, ...]],
    combine: Callable[[list[float]], float] = sum,
) -> Metric:
    """Each sample is its labels' values and then its own. Those with equal labels are combined."""
    make = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = make(f"sooner_{name}", text, labels=labels)
    series: dict[tuple[str, ...], list[float]] = {}
    for sample in samples:
        series.setdefault(sample[:-1], []).append(sample[-1])
    for values, numbers in series.items():
        family.add_metric(values, combine(numbers))
    return family
