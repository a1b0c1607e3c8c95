"""Whether a job lends its slot at a checkpoint."""

from sooner.scheduling.estimator import Estimator
from sooner.scheduling.policy import Policy, Run

MUCH_SHORTER = 4  # times; a paused job keeps its memory and locks, so a pause must gain much


def gives_way(policy: Policy, estimator: Estimator, run: Run, now: float) -> bool:
    """Ask when a job reaches a checkpoint and its worker has no slot free.

    It pauses only if the policy would hand its slot to much shorter work, though the job waits at
    the head of its line. So the rules that bound every wait also keep it from being starved.
    """
    rival = policy.rival(run, now)
    if rival is None or rival == run.kind:
        return False
    seconds = max(run.earlier + now - run.started_at, estimator.estimate(run.kind, now))
    return MUCH_SHORTER * estimator.estimate(rival, now) <= seconds
