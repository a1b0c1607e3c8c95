"""`sooner demo`: a shop's flash sale through the real queue, FIFO beside learned."""

from pathlib import Path

import click

from sooner.cli.common import json_option
from sooner.cli.comparing import say, show
from sooner.cli.outputs import html_option
from sooner.cli.replay import replay_under
from sooner.scheduling.policies import Settings

_SECONDS = 26


@click.command()
@click.option("--seed", default=0, help="Generate another sale.")
@json_option
@html_option
def demo(seed: int, as_json: bool, html: Path | None) -> None:
    """Run a shop's flash sale through the real queue.

    The same generated jobs go to two real queues at once, each with a temporary store and a worker.
    One is first in, first out, and the other learns. It takes about half a minute and leaves
    nothing behind.
    """
    from sooner.traces import shop
    from sooner.traces.advice import on_fidelity, outcome
    from sooner.traces.replay import Setup, compare_replays

    trace, setup, tuning = shop.shop(_SECONDS, seed), Setup(shop.SLOTS), Settings()
    say(
        f"A shop holds a flash sale: {len(trace):,} jobs of {len(trace.keys)} tasks come in "
        f"{_SECONDS} seconds, at times faster than {shop.SLOTS} slots can run them. Two real "
        "queues get the same jobs. One is first in, first out. The other is told nothing of run "
        "times, and learns them as it goes.",
        err=as_json,
    )
    runs = replay_under(["fifo", "learned"], trace, setup, tuning)
    result = compare_replays("a shop's flash sale", trace, setup, tuning, runs)
    result.advice = [outcome(*result.scenarios[0].policies), *on_fidelity(result)]
    show(result, as_json, html, by_key=True, brief=True)
    if not as_json:
        say(
            "Short jobs go first, and long ones pay, within a bound: half of the slots' time is "
            "owed to the oldest job. Try it on your own jobs: sooner simulate --help"
        )
