"""Measuring Sooner alone: this process enqueues, and `sooner worker` runs the jobs."""

import logging
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from benchmarks.harness import apps
from benchmarks.harness.console import describe_machine, parser_for
from benchmarks.harness.trial import Failed, Servers, Trial
from sooner import Job, SoonerError
from sooner.client.task import Enqueuer
from sooner.core.records import Selection, State

Lines = Iterator[tuple[str, str]]  # what was measured, and its figures
ENGINES = ("sqlite", "postgres")


@dataclass(frozen=True)
class Bench:
    servers: Servers
    engine: str
    size: float

    def sized(self, count: int) -> int:
        return max(2, round(count * self.size))


class Solo(Trial):
    def __init__(
        self, bench: Bench, jobs: int, app: str = "full", module: ModuleType = apps
    ) -> None:
        super().__init__(bench.servers, bench.engine, jobs)
        self._reference = f"{module.__name__}:{app}"
        self.app = getattr(module, app)
        self.app.use(self.url)
        self.callback(self.app.close)

    @property
    def worker_command(self) -> str:
        return f"-m sooner worker {self._reference}"

    def work(self, options: str = "", workers: int = 1) -> None:
        """Start workers, and return once they can run jobs."""
        for _ in range(workers):
            self.start_worker(f"{self.worker_command} {options}")
        self.wait(lambda: (self.folder / "log").read_text().count("slot(s)") >= workers, 0.02)

    def fill(self, task: Enqueuer[..., Any] | None = None, numbers: range | None = None) -> None:
        task = task or self.app.tasks["mark"]
        numbers = range(len(self.stamps)) if numbers is None else numbers
        for start in range(0, len(numbers), 10_000):
            task.enqueue_many([(number,) for number in numbers[start : start + 10_000]])

    def count(self, *states: State) -> int:
        return sum(self.app.store.jobs.count(Selection(states=(state,))) for state in states)

    def run_all(
        self, options: str = "", workers: int = 1, unfinished: tuple[State, ...] = ("running",)
    ) -> float:
        """Drain the default queue, with every process up before the first job starts."""
        self.app.pause(queue="default")
        self.work(options, workers)
        self.app.resume(queue="default")
        return self.drain(lambda: self.count(*unfinished))

    def finish(self, job: Job[Any]) -> Any:
        try:
            return job.result(timeout=120)
        except (TimeoutError, SoonerError) as error:
            raise self.failure(str(error)) from error


def timed(action: Callable[[], object]) -> float:
    began = time.monotonic()
    action()
    return time.monotonic() - began


def main(doc: str, measures: Mapping[str, Callable[[Bench], Lines]]) -> None:
    parser = parser_for(doc, measures)
    parser.add_argument("--store", choices=ENGINES, help="default: both")
    options = parser.parse_args()
    engines = [options.store] if options.store else ENGINES
    describe_machine(engines)
    logging.getLogger("sooner").setLevel(logging.ERROR)  # not a line for each new store
    failures = []
    with Servers(far=options.distant) as servers:
        for name in options.measures:
            print(f"\n{name}: {measures[name].__doc__}")
            for engine in engines:
                try:
                    for what, figures in measures[name](Bench(servers, engine, options.size)):
                        print(f"  {engine:10}{what:42}{figures}", flush=True)
                except Failed as error:
                    failures.append(f"{name} on {engine}")
                    print(f"  {engine:10}FAILED: {error}", flush=True)
    if failures:
        sys.exit(f"failed: {', '.join(failures)}")
