"""Runs Sooner's benchmarks. Name whole suites, or single measures.

    python -m benchmarks features
    python -m benchmarks fleet.many scale.kinds --store sqlite --size 0.1
    python -m benchmarks peers.drain peers.bulk --only sooner-sqlite huey-sqlite --rounds 5

Each trial has an empty store, on a server that this command starts. A trial in which any job does
not run gives no figure, and makes the command fail.
"""

import argparse
import logging
import signal
import sys
from collections import defaultdict
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

from benchmarks.harness.bench import ENGINES, Bench, Measure
from benchmarks.harness.console import describe_machine, print_table, spread
from benchmarks.harness.trial import Failed, Servers
from benchmarks.peers import contest
from benchmarks.peers import measures as peers
from benchmarks.peers.contenders import CONTENDERS

SUITES = (
    *(
        "features",
        "contention",
        "scale",
        "fleet",
        "server",
        "steps",
        "transactions",
        "auto",
        "django_tasks",
    ),
    *("batches", "celery_routing", "web", "report", "forecast", "scheduler", "tenants", "limits"),
)


def all_measures() -> dict[str, Measure]:
    suites = {"peers": peers} | {name: import_module(f"benchmarks.{name}") for name in SUITES}
    return {
        f"{name}.{measure.__name__}": measure
        for name, suite in suites.items()
        for measure in suite.MEASURES
    }


def parser_for(measures: dict[str, Measure]) -> argparse.ArgumentParser:
    summaries = (f"  {name:26}{each.__doc__.splitlines()[0]}" for name, each in measures.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["measures:", *summaries]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, names = parser.add_argument, [each.name for each in CONTENDERS]
    add("names", nargs="+", metavar="NAME", help="a suite, a measure, or `all`")
    add("--size", type=float, default=1.0, help="a factor on every count and span")
    add("--rounds", type=int, default=1, help="figures are then medians, with their range")
    add("--store", choices=ENGINES, help="for a measure that runs on both; default: both")
    add("--distant", action="store_true", help="give PostgreSQL a 2 ms flush and a 1 ms round trip")
    add("--trace", nargs="+", type=Path, default=[], help="for simulations; default: the shop")
    add("--label-column", help="read each trace as one task, with these labels")
    add("--only", nargs="+", choices=names, default=names, metavar="PEER", help=", ".join(names))
    add("--tune", metavar="OPTIONS", help="for a peer's worker in a drain; with --only")
    add("--against", type=Path, metavar="PYTHON", help="that has another Sooner, to run as a peer")
    return parser


def run(name: str, measure: Measure, options: argparse.Namespace, servers: Servers) -> None:
    """Print a table with a row for each figure and a column for each store."""
    either = (options.store,) if options.store else ENGINES
    engines = getattr(measure, "engines", either)
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(options.rounds):
        for engine in engines:
            bench = Bench(
                servers, engine, options.size, options.trace, options.label_column, options.only
            )
            for what, value in measure(bench):
                samples[what][engine].append(value)
    if not samples:
        raise Failed("it gave no figure")
    rows = [(what, *(spread(found[each]) for each in engines)) for what, found in samples.items()]
    print(f"\n{name}: {measure.__doc__.splitlines()[0]}")
    print_table(("", *engines), rows)


def failures(chosen: dict[str, Measure], options: argparse.Namespace) -> Iterator[str]:
    """Run the measures, and yield those that gave no figure."""
    with Servers(far=options.distant) as servers:
        if beside_peers := [each for each in chosen.values() if each in peers.MEASURES]:
            yield from contest.run(beside_peers, options, servers)
        for name, measure in chosen.items():
            try:
                if measure not in beside_peers:
                    run(name, measure, options, servers)
            except Failed as error:
                print(f"\n{name} failed: {error}", file=sys.stderr)
                yield name


def _unwind(*_: object) -> None:
    """Workers and servers are in sessions of their own, so only unwinding stops them."""
    signal.signal(signal.SIGTERM, lambda *_: None)  # `timeout` sends two
    sys.exit("stopped")


def main() -> None:
    measures = all_measures()
    parser = parser_for(measures)
    options, chosen = parser.parse_args(), {}
    for asked in options.names:
        found = [name for name in measures if asked in ("all", name, name.partition(".")[0])]
        if not found:
            parser.error(f"there is no suite or measure {asked!r}: --help lists them")
        chosen |= {name: measures[name] for name in found}
    signal.signal(signal.SIGTERM, _unwind)
    logging.getLogger("sooner").setLevel(logging.ERROR)  # not a line for each new store
    describe_machine()
    if failed := list(failures(chosen, options)):
        sys.exit(f"no figure for {', '.join(failed)}")


if __name__ == "__main__":
    main()
