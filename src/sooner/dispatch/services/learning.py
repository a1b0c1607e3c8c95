"""Learning from the arguments of tasks with `size="auto"`, on a thread that holds up no claim.

One worker at a time learns for a task, under a lease, from the jobs that the whole fleet has
finished. It keeps nothing that the next cannot rebuild from the store.
"""

import logging
import secrets
import threading
from collections import deque
from contextlib import suppress
from time import monotonic, thread_time

from sooner.client.app import App
from sooner.core.kinds import Kind
from sooner.errors import StoreError, StoreUnavailable
from sooner.scheduling.auto.arguments import read_all, reader
from sooner.scheduling.auto.recipe import Recipe
from sooner.store import Store
from sooner.store.fleet.recipes import Sample

log = logging.getLogger("sooner")

LEASE = 6.0
ROUND_SECONDS = 0.25  # from one round to the next, at least
CPU_SHARE = 0.05  # of one core, at most
TIME_SHARE = 0.2  # at most, which bounds what is asked of the store
SWEEP_SECONDS, SWEEP_SHARE = 1.0, 0.005  # likewise, for looks that find no outdated hints
ROUND_JOBS = 1000  # to learn from, and as many to move
ROUND_BYTES = 4 << 20  # of their arguments


class TaskLearning:
    """Feeds one task's learner, and stores what it finds."""

    def __init__(self, store: Store, task: str, token: int, recipe: Recipe) -> None:
        from sooner.scheduling.auto.learner import WINDOW, Learner  # NumPy is slow to import

        self._recipes = store.recipes
        self._task, self._token = task, token
        self._learner = Learner(recipe, secrets.randbits(64))
        self._unread: deque[Sample] = deque(maxlen=WINDOW)
        self._window = WINDOW
        self._since = 0.0

    @property
    def recipe(self) -> Recipe:
        return self._learner.recipe

    def learn(self) -> bool:
        """Take in some of the jobs that have finished. Say if the recipe is a new one."""
        unread, learner = self._unread, self._learner
        samples, self._since = self._recipes.succeeded(self._task, self._since, self._window)
        unread += samples
        seqs = [sample.seq for sample in unread][:ROUND_JOBS]
        payloads = self._recipes.payloads(seqs, ROUND_BYTES)
        for _ in seqs:
            sample = unread.popleft()
            if payload := payloads.pop(sample.seq, None):  # or else it has been pruned
                learner.add(sample.kind, read_all(payload), sample.seconds, sample.seq)
                if not payloads:
                    break
        if not learner.due:
            return False
        old = learner.recipe
        if (histories := learner.review()) is not None:
            self._recipes.seed(self._task, old, histories)
            # Not the recipe's sentence: a mapping's key in it may be a user's data.
            log.info("%s has new hints, which `sooner status` explains", self._task)
        self._recipes.save(self._task, self._token, learner.recipe)
        return histories is not None


class LearningThread(threading.Thread):
    def __init__(self, app: App) -> None:
        super().__init__(name="sooner-learning", daemon=True)
        self._store = app.store
        self._tasks = {name for name, task in app.tasks.items() if task.config.size == "auto"}
        self._others = app.tasks.keys() - self._tasks
        self._hints = app.backend.hints
        self._token = secrets.randbits(53)
        self._ours: dict[str, TaskLearning] = {}
        self._renew_at = self._round_at = self._sweep_at = 0.0
        self._closed = threading.Event()

    def close(self) -> None:
        self._closed.set()
        if self.is_alive():
            self.join()

    def run(self) -> None:
        with suppress(StoreError):
            self._store.recipes.forget(self._others)
        last_error = ""
        while self._tasks:
            closing = self._closed.is_set()
            try:
                self._step(closing=closing)
            except Exception as error:  # jobs run as well without hints, so the worker goes on
                self._ours.clear()
                if not isinstance(error, StoreUnavailable) and repr(error) != last_error:
                    log.exception("learning from arguments failed, and will be tried again")
                last_error = repr(error)
            if closing:
                return
            until = min(self._round_at, self._renew_at) if self._ours else self._renew_at
            self._closed.wait(until - monotonic())

    def _step(self, *, closing: bool) -> None:
        if monotonic() >= self._renew_at:
            self._renew()
        if closing and self._ours:
            for learning in self._ours.values():  # or a short-lived worker's jobs would be missed
                learning.learn()
            self._store.recipes.release(self._token)
        elif (start := monotonic()) >= self._round_at:
            cpu = thread_time()
            self._round()
            rests = (thread_time() - cpu) / CPU_SHARE, (monotonic() - start) / TIME_SHARE
            self._round_at = start + max(ROUND_SECONDS, *rests)

    def _round(self) -> None:
        changed = [learning.learn() for learning in self._ours.values()]
        if any(changed) or monotonic() >= self._sweep_at:
            # Looking costs a probe for each line in the store, so after finding nothing, rest long.
            start, found = monotonic(), self._sweep()
            rest = max(SWEEP_SECONDS, (monotonic() - start) / SWEEP_SHARE)
            self._sweep_at = 0.0 if found else start + rest

    def _sweep(self) -> bool:
        """Give new hints to some jobs that wait with outdated ones. Say if there were any."""
        recipes = {task: each.recipe for task, each in self._ours.items() if each.recipe.generation}
        jobs, size = ROUND_JOBS, ROUND_BYTES
        heads = self._store.claims.heads() if recipes else {}
        for kind in sorted(heads, key=heads.__getitem__):
            if (recipe := recipes.get(kind.task)) and recipe.outdates(kind):
                moved = self._hint_again(kind, recipe, jobs, size)
                jobs, size = jobs - max(10, len(moved)), size - sum(moved)
                if jobs <= 0 or size <= 0:
                    break
        return jobs < ROUND_JOBS

    def _renew(self) -> None:
        self._renew_at = monotonic() + LEASE / 3
        self._hints.refresh(self._store)  # for the jobs of cron, which this process enqueues
        leased = self._store.recipes.lease(self._tasks, self._token, LEASE)
        # If the stored recipe is not ours, another worker has learned, or the store was restored.
        kept = {task: each for task, each in self._ours.items() if each.recipe == leased.get(task)}
        self._ours = {
            task: kept.get(task) or TaskLearning(self._store, task, self._token, recipe)
            for task, recipe in leased.items()
        }

    def _hint_again(self, kind: Kind, recipe: Recipe, jobs: int, size: int) -> list[int]:
        """Move the first jobs of a line to their new lines. Return the size of each."""
        recipes = self._store.recipes
        payloads = recipes.payloads(recipes.first(kind, jobs), size)
        moves = {seq: recipe.hinted(kind, reader(payload)) for seq, payload in payloads.items()}
        recipes.move(kind, moves)
        return [*map(len, payloads.values())]
