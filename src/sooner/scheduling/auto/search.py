"""Searches for the recipe that best predicts the run times of some finished jobs.

Each job's run time is predicted only from the jobs that finished before it, so an argument that
merely splits jobs, as noise does, makes a recipe worse. Errors are in log seconds, or a few very
long jobs would decide everything.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from sooner.scheduling.auto.recipe import SIZE_BINS, Recipe, Term, bucket, doublings_of

MAX_TERMS = 4
SHORTEST = 0.001  # Run times that differ by fewer seconds than this are not worth ordering.
# A group's mean is drawn toward a prior guess, which weighs as much as this many jobs. A heavy
# prior makes the choice of recipe steadier, but would understate how much a recipe explains.
HEAVY_PRIOR, LIGHT_PRIOR = 5.0, 0.5

Floats = NDArray[np.float64]
Groups = NDArray[np.uint16]


class Threshold(NamedTuple):
    """How much lower a recipe's error must be to beat another's. Both conditions must be met."""

    fraction: float  # The error must fall by this fraction of itself.
    standard_errors: float  # The fall must be this many standard errors, so that it is not chance.


FIRST_TERM = Threshold(0.05, 3.0)
FURTHER_TERM = Threshold(0.01, 2.5)


class Trial(NamedTuple):
    recipe: Recipe
    errors: Floats  # The squared error of each job that is scored.
    error: float  # The mean of `errors`.

    def beats(self, other: "Trial", needed: Threshold) -> bool:
        doubt = float(np.std(other.errors - self.errors)) / math.sqrt(len(self.errors))
        least = max(needed.fraction * other.error, needed.standard_errors * doubt)
        return other.error - self.error > least


class Search:
    def __init__(self, seconds: Floats, values: dict[Term, NDArray[Any]]) -> None:
        """Take jobs' run times, in finishing order, and each candidate feature's value per job."""
        self._seconds, self._values = seconds, values
        self._truth = np.log(seconds + SHORTEST)
        self._truth -= self._truth.mean()
        self._jobs = np.arange(len(seconds))
        self._warm = len(seconds) // 4  # The first quarter of the jobs are not scored.
        self.unhinted = self.trial(Recipe())

    def best(self, salts: Sequence[int]) -> Trial:
        """Add features (terms) while each clearly cuts the error, then pick the best hash salt."""
        best = self.unhinted
        while len(terms := best.recipe.terms) < MAX_TERMS:
            unused = (new for new in self._values if not any(_overlap(new, t) for t in terms))
            trials = (self._fitted((*terms, term), salts[0]) for term in unused)
            better = min(trials, key=_penalized_error, default=best)
            needed = FURTHER_TERM if terms else FIRST_TERM
            if not better.beats(best, needed) or not better.beats(self._shuffled(better), needed):
                break
            best = better
        for term in best.recipe.terms[:-1]:  # A later term may have made an earlier one needless.
            fewer = self._fitted(tuple(t for t in best.recipe.terms if t != term), salts[0])
            if not best.beats(fewer, FURTHER_TERM):
                best = fewer
        salted = (self.trial(replace(best.recipe, salt=salt)) for salt in salts)
        return min(salted, key=lambda trial: trial.error)

    def trial(self, recipe: Recipe, prior_jobs: float = HEAVY_PRIOR) -> Trial:
        """Measure how well `recipe`, a rule that groups jobs, predicts their log run times.

        Predict from earlier jobs in the same size bin, then refine by label, then by both together.
        """
        labels, bins = self.hints(recipe)
        truth = self._truth
        predicted = self._predicted(bins, truth, 0.0, prior_jobs)
        predicted += self._predicted(labels, truth - predicted, 0.0, prior_jobs)
        predicted = self._predicted(labels * SIZE_BINS + bins, truth, predicted, prior_jobs)
        errors = (truth - predicted)[self._warm :] ** 2
        return Trial(recipe, errors, float(errors.mean()))

    def measured(self, recipe: Recipe) -> Recipe:
        """Return a copy of `recipe` that records the fraction of run time variance it explains."""
        error = min(self.trial(recipe, prior).error for prior in (HEAVY_PRIOR, LIGHT_PRIOR))
        variance = min(self.unhinted.error, float(self._truth[self._warm :].var()))
        explains = max(0.0, 1 - error / variance) if variance and recipe.terms else 0.0
        return replace(recipe, explains=explains, jobs=len(self._jobs))

    def hints(self, recipe: Recipe) -> tuple[Groups, Groups]:
        """Compute all jobs' labels and size bins from their arguments, as arrays."""
        zeros = np.zeros(len(self._jobs), np.uint64)
        parts = [self._values.get(term, zeros) for term in recipe.terms if term.use != "size"]
        labels = bucket(recipe.salt, parts) if parts else zeros
        sized = len(parts) < len(recipe.terms)
        bins = np.floor(self._doublings(recipe.terms)) - recipe.shift if sized else zeros
        return labels.astype(np.uint16), np.clip(bins, 0, SIZE_BINS - 1).astype(np.uint16)

    def _shuffled(self, trial: Trial) -> Trial:
        """As a control, score the model again with its last feature's values shuffled among jobs.

        While run times drift, any grouping of jobs can seem to help. A real feature must do better.
        """
        term = trial.recipe.terms[-1]
        shuffled = np.random.default_rng(0).permutation(self._values[term])
        return Search(self._seconds, self._values | {term: shuffled}).trial(trial.recipe)

    def _fitted(self, terms: tuple[Term, ...], salt: int) -> Trial:
        """Score a model made of these features, with its size bins shifted to fit the jobs.

        The bins move down if some sizes are below 1, and up if the largest would share a bin.
        """
        doublings, rank = self._doublings(terms), -1 - len(self._jobs) // 100
        top = np.partition(doublings, rank)[rank]
        least = doublings.min(initial=0.0, where=doublings > doublings_of(0) / 2)
        shift = max(math.floor(least) - 1, math.floor(top) + 4 - SIZE_BINS)
        return self.trial(Recipe(terms, salt=salt, shift=shift))

    def _doublings(self, terms: tuple[Term, ...]) -> Floats:
        zeros = np.zeros(len(self._jobs))
        return sum((self._values.get(term, zeros) for term in terms if term.use == "size"), zeros)

    def _predicted(
        self, groups: Groups, values: Floats, prior: Floats | float, prior_jobs: float
    ) -> Floats:
        """Predict each value as the mean of earlier ones in its group, drawn toward `prior`."""
        order = np.argsort(groups, kind="stable")
        counts = np.bincount(groups)
        firsts = np.repeat(np.cumsum(counts) - counts, counts)
        ordered = values[order]
        running = np.cumsum(ordered) - ordered
        sums, earlier = np.empty_like(values), np.empty_like(values)
        sums[order], earlier[order] = running - running[firsts], self._jobs - firsts
        return (sums + prior_jobs * prior) / (earlier + prior_jobs)


def _overlap(one: Term, other: Term) -> bool:
    """Whether two terms read the same argument, or one reads a part of the other's."""
    if not one.path or not other.path:
        return one.is_length and other.is_length
    return all(a == b for a, b in zip(one.path, other.path, strict=False))


def _penalized_error(trial: Trial) -> float:
    """Return a trial's error, plus 10% if its last feature is the arguments' total length.

    A feature that names one argument tells the user more, so it should win a near tie.
    """
    return trial.error * (1.0 if trial.recipe.terms[-1].path else 1.1)
