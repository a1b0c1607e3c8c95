"""Makes logs with a known cause of waiting, by simulating Shaken Fist's dispatchers."""

import heapq
import json
import random
import uuid
from datetime import UTC, datetime
from typing import NamedTuple

EPOCH = 1_787_472_000.0
LANES = ["user_waiting", "user_facing", "background", "background_high_io"]
NODE_A, NODE_B = (str(uuid.UUID(int=n << 100 | n)) for n in (0xABCDEF1, 0x1234567))


class Operation(NamedTuple):
    created: float
    lane: str
    seconds: float
    defers: int = 0
    gated_until: float = 0

    @property
    def due(self):
        return max(self.created + 15 * self.defers, self.gated_until)


def iso(seconds):
    moment = datetime.fromtimestamp(EPOCH + seconds, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def event(end, wait, seconds=0.2, *, queue=None, defers=0, op="node_inst_op", id=None):
    queue = queue or f"{NODE_A}-clusteroperation-user_facing"
    extra = {"seconds": seconds, "wait_seconds": wait, "defer_count": defers, "queue_name": queue}
    return {"ts": iso(end), "message": "execution duration", "extra": extra, op: id or f"op-{end}"}


def attempt(id, enqueued, start, run, *, ready=None, **fields):
    """A line of Sooner's own log."""
    return {
        "ts": iso(start + run),
        "event": "attempt",
        "id": id,
        "task": "shop.resize",
        "queue": "default",
        "priority": 0,
        "label": "",
        "size": None,
        "attempt": 1,
        "outcome": "succeeded",
        "enqueued_at": EPOCH + enqueued,
        "ready_at": EPOCH + (enqueued if ready is None else ready),
        "started_at": EPOCH + start,
        "run_seconds": run,
        "worker": "one",
        "slots": 1,
    } | fields


def write(path, events):
    path.write_text("".join((e if isinstance(e, str) else json.dumps(e)) + "\n" for e in events))
    return path


def dispatch(node, operations, rng, slots=2):
    """Serve lanes in strict order. A slot that finds nothing polls, up to 2 s later."""
    free, pending = [0.0] * slots, sorted(operations, key=lambda op: op.due)
    while pending:
        now = heapq.heappop(free)
        if pending[0].due > now:
            now = pending[0].due + rng.uniform(0.02, 1.9)
        due = (op for op in pending if op.due <= now)
        op = min(due, key=lambda op: (LANES.index(op.lane), op.due))
        pending.remove(op)
        heapq.heappush(free, now + op.seconds)
        yield event(
            now + op.seconds,
            round(now - op.created, 4),
            round(op.seconds, 4),
            queue=f"{node}-clusteroperation-{op.lane}",
            defers=op.defers,
            op=f"{op.lane}_op",
        )


def capture(cause, seed, slots=2):
    """Return an hour's events on two nodes, and the lane that shows `cause`."""
    rng = random.Random(seed)

    def stream(count, lane, seconds, start=0, length=3600, **options):
        return [
            Operation(
                start + rng.uniform(0, length), lane, seconds * rng.uniform(0.7, 1.3), **options
            )
            for _ in range(count)
        ]

    lane = {"deferred": "user_waiting", "none": "background"}.get(cause, "background_high_io")
    trouble = {
        "none": lambda: stream(60, lane, 0.3),
        "deferred": lambda: stream(90, lane, 1.7, defers=rng.randint(1, 4)) + stream(20, lane, 1.7),
        "saturated": lambda: stream(75 * slots, lane, 6, 1000, 40),
        "starved": lambda: (
            stream(220 * slots, "user_facing", 2, 1000, 380) + stream(50, lane, 0.3, 1020, 300)
        ),
        # Other work keeps a slot busy on and off while the gate is closed.
        "held": lambda: (
            stream(50, lane, 1, 1000, 200, gated_until=1400)
            + stream(200, "user_facing", 0.8, 1000, 400)
        ),
    }[cause]()
    events = [
        *dispatch(NODE_A, stream(120, "user_facing", 0.2) + trouble, rng, slots),
        *dispatch(NODE_B, stream(120, "user_facing", 0.2), rng, slots),
    ]
    return sorted(events, key=lambda event: event["ts"]), lane
