"""The causes of waiting, and the one table of the words for each.

To explain a new cause, give it a row here and a rule in `obstacles.py`. If the rule needs a new
fact, read that into the `Snapshot` of `store/queries/present.py`.
"""

from enum import IntEnum, auto
from functools import partial
from typing import Literal, NamedTuple

Severity = Literal["critical", "warning", "info"]

NOTABLE_WAIT = 3.0  # a wait of fewer seconds than this is ordinary, and raises no alert


class Cause(IntEnum):
    """The parts into which a wait is split. Each family, such as `HELD`, is a range of them."""

    SCHEDULED = 0
    ADMISSION = auto()
    DEPENDENCY = auto()
    LOCK = auto()
    BACKOFF = auto()
    DEFER = auto()
    SUSPENDED = auto()
    PAUSED = auto()
    GATE = auto()
    LIMIT = auto()
    BATCH = auto()
    RESERVED = auto()
    SUSPECT = auto()
    NO_WORKER = auto()
    IDLE = auto()
    QUEUED = auto()
    PICKUP = auto()
    UNSEEN = auto()

    @property
    def key(self) -> str:
        """Return the cause's name as it appears in JSON output and as a key of `TABLE`."""
        return self.name.lower()


DEFERRED = slice(Cause.SCHEDULED, Cause.PAUSED)
HELD = slice(Cause.PAUSED, Cause.QUEUED)
FAMILIES = {
    "deferred": tuple(Cause)[DEFERRED],
    "held": tuple(Cause)[HELD],
    "queued": (Cause.QUEUED,),
    "pickup": (Cause.PICKUP,),
    "unseen": (Cause.UNSEEN,),
}


class Wording(NamedTuple):
    """The texts for one cause of waiting. `obstacles.py` fills in the names in braces."""

    cause: Cause
    sentence: str = ""  # why one job waits, as `why` and its forecast say it
    advice: str = ""
    label: str = ""  # the cause's name in tables and plots
    lasting: bool = False  # the cause stays until someone acts, so no start can be forecast
    alert: str = ""  # the alert that such jobs raise, if any
    headline: str = ""  # what that alert says, if not the sentence
    severity: Severity = "info"  # an `info` becomes a warning after a long wait
    after: float = 0.0  # seconds that a job must have waited before the alert is raised


_unserved = partial(Wording, Cause.NO_WORKER, lasting=True, alert="unserved", severity="critical")
_no_worker = partial(_unserved, alert="no_worker")
_backlog = partial(Wording, alert="backlog", headline="queue {queue} is behind", after=NOTABLE_WAIT)
_limit = partial(
    Wording, Cause.LIMIT, "{state}", alert="limit", headline="{closed}", after=NOTABLE_WAIT
)

