"""Each task's totals, which never fall. Its histograms of wait and run are among them."""

from bisect import bisect_left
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


class Tally:
    """What one process has counted since it last saved."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._counts: Counter[tuple[str, str, int]] = Counter()  # by the index of their bound
        self._sums: defaultdict[tuple[str, str], float] = defaultdict(float)

    def observe(self, task: str, name: str, seconds: list[float]) -> None:
        if not seconds:
            return
        self._sums[task, name] += max(0.0, sum(seconds))
        first = bisect_left(BOUNDS, min(seconds))
        if max(seconds) <= BOUNDS[first]:  # as for most batches of tiny jobs
            self._counts[task, name, first] += len(seconds)
        else:
            self._counts.update((task, name, bisect_left(BOUNDS, each)) for each in seconds)

    def save(self) -> None:
        totals: defaultdict[tuple[str, str], float] = defaultdict(float)
        for (task, name), seconds in self._sums.items():
            totals[task, f"{name} sum"] = seconds
        for (task, name, first), count in self._counts.items():
            for bound in BOUNDS[first:]:
                totals[task, f"{name} {bound}"] += count
        # If the write fails the counts are dropped: to send them again might count them twice.
        self._counts.clear()
        self._sums.clear()
        if totals:
            with self._db.session() as session:
                add(session, totals)


def add(session: Session, amounts: Mapping[tuple[str, str], float]) -> None:
    """Add to counters, by task and name. Every writer locks them in the same order."""
    session.query(_ADD, rows=[(*key, amounts[key]) for key in sorted(amounts)])


def read(db: Database) -> Totals:
    """Tasks come in the order in which they were first counted."""
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    with db.session() as session:
        for task, name, value in session.query(_READ):
            totals[task][name] = value
    return totals
