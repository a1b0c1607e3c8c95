"""What `size="auto"` adds to an enqueue."""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import sooner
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
    return [statistics.fmean(sorted(each)[: rounds * 4 // 10]) for each in times]


def main(url: str) -> None:
    app = sooner.App(url, max_payload=2 << 20)
    plain = app.task(name="plain")(render)
    auto = app.task(name="auto", size="auto")(render)
    app.store.recipes.lease(["auto"], 1, 0.0)
    app.store.recipes.save("auto", 1, RECIPE)

    def report(name: str, rounds: int, jobs: int, prompt: str) -> None:
        def calls(number: int) -> list[tuple[object, ...]]:
            numbers = range(number, number + jobs)
            return [(f"model{n % 7}", {"steps": 10 << n % 3}, prompt) for n in numbers]

        without, hinted = usual_times(
            rounds, lambda n: plain.enqueue_many(calls(n)), lambda n: auto.enqueue_many(calls(n))
        )
        added = (hinted - without) / jobs
        print(
            f"{name}: {without / jobs * 1e6:,.0f} µs a job, and auto adds {added * 1e6:+,.1f} µs "
            f"({hinted / without - 1:+.0%})"
        )

    report("one small job", 2000, 1, "a cat")
    report("one job of 1 MiB", 100, 1, "x" * (1 << 20))
    report("1,000 small jobs at once", 20, 1000, "a cat")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", help="an empty store; default: a new SQLite file")
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args().url or str(Path(folder, "auto.db")))