# The row under a cause's own key has its label, and the advice that the report's verdicts give.
# Other rows describe one case of a cause, as "unserved_queue" does of "no_worker".
TABLE = {
    "scheduled": Wording(
        Cause.SCHEDULED,
        "it was enqueued with a delay, and {due}",
        "The delay was asked for at enqueue. More workers will not shorten it.",
        "scheduled delay",
    ),
    "admission": Wording(
        Cause.ADMISSION,
        "no worker has checked its parents and keys yet",
        "Keep a worker running, and look for callers that died as they committed.",
        "not yet admitted",
    ),
    "confirmation": Wording(Cause.ADMISSION, "its caller has yet to confirm its transaction"),
    "dependency": Wording(
        Cause.DEPENDENCY,
        advice="Speed up the jobs that these depend on: look at those in the tables.",
        label="dependency",
    ),
    "parents": Wording(Cause.DEPENDENCY, "it depends on other jobs"),
    "fold": Wording(Cause.DEPENDENCY, "it was folded into another job, which runs in its place"),
    "key": Wording(Cause.DEPENDENCY, "it goes after a running job with the same coalescing key"),
    "lock": Wording(
        Cause.LOCK,
        "it waits its turn for the lock",
        "Jobs of one lock= key run one at a time. Use finer keys, or make the jobs faster. "
        "More workers will not help.",
        "behind a lock",
        alert="lock",
        headline="jobs of {task} wait their turn for locks",
        after=NOTABLE_WAIT,
    ),
    "backoff": Wording(
        Cause.BACKOFF,
        "it is backing off after a failed attempt, and {due}",
        "Fix what makes these jobs fail, or shorten their retry backoff.",
        "retry backoff",
    ),
    "defer": Wording(
        Cause.DEFER,
        "it raised Defer, and {due}",
        "Shorten the deferral, or make the job depend on what it is waiting for. "
        "More workers will not help.",
        "deferral",
    ),
    "suspended": Wording(
        Cause.SUSPENDED,
        advice="These flows slept, or waited for a message or for their children, and held no "
        "slot meanwhile. Only shorter waits in their code will help.",
        label="suspension",
    ),
    "suspension": Wording(Cause.SUSPENDED, "it is suspended, and holds no slot"),
    "paused": Wording(
        Cause.PAUSED,
        advice="If the pause is no longer meant, undo it with `sooner jobs resume`.",
        label="paused",
    ),
    "pause": Wording(
        Cause.PAUSED,
        "{scope} {name} is paused",
        "Resume it with `sooner jobs resume --{scope} {quoted}`.",
        lasting=True,
        alert="paused",
        severity="warning",
    ),
    "gate": Wording(
        Cause.GATE,
        "the gate on queue {queue} is closed",
        "Relieve what the gate watches, or loosen it. More slots will not help.",
        "gate closed",
        lasting=True,
        alert="gate",
        severity="warning",
    ),
    "limit": Wording(
        Cause.LIMIT,
        advice="Unless it is on hold, raise the limit if what it protects can bear it. "
        "More slots will not help.",
        label="limit",
    ),
    "at_limit": _limit(
        "Raise the limit if what it protects can bear it. More slots will not help."
    ),
    "limit_and_slots": _limit(
        "Raise the limit and add slots. They allow about as much, so neither helps alone."
    ),
    "hold": _limit("It opens by itself. A higher limit or more slots will not help.", after=0.0),
    "batch": Wording(
        Cause.BATCH,
        "it waits up to {left} more for other jobs to fill its batch",
        "These jobs waited for their batches to fill. A shorter `max_wait` starts them sooner, "
        "in smaller batches. More slots will not help.",
        "filling a batch",
    ),
    "reserved": _backlog(
        Cause.RESERVED,
        "--reserve keeps the free slots for priority 0 and above",
        "The free slots are reserved for priority 0 and above. Lower `--reserve`, or add slots.",
        "reserved slots",
    ),
    "suspect": _backlog(
        Cause.SUSPECT,
        "free slots are kept empty beside job {suspect}, which may have killed its earlier workers",
        "A job that has been lost with several workers runs with few neighbours or none. "
        "Add a worker, or cancel that job.",
        "isolating a suspect",
        headline="queue {queue} is behind, as slots are kept empty beside job {suspect}",
    ),
    "no_worker": Wording(
        Cause.NO_WORKER,
        advice="Keep a worker running that serves the queue and has the task's code.",
        label="no worker",
    ),
    "none_running": _no_worker("no worker is running", "Start one with `{command}`."),
    "none_reporting": _no_worker("no {system} worker is reporting", "Start one that has Sooner."),
    "leaving": _unserved(
        "every worker that takes queue {queue} {state}", "Start another with `{command}`."
    ),
    "external": _unserved(
        "no {system} worker takes task {task} in queue {queue}",
        "Start a {system} worker that does.",
    ),
    "unserved_queue": _unserved(
        "no worker takes queue {queue}", "Start one with `{command} --queue {quoted}`."
    ),
    "dedicated": _unserved(
        "queue {queue} is dedicated, and no worker names it",
        "Start one with `{command} --queue {quoted}`.",
    ),
    "unserved_task": _unserved(
        "no worker of queue {queue} knows the task {task}",
        "Check its name, or deploy the code that defines it and restart the workers.",
    ),
    "refused": _unserved(
        "no worker understands some calls of {task}",
        "{refusal}They run once a worker has the code that made them, or else expire.",
        alert="refused",
    ),
    "missing_key": _unserved(
        "no worker has the key to the secrets in some jobs of {task}",
        "{refusal}They run once a worker has their key in $SOONER_KEYS, or else expire.",
        alert="refused",
    ),
    "idle": _backlog(
        Cause.IDLE,
        "a slot seems to be free, yet no worker has taken it",
        "Slots stood free. Look for a closed gate, a pause, a limit, a worker that was down or "
        "stuck, or a job that had to run alone after losing its workers. More slots will not help.",
        "slots stood free",
    ),
    "queued": Wording(
        Cause.QUEUED,
        advice="Work arrives faster than it is done. Add slots or workers, make the task faster, "
        "or spread the arrivals.",
        label="queued",
    ),
    "slots": _backlog(
        Cause.QUEUED,
        "{slots_are} busy",
        "Too few slots: {busy} of {total} busy{mostly}. Add slots or workers.",
    ),
    "enough_slots": _backlog(
        Cause.QUEUED,
        "{slots_are} busy",
        "The slots are busy ({busy} of {total}{mostly}), but are enough to start these jobs within "
        "about a minute. Add slots or workers only if that is too long.",
    ),
    "other_jobs": _backlog(
        Cause.QUEUED,
        "the workers that can run it are taking other jobs",
        "The workers start jobs as fast as they can, and slots stand empty in between. "
        "Add workers, or give each job more to do. More slots will not help.",
    ),
    "consumers": _backlog(
        Cause.QUEUED,
        "the consumers that can run it have not come to it yet",
        "Its consumers are not keeping up. Add more, or let each take more jobs.",
    ),
    "pickup": Wording(
        Cause.PICKUP, "a slot is free, and it is about to be picked up", label="pick-up"
    ),
    "unseen": Wording(
        Cause.UNSEEN,
        advice="Check that a worker was up then, or report on a log that starts earlier.",
        label="outside the log",
    ),
}
# The advice of the alerts and verdicts that are not about one cause of waiting.
ADVICE = {
    "paused_tenants": "`sooner jobs resume --tenant NAME` resumes one.",
    "abandoned": "A running worker puts such jobs back in line once it has watched their lease run "
    "out. That takes seconds, or up to 200 s if one of them had run for long.",
    "silent": "It is dead, frozen or cut off. Its jobs run again once their lease has run out.",
    "all_stopping": "No worker is taking new jobs. Start one with `{command}`.",
    "some_stopping": "Other workers go on.",
    "failing": "Read its errors.",
    "pause_failing": " Pausing the task keeps its jobs from spending their retries.",
    "backing_off": "Read the errors. The next try is in {left}.",
    "overrun": "It may be stuck. A `timeout=` on the task would free its slot.",
    "missed_tick": "Only a worker that has the task ticks its schedule. Start one with "
    "`{command}`, or if one is running, read its log.",
    "flood": "Other tenants still get their share. If that work is not meant, cancel it.",
    "flood_outranks": "Its jobs have a higher priority than other tenants' jobs, and priority "
    "overrides shares. Enqueue them at the same priority, or pause the tenant.",
    "old_transaction": "End it if it is not needed. Jobs go on meanwhile, but the store grows on "
    "disk.",
    "bursts": "If such waits matter, spread the arrivals. The workers keep up over time.",
    "hogs": "Give {tasks} process=True, on a machine with cores to spare. Jobs that hold the GIL "
    "or block the event loop run one at a time in a process, whatever its --slots.",
    "starved": "Add slots, raise its priority, or give it a queue and workers of its own.",
    "lane_share": " A worker's --lane-share sets the time that lower lanes get.",
    "lower_lanes": "Lower lanes' jobs fill the slots. Reserve some for this lane, or add more.",
    "own_lane": " A higher priority will not help.",
    "delay_or_parents": "Shorten the delay asked for at enqueue, or speed up these jobs' parents.",
    "fuller_log": "Report on a log that also has the `Execution deferred` events.",
}
TABLE["all_reserved"] = TABLE["reserved"]._replace(lasting=True)
TABLE["lock_in_line"] = TABLE["lock"]._replace(
    advice="Jobs whose turn has come are waiting too. Deal first with what keeps those waiting."
)
LABELS = {cause.key: TABLE[cause.key].label for cause in Cause}
