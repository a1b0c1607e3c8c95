"""Choosing the running jobs that should leave their slots to much shorter work."""

from collections.abc import Collection, Mapping

from sooner.dispatch.queue_cache import QueueCache
from sooner.scheduling.estimator import Estimator
from sooner.scheduling.policy import Policy, Run
from sooner.scheduling.yielding import gives_way
from sooner.store.records import Key

LOOK_SECONDS = 0.05  # between two looks, while every slot is taken and some job has steps


def choose(
    stepping: Collection[Key],
    runs: Mapping[Key, Run],
    cache: QueueCache,
    policy: Policy,
    estimator: Estimator,
    now: float,
) -> set[Key]:
    """All that qualify are asked. Once the first has left, the others are no longer."""

    def chosen() -> set[Key]:
        return {k for k in stepping if k in runs and gives_way(policy, estimator, runs[k], now)}

    cache.read_stale(1)
    if not (keys := chosen()):
        return keys
    # Another worker may have taken the rivals since their lines were read.
    cache.invalidate(filter(None, (policy.rival(runs[key], now) for key in keys)))
    cache.read_stale(1)
    return chosen()
