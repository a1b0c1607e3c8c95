"""python -m tests.chaos [--store sqlite|postgres] [--jobs N] ...: status 1 on any fault."""

import shutil
import sys
import tempfile
from pathlib import Path

import click

from tests.chaos.run import Plan, run
from tests.chaos.stores import STORES

FULL = Plan()


@click.command(context_settings={"show_default": True})
@click.option("--store", "stores", type=click.Choice(STORES), multiple=True, default=list(STORES))
@click.option("--jobs", type=click.IntRange(1), default=FULL.jobs)
@click.option("--kills", type=click.IntRange(0), default=FULL.kills)
@click.option("--freezes", type=click.IntRange(0), default=FULL.freezes)
@click.option("--restarts", type=click.IntRange(0), default=FULL.restarts)
@click.option("--locks", type=click.IntRange(0), default=FULL.locks)
@click.option("--clock-steps", type=click.IntRange(0), default=FULL.clock_steps)
@click.option("--restores", type=click.IntRange(0), default=FULL.restores)
@click.option("--silences", type=click.IntRange(0), default=FULL.silences)
@click.option("--failovers", type=click.IntRange(0), default=FULL.failovers)
@click.option("--partitions", type=click.IntRange(0), default=FULL.partitions)
@click.option("--outage", type=click.IntRange(0, 150), default=FULL.outage, metavar="SECONDS")
@click.option("--seed", default=FULL.seed)
def main(stores: tuple[str, ...], **options: int) -> None:
    """Send jobs through four workers while they, their store and their clock are disrupted."""
    failed = False
    for store in stores:
        folder = Path(tempfile.mkdtemp(prefix="sooner-chaos-"))
        click.echo(f"\n{store}, with logs in {folder}, which stay if there is a fault")
        report = run(Plan(**options), folder, store)
        for name, figure in report.figures.items():
            click.echo(f"{figure:>9,}  {name}")
        for name, culprits in report.faults.items():
            examples = f": FAULT, such as {', '.join(culprits[:3])}" if culprits else ""
            click.echo(f"{len(culprits):>9,}  {name}{examples}")
        if any(report.faults.values()):
            failed = True
        else:
            shutil.rmtree(folder)
    sys.exit(failed)


main()
