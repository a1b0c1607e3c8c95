"""What a store must do, said plainly: no SQL, no counters and no regard for speed."""

from collections import defaultdict
from dataclasses import dataclass, field

from sooner.core.records import FINAL_STATES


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
    lock: str | None
    tenant: str
    behind: bool = True  # it does not hold its lock, if it has one
    phase: str = "waiting"  # or running, a final state, or gone
    pending: list["Job"] = field(default_factory=list)  # parents whose end it has not yet seen
    primary: "Job | None" = None
    attempt: int = 0
    cancelling: bool = False
    ended_at: float | None = None
    series: object = None  # under a lock, only jobs of one series fold
    retries: int = 0  # by hand
    for_later: bool = False  # coalesced, and set aside until it is due

    @property
    def over(self):
        return self.phase in (*FINAL_STATES, "gone")

    @property
    def call(self):
        return self.key and (self.task, self.queue, self.key, self.lock, self.tenant)

    @property
    def group(self):
        return self.call and (self.call, self.series)


class Model:
    def __init__(self, blamed):
        self.blamed = blamed  # any one of several failed parents may be blamed, so ask which
        self.jobs = {}  # oldest first
        self.now = 0.0
        self.paused = set()

    def having(self, phase):
        return [job for job in self.jobs.values() if job.phase == phase]

    def state(self, job):
        if job.phase != "waiting":
            return job.phase
        if job.for_later:
            return "scheduled"
        if self.blocker(job):
            return "blocked"
        return "scheduled" if job.due > self.now else "ready"

    def blocker(self, job):
        """Name what a waiting job waits for, apart from its own time."""
        runs = [run.group for run in self.having("running")]
        applies = {
            "admission": job.for_later,
            "fold": job.primary,
            "parents": job.pending,
            "lock": job.lock and job.behind,
            "key": job.group and job.group in runs,
        }
        return next((name for name, truth in applies.items() if truth), "")

    def overdue(self, job):
        late = job.expires is not None and job.expires <= self.now
        return late and job.attempt == 0 and not job.primary

    def claimable(self, job):
        held = self.paused & {("queue", job.queue), ("task", job.task), ("tenant", job.tenant)}
        return self.state(job) == "ready" and not held and not self.overdue(job)

    def argument(self, job):
        folded = [j for j in self.jobs.values() if j.primary is job and j.phase != "cancelled"]
        return [job, *folded][-1].id

    def add(self, job, listed=()):
        """`listed` are the jobs that come before it in the same enqueue."""
        if job.lock and job.key:
            line = [j for j in self.jobs.values() if j.lock == job.lock and not j.over]
            line = sorted((j for j in line if not j.primary), key=lambda j: j.behind)
            if job.parents or job.due > self.now:
                job.series = object()
            elif line and (last := line[-1]).call == job.call:
                job.series = last.series
            elif line:
                job.series = object() if last.id in listed else (last, last.retries)
        self.jobs[job.id] = job
        job.pending = list(job.parents)

    def promote(self):
        for job in self.having("waiting"):
            if job.for_later and job.due <= self.now:
                job.for_later, job.pending = False, list(job.parents)
        self.follow_up()

    def end(self, job, state):
        job.phase, job.ended_at, job.for_later = state, self.now, False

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
                if other.primary is job:
                    other.primary = None

    def retry(self, job):
        job.phase, job.due, job.pending = "waiting", max(job.due, self.now), list(job.parents)
        job.expires, job.primary, job.cancelling = None, None, False
        job.behind, job.retries = True, job.retries + 1

    def delete(self, jobs, *, pruning=False):
        """Return how many could go."""
        before, needless = len(self.jobs), ("succeeded",) if pruning else ("succeeded", "cancelled")
        for job in reversed([job for job in self.jobs.values() if job in jobs and job.over]):
            children = [child for child in self.jobs.values() if job in child.parents]
            shared = any(other.primary is job for other in self.having("succeeded"))
            if all(child.phase in needless for child in children) and not shared:
                self.jobs.pop(job.id).phase = "gone"
        return before - len(self.jobs)

    def prune(self):
        """Delete what ended before now."""

        def resumable(job):
            cause = self.blamed(job)
            if cause is None:
                return False
            return cause.phase not in ("succeeded", "cancelled") or cause.ended_at == self.now

        for state in ("cancelled", "succeeded"):
            old = [job for job in self.having(state) if job.ended_at < self.now]
            self.delete([job for job in old if not resumable(job)], pruning=True)

    def follow_up(self):
        """Draw every consequence. One pass will do, for a job follows only from older ones."""
        for job in self.having("waiting"):
            if job.primary and job.primary.over:
                self.end(job, job.primary.phase)
                job.ended_at = job.primary.ended_at
            elif job.strict and any(p.over and p.phase != "succeeded" for p in job.pending):
                self.end(job, "cancelled")
            job.pending = [parent for parent in job.pending if not parent.over]

        groups = defaultdict(list)
        for job in self.having("waiting"):
            if job.group and not job.pending and not job.primary:
                job.for_later = job.due > self.now and not job.attempt
                if not job.for_later:
                    groups[job.group].append(job)
        for duplicates in groups.values():
            self._fold(duplicates)

        for job in self.having("waiting"):
            in_line = [j for j in self.jobs.values() if j.lock == job.lock and not j.over]
            if not job.primary and all(other.behind for other in in_line):
                job.behind = False

    def _fold(self, duplicates):
        primary, *others = duplicates
        expiries = [None if duplicate.attempt else duplicate.expires for duplicate in duplicates]
        primary.expires = None if None in expiries else max(expiries)
        primary.due = min(duplicate.due for duplicate in duplicates)
        primary.priority = max(duplicate.priority for duplicate in duplicates)
        primary.behind = all(duplicate.behind for duplicate in duplicates)
        for job in self.having("waiting"):
            if job in others or job.primary in others:
                job.primary, job.behind = primary, True
