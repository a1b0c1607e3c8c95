"""The app of `benchmarks.fleet`."""

import time

import sooner
from benchmarks.harness import stamps

app = sooner.App()
each = app.limit("each", concurrency=2, rate="10/s", per_tenant=True)
daily = app.limit("daily", rate="1/d", per_tenant=True)

limited = app.task(name="limited", tenant=lambda number: number, limits=[each])(stamps.mark)
once_a_day = app.task(name="once_a_day", tenant=lambda number: number // 2, limits=[daily])(
    stamps.mark
)


@app.task(name="sleep")
def sleep(number: int, seconds: float) -> None:
    stamps.mark(number)
    time.sleep(seconds)
