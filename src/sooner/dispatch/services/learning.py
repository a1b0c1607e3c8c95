"""Learning from the arguments of tasks with `size="auto"`, on a thread that holds up no claim.

One worker at a time learns for a task, under a lease, from the jobs that the whole fleet has
finished. It keeps nothing that the next cannot rebuild from the store.
"""

import logging
import math
import secrets
import threading
from collections import deque
from time import monotonic, thread_time

from sooner.client.app import App
from sooner.dispatch.services.service import Service
from sooner.scheduling.auto.arguments import read_all, reader
from sooner.scheduling.auto.recipe import Recipe
from sooner.store import Store
from sooner.store.fleet.recipes import Sample

log = logging.getLogger("sooner")

LEASE = 6.0
ROUND_SECONDS = 0.25  # the least time from one round of learning to the next
CPU_SHARE = 0.05  # rounds use at most this fraction of one core
TIME_SHARE = 0.2  # rounds fill at most this fraction of the time, to spare the store
SWEEP_SECONDS, SWEEP_SHARE = 1.0, 0.005  # the same bounds, for sweeps that find no outdated hints
ROUND_JOBS = 1000  # one round learns from this many jobs, and gives as many new hints
ROUND_BYTES = 4 << 20  # one round reads this many bytes of arguments


class TaskLearning:
    """Gives one task's learner the jobs that have finished, and stores the recipe that it finds."""

    def __init__(self, store: Store, task: str, token: int, recipe: Recipe) -> None:
        from sooner.scheduling.auto.learner import WINDOW, Learner  # NumPy is slow to import

        self._recipes = store.recipes
        self._task, self._token = task, token
        self.learner = Learner(recipe, secrets.randbits(64))
        self._unread: deque[Sample] = deque(maxlen=WINDOW)
        self._since = 0.0  # when the last job that was read had finished

    def learn(self) -> bool:
        """Learn from finished jobs which arguments predict run time. Say if that rule changed."""
        unread, learner = self._unread, self.learner
        samples, self._since = self._recipes.succeeded(self._task, self._since, unread.maxlen or 0)
        unread += samples
        seqs = [sample.seq for sample in unread][:ROUND_JOBS]
        payloads = self._recipes.payloads(seqs, ROUND_BYTES)
        for _ in seqs:
            sample = unread.popleft()
            if payload := payloads.pop(sample.seq, None):  # a pruned job has none
                learner.add(sample.kind, read_all(payload), sample.seconds, sample.seq)
                if not payloads:
                    break
        if not learner.due:
            return False
        old = learner.recipe
        if (histories := learner.review()) is not None:
            self._recipes.seed(self._task, old, histories)
            # The learned rule is not logged, as it may name a key from a user's data.
            log.info("%s has new hints, which `sooner status` explains", self._task)
        self._recipes.save(self._task, self._token, learner.recipe)
        return histories is not None


class Learning(Service):
    """Learns for the tasks that it gets the lease of. An error here never stops the worker."""

    def __init__(self, app: App) -> None:
        problem = "learning from arguments failed, and will be tried again"
        super().__init__("learning", problem, LEASE / 3)
        self._store = app.store
        self._tasks = {name for name, task in app.tasks.items() if task.config.size == "auto"}
        self._others = app.tasks.keys() - self._tasks
        self._hints = app.backend.hints
        self._token = secrets.randbits(53)
        self._ours: dict[str, TaskLearning] = {}  # the tasks that this worker has the lease of
        self._renew_at = self._round_at = self._sweep_at = 0.0

    def work(self) -> float:
        if self._others:
            self._store.recipes.forget(self._others)
            self._others.clear()
        if not self._tasks:
            return threading.TIMEOUT_MAX
        try:
            if monotonic() >= self._renew_at:
                self._renew()
            if monotonic() >= self._round_at:
                self._round()
        except BaseException:
            self._ours.clear()  # a learner may be half way through an update
            raise
        return min(self._round_at if self._ours else math.inf, self._renew_at) - monotonic()

    def finish(self) -> None:
        """Learn once more, or the jobs of a short-lived worker would be missed."""
        if self._tasks:
            self._renew()
            for learning in self._ours.values():
                learning.learn()
            self._store.recipes.release(self._token)

    def _round(self) -> None:
        start, cpu = monotonic(), thread_time()
        changed = [learning.learn() for learning in self._ours.values()]
        if any(changed) or monotonic() >= self._sweep_at:
            # `_sweep` queries every kind of waiting job, so rest long if it finds none to update.
            swept_at, found = monotonic(), self._sweep()
            rest = max(SWEEP_SECONDS, (monotonic() - swept_at) / SWEEP_SHARE)
            self._sweep_at = 0.0 if found else swept_at + rest
        rests = (thread_time() - cpu) / CPU_SHARE, (monotonic() - start) / TIME_SHARE
        self._round_at = start + max(ROUND_SECONDS, *rests)

    def _sweep(self) -> bool:
        """Relabel some waiting jobs whose run time class came from an old rule. Say if any did."""
        recipes = {task: each.learner.recipe for task, each in self._ours.items()}
        recipes = {task: recipe for task, recipe in recipes.items() if recipe.generation}
        jobs, size = ROUND_JOBS, ROUND_BYTES
        heads = self._store.claims.heads() if recipes else {}
        for kind in sorted(heads, key=heads.__getitem__):
            if (recipe := recipes.get(kind.task)) and recipe.outdates(kind):
                payloads = self._store.recipes.front(kind, jobs, size)
                moves = {seq: recipe.hinted(kind, reader(text)) for seq, text in payloads.items()}
                self._store.recipes.move(kind, moves)
                jobs, size = jobs - max(10, len(moves)), size - sum(map(len, payloads.values()))
                if jobs <= 0 or size <= 0:
                    break
        return jobs < ROUND_JOBS

    def _renew(self) -> None:
        self._renew_at = monotonic() + LEASE / 3
        self._hints.refresh(self._store)  # load the latest rules, for cron jobs that we enqueue
        leased = self._store.recipes.lease(self._tasks, self._token, LEASE)
        # Drop a learner whose rule differs from the stored one: a peer or a restore changed that.
        kept = {t: each for t, each in self._ours.items() if each.learner.recipe == leased.get(t)}
        self._ours = {
            task: kept.get(task) or TaskLearning(self._store, task, self._token, recipe)
            for task, recipe in leased.items()
        }
