"""`sooner worker`, and the options that tune a policy there and in a simulation."""

from typing import Any

import click
from msgspec.structs import replace

from sooner.cli.common import Decorator, bundled
from sooner.scheduling.policies import Settings


def _seconds_option(name: str, text: str) -> Decorator:
    return click.option(name, type=float, metavar="SECONDS", help=text)


def _weights(text: str) -> tuple[float, float, float]:
    try:
        short, middle, long = map(float, text.replace(",", ":").split(":"))
    except ValueError:
        raise click.BadParameter(f"give three numbers, such as 8:3:1, not {text!r}") from None
    return short, middle, long


# The command gets these as `tuning`, a `Settings` whose policy is a placeholder to be replaced.
policy_options = bundled(
    "tuning",
    lambda lane_share, weights, aging: Settings("learned", lane_share, weights, aging),
    click.option(
        "--lane-share",
        default=Settings().lane_share,
        show_default=True,
        metavar="SHARE",
        help="Slot time for a lane that waits behind higher ones; 0 is strict.",
    ),
    click.option(
        "--weights",
        type=_weights,
        default=":".join(f"{weight:g}" for weight in Settings().weights),
        show_default=True,
        metavar="S:M:L",
        help="How `weighted` shares slot time among its tiers.",
    ),
    _seconds_option(
        "--aging",
        "The wait that moves a job up one level; 0 is never. "
        "[default: 5 for `tiers` and `weighted`, 0 for `static`]",
    ),
)


@click.command()
@click.argument("app", metavar="MODULE:APP")
@click.option("--slots", type=int, help="Jobs that each process runs at once. [default: 8]")
@click.option("--processes", type=int, help="Processes that run jobs. [default: 1]")
@click.option(
    "--queue",
    "queues",
    multiple=True,
    help="A queue to serve; repeat for more. [default: all that are not dedicated]",
)
@click.option(
    "--policy",
    default="learned",
    help="learned, fifo, tiers, weighted, static or fair. [default: learned]",
)
@click.option("--burst", is_flag=True, help="Exit when nothing is ready or running.")
@click.option("--reserve", type=int, help="Slots that negative priorities may not use.")
@_seconds_option(
    "--grace", "How long jobs get to finish after TERM or Ctrl-C. [default: 25; 1 with --reload]"
)
@_seconds_option("--lease", "The shortest silence after which it loses its jobs. [default: 10]")
@click.option("--max-jobs", type=click.IntRange(1), help="Replace a process after this many jobs.")
@click.option(
    "--max-memory",
    type=click.IntRange(1),
    metavar="MB",
    help="Replace a process that has grown past this size.",
)
@click.option(
    "--log-format",
    type=click.Choice(["text", "json"]),
    help="json writes one event for each attempt to stdout, for `sooner report`.",
)
@click.option(
    "--health",
    metavar="[HOST:]PORT",
    help="Answer probes at /livez and /readyz. The host is 127.0.0.1 unless it is given.",
)
@_seconds_option("--stuck-after", "How long it may be stuck before /livez fails. [default: 60]")
@click.option("--reload", is_flag=True, help="Restart when a Python file changes, for development.")
@click.option("--url", help="Use this store in place of the app's own.")
@policy_options
def worker(app: str, url: str | None, tuning: Settings, reload: bool, **options: Any) -> None:
    """Run jobs.

    MODULE:APP names a sooner.App, like shop.tasks:app. MODULE may be in the current folder.
    """
    from sooner.worker.config import WorkerConfig
    from sooner.worker.supervisor import run_worker

    if reload and options["grace"] is None:
        options["grace"] = 1.0
    if options["max_memory"]:
        options["max_memory"] <<= 20
    options["settings"] = replace(tuning, policy=options.pop("policy"))
    config = WorkerConfig(**{name: value for name, value in options.items() if value is not None})
    if reload:
        from sooner.worker.reloading import run_reloading

        run_reloading(app, config, url)
    else:
        run_worker(app, config, url)
