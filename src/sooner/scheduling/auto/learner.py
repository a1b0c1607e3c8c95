"""Learns, from one task's latest jobs, which of its arguments predict run time.

It picks the hints that a user would: a label and a size. The estimator does the rest, so a job
is ranked by what is known when a slot comes free, and not by a guess made at its enqueue.
"""

from collections import defaultdict
from random import Random
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from sooner.core.kinds import Kind
from sooner.scheduling.auto.arguments import MAX_PATHS, Path, Reading
from sooner.scheduling.auto.recipe import RANGES, Recipe, Term, doublings_of, is_learned
from sooner.scheduling.auto.search import FURTHER_TERM, SHORTEST, Search, Threshold
from sooner.scheduling.history import DECAY, History

WINDOW = 6000  # The learner remembers this many of the latest jobs.
LATELY = 150  # It looks for a sudden change in this many.
FEWEST = 20  # It makes its first search after this many jobs.
SEARCH_EVERY = 600  # Later searches are at most this many jobs apart.
SALTS = 6  # Several salts are tried, so that values which matter do not hash to one label.
OTHER_TERMS = Threshold(0.05, 2.0)  # What a recipe with other terms needs to replace the old one.
CHANGE = Threshold(0.65, 3.0)  # What it needs on the latest jobs for older ones to be forgotten.

_ABSENT = doublings_of(0)


class Column:
    """One argument's readings for the remembered jobs, in ring buffers."""

    def __init__(self) -> None:
        self.categories = np.zeros(WINDOW, np.uint64)
        self.doublings = np.full(WINDOW, _ABSENT)
        self.is_length = False
        self.seen_at = 0  # The learner's count of jobs when one last had this argument.


