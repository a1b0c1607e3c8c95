"""`size="auto"` in a simulation: what producers and the learning worker do, without a store."""

from collections import Counter
from collections.abc import Sequence

from sooner.core.kinds import Kind
from sooner.scheduling.auto.arguments import read_all, reader
from sooner.scheduling.auto.learner import FEWEST, Learner
from sooner.scheduling.auto.recipe import Recipe
from sooner.scheduling.estimator import Estimator

MOST_LEARNERS = 200  # A learner takes about a megabyte, so further tasks get no hints.


class Hinter:
    def __init__(self, kinds: Sequence[Kind], args: Sequence[str]) -> None:
        """`args` has each job's arguments as JSON, or "" if no size is to be learned for it."""
        self._kinds, self._args = kinds, args
        tasks = Counter(kind.task for kind, text in zip(kinds, args, strict=True) if text)
        self._learners = {
            task: Learner(Recipe(), seed=0)
            for task, jobs in tasks.most_common(MOST_LEARNERS)
            if jobs >= FEWEST
        }

    @property
    def recipes(self) -> dict[str, Recipe]:
        return {task: learner.recipe for task, learner in self._learners.items()}

    def kind(self, row: int) -> Kind:
        """Return job `row`'s kind, with the size and label now predicted from its arguments."""
        kind, args = self._kinds[row], self._args[row]
        learner = self._learners.get(kind.task)
        return learner.recipe.hinted(kind, reader(args)) if learner and args else kind

    def learn(self, row: int, seconds: float, estimator: Estimator) -> bool:
        """Learn from a finished job. Return True if its task's rule for classing jobs changed."""
        kind = self._kinds[row]
        if not self._args[row] or (learner := self._learners.get(kind.task)) is None:
            return False
        learner.add(kind, read_all(self._args[row]), seconds, row)
        if not learner.due or (histories := learner.review()) is None:
            return False
        # `load` would add the estimator's unsaved run times to the new histories, so discard those
        # first: they may have been classed by an older rule that used the same labels.
        estimator.unshared()
        for each, history in histories.items():
            estimator.load(each, history)
        return True
