"""Sooner beside its peers: medians, and ratios to the best peer.

Each peer is installed once, in an environment of its own under ~/.cache/sooner-benchmarks.
Contenders take turns within each round, so that a noisy minute falls on all of them.
"""

import argparse
import statistics
import sys
import threading
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil

from benchmarks.harness.console import figure, print_table
from benchmarks.harness.trial import PATIENCE, Failed, Servers, kill_tree
from benchmarks.peers import ratios
from benchmarks.peers.contenders import CONTENDERS, Contender, Tuning
from benchmarks.peers.measures import SIDE_BY_SIDE, TITLES, Heat, Measure, shop


class Contest:
    def __init__(self, heats: Sequence[Heat]) -> None:
        self._heats = heats
        self.samples: dict[tuple[str, str], list[float]] = defaultdict(list)
        self.failures: list[str] = []

    def in_turns(self, measure: Measure, rounds: int) -> None:
        for round_ in range(rounds):
            for heat in self._heats[:: -1 if round_ % 2 else 1]:
                self._run(measure, heat)

    def side_by_side(self, measure: Measure) -> None:
        heats = [h for h in self._heats if measure is not shop or h.contender.shop]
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

    def _run(self, measure: Measure, heat: Heat) -> None:
        contender = heat.contender.name
        try:
            for name, value in measure(heat):
                self.samples[name, contender].append(value)
                print(f"  {name:12}{contender:16}{figure(value):>9}", file=sys.stderr)
        except (Failed, threading.BrokenBarrierError) as error:
            heat.start_line.abort()
            self.failures.append(f"{measure.__name__} of {contender}")
            cause = error if isinstance(error, Failed) else "another contender did not start"
            print(f"{measure.__name__} of {contender} failed: {cause}", file=sys.stderr)

    def print_figures(self) -> None:
        contenders = [heat.contender for heat in self._heats]
        rows = [
            (title, contender.name, *map(figure, (statistics.median(each), min(each), max(each))))
            for name, title in TITLES.items()
            for contender in contenders
            if (each := self.samples.get((name, contender.name)))
        ]
        print_table(("Measure", "Contender", "Median", "Least", "Most"), rows)
        print_table(ratios.HEADER, ratios.rows(contenders, self.samples))


def describe(contenders: Sequence[Contender]) -> None:
    print_table(
        ("Contender", "Version", "Enqueue synced", "Job of a killed worker", "Tuned to drain"),
        [
            (c.name, c.version(), "yes" if c.synced else "no", c.after_kill, str(c.drain))
            for c in contenders
        ],
    )


def _contenders(options: argparse.Namespace) -> list[Contender]:
    chosen = [each for each in CONTENDERS if each.name in options.only]
    if options.tune:
        chosen = [replace(each, drain=Tuning(options=options.tune)) for each in chosen]
    if options.against:
        ours = [each for each in chosen if each.is_ours]
        chosen += [replace(c, name=f"other-{c.engine}", installed=options.against) for c in ours]
    return chosen


def run(measures: Sequence[Measure], options: argparse.Namespace, servers: Servers) -> list[str]:
    """Print the figures, and return the trials that gave none."""
    contenders = _contenders(options)
    for contender in contenders:
        contender.install()
    describe(contenders)
    contest = Contest([Heat(contender, servers, options.size) for contender in contenders])
    for measure in measures:
        if measure in SIDE_BY_SIDE:
            for _ in range(options.rounds):
                contest.side_by_side(measure)
        else:
            contest.in_turns(measure, options.rounds)
    contest.print_figures()
    return contest.failures
