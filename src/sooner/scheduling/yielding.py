"""Whether a job gives up its slot at a checkpoint."""

from sooner.scheduling.estimator import Estimator
from sooner.scheduling.policy import Policy, Run

MUCH_SHORTER = 4  # times; resuming has a cost, so a job does not yield to its like


def gives_way(policy: Policy, estimator: Estimator, run: Run, now: float) -> bool:
    """Ask when a job reaches a checkpoint and its worker has no slot free.

    It yields only if the policy would hand its slot to much shorter work, though the job goes back
    in line with its age. So the rules that bound every wait also keep it from being starved.
    """
    rival = policy.rival(run, now)
    if rival is None or rival == run.kind:
        return False
    stretch = max(now - run.started_at, estimator.estimate(run.kind, now))
    return MUCH_SHORTER * estimator.estimate(rival, now) <= stretch
