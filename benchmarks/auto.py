"""What `size="auto"` adds to an enqueue."""

import random
import statistics
import time
from collections.abc import Callable
from contextlib import closing

import sooner
from benchmarks.harness.bench import Bench, Figures
from benchmarks.harness.trial import Trial
from sooner.scheduling.auto.recipe import Recipe, Term

RECIPE = Recipe(
    (
        Term(("model",), "category"),
        Term(("options", "steps"), "size"),
        Term(("prompt",), "size", is_length=True),
    ),
    generation=1,
    jobs=4000,
)


def render(model: str, options: dict[str, int], prompt: str) -> None: ...


def usual_times(rounds: int, *calls: Callable[[int], object]) -> list[float]:
    """Return each call's mean time over its quickest 40%, which hold no checkpoint.

    They run in random order, so that a slow moment may fall on any.
    """
    times: list[list[float]] = [[] for _ in calls]
    for number in range(rounds):
        for at in random.sample(range(len(calls)), len(calls)):
            start = time.perf_counter()
            calls[at](number)
            times[at].append(time.perf_counter() - start)
    return [statistics.fmean(sorted(each)[: max(1, rounds * 4 // 10)]) for each in times]


def enqueue(bench: Bench) -> Figures:
    """What `size="auto"` adds to an enqueue."""
    with (
        Trial(bench.servers, bench.engine, 1) as trial,
        closing(sooner.App(trial.url, max_payload=2 << 20)) as app,
    ):
        plain = app.task(name="plain")(render)
        auto = app.task(name="auto", size="auto")(render)
        app.store.recipes.lease(["auto"], 1, 0.0)
        app.store.recipes.save("auto", 1, RECIPE)

        def compare(name: str, rounds: int, jobs: int, prompt: str) -> Figures:
            def calls(number: int) -> list[tuple[object, ...]]:
                numbers = range(number, number + jobs)
                return [(f"model{n % 7}", {"steps": 10 << n % 3}, prompt) for n in numbers]

            without, hinted = usual_times(
                bench.sized(rounds),
                lambda n: plain.enqueue_many(calls(n)),
                lambda n: auto.enqueue_many(calls(n)),
            )
            yield f"{name}, µs a job", 1e6 * without / jobs
            yield f"{name}, µs that auto adds", 1e6 * (hinted - without) / jobs

        yield from compare("one small job", 2000, 1, "a cat")
        yield from compare("one job of 1 MiB", 100, 1, "x" * (1 << 20))
        yield from compare("1,000 small jobs at once", 20, 1000, "a cat")


MEASURES = (enqueue,)
