"""`sooner simulate`: policies side by side on a trace, on a virtual clock."""

import dataclasses

import click
from msgspec.structs import replace

from sooner.cli.comparing import Request, progress, request_options, show
from sooner.scheduling.auto.recipe import Recipe
from sooner.scheduling.policies import POLICIES

MAX_SLOTS = 1_000_000


def _slot_counts(
    context: click.Context, option: click.Parameter, texts: tuple[str, ...]
) -> list[int]:
    counts = (click.INT(count, option, context) for count in ",".join(texts).split(","))
    allowed = click.IntRange(1, MAX_SLOTS)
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
@click.option(
    "--policy",
    "named",
    type=click.Choice(POLICIES),
    multiple=True,
    help="Set this policy beside fifo. [default: all; learned for a list of slots]",
)
@request_options
def simulate(request: Request, slot_counts: list[int], workers: int) -> None:
    """Compare the policies on a trace, on a virtual clock.

    TRACE is a CSV, SWF or JSON log file, plain or gzipped, or - for standard input. Without it,
    the store's own history is the trace. With a list of slots, --load is that of the first.
    """
    from sooner.traces.advice import advise, on_auto, on_recipes
    from sooner.traces.comparison import compare
    from sooner.traces.scores import Timetable, simulated
    from sooner.traces.trace import Trace

    if request.schedule and len(slot_counts) > 1:
        raise click.UsageError("--schedule holds the start times of one run: give one slot count")
    # Without --size, a store's arguments are read only to tell what size="auto" would gain.
    with_args = request.trace(slot_counts[0], "unhinted")
    trace = with_args if request.size else dataclasses.replace(with_args, args=())
    recipes: dict[str, Recipe] = {}

    def run(slots: int, policy: str, jobs: Trace = trace) -> Timetable:
        settings = replace(request.tuning, policy=policy)
        with progress([f"{policy}, {slots} slots"], len(jobs)) as (advance,):
            timetable = simulated(jobs, slots, settings, advance, workers)
        if policy == "learned" or not recipes:
            recipes.update(timetable.recipes)
        if jobs is trace:
            request.save_schedule(policy, trace, timetable)
        return timetable

    usual = POLICIES if len(slot_counts) == 1 else ["learned"]
    policies = list(dict.fromkeys(["fifo", *(request.named or usual)]))
    comparison = compare(request.source.name, trace, slot_counts, policies, run)
    if workers > 1:
        comparison.notes.append(f"The slots are split over {workers:,} workers.")
    comparison.advice = [*advise(comparison), *on_recipes(recipes)]
    fewest = comparison.scenarios[0]
    if with_args.args and not request.size and (learned := fewest.score("learned")):
        mean = float((run(fewest.slots, "learned", with_args).ends - trace.arrivals).mean())
        comparison.advice += on_auto(recipes, fewest.slots, learned.overall.seconds.mean, mean)
    show(comparison, request.as_json, request.html, request.by_key)
