"""Whether a running job pauses between two steps, so that a shorter job can use its slot."""

from sooner.scheduling.estimator import Estimator
from sooner.scheduling.policy import Policy, Run

MUCH_SHORTER = 4  # the least ratio of run times; high, as a paused job keeps memory and locks


def gives_way(policy: Policy, estimator: Estimator, run: Run, now: float) -> bool:
    """Say whether a job that is between two steps should pause, given that no slot is free.

    It should if the policy would give the slot to a much shorter job even with this one waiting. So
    the policy's usual protection against starvation covers paused jobs too.
    """
    rival = policy.rival(run, now)
    if rival is None or rival == run.kind:
        return False
    seconds = max(run.earlier + now - run.started_at, estimator.estimate(run.kind, now))
    return MUCH_SHORTER * estimator.estimate(rival, now) <= seconds
