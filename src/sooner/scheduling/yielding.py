"""Whether a job lends its slot between two steps."""

from sooner.scheduling.estimator import Estimator
from sooner.scheduling.policy import Policy, Run

MUCH_SHORTER = 4  # times; a paused job keeps its memory and locks, so a pause must gain much


def gives_way(policy: Policy, estimator: Estimator, run: Run, now: float) -> bool:
    """Say whether a job that is between two steps should pause, given that no slot is free.

    It does if the policy would hand its slot to much shorter work, even with this job waiting at
    the head of its line. So the rules that bound every wait also keep it from being starved.
    """
    rival = policy.rival(run, now)
    if rival is None or rival == run.kind:
        return False
    seconds = max(run.earlier + now - run.started_at, estimator.estimate(run.kind, now))
    return MUCH_SHORTER * estimator.estimate(rival, now) <= seconds
