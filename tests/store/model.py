"""What a store must do, said plainly: no SQL, no counters and no regard for speed."""

from collections import defaultdict
from dataclasses import dataclass, field

from sooner.store.records import FINAL_STATES


@dataclass(eq=False)
class Job:
    id: str
    task: str
    queue: str
    priority: int
    key: str | None
    parents: list["Job"]
    strict: bool
    due: float
    expires: float | None
    phase: str = "waiting"  # or running, a final state, or gone
    pending: list["Job"] = field(default_factory=list)  # parents whose end it has not yet seen
    survivor: "Job | None" = None
    attempt: int = 0
    cancelling: bool = False
    ended_at: float | None = None

    @property
    def over(self):
        return self.phase in (*FINAL_STATES, "gone")

    @property
    def group(self):
        return self.key and (self.task, self.queue, self.key)


class Model:
    def __init__(self):
        self.jobs = {}  # oldest first
        self.now = 0.0
        self.paused = set()

    def having(self, phase):
        return [job for job in self.jobs.values() if job.phase == phase]

    def state(self, job):
        if job.phase != "waiting":
            return job.phase
        behind_a_run = job.group and any(run.group == job.group for run in self.having("running"))
        if job.pending or job.survivor or behind_a_run:
            return "blocked"
        return "scheduled" if job.due > self.now else "ready"

    def overdue(self, job):
        late = job.expires is not None and job.expires <= self.now
        return late and job.attempt == 0 and not job.survivor

    def claimable(self, job):
        held = self.paused & {("queue", job.queue), ("task", job.task)}
        return self.state(job) == "ready" and not held and not self.overdue(job)

    def argument(self, job):
        folded = [j for j in self.jobs.values() if j.survivor is job and j.phase != "cancelled"]
        return [job, *folded][-1].id

    def add(self, job):
        self.jobs[job.id] = job
        job.pending = list(job.parents)

    def end(self, job, state):
        job.phase, job.ended_at = state, self.now

    def stop(self, job, ending, retry_in):
        if job.cancelling:
            self.end(job, "cancelled")
        elif retry_in is None:
            self.end(job, ending if ending in ("succeeded", "cancelled") else "failed")
        else:
            job.phase, job.due = "waiting", self.now + retry_in
            job.attempt -= ending == "unstarted"

    def cancel(self, job):
        if job.phase == "running":
            job.cancelling = True
        else:
            self.end(job, "cancelled")
            for other in self.having("waiting"):
                if other.survivor is job:
                    other.survivor = None

    def retry(self, job):
        job.phase, job.due, job.pending = "waiting", self.now, list(job.parents)
        job.expires, job.survivor, job.cancelling = None, None, False

    def delete(self, jobs):
        """Return how many could go."""
        before = len(self.jobs)
        for job in reversed([job for job in self.jobs.values() if job in jobs and job.over]):
            children = [child for child in self.jobs.values() if job in child.parents]
            if all(child.phase in ("succeeded", "cancelled") for child in children):
                self.jobs.pop(job.id).phase = "gone"
        return before - len(self.jobs)

    def follow_up(self):
        """Draw every consequence. One pass will do, for a job follows only from older ones."""
        for job in self.having("waiting"):
            if job.survivor and job.survivor.over:
                self.end(job, job.survivor.phase)
                job.ended_at = job.survivor.ended_at
            elif job.strict and any(p.over and p.phase != "succeeded" for p in job.pending):
                self.end(job, "cancelled")
            job.pending = [parent for parent in job.pending if not parent.over]

        groups = defaultdict(list)
        for job in self.having("waiting"):
            if job.group and not job.pending and not job.survivor:
                groups[job.group].append(job)
        for twins in groups.values():
            self._fold(twins)

    def _fold(self, twins):
        survivor, *others = twins
        expiries = [None if twin.attempt else twin.expires for twin in twins]
        survivor.expires = None if None in expiries else max(expiries)
        survivor.due = min(twin.due for twin in twins)
        survivor.priority = max(twin.priority for twin in twins)
        for job in self.having("waiting"):
            if job in others or job.survivor in others:
                job.survivor = survivor
