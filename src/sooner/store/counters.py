"""Each task's totals, which never fall. Its histograms of wait and run are among them."""

from bisect import bisect_right
from collections import Counter, defaultdict

from sooner.store.engines.database import Database

BOUNDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600, float("inf"))

Totals = dict[str, Counter[str]]  # by task, and then by name

_ADD = """
    INSERT INTO sooner.counter SELECT * FROM {rows task TEXT, name TEXT, value FLOAT} AS new
    WHERE TRUE ON CONFLICT (task, name) DO UPDATE SET value = counter.value + excluded.value
"""


class Tally:
    """What one process has counted since it last saved."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._seconds: defaultdict[tuple[str, str], list[float]] = defaultdict(list)

    def observe(self, task: str, name: str, seconds: list[float]) -> None:
        self._seconds[task, name] += seconds

    def save(self) -> None:
        # If this fails the counts are dropped: to send them again might count them twice.
        observed, self._seconds = self._seconds, defaultdict(list)
        rows = []
        for (task, name), seconds in observed.items():
            seconds.sort()
            rows.append((task, f"{name} sum", sum(seconds[bisect_right(seconds, 0) :])))
            rows += [(task, f"{name} {at}", bisect_right(seconds, at)) for at in BOUNDS]
        if rows := sorted(row for row in rows if row[2]):  # the order in which all lock them
            with self._db.session() as session:
                session.query(_ADD, rows=rows)


def read(db: Database) -> Totals:
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    with db.session() as session:
        for task, name, value in session.query("SELECT task, name, value FROM sooner.counter"):
            totals[task][name] = value
    return totals
