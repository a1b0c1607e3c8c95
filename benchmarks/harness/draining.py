"""The app whose backlogs are drained to check "Drains in"."""

import time

import sooner

app = sooner.App()
tokens = app.limit("tokens", rate=4000, burst=400)
each_tenant = app.limit("each tenant", rate=10, per_tenant=True)


def nap(number: int) -> None:
    time.sleep(0.05)


def instant(number: int) -> None:
    pass


@sooner.step
def step(number: int) -> None:
    nap(number)


def flow(number: int) -> None:
    for part in range(4):
        step(part)
        sooner.sleep(0.2)


def together(numbers: list[int]) -> list[int]:
    time.sleep(0.05 + 0.001 * len(numbers))
    return numbers


# Each case has a task, and the number of its jobs that 4 slots run in about five seconds.
CASES = {
    "plain": (app.task(name="plain")(nap), 400),
    "generous rate": (app.task(name="generous", rate=200)(nap), 400),
    "busy rate": (app.task(name="rate", rate=30)(nap), 150),
    "busy concurrency": (app.task(name="two", concurrency=2)(nap), 200),
    "busy concurrency, empty jobs": (app.task(name="empty", concurrency=2)(instant), 8000),
    "busy rates of 3 tenants": (
        app.task(name="tenants", limits=[each_tenant], tenant=lambda number: f"t{number % 3}")(nap),
        150,
    ),
    "one lock": (app.task(name="lock", lock=lambda number: "ledger")(nap), 100),
    "flows": (app.task(name="flow")(flow), 80),
    "batches": (app.batched(name="batches", max_size=32)(together), 8000),
    "batches under a rate": (
        app.batched(name="costed", max_size=32, limits=[tokens.costing(lambda number: 10)])(
            together
        ),
        2000,
    ),
}
