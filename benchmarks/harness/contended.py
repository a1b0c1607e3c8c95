"""The app and the producers of `benchmarks.contention`. They use only what every release has."""

import sys
import time
from pathlib import Path

import sooner
from benchmarks.harness import stamps

CHAINS = KEYS = 100

app = sooner.App()
mark = app.task(name="mark")(stamps.mark)
limited = app.task(name="limited", concurrency=1000)(stamps.mark)


def fill(shape: str, jobs: int) -> None:
    app.pause(queue="default")
    if shape == "chains":
        last: list[sooner.Job[None]] = []
        with app.batch():
            for number in range(jobs):
                parent = last[-CHAINS] if number >= CHAINS else None
                last.append(mark.using(after=parent).enqueue(number))
    else:
        (limited if shape == "limited" else mark).enqueue_many([(n,) for n in range(jobs)])


def fold(first: int, count: int) -> None:
    """Enqueue one job at a time, from when the file `go` exists."""
    mark.using(coalesce="warm-up").enqueue(-1)
    Path(f"ready-{first}").touch()
    while not Path("go").exists():
        time.sleep(0.001)
    for number in range(first, first + count):
        mark.using(coalesce=str(number * 37 % KEYS)).enqueue(-1)
        stamps.mark(number)


def pick_up(jobs: int) -> None:
    """Leave in each job's stamp how long it took to start."""
    for number in range(jobs):
        time.sleep(0.01)
        began = time.monotonic()
        mark.enqueue(number)
        time.sleep(0.005)
        while not stamps.times[number]:
            time.sleep(0.005)
        stamps.times[number] -= began


if __name__ == "__main__":
    command, *arguments = (int(word) if word.isdigit() else word for word in sys.argv[1:])
    commands = {"fill": fill, "fold": fold, "pick-up": pick_up}
    (commands | {"resume": lambda: app.resume(queue="default")})[command](*arguments)
