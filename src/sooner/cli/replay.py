"""`sooner replay`: policies side by side on a trace, through the real queue."""

import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource
from msgspec.structs import replace

from sooner.cli import comparing
from sooner.cli.common import json_option
from sooner.cli.outputs import html_option, open_output, schedule_option
from sooner.cli.policy_options import policy_options
from sooner.cli.progress import progress
from sooner.cli.trace_options import Source, trace_options
from sooner.scheduling.policies import LIVE_POLICIES, Settings
from sooner.support.text import duration

if TYPE_CHECKING:
    from sooner.traces.replay import Replayed, Setup
    from sooner.traces.trace import Trace


@click.command()
@click.option(
    "--slots", required=True, type=click.IntRange(1, 4096), help="How many jobs run at once."
)
@click.option(
    "--speed",
    default=1.0,
    callback=comparing.positive,
    help="Run this many times faster than the trace. Times are given on the trace's clock.",
)
@comparing.load_option
@comparing.size_option
@click.option(
    "--policy",
    "named",
    type=click.Choice(LIVE_POLICIES),
    multiple=True,
    help="Replay under this policy. [default: fifo and learned]",
)
@click.option(
    "--workers",
    default=1,
    type=click.IntRange(1, 64),
    help="Split the slots over this many workers.",
)
@click.option("--cpu", is_flag=True, help="Have jobs burn CPU in place of sleeping.")
@click.option(
    "--on",
    "server",
    metavar="URL",
    help="Run in a temporary schema on this PostgreSQL server, not in a temporary SQLite file. "
    "Beside a TRACE, a PostgreSQL --url means the same.",
)
@comparing.by_key_option
@json_option
@html_option
@schedule_option
@policy_options
@trace_options
def replay(
    source: Source,
    slots: int,
    speed: float,
    load: float | None,
    size: str | None,
    named: tuple[str, ...],
    workers: int,
    cpu: bool,
    server: str | None,
    tuning: Settings,
    by_key: bool,
    as_json: bool,
    html: Path | None,
    schedule: Path | None,
) -> None:
    """Send a trace through the real queue under each policy.

    Real workers run jobs that sleep, on a temporary store. TRACE is as for `sooner simulate`;
    without it, the store's own history is replayed. None of your tasks runs.
    """
    from sooner.traces.advice import advise
    from sooner.traces.formats.csv import write_schedule
    from sooner.traces.harness.workers import is_server
    from sooner.traces.replay import Setup, compare_replays

    scheduled = comparing.scheduled_policy(named, schedule)
    # $SOONER_URL may well be production, so only a URL that was typed is given the load.
    typed = click.get_current_context().get_parameter_source("url") is ParameterSource.COMMANDLINE
    if source.file and typed and is_server(source.url):
        server = server or source.url
    source.spare(html, schedule)
    trace = source.read("all" if size else None)
    if load:
        trace = trace.at_load(load, slots)
    setup = Setup(slots, speed, workers, cpu, server)
    setup.check(trace)
    each = duration(setup.seconds(trace))
    click.echo(f"Replaying {len(trace):,} jobs, about {each} for each policy.", err=True)
    runs: dict[str, Replayed] = {}
    # In turn, so that none slows another.
    for policy in dict.fromkeys(named or ("fifo", "learned")):
        runs |= replay_under([policy], trace, setup, tuning)
        if schedule and policy == scheduled:
            with open_output(schedule) as file:
                write_schedule(trace, runs[policy].schedule.starts, file)
    comparison = compare_replays(source.name, trace, setup, tuning, runs)
    comparison.advice = advise(comparison)
    comparing.show(comparison, as_json, html, by_key)


def replay_under(
    policies: Sequence[str], trace: "Trace", setup: "Setup", tuning: Settings
) -> dict[str, "Replayed"]:
    """Replay under these policies at once, with progress."""
    from sooner.traces.replay import replay_at_once

    for ending in signal.SIGTERM, signal.SIGHUP:  # clean up, as on Ctrl-C
        if signal.getsignal(ending) is signal.SIG_DFL:  # nohup still holds
            signal.signal(ending, lambda number, frame: sys.exit(128 + number))
    settings = [replace(tuning, policy=policy) for policy in policies]
    with progress(policies, len(trace)) as bars:
        return dict(zip(policies, replay_at_once(trace, setup, settings, bars), strict=True))
