"""`sooner simulate`, `replay` and `demo`: policies side by side on one trace."""

import dataclasses
import shutil
import signal
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import click
from click.core import ParameterSource
from msgspec.structs import replace
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from sooner.cli.common import Decorator, bundled, json_option, print_json, print_table
from sooner.cli.outputs import html_option, open_output, schedule_option
from sooner.cli.sources import Source, source_options
from sooner.cli.worker import policy_options
from sooner.scheduling.auto.recipe import Recipe
from sooner.scheduling.policies import LIVE_POLICIES, POLICIES, Settings
from sooner.store import database_at
from sooner.support.text import duration, printable
from sooner.traces import advice, shop
from sooner.traces.comparison import Comparison, compare
from sooner.traces.formats.csv import write_schedule
from sooner.traces.formats.history import Auto
from sooner.traces.page import page
from sooner.traces.replay import Replayed, Setup, compare_replays, replay_at_once
from sooner.traces.scores import Timetable, simulated
from sooner.traces.tables import tables
from sooner.traces.trace import Trace

MAX_SLOTS = 1_000_000
DEMO_SECONDS = 26


class Request(NamedTuple):
    """The options that `simulate` and `replay` share."""

    source: Source
    named: tuple[str, ...]  # The policies that --policy named.
    tuning: Settings
    workers: int
    load: float | None
    size: str | None
    by_key: bool
    as_json: bool
    html: Path | None
    schedule: Path | None

    def trace(self, slots: int, auto: Auto | None = None) -> Trace:
        """Read the trace. Job arguments are read for all jobs with --size, else as `auto` says."""
        if self.schedule and len(set(self.named)) > 1:
            raise click.UsageError("--schedule holds one policy's start times: give one --policy")
        trace = self.source.read([self.html, self.schedule], "all" if self.size else auto)
        return trace.at_load(self.load, slots) if self.load else trace

    def save_schedule(self, policy: str, trace: Trace, timetable: Timetable) -> None:
        """Write the jobs' start times to --schedule, if `policy` is --policy (default: learned)."""
        if self.schedule and policy in (self.named or ["learned"]):
            with open_output(self.schedule) as file:
                write_schedule(trace, timetable.starts, file)


def _positive(text: str) -> float:
    if not 1e-6 <= (value := click.FLOAT(text)) <= 1e9:
        raise click.BadParameter(f"give a number from 0.000001 to 1e9, not {value}")
    return float(value)


def _slot_counts(text: str) -> list[int]:
    return [click.IntRange(1, MAX_SLOTS)(click.INT(count)) for count in text.split(",")]


def _request_options(policies: Sequence[str], about: str, most_workers: int) -> Decorator:
    return bundled(
        "request",
        Request,
        click.option("--policy", "named", type=click.Choice(policies), multiple=True, help=about),
        click.option(
            "--workers",
            type=click.IntRange(1, most_workers),
            default=1,
            help="Split the slots over this many workers.",
        ),
        click.option(
            "--load",
            type=_positive,
            metavar="FLOAT",
            help="Stretch the arrivals until the work fills this share of the slots, like 0.9.",
        ),
        click.option(
            "--size",
            type=click.Choice(["auto"]),
            help='Learn hints as size="auto" does. A CSV file needs a column `args` for that.',
        ),
        click.option("--by-key", is_flag=True, help="Group jobs by key, not by length."),
        json_option,
        html_option,
        schedule_option,
        policy_options,
        source_options,
    )


@click.command()
@click.option(
    "--slots",
    required=True,
    multiple=True,
    type=_slot_counts,
    metavar="N[,N...]",
    help="How many jobs run at once. Give a list to learn how many you need.",
)
@_request_options(
    POLICIES, "Set this policy beside fifo. [default: all; learned for a list of slots]", MAX_SLOTS
)
def simulate(request: Request, slots: Sequence[list[int]]) -> None:
    """Compare the policies on a trace, on a virtual clock.

    TRACE is a CSV, Standard Workload Format or JSON log file, plain or gzipped, or - for standard
    input. Without TRACE, the jobs in the store's history are used. If --slots is a list, --load
    applies to its first number.
    """
    counts = list(dict.fromkeys(count for each in slots for count in each))
    if request.schedule and len(counts) > 1:
        raise click.UsageError("--schedule holds the start times of one run: give one slot count")
    # Without --size, job arguments serve only for one extra run, to show what size="auto" gains.
    with_args = request.trace(counts[0], "unhinted")
    trace = with_args if request.size else dataclasses.replace(with_args, args=())
    recipes: dict[str, Recipe] = {}

    def run(slots: int, policy: str, jobs: Trace = trace) -> Timetable:
        settings = replace(request.tuning, policy=policy)
        with _terminal().status(f"Simulating {len(jobs):,} jobs: {policy}, {slots} slots"):
            timetable = simulated(jobs, slots, settings, request.workers)
        if policy == "learned" or not recipes:
            recipes.update(timetable.recipes)
        if jobs is trace:
            request.save_schedule(policy, trace, timetable)
        return timetable

    named = request.named or (POLICIES if len(counts) == 1 else ["learned"])
    result = compare(request.source.name, trace, counts, [*dict.fromkeys(["fifo", *named])], run)
    if request.workers > 1:
        result.notes.append(f"The slots are split over {request.workers:,} workers.")
    result.advice = [*advice.advise(result), *advice.on_recipes(recipes)]
    fewest = result.scenarios[0]
    if with_args.args and not request.size and (learned := fewest.score("learned")):
        mean = float((run(fewest.slots, "learned", with_args).ends - trace.arrivals).mean())
        result.advice += advice.on_auto(recipes, fewest.slots, learned.overall.seconds.mean, mean)
    _show(result, request.as_json, request.html, request.by_key)


