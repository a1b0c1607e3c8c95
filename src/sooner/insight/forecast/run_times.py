"""Run times as distributions: log-normal, with each kind's learned mean and spread."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import NormalDist, fmean

from sooner.core.kinds import Kind, untenanted
from sooner.scheduling.estimator import Estimator
from sooner.scheduling.history import History
from sooner.scheduling.planner import OVERHEAD

FEW_RUNS = 3  # a kind with no more runs than this takes its spread from similar kinds
LEAST_SPREAD = 0.02  # as a fraction of the mean
OVERDUE = 0.98  # a job that has outlasted this fraction of its kind's runs is not like the rest

_NORMAL = NormalDist()


class RunTimes:
    def __init__(self, histories: Mapping[Kind, History]) -> None:
        self.estimator = Estimator()
        self.known, self.predicted = self.estimator.known, self.estimator.predicted
        self._histories = histories
        self._pooled: defaultdict[Kind | str, History] = defaultdict(History)
        self._fitted: dict[Kind, tuple[float, float]] = {}
        for kind, history in histories.items():
            self.estimator.load(kind, history)
            for pooled in self._pooled[untenanted(kind)], self._pooled[kind.task]:
                pooled.runs += history.runs
                pooled.weight += history.weight
                pooled.seconds += history.seconds
                pooled.squares += history.squares

    def blend(self, kind: Kind, parts: Sequence[Kind], jobs: Sequence[int]) -> None:
        """Give a made-up `kind` the run times of a mix of real kinds, with so many jobs of each."""
        means = [self.estimator.estimate(part, 0.0) for part in parts]
        # A mix of equal means must have exactly that mean, since a policy breaks ties by age.
        mean = means[0] + fmean([each - means[0] for each in means], jobs)
        self.estimator.load(kind, History(weight=1.0, seconds=mean))
        fits, mean = map(self._fit, parts), mean + OVERHEAD
        variance = fmean([(own * spread) ** 2 + (own - mean) ** 2 for own, spread in fits], jobs)
        self._fitted[kind] = mean, math.sqrt(variance) / mean

    def resize(self, kind: Kind, items: int) -> None:
        """Take each run of a batched kind to be a call with this many items."""
        self._fitted[kind] = self.estimator.call_seconds(kind, items) + OVERHEAD, self._fit(kind)[1]

    def mean(self, kind: Kind) -> float:
        return self._fit(kind)[0]

    def quantile(self, kind: Kind, fraction: float, jobs: int = 1) -> float:
        """Return the `fraction` quantile of a job's run time, or of the mean of `jobs` runs."""
        mean, variation = self._fit(kind)
        sigma = math.sqrt(math.log1p(variation**2 / jobs))
        return mean * math.exp(sigma * _NORMAL.inv_cdf(max(fraction, 1e-9)) - sigma**2 / 2)

    def remainder(self, kind: Kind, elapsed: float, fraction: float) -> float:
        """Return the `fraction` quantile of the time left to a job that has run for `elapsed`.

        If the job has outlasted nearly all similar runs, the median is its excess over their mean.
        """
        mean, variation = self._fit(kind)
        sigma = math.sqrt(math.log1p(variation**2))
        past = _NORMAL.cdf(math.log(max(elapsed, 1e-9) / mean) / sigma + sigma / 2)
        if past > OVERDUE:
            return abs(elapsed - mean) * fraction / (1 - fraction)
        return max(0.0, self.quantile(kind, past + fraction * (1 - past)) - elapsed)

    def _fit(self, kind: Kind) -> tuple[float, float]:
        """Return the mean run time, and the standard deviation as a fraction of that mean."""
        if kind not in self._fitted:
            relatives = self._histories.get(kind), self._pooled.get(untenanted(kind))
            ample = (each for each in relatives if each and each.runs > FEW_RUNS)
            history = next(ample, self._pooled[kind.task])
            variation = max(LEAST_SPREAD, (history.spread or 0.0) / (history.mean or 1.0))
            self._fitted[kind] = self.estimator.estimate(kind, 0.0) + OVERHEAD, variation
        return self._fitted[kind]
