"""The apps that are measured alone: `bare` has one plain task, and `full` uses every feature."""

import os
import time
from pathlib import Path

import sooner
from benchmarks.harness import stamps

RATE = 500
_retention = {"keep_jobs": int(kept)} if (kept := os.environ.get("BENCHMARK_KEEP_JOBS")) else {}

bare = sooner.App(**_retention)
bare.task(name="mark")(stamps.mark)

full = sooner.App()
mark = full.task(name="mark")(stamps.mark)
nap = full.task(name="nap")(stamps.nap)
two_at_once = full.task(name="two_at_once", concurrency=2)(stamps.mark)
loosely_limited = full.task(name="loosely_limited", concurrency=1000)(stamps.mark)
paced = full.task(name="paced", rate=RATE)(stamps.mark)
hourly = full.task(name="hourly", rate="1/h")(stamps.mark)
isolated = full.task(name="isolated", timeout=60)(stamps.mark)
full.gate("gated")(lambda: False)


@full.cron("0 0 1 1 *")
def yearly() -> None:
    pass


@full.task
def echo(text: str) -> str:
    return text


@full.task
def carry(number: int, text: str) -> None:
    stamps.mark(number)


@full.task(backoff=0)
def fail_once(number: int) -> None:
    if sooner.current_job().attempt == 1:
        raise RuntimeError("the first attempt")
    stamps.mark(number)


@full.task
def tally(number: int) -> None:
    """Count each run in a file, and run for as long as the file `hold` exists."""
    with Path("runs").open("a") as runs:
        print(number, file=runs)
    while Path("hold").exists():
        time.sleep(0.005)
