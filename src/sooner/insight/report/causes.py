"""The causes that a wait is split into, and the four families they fall in."""

from enum import IntEnum


class Cause(IntEnum):
    SCHEDULED = 0
    DEPENDENCY = 1
    LOCK = 2
    BACKOFF = 3
    DEFER = 4
    SUSPENDED = 5
    PAUSED = 6
    GATE = 7
    LIMIT = 8
    RESERVED = 9
    NO_WORKER = 10
    IDLE = 11  # a slot stood free for longer than the floor, and no record says why
    QUEUED = 12
    PICKUP = 13
    UNSEEN = 14  # the log does not cover this time

    @property
    def key(self) -> str:
        """The cause's name in JSON."""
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
LABELS = {
    "scheduled": "scheduled delay",
    "dependency": "dependency",
    "lock": "behind a lock",
    "backoff": "retry backoff",
    "defer": "deferral",
    "suspended": "suspension",
    "paused": "paused",
    "gate": "gate closed",
    "limit": "limit",
    "reserved": "reserved slots",
    "no_worker": "no worker",
    "idle": "slots stood free",
    "queued": "queued",
    "pickup": "pick-up",
    "unseen": "outside the log",
}
