"""`sooner demo`: a shop's flash sale through the real queue, FIFO beside learned."""

from pathlib import Path

import click

from sooner.cli import comparing
from sooner.cli.common import json_option, print_json
from sooner.cli.replay import replay_each
from sooner.scheduling.policies import Settings

_SECONDS, _SPEED = 48, 4


@click.command()
@click.option("--seed", default=0, help="Generate another sale.")
@json_option
@comparing.html_option
def demo(seed: int, as_json: bool, html: Path | None) -> None:
    """Run a shop's flash sale through the real queue.

    The same generated jobs go through a temporary store and a real worker twice: first in, first
    out, and then under the learned policy. It takes about half a minute and leaves nothing behind.
    """
    from sooner.traces import shop
    from sooner.traces.advice import outcome
    from sooner.traces.replay import Setup
    from sooner.traces.tables import by_group

    trace, setup = shop.shop(_SECONDS, seed), Setup(shop.SLOTS, _SPEED)
    result = replay_each("a shop's flash sale", trace, setup, ["fifo", "learned"], Settings(), {})
    result.advice = [outcome(*result.scenarios[0].policies)]
    comparing.save(result, html, by_key=True)
    if as_json:
        print_json(result)
        return
    comparing.say(
        f"A shop's flash sale: {result.jobs:,} jobs of {result.keys} tasks, from 3 ms to 2.6 s "
        "long, arrive faster than the worker can run them. Nobody told the queue which are short. "
        + " ".join(result.notes)
    )
    comparing.show_table(by_group(result, by_key=True))
    comparing.say(result.advice[0], bold=True)
    comparing.say("To see the same for your own jobs: sooner simulate TRACE --slots N")
