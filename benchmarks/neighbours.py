"""How much seven pure-Python jobs slow an async job in the same worker, with and without the cure.

The async job makes round trips over a socket, each followed by a pause of 2 ms.
"""

import argparse
import asyncio
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import sooner
from benchmarks.harness.console import describe_machine, print_table

HOGS = 7
app = sooner.App()


def spin(folder: str) -> None:
    (Path(folder) / f"began-{sooner.current_job().id}").touch()
    while not (Path(folder) / "stop").exists():
        total = 0
        for n in range(1_000_000):
            total += n * n


on_thread = app.task(name="on_thread")(spin)
in_process = app.task(name="in_process", process=True)(spin)


@app.task(name="neighbour")
async def neighbour(trips: int) -> float:
    """Return the seconds that one round took."""
    loop, (ours, theirs) = asyncio.get_running_loop(), socket.socketpair()
    with ours, theirs:
        ours.setblocking(False)
        theirs.setblocking(False)
        start = time.perf_counter()
        for _ in range(trips):
            await loop.sock_sendall(ours, b"ping")
            await loop.sock_recv(theirs, 4)
            await asyncio.sleep(0.002)
        return (time.perf_counter() - start) / trips


def measure(hog: sooner.Task | None, trips: int) -> float:
    with TemporaryDirectory() as folder:
        jobs = hog.enqueue_many([(folder,)] * HOGS) if hog else []
        while len(list(Path(folder).iterdir())) < len(jobs):
            time.sleep(0.05)
        seconds = statistics.median(neighbour.enqueue(trips).result(120) for _ in range(3))
        (Path(folder) / "stop").touch()
        for job in jobs:
            job.result(120)
    return seconds


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with TemporaryDirectory() as folder:
        app.use(url := f"{folder}/sooner.db")
        command = [sys.executable, "-m", "sooner", "worker", "benchmarks.neighbours", "--url", url]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as worker:
            try:
                times = {
                    "nothing": measure(None, 200),
                    "7 jobs with process=True": measure(in_process, 200),
                    "7 jobs on threads": measure(on_thread, 10),
                }
            finally:
                worker.terminate()
    describe_machine(["sqlite"])
    rows = [[name, f"{t * 1000:.2f}", f"{t / times['nothing']:.2f}"] for name, t in times.items()]
    print_table(["Beside", "ms a round", "Times as long"], rows)


if __name__ == "__main__":
    main()
