"""Finds the recipe that best foretells the run times of some finished jobs.

Each job's run time is foretold only from those that finished before it, so an argument that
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
SHORTEST = 0.001  # seconds; differences below this are not worth ordering
# How many jobs of its own take a group halfway from what is known without it. Choosing with caution
# is steadier, but would understate what a recipe explains.
CAUTIOUS, PLAIN = 5.0, 0.5

Floats = NDArray[np.float64]
Groups = NDArray[np.uint16]


class Bar(NamedTuple):
    """What it takes for one recipe to beat another."""

    share: float  # of the error that must go
    standard_errors: float  # by which that must show


FIRST_TERM = Bar(0.05, 3.0)
FURTHER_TERM = Bar(0.01, 2.5)


class Trial(NamedTuple):
    recipe: Recipe
    errors: Floats  # squared, for each job that is scored
    error: float  # their mean

    def beats(self, other: "Trial", bar: Bar) -> bool:
        doubt = float(np.std(other.errors - self.errors)) / math.sqrt(len(self.errors))
        return other.error - self.error > max(bar.share * other.error, bar.standard_errors * doubt)


class Judge:
    def __init__(self, seconds: Floats, values: dict[Term, NDArray[Any]]) -> None:
        """Take jobs in the order in which they finished, and each term's value for each."""
        self._seconds, self._values = seconds, values
        self._truth = np.log(seconds + SHORTEST)
        self._truth -= self._truth.mean()
        self._jobs = np.arange(len(seconds))
        self._warm = len(seconds) // 4  # the jobs before this one only train, and are not scored
        self.unhinted = self.trial(Recipe())

    def best(self, salts: Sequence[int]) -> Trial:
        """Add terms while each is a clear gain. Then take the salt that best parts the values."""
        best = self.unhinted
        while len(terms := best.recipe.terms) < MAX_TERMS:
            unused = (new for new in self._values if not any(_overlap(new, t) for t in terms))
            trials = (self._fitted((*terms, term), salts[0]) for term in unused)
            better = min(trials, key=_handicapped, default=best)
            bar = FURTHER_TERM if terms else FIRST_TERM
            if not (better.beats(best, bar) and better.beats(self._placebo(better.recipe), bar)):
                break
            best = better
        for term in best.recipe.terms[:-1]:  # a later term may have made an earlier one needless
            fewer = self._fitted(tuple(t for t in best.recipe.terms if t != term), salts[0])
            if not best.beats(fewer, FURTHER_TERM):
                best = fewer
        salted = (self.trial(replace(best.recipe, salt=salt)) for salt in salts)
        return min(salted, key=lambda trial: trial.error)

    def trial(self, recipe: Recipe, caution: float = CAUTIOUS) -> Trial:
        """Foretell by size, correct that by label, and draw the kind's own mean toward it."""
        labels, bins = self.hints(recipe)
        truth = self._truth
        foretold = self._foretold(bins, truth, 0.0, caution)
        foretold += self._foretold(labels, truth - foretold, 0.0, caution)
        foretold = self._foretold(labels * SIZE_BINS + bins, truth, foretold, caution)
        errors = (truth - foretold)[self._warm :] ** 2
        return Trial(recipe, errors, float(errors.mean()))

    def measured(self, recipe: Recipe) -> Recipe:
        error = min(self.trial(recipe, caution).error for caution in (CAUTIOUS, PLAIN))
        variance = min(self.unhinted.error, float(self._truth[self._warm :].var()))
        explains = max(0.0, 1 - error / variance) if variance and recipe.terms else 0.0
        return replace(recipe, explains=explains, jobs=len(self._jobs))

    def hints(self, recipe: Recipe) -> tuple[Groups, Groups]:
        """The labels and size bins of `Recipe.hinted`, for all the jobs at once."""
        zeros = np.zeros(len(self._jobs), np.uint64)
        parts = [self._values.get(term, zeros) for term in recipe.terms if term.use != "size"]
        labels = bucket(recipe.salt, parts) if parts else zeros
        sized = len(parts) < len(recipe.terms)
        bins = np.floor(self._doublings(recipe.terms)) - recipe.shift if sized else zeros
        return labels.astype(np.uint16), np.clip(bins, 0, SIZE_BINS - 1).astype(np.uint16)

    def _placebo(self, recipe: Recipe) -> Trial:
        """Try a recipe with its last term shuffled: while run times drift, any split can gain."""
        term = recipe.terms[-1]
        shuffled = np.random.default_rng(0).permutation(self._values[term])
        return Judge(self._seconds, self._values | {term: shuffled}).trial(recipe)

    def _fitted(self, terms: tuple[Term, ...], salt: int) -> Trial:
        """Try these terms. Size bins are those of any size hint, unless they must be shifted to
        part sizes below 1, or to reach a little past the largest usual size."""
        doublings, rank = self._doublings(terms), -1 - len(self._jobs) // 100
        top = np.partition(doublings, rank)[rank]
        least = doublings.min(initial=0.0, where=doublings > doublings_of(0) / 2)
        shift = max(math.floor(least) - 1, math.floor(top) + 4 - SIZE_BINS)
        return self.trial(Recipe(terms, salt=salt, shift=shift))

    def _doublings(self, terms: tuple[Term, ...]) -> Floats:
        zeros = np.zeros(len(self._jobs))
        return sum((self._values.get(term, zeros) for term in terms if term.use == "size"), zeros)

    def _foretold(
        self, groups: Groups, values: Floats, prior: Floats | float, caution: float
    ) -> Floats:
        """For each job, the mean of those before it in its group, drawn toward `prior`."""
        order = np.argsort(groups, kind="stable")
        counts = np.bincount(groups)
        firsts = np.repeat(np.cumsum(counts) - counts, counts)
        ordered = values[order]
        running = np.cumsum(ordered) - ordered
        sums, earlier = np.empty_like(values), np.empty_like(values)
        sums[order], earlier[order] = running - running[firsts], self._jobs - firsts
        return (sums + caution * prior) / (earlier + caution)


def _overlap(one: Term, other: Term) -> bool:
    """Whether one is, or is part of, the other. Saying a thing twice would pass for a gain."""
    if not one.path or not other.path:
        return one.is_length and other.is_length
    return all(a == b for a, b in zip(one.path, other.path, strict=False))


def _handicapped(trial: Trial) -> float:
    """Of terms that do about as well, prefer one that names an argument."""
    return trial.error * (1.0 if trial.recipe.terms[-1].path else 1.1)
