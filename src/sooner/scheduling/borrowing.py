"""What a kind with no history of its own borrows."""

from msgspec import Struct, field

from sooner.scheduling.kind import Kind

WINDOW = 200  # how many runs a shared mean looks back on
DRIFT = 1.25  # how far the mean may move before what is lent follows it
# Run time is taken to follow size for this many doublings. Any further, and a small job with a
# fixed cost could pass for a tiny one.
DOUBLINGS = 3

# Not a set: its order breaks ties between tenants, and must not vary with the hash seed.
OrderedKinds = dict[Kind, None]


class SharedMean(Struct, eq=False):
    """The mean of the recent runs of several kinds.

    What it lends moves in steps, so that its borrowers tie and need seldom be ranked again.
    """

    runs: int = 0
    mean: float = 0.0
    lent: float = 0.0
    lent_at: int = 0  # `runs`, when `lent` last moved
    borrowers: OrderedKinds = field(default_factory=dict)

    def add(self, count: int, mean: float) -> bool:
        """Take in `count` runs. Return True if that changes what is lent."""
        runs = self.runs = self.runs + count
        span = WINDOW + count
        mean = self.mean = self.mean + (mean - self.mean) * count / (runs if runs < span else span)
        if self.lent_at and self.lent <= mean * DRIFT and mean <= self.lent * DRIFT:
            return False
        if self.lent_at and runs - self.lent_at < len(self.borrowers) / 8:
            return False  # too few runs to pay for ranking every borrower again
        self.lent, self.lent_at = mean, runs
        return True


class Sizes(Struct, eq=False):
    """Kinds that differ only in their size bin."""

    means: dict[int, float] = field(default_factory=dict)  # of the bins that have a history
    borrowers: OrderedKinds = field(default_factory=dict)

    def lend(self, size_bin: int) -> float:
        """The mean of the nearest bin, scaled by size."""
        _, nearest = min((abs(size_bin - other), other) for other in self.means)
        return self.means[nearest] * 2.0 ** max(-DOUBLINGS, min(size_bin - nearest, DOUBLINGS))
