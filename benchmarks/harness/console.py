"""What every benchmark does at the terminal: choose by name, and say where it ran."""

import argparse
import os
import platform
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import apsw
import psutil

from tests.servers import NotInstalled, program

SERVERS = {"postgres": "postgres", "redis": "redis-server"}


def parser_for(doc: str, measures: Mapping[str, Callable[..., object]]) -> argparse.ArgumentParser:
    """Take measures by name, and a factor on their sizes."""
    summaries = (f"  {name:14}{(m.__doc__ or '').splitlines()[0]}" for name, m in measures.items())
    parser = argparse.ArgumentParser(
        description=doc,
        epilog="\n".join(["measures:", *summaries]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "measures", nargs="*", type=one_of(measures), default=list(measures), help="default: all"
    )
    parser.add_argument("--size", type=float, default=1.0, help="a factor on every count and span")
    parser.add_argument(
        "--distant", action="store_true", help="give PostgreSQL a 2 ms flush and a 1 ms round trip"
    )
    signal.signal(signal.SIGTERM, _unwind)
    return parser


def _unwind(*_: object) -> None:
    """Workers and servers are in sessions of their own, so only unwinding stops them."""
    signal.signal(signal.SIGTERM, lambda *_: None)  # `timeout` sends two
    sys.exit("stopped")


def one_of(names: Iterable[str]) -> Callable[[str], str]:
    def check(name: str) -> str:
        if name not in names:
            raise argparse.ArgumentTypeError(f"no {name!r}: choose from {', '.join(names)}")
        return name

    return check


def describe_machine(engines: Iterable[str]) -> None:
    processor = platform.machine()
    with suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    memory = psutil.virtual_memory().total / 2**30
    software = [
        f"Python {platform.python_version()}",
        f"Sooner {version('sooner')} with SQLite {apsw.sqlite_lib_version()}",
        *(_server_version(engine) for engine in sorted(SERVERS.keys() & set(engines))),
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
        sys.exit(f"{error}: install it, or leave out what needs it (see --help)")
    return engine + " " + re.findall(r"\d+\.[\d.]+", banner)[0]


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print Markdown that also reads well as it is."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    print()
    for line in lines:
        print("|", " | ".join(map(str.ljust, line, widths)), "|", flush=True)
