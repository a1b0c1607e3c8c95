"""Measures Sooner beside its peers, and prints medians and ratios to the best peer.

    python -m benchmarks.peers
    python -m benchmarks.peers drain bulk --only sooner-sqlite huey-sqlite --rounds 1
    python -m benchmarks.peers drain pick-up gap shop --distant --only sooner-postgres pgqueuer

Each peer is installed once, in an environment of its own under ~/.cache/sooner-benchmarks.
Each trial has an empty store, on a server that this command starts. Contenders take turns
within each round, so that a noisy minute falls on all of them. A trial in which any job does
not run gives no figure, and makes the command fail.
"""

import statistics
import sys
import threading
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil

from benchmarks.harness.console import describe_machine, figure, one_of, parser_for, print_table
from benchmarks.harness.trial import PATIENCE, Failed, Servers, kill_tree
from benchmarks.peers import ratios
from benchmarks.peers.contenders import CONTENDERS, Contender, Tuning
from benchmarks.peers.measures import MEASURES, SIDE_BY_SIDE, TITLES, Heat


class Contest:
    def __init__(self, heats: Sequence[Heat]) -> None:
        self._heats = heats
        self.samples: dict[tuple[str, str], list[float]] = defaultdict(list)
        self.failures: list[str] = []

    def in_turns(self, measure: str, rounds: int) -> None:
        for round_ in range(rounds):
            for heat in self._heats[:: -1 if round_ % 2 else 1]:
                self._run(measure, heat)

    def side_by_side(self, measure: str) -> None:
        heats = [h for h in self._heats if measure != "shop" or h.contender.shop]
        line = threading.Barrier(len(heats) or 1, timeout=3 * PATIENCE)
        with ThreadPoolExecutor(line.parties) as pool:
            try:
                list(pool.map(lambda h: self._run(measure, replace(h, start_line=line)), heats))
            except BaseException:
                # Only this thread hears Ctrl-C. The others give up when their processes end.
                line.abort()
                for process in psutil.Process().children():
                    kill_tree(process)
                raise

    def _run(self, measure: str, heat: Heat) -> None:
        contender = heat.contender.name
        try:
            for name, value in MEASURES[measure](heat):
                self.samples[name, contender].append(value)
                print(f"  {name:12}{contender:16}{figure(value):>9}", file=sys.stderr)
        except (Failed, threading.BrokenBarrierError) as error:
            heat.start_line.abort()
            self.failures.append(f"{measure} of {contender}")
            cause = error if isinstance(error, Failed) else "another contender did not start"
            print(f"{measure} of {contender} failed: {cause}", file=sys.stderr)

    def print_figures(self) -> None:
        rows = [
            (title, contender.name, *map(figure, (statistics.median(each), min(each), max(each))))
            for name, title in TITLES.items()
            for contender in CONTENDERS
            if (each := self.samples.get((name, contender.name)))
        ]
        print_table(("Measure", "Contender", "Median", "Least", "Most"), rows)
        print_table(ratios.HEADER, ratios.rows(self.samples))


def describe(contenders: Sequence[Contender]) -> None:
    describe_machine(contender.engine for contender in contenders)
    print_table(
        ("Contender", "Version", "Enqueue synced", "Job of a killed worker", "Tuned to drain"),
        [
            (c.name, c.version(), "yes" if c.synced else "no", c.after_kill, str(c.drain))
            for c in contenders
        ],
    )


def main() -> None:
    names = [contender.name for contender in CONTENDERS]
    parser = parser_for(__doc__, MEASURES)
    parser.add_argument(
        "--only", nargs="+", type=one_of(names), default=names, help=", ".join(names)
    )
    parser.add_argument("--rounds", type=int, help="default: 3, and 1 of those run side by side")
    parser.add_argument("--tune", metavar="OPTIONS", help="for the worker in a drain; with --only")
    options = parser.parse_args()

    contenders = [contender for contender in CONTENDERS if contender.name in options.only]
    if options.tune:
        contenders = [replace(c, drain=Tuning(options=options.tune)) for c in contenders]
    for contender in contenders:
        contender.install()
    describe(contenders)
    with Servers(far=options.distant) as servers:
        contest = Contest([Heat(contender, servers, options.size) for contender in contenders])
        for measure in options.measures:
            if measure in SIDE_BY_SIDE:
                for _ in range(options.rounds or 1):
                    contest.side_by_side(measure)
            else:
                contest.in_turns(measure, options.rounds or 3)
    contest.print_figures()
    if contest.failures:
        sys.exit(f"no figure for {', '.join(contest.failures)}")


if __name__ == "__main__":
    main()
