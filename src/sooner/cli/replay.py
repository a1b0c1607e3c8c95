"""`sooner replay`: policies side by side on a trace, through the real queue."""

import signal
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource
from msgspec.structs import replace

from sooner.cli.comparing import Request, positive, progress, request_options, show
from sooner.scheduling.policies import LIVE_POLICIES, Settings
from sooner.store import database_at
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
    type=positive,
    metavar="FLOAT",
    help="Run this many times faster than the trace. Times are given on the trace's clock.",
)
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
@request_options
def replay(
    request: Request, slots: int, speed: float, workers: int, cpu: bool, server: str | None
) -> None:
    """Send a trace through the real queue under each policy.

    Real workers run jobs that sleep, on a temporary store. TRACE is as for `sooner simulate`;
    without it, the store's own history is replayed. None of your tasks runs.
    """
    from sooner.traces.advice import advise
    from sooner.traces.replay import Setup, compare_replays

    source, tuning = request.source, request.tuning
    # $SOONER_URL may well be production, so the replay runs only on a URL that was typed.
    typed = click.get_current_context().get_parameter_source("url") is ParameterSource.COMMANDLINE
    if source.file and typed and database_at(source.url).many_writers:
        server = server or source.url
    trace, setup = request.trace(slots), Setup(slots, speed, workers, cpu, server)
    setup.check(trace)
    each = duration(setup.seconds(trace))
    click.echo(f"Replaying {len(trace):,} jobs, about {each} for each policy.", err=True)
    runs: dict[str, Replayed] = {}
    # The policies run in turn, so that none slows another.
    for policy in dict.fromkeys(request.named or ("fifo", "learned")):
        runs |= replay_under([policy], trace, setup, tuning)
        request.save_schedule(policy, trace, runs[policy].schedule)
    comparison = compare_replays(source.name, trace, setup, tuning, runs)
    comparison.advice = advise(comparison)
    show(comparison, request.as_json, request.html, request.by_key)


def replay_under(
    policies: Sequence[str], trace: "Trace", setup: "Setup", tuning: Settings
) -> dict[str, "Replayed"]:
    """Replay under these policies at once, with a progress bar for each."""
    from sooner.traces.replay import replay_at_once

    for ending in signal.SIGTERM, signal.SIGHUP:  # These must clean up as Ctrl-C does.
        if signal.getsignal(ending) is signal.SIG_DFL:  # A signal that nohup ignores stays ignored.
            signal.signal(ending, lambda number, frame: sys.exit(128 + number))
    settings = [replace(tuning, policy=policy) for policy in policies]
    with progress(policies, len(trace)) as bars:
        return dict(zip(policies, replay_at_once(trace, setup, settings, bars), strict=True))