class Learner:
    def __init__(self, recipe: Recipe, seed: int) -> None:
        """Start from `recipe`, the stored rule for predicting run time. `seed` picks hash salts."""
        self.recipe = recipe
        self._random = Random(seed)
        self._columns: dict[Path, Column] = {}
        self._kinds: dict[int, Kind] = {}
        self._seconds = np.zeros(WINDOW)
        self._enqueued = np.zeros(WINDOW)
        self._count = 0
        self._changed_at = 0  # Jobs before this one ran before a sudden change, and are ignored.
        # If the stored rule was measured on many jobs, wait for more new ones before reviewing it.
        trusted = min(recipe.jobs // 2, SEARCH_EVERY) if recipe.terms else 0
        self._review_at = self._search_at = max(FEWEST, trusted)

    def add(self, kind: Kind, readings: dict[Path, Reading], seconds: float, order: float) -> None:
        """Record a successful job's arguments and run time. `order` sorts jobs by enqueue time."""
        at = self._count % WINDOW
        self._count += 1
        self._kinds[at], self._seconds[at], self._enqueued[at] = kind, seconds, order
        columns = self._columns
        for path in columns.keys() - readings.keys():
            column = columns[path]
            column.categories[at], column.doublings[at] = 0, _ABSENT
            if self._count - column.seen_at > (LATELY if len(path) > 1 else WINDOW) and all(
                term.path != path for term in self.recipe.terms
            ):
                del columns[path]
        for path, reading in readings.items():
            if path in columns or len(columns) < 2 * MAX_PATHS:
                column = columns.get(path) or columns.setdefault(path, Column())
                column.categories[at] = reading.category
                column.doublings[at] = doublings_of(reading.amount)
                column.seen_at = self._count
                if reading.amount:
                    column.is_length = reading.is_length

    @property
    def due(self) -> bool:
        """Whether enough jobs have finished that `review` should be called again."""
        return self._count >= self._review_at

    def review(self) -> dict[Kind, History] | None:
        """Score the rule that groups jobs by argument (`recipe`); replace it if another is better.

        The gain must be clear. If the rule is replaced, return run time statistics for each of the
        new groups, computed from the remembered jobs. If it is kept, return None.
        """
        count, old = self._count, self.recipe
        if count - self._changed_at > 2 * LATELY and self._has_changed():
            self._changed_at, self._search_at = count - LATELY, count
        jobs = self._latest(count - self._changed_at)
        search = self._search(jobs)
        if count >= self._search_at:
            self._search_at = count + min(len(jobs) // 4, SEARCH_EVERY)
            best = search.best(self._salts())
            ours, theirs = set(old.terms), set(best.recipe.terms)
            needed = FURTHER_TERM if ours < theirs or theirs < ours else OTHER_TERMS
            kept = search.trial(old)
            if best.beats(kept, needed) or (ours and kept.error >= search.unhinted.error):
                self.recipe = replace(best.recipe, generation=old.generation + 1)
        self._review_at = min(self._search_at, count + LATELY)
        self.recipe = search.measured(self.recipe)
        return None if self.recipe.generation == old.generation else self._histories(search, jobs)

    def _has_changed(self) -> bool:
        """Whether the current rule predicts the latest jobs' run times far worse than a new one."""
        search = self._search(self._latest(LATELY))
        kept = search.trial(self.recipe)
        variance = np.log(self._seconds[: self._count] + SHORTEST).var()
        if kept.error < max(0.8 * search.unhinted.error, 0.4 * variance):
            return False
        # If most of the latest jobs fall in one group, poor predictions are no sign of a change.
        _, counts = np.unique(search.hints(self.recipe), axis=1, return_counts=True)
        if self.recipe.terms and counts.max() > 0.7 * LATELY:
            return False
        best = search.best(self._salts())
        return bool(best.recipe.terms) and best.beats(kept, CHANGE)

    def _salts(self) -> list[int]:
        return [self._random.getrandbits(63) for _ in range(SALTS)]

    def _latest(self, count: int) -> NDArray[np.intp]:
        return np.arange(self._count - min(count, WINDOW), self._count) % WINDOW

    def _search(self, jobs: NDArray[np.intp]) -> Search:
        """Set up a search for the arguments that predict these jobs' run times.

        The candidate features (terms) are those in use now, and any others that could help.
        """
        values: dict[Term, NDArray[Any]] = {}
        by_enqueue = np.argsort(self._enqueued[jobs], kind="stable")
        for path, column in self._columns.items():
            categories, doublings = column.categories[jobs], column.doublings[jobs]
            ranges = (np.floor(doublings * RANGES).astype(np.int64) & 0xFFFF).astype(np.uint64)
            by_use = {"category": categories, "range": ranges, "size": doublings}
            terms = [term for term in self.recipe.terms if term.path == path]
            present = np.count_nonzero((categories != 0) | (doublings != _ABSENT))
            is_field = _is_field(path, present / len(jobs))
            if is_field and (column.is_length or not _counts_up(doublings[by_enqueue])):
                # Text of under 16 characters, such as "draft", is a category and not a size.
                is_word = column.is_length and categories.any() and doublings.max() < 4
                if doublings.min() < doublings.max() and not is_word:
                    terms += [Term(path, use, column.is_length) for use in ("size", "range")]
                if 1 < len(np.unique(categories)) < 0.8 * len(jobs):
                    terms.append(Term(path, "category"))
            elif is_field:
                continue
            values |= {term: by_use[term.use] for term in terms}
        return Search(self._seconds[jobs], values)

    def _histories(self, search: Search, jobs: NDArray[np.intp]) -> dict[Kind, History]:
        """Regroup past jobs by the new rule (`recipe`); return each group's run time statistics.

        `History.runs` stays 0, since each run was already counted in the job's original group.
        """
        histories: dict[Kind, History] = defaultdict(History)
        columns = (jobs, self._seconds[jobs], *search.hints(self.recipe))
        for at, seconds, label, size_bin in zip(*(c.tolist() for c in columns), strict=True):
            kind = self.recipe.kind(self._kinds[at], label, size_bin)
            if is_learned(kind.label):
                history = histories[kind]
                history.weight = history.weight * DECAY + 1
                history.seconds = history.seconds * DECAY + seconds
                history.squares = history.squares * DECAY + seconds**2
        return dict(histories)


def _is_field(path: Path, fraction: float) -> bool:
    """Whether an argument at `path`, which `fraction` of the jobs have, may predict run time.

    A rare nested key may be user data, such as an account's name, and must not be stored. A list
    item that only some jobs have tells no more than the list's length does.
    """
    if any(isinstance(key, int) for key in path):
        return fraction >= 0.9
    return len(path) <= 1 or fraction >= 0.25


def _counts_up(doublings: NDArray[np.float64]) -> bool:
    """Whether a number rises from job to job, as ids and timestamps do."""
    lag = min(8, len(doublings) // 4)  # Several producers' ids and clocks interleave a little.
    if np.mean(doublings[lag:] < doublings[:-lag]) >= 0.02:
        return False
    # These are base-2 logs. Over 2**30 may be a Unix time, whose logs rise too slowly to differ.
    return bool(doublings[0] > 30 or len(np.unique(doublings)) >= 8)
