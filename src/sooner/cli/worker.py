"""`sooner worker`: run an app's jobs."""

from typing import Any

import click
from msgspec.structs import replace

from sooner.cli.policy_options import policy_options
from sooner.scheduling.policies import Settings


@click.command()
@click.argument("app", metavar="MODULE:APP")
@click.option("--slots", type=int, help="Jobs that each process runs at once. [default: 8]")
@click.option("--processes", type=int, help="Processes that run jobs. [default: 1]")
@click.option(
    "--queue", "queues", multiple=True, help="A queue to serve; repeat for more. [default: all]"
)
@click.option(
    "--policy",
    default="learned",
    help="learned, fifo, tiers, weighted, static or fair. [default: learned]",
)
@click.option("--burst", is_flag=True, help="Exit when nothing is ready or running.")
@click.option("--reserve", type=int, help="Slots that negative priorities may not use.")
@click.option(
    "--grace",
    type=float,
    metavar="SECONDS",
    help="How long running jobs get to finish after TERM or Ctrl-C. [default: 25; 1 with --reload]",
)
@click.option(
    "--lease",
    type=float,
    metavar="SECONDS",
    help="How long this worker may be silent before others take its jobs. [default: 10]",
)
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
@click.option(
    "--stuck-after",
    type=float,
    metavar="SECONDS",
    help="How long the worker may be stuck before /livez fails. [default: 60]",
)
@click.option("--reload", is_flag=True, help="Restart when a Python file changes, for development.")
@click.option("--url", help="Use this store in place of the app's own.")
@policy_options
def worker(
    app: str,
    url: str | None,
    policy: str,
    tuning: Settings,
    max_memory: int | None,
    reload: bool,
    **options: Any,
) -> None:
    """Run jobs.

    MODULE:APP names a sooner.App, like shop.tasks:app. MODULE may be in the current folder.
    """
    from sooner.worker.config import WorkerConfig
    from sooner.worker.supervisor import run_worker

    if reload and options["grace"] is None:
        options["grace"] = 1.0
    config = WorkerConfig(
        settings=replace(tuning, policy=policy),
        max_memory=max_memory and max_memory << 20,
        **{name: value for name, value in options.items() if value is not None},
    )
    if reload:
        from sooner.worker.reloading import run_reloading

        run_reloading(app, config, url)
    else:
        run_worker(app, config, url)
