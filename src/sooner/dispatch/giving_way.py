"""Choosing the running jobs that should lend their slots to much shorter work."""

from collections.abc import Collection, Mapping

from sooner.core.attempts import Key
from sooner.dispatch.queue_cache import QueueCache
from sooner.scheduling.estimator import Estimator
from sooner.scheduling.policy import Policy, Run
from sooner.scheduling.yielding import gives_way

LOOK_SECONDS = 0.05  # between two looks, while every slot is taken and some job has steps
MAX_JOBS_PER_SLOT = 4  # running or paused, since a paused job keeps its thread or its process


def choose(
    stepping: Collection[Key],
    runs: Mapping[Key, Run],
    cache: QueueCache,
    policy: Policy,
    estimator: Estimator,
    now: float,
) -> set[Key]:
    """Ask every job that could give way. Once one has, the other requests are withdrawn."""

    def chosen() -> set[Key]:
        return {k for k in stepping if k in runs and gives_way(policy, estimator, runs[k], now)}

    cache.read_stale(1)
    if not (keys := chosen()):
        return keys
    # Another worker may have taken the rivals since their lines were read.
    cache.invalidate(filter(None, (policy.rival(runs[key], now) for key in keys)))
    cache.read_stale(1)
    return chosen()
