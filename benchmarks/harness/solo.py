"""Measuring Sooner alone: this process enqueues, and `sooner worker` runs the jobs."""

from types import ModuleType
from typing import Any

from benchmarks.harness import apps
from benchmarks.harness.bench import Bench
from benchmarks.harness.trial import Trial
from sooner import Job, SoonerError
from sooner.client.task import Enqueuer
from sooner.core.records import Selection, State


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