@click.command()
@click.option(
    "--slots", required=True, type=click.IntRange(1, 4096), help="How many jobs run at once."
)
@click.option(
    "--speed",
    default=1.0,
    type=_positive,
    metavar="FLOAT",
    help="Run this many times faster than the trace. Times are given on the trace's clock.",
)
@click.option("--cpu", is_flag=True, help="Have jobs burn CPU in place of sleeping.")
@click.option(
    "--on",
    "server",
    metavar="URL",
    help="Run in a temporary schema on this PostgreSQL server, not in a temporary SQLite file. "
    "Beside a TRACE, a PostgreSQL --url means the same.",
)
@_request_options(LIVE_POLICIES, "Replay under this policy. [default: fifo and learned]", 64)
def replay(request: Request, slots: int, speed: float, cpu: bool, server: str | None) -> None:
    """Replay a trace of recorded jobs through the real queue, once for each scheduling policy.

    Real workers run jobs that sleep, on a temporary store. TRACE is as for `sooner simulate`;
    without it, the store's own history is replayed. None of your tasks runs.
    """
    source, tuning = request.source, request.tuning
    # $SOONER_URL may well be production, so the replay runs only on a URL that was typed.
    typed = click.get_current_context().get_parameter_source("url") is ParameterSource.COMMANDLINE
    if source.file and typed and database_at(source.url).many_writers:
        server = server or source.url
    trace, setup = request.trace(slots), Setup(slots, speed, request.workers, cpu, server)
    each = duration(setup.seconds(trace))
    click.echo(f"Replaying {len(trace):,} jobs, about {each} for each policy.", err=True)
    runs: dict[str, Replayed] = {}
    # The policies run in turn, so that none slows another.
    for policy in dict.fromkeys(request.named or ("fifo", "learned")):
        runs |= _replay_under([policy], trace, setup, tuning)
        request.save_schedule(policy, trace, runs[policy].schedule)
    result = compare_replays(source.name, trace, setup, tuning, runs)
    result.advice = list(advice.advise(result))
    _show(result, request.as_json, request.html, request.by_key)


@click.command()
@click.option("--seed", default=0, help="Generate another sale.")
@json_option
@html_option
def demo(seed: int, as_json: bool, html: Path | None) -> None:
    """Compare two schedulers on the generated jobs of a web shop's flash sale.

    The same generated jobs go to two real queues at once, each with a temporary store and a worker.
    One queue is first in, first out; the other learns run times and starts short jobs first. The
    demo takes about half a minute and leaves no files behind.
    """
    trace, setup, tuning = shop.shop(DEMO_SECONDS, seed), Setup(shop.SLOTS), Settings()
    _say(
        f"A shop holds a flash sale: {len(trace):,} jobs of {len(trace.keys)} tasks come in "
        f"{DEMO_SECONDS} seconds, at times faster than {shop.SLOTS} slots can run them. Two real "
        "queues get the same jobs. One is first in, first out. The other is told nothing of run "
        "times, and learns them as it goes.",
        err=as_json,
    )
    runs = _replay_under(["fifo", "learned"], trace, setup, tuning)
    result = compare_replays("a shop's flash sale", trace, setup, tuning, runs)
    result.advice = [advice.outcome(*result.scenarios[0].policies), *advice.on_fidelity(result)]
    _show(result, as_json, html, by_key=True, brief=True)
    if not as_json:
        _say(
            "Short jobs go first, and long ones pay, within a bound: half of the slots' time is "
            "owed to the oldest job. Try it on your own jobs: sooner simulate --help"
        )


def _replay_under(
    policies: Sequence[str], trace: Trace, setup: Setup, tuning: Settings
) -> dict[str, Replayed]:
    """Replay the trace under all of `policies` concurrently, with a progress bar for each."""
    for ending in signal.SIGTERM, signal.SIGHUP:  # Exit by exception, so that cleanup runs.
        if signal.getsignal(ending) != signal.SIG_IGN:  # A signal that nohup ignores stays ignored.
            signal.signal(ending, lambda number, frame: sys.exit(128 + number))
    each = [replace(tuning, policy=policy) for policy in policies]
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), "jobs", TimeElapsedColumn()
    with Progress(*columns, console=_terminal(), transient=True, refresh_per_second=5) as bars:
        ids = [bars.add_task(policy, total=len(trace)) for policy in policies]
        runs = replay_at_once(trace, setup, each, lambda at, n: bars.update(ids[at], completed=n))
    return dict(zip(policies, runs, strict=True))


def _show(
    result: Comparison, as_json: bool, html: Path | None, by_key: bool, brief: bool = False
) -> None:
    """Print a comparison, and write its page. If `brief`, print only its first table and advice."""
    if html:
        html.write_text(page(result, by_key), encoding="utf-8")
    if as_json:
        print_json(result)
        return
    if not brief:
        _say(advice.introduce(result))
    for table in list(tables(result, by_key))[: 1 if brief else None]:
        print_table(table.headers, table.rows, title=table.title, left=table.left)
        _say(table.legend)
    if not brief:
        _say(advice.on_predictability(result.predictability))
    for paragraph in result.advice:
        _say(paragraph, bold=True)


def _say(paragraph: str, bold: bool = False, err: bool = False) -> None:
    width = min(shutil.get_terminal_size().columns, 100)
    lines = textwrap.fill(printable(paragraph), width, break_on_hyphens=False)
    click.secho(lines + "\n", bold=bold or None, err=err)


def _terminal() -> Console:
    """Return a console for progress bars and spinners, silent unless stderr is a terminal."""
    return Console(stderr=True, quiet=not sys.stderr.isatty())
