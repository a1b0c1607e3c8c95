"""What is known of a kind's run times: decaying sums that can be stored and merged."""

import math
from collections.abc import Sequence
from typing import Self

from msgspec import Struct

DECAY = 0.95  # a run weighs this much of the next, so a history holds about the last 20


class History(Struct, gc=False):
    """Stored as JSON: a field may be added, with a default, but never renamed."""

    runs: int = 0  # successful runs, ever
    bounds: int = 0  # runs that were cut short after outlasting the estimate, ever
    # The other fields are sums over both `runs` and `bounds`, in which older runs count for less.
    weight: float = 0.0
    seconds: float = 0.0
    squares: float = 0.0
    predicted_seconds: float = 0.0  # like `seconds`, but only for runs that had a prediction
    missed_seconds: float = 0.0  # how far off those predictions were
    # For the calls of a batched task, these are the sums that fit run time to the number of items.
    items: float = 0.0
    item_squares: float = 0.0
    item_seconds: float = 0.0

    @classmethod
    def of(cls, seconds: Sequence[float], predicted: float | None) -> Self:
        """Return the history of a batch of successful runs, which all weigh the same."""
        count = len(seconds)
        weight = (1 - DECAY**count) / (1 - DECAY)
        mean, square = sum(seconds) / count, math.hypot(*seconds) ** 2 / count
        history = cls(count, 0, weight, weight * mean, weight * square)
        if predicted is not None:
            history.predicted_seconds = history.seconds
            history.missed_seconds = weight * sum([abs(s - predicted) for s in seconds]) / count
        return history

    @property
    def mean(self) -> float | None:
        return self.seconds / self.weight if self.weight else None

    @property
    def spread(self) -> float | None:
        """The standard deviation of recent runs, in seconds."""
        if self.runs + self.bounds < 2 or self.mean is None:
            return None
        return math.sqrt(max(0.0, self.squares / self.weight - self.mean**2))

    @property
    def error(self) -> float | None:
        """How far off recent predictions were, as a fraction of the time the runs really took."""
        return self.missed_seconds / self.predicted_seconds if self.predicted_seconds else None

    def with_items(self, count: int) -> Self:
        """Record that each of these runs was a call with `count` items."""
        self.items, self.item_squares = self.weight * count, self.weight * count**2
        self.item_seconds = self.seconds * count
        return self

    def call_seconds(self, count: int) -> float:
        """Predict a call with `count` items, as a fixed time plus a time for each item.

        While all calls have had about one size, the two cannot be told apart, and all is fixed.
        """
        size, mean = self.items / self.weight, self.seconds / self.weight
        variance = self.item_squares / self.weight - size**2
        each = (self.item_seconds / self.weight - size * mean) / variance if variance > 0.1 else 0.0
        return mean + (count - size) * min(max(0.0, each), mean / max(1.0, size))

    def followed_by(self, later: "History") -> "History":
        """Merge in the statistics of `later` runs, each of which reduces older runs' weight."""
        kept = DECAY ** (later.runs + later.bounds)
        return History(
            self.runs + later.runs,
            self.bounds + later.bounds,
            self.weight * kept + later.weight,
            self.seconds * kept + later.seconds,
            self.squares * kept + later.squares,
            self.predicted_seconds * kept + later.predicted_seconds,
            self.missed_seconds * kept + later.missed_seconds,
            self.items * kept + later.items,
            self.item_squares * kept + later.item_squares,
            self.item_seconds * kept + later.item_seconds,
        )
