"""What a worker logs about its jobs: lines for people, or one JSON event for each attempt."""

import logging
import time
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import groupby
from operator import attrgetter

import msgspec

from sooner.core.attempts import Failure, Outcome
from sooner.core.records import WorkerSpec
from sooner.dispatch.completer import Settled
from sooner.dispatch.in_flight import ClaimBatch
from sooner.dispatch.statistics import run_seconds
from sooner.support.text import duration
from sooner.worker import logs

log = logging.getLogger("sooner.jobs")

# In each second, the text log has at most this many lines for each way in which attempts end. One
# more line counts the rest.
LINES_A_SECOND = 20

_encoder = msgspec.json.Encoder()
_VERBS = {
    "timeout": "timed out",
    "lost": "was lost",
    "interrupted": "was interrupted",
    "suspended": "was suspended",
    "split": "was in a batch that failed",
    "yielded": "left between two steps",
}


class JobLog:
    """Logs a worker's start and end, and the attempts that the store has accepted."""

    def __init__(self, spec: WorkerSpec, *, as_json: bool) -> None:
        self._spec = spec
        self._as_json = as_json
        self._second_ends = 0.0
        self._endings: Counter[str] = Counter()  # Attempts in this second, counted by outcome.

    def started(self, processes: int) -> None:
        spec = self._spec
        every = f"all queues but {', '.join(spec.avoids)}" if spec.avoids else "all queues"
        log.info(
            "worker %s is ready: %d slot(s) in %d process(es), policy %s, %s",
            *(spec.name, spec.slots, processes, spec.policy),
            f"queues {', '.join(spec.queues)}" if spec.queues else every,
        )

    def stopped(self) -> None:
        self._end_second()
        log.info("stopped")

    def record(self, settled: Settled) -> None:
        accepted, stale = settled
        if stale:
            log.warning("%d outcome(s) were already recorded, or came after the lease", stale)
        if not self._as_json:
            for batch, outcomes in accepted.items():
                self._log_lines(batch, outcomes)
        elif events := [e for batch in accepted for e in self._events(batch, accepted[batch])]:
            logs.buffer_for(logs.STDOUT).put(_encoder.encode_lines(events))
        if time.monotonic() >= self._second_ends:
            self._end_second()

    def _end_second(self) -> None:
        endings, self._endings = self._endings, Counter()
        self._second_ends = time.monotonic() + 1.0
        for ending, count in endings.items():
            if count > LINES_A_SECOND:
                log.info("and %s more %s", f"{count - LINES_A_SECOND:,}", ending)

    def _log_lines(self, batch: ClaimBatch, outcomes: list[Outcome]) -> None:
        for ending, [*alike] in groupby(outcomes, attrgetter("ending")):
            if ending != "unstarted":
                for outcome in alike[: max(0, LINES_A_SECOND - self._endings[ending])]:
                    self._log_line(batch, outcome)
                self._endings[ending] += len(alike)

    def _log_line(self, batch: ClaimBatch, outcome: Outcome) -> None:
        ending = outcome.ending
        claim, error = batch.claim(outcome.seq), Failure.from_json(outcome.error)
        line = f"{batch.kind.task} {claim.id} {_VERBS.get(ending, ending)}"
        shared = (outcome.paused or 0.0) if batch.kind.task in self._spec.batches else 0.0
        line += f" after {duration(run_seconds(outcome) + shared)}"
        again = f"; again in {duration(outcome.retry_in)}" if outcome.retry_in else "; back in line"
        if ending == "succeeded" and error:
            log.warning("%s, but %s", line, error.message)
        elif ending == "succeeded":
            log.info("%s, waited %s", line, duration(outcome.started_at - claim.ready_at))
        elif ending in ("cancelled", "suspended"):
            log.info("%s%s", line, f": {error.message}" if error else "")
        elif error is None or ending == "split":
            log.info("%s%s", line, again)
        elif outcome.retry_in is not None:
            log.warning("%s, in attempt %d%s: %s", line, claim.attempt, again, error)
        else:
            trace = f"\n{error.traceback.rstrip()}" if error.traceback else ""
            log.error("%s, for good, in attempt %d: %s%s", line, claim.attempt, error, trace)

    def _events(self, batch: ClaimBatch, outcomes: list[Outcome]) -> Iterator[dict[str, object]]:
        kind, claims = batch.kind, {claim.seq: claim for claim in batch.claims}
        for outcome in outcomes:
            if (ending := outcome.ending) == "unstarted":
                continue
            claim, final = claims[outcome.seq], outcome.retry_in is None
            name = "interrupted" if ending == "lost" else ending
            error = Failure.from_json(outcome.error)
            yield {
                "event": "attempt",
                "ts": datetime.fromtimestamp(outcome.finished_at, UTC),
                "id": claim.id,
                "task": kind.task,
                "queue": kind.queue,
                "priority": kind.priority,
                "label": kind.label,
                "tenant": kind.tenant,
                "size": claim.size,
                "attempt": claim.attempt,
                "outcome": "retry" if ending == "failed" and not final else name,
                "final": final,
                "enqueued_at": claim.enqueued_at,
                "ready_at": claim.ready_at,
                "started_at": outcome.started_at,
                "run_seconds": run_seconds(outcome),
                "paused_seconds": outcome.paused,
                "cpu_seconds": outcome.cpu,
                "hogged_seconds": outcome.hogged,
                "predicted_seconds": batch.predicted,
                "worker": self._spec.name,
                "slots": self._spec.slots,
                "error": str(error) if error else None,
                "traceback": (error.traceback or None) if error else None,
            }
