"""The causes that a wait is split into, and the four families they fall in."""

from enum import IntEnum


class Cause(IntEnum):
    SCHEDULED = 0
    DEPENDENCY = 1
    BACKOFF = 2
    DEFER = 3
    PAUSED = 4
    GATE = 5
    LIMIT = 6
    RESERVED = 7
    NO_WORKER = 8
    IDLE = 9  # a slot stood free for longer than the floor, and no record says why
    QUEUED = 10
    PICKUP = 11
    UNSEEN = 12  # the log does not cover this time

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
    "backoff": "retry backoff",
    "defer": "deferral",
    "paused": "paused",
    "gate": "gate closed",
    "limit": "task limit",
    "reserved": "reserved slots",
    "no_worker": "no worker",
    "idle": "slots stood free",
    "queued": "queued",
    "pickup": "pick-up",
    "unseen": "outside the log",
}
