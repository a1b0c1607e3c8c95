"""Each task's totals, which never fall. Its histograms of wait and run are among them."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping

from sooner.store.engines.database import Database, Session

BOUNDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600, float("inf"))

Totals = dict[str, Counter[str]]  # by task, and then by name

_ADD = """
    INSERT INTO sooner.counter
    SELECT new.*, {now} FROM {rows task TEXT, name TEXT, value FLOAT} AS new
    WHERE TRUE ON CONFLICT (task, name) DO UPDATE SET value = counter.value + excluded.value
"""
_READ = "SELECT task, name, value FROM sooner.counter ORDER BY since, task"


def histograms(times: Mapping[tuple[str, str], list[float]]) -> dict[tuple[str, str], float]:
    """Turn seconds, by task and name, into counters such as `wait sum` and `wait 0.5`."""
    amounts: dict[tuple[str, str], float] = {}
    for (task, name), seconds in times.items():
        ordered = sorted(seconds)
        amounts[task, f"{name} sum"] = max(0.0, sum(ordered))
        for bound in BOUNDS:
            if count := bisect_right(ordered, bound):
                amounts[task, f"{name} {bound}"] = count
    return amounts


def add(session: Session, amounts: Mapping[tuple[str, str], float]) -> None:
    """Add to counters, by task and name. Rows are locked in sorted order, to avoid deadlocks."""
    session.query(_ADD, rows=[(*key, amounts[key]) for key in sorted(amounts)])


def read(db: Database) -> Totals:
    """Return every counter. Tasks come in the order in which they were first counted."""
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for task, name, value in db.query(_READ):
        totals[task][name] = value
    return totals
