"""`sooner simulate`: policies side by side on a trace, on a virtual clock."""

import dataclasses
from pathlib import Path

import click
from msgspec.structs import replace

from sooner.cli import comparing
from sooner.cli.common import json_option
from sooner.cli.outputs import html_option, open_output, schedule_option
from sooner.cli.policy_options import policy_options
from sooner.cli.progress import progress
from sooner.cli.trace_options import Source, trace_options
from sooner.scheduling.auto.recipe import Recipe
from sooner.scheduling.policies import POLICIES, Settings


def _slot_counts(
    context: click.Context, option: click.Parameter, texts: tuple[str, ...]
) -> list[int]:
    counts = (click.INT(count, option, context) for count in ",".join(texts).split(","))
    allowed = click.IntRange(1, comparing.MAX_SLOTS)
    return list(dict.fromkeys(allowed(count, option, context) for count in counts))


@click.command()
@click.option(
    "--slots",
    "slot_counts",
    required=True,
    multiple=True,
    callback=_slot_counts,
    metavar="N[,N...]",
    help="How many jobs run at once. Give a list to learn how many you need.",
)
@click.option(
    "--workers",
    type=click.IntRange(1),
    default=1,
    help="Split the slots over this many workers.",
)
@comparing.load_option
@comparing.size_option
@click.option(
    "--policy",
    "named",
    type=click.Choice(POLICIES),
    multiple=True,
    help="Set this policy beside fifo. [default: all; learned for a list of slots]",
)
@comparing.by_key_option
@json_option
@html_option
@schedule_option
@policy_options
@trace_options
def simulate(
    source: Source,
    slot_counts: list[int],
    workers: int,
    load: float | None,
    size: str | None,
    named: tuple[str, ...],
    tuning: Settings,
    by_key: bool,
    as_json: bool,
    html: Path | None,
    schedule: Path | None,
) -> None:
    """Compare the policies on a trace, on a virtual clock.

    TRACE is a CSV, SWF or JSON log file, plain or gzipped, or - for standard input. Without it,
    the store's own history is the trace. With a list of slots, --load is that of the first.
    """
    from sooner.traces.advice import advise, on_auto, on_recipes
    from sooner.traces.comparison import compare
    from sooner.traces.formats.csv import write_schedule
    from sooner.traces.scores import Timetable, simulated

    scheduled = comparing.scheduled_policy(named, schedule)
    if schedule and len(slot_counts) > 1:
        raise click.UsageError("--schedule holds the start times of one run: give one slot count")
    source.spare(html, schedule)
    trace = source.read("all" if size else "unhinted")
    if load:
        trace = trace.at_load(load, slot_counts[0])
    # Unasked, the arguments of a store's jobs only serve to say what they would gain.
    with_args, trace = trace, trace if size else dataclasses.replace(trace, args=())
    recipes: dict[str, Recipe] = {}

    def run(slots: int, policy: str) -> Timetable:
        with progress([f"{policy}, {slots} slots"], len(trace)) as (advance,):
            result = simulated(trace, slots, replace(tuning, policy=policy), advance, workers)
        if policy == "learned" or not recipes:
            recipes.update(result.recipes)
        if schedule and policy == scheduled:
            with open_output(schedule) as file:
                write_schedule(trace, result.starts, file)
        return result

    usual = POLICIES if len(slot_counts) == 1 else ["learned"]
    policies = list(dict.fromkeys(["fifo", *(named or usual)]))
    comparison = compare(source.name, trace, slot_counts, policies, run)
    if workers > 1:
        comparison.notes.append(f"The slots are split over {workers:,} workers.")
    comparison.advice = [*advise(comparison), *on_recipes(recipes)]
    fewest = comparison.scenarios[0]
    if with_args.args and not size and (learned := fewest.score("learned")):
        with progress(['learned, size="auto"'], len(trace)) as (advance,):
            auto = simulated(
                with_args, fewest.slots, replace(tuning, policy="learned"), advance, workers
            )
        mean = float((auto.ends - trace.arrivals).mean())
        comparison.advice += on_auto(auto.recipes, fewest.slots, learned.overall.seconds.mean, mean)
    comparing.show(comparison, as_json, html, by_key)
