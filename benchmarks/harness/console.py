"""What the benchmarks print: where they ran, and tables of figures."""

import os
import platform
import re
import statistics
import subprocess
import tempfile
import timeit
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import apsw
import psutil

from tests.servers import NotInstalled, program

SERVERS = {"postgres": "postgres", "redis": "redis-server"}


def describe_machine() -> None:
    processor = platform.machine()
    with suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    memory = psutil.virtual_memory().total / 2**30
    software = [
        f"Python {platform.python_version()}",
        f"Sooner {version('sooner')} with SQLite {apsw.sqlite_lib_version()}",
        *map(_server_version, SERVERS),
    ]
    print(f"{processor}, {os.cpu_count()} cores, {memory:.0f} GiB, {platform.system()}", end="")
    print(f", {figure(1000 * _sync_seconds())} ms a disk sync, load {os.getloadavg()[0]:.1f}")
    print(", ".join(software), flush=True)


def _sync_seconds() -> float:
    """Every durable commit waits for one, and disks differ a hundredfold."""
    with tempfile.TemporaryFile() as file:

        def sync() -> None:
            os.pwrite(file.fileno(), os.urandom(4096), 0)
            os.fsync(file.fileno())

        return statistics.median(timeit.repeat(sync, number=1, repeat=101))


def _server_version(engine: str) -> str:
    try:
        banner = subprocess.check_output([program(SERVERS[engine]), "--version"], text=True)
    except NotInstalled as error:
        return str(error)
    return engine + " " + re.findall(r"\d+\.[\d.]+", banner)[0]


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def spread(values: Sequence[float]) -> str:
    """Give the median, and the range if there are several values."""
    if len(values) < 2:
        return "".join(map(figure, values))
    return f"{figure(statistics.median(values))} ({figure(min(values))} to {figure(max(values))})"


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print Markdown that also reads well as it is."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    print()
    for line in lines:
        print("|", " | ".join(map(str.ljust, line, widths)), "|", flush=True)
