"""One run of a job that has steps: what is under way in it, and when it leaves its slot."""

import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, NoReturn, cast

from msgspec import Struct
from msgspec.structs import replace

from sooner.client.control_flow import Suspended
from sooner.client.journal import Journal, OverLimit, retrying
from sooner.client.producer import Producer
from sooner.client.progress import Reporter
from sooner.client.step_keys import StepKeys, current_branch
from sooner.client.threads import in_thread
from sooner.errors import InvalidInput
from sooner.store.records import Claim, Failure, Outcome, Selection
from sooner.store.steps import ClaimLost, StepRecord

if TYPE_CHECKING:
    from asyncio import Future

WORK_PER_REPLAY = 10  # a run does this much new work for its replay, before it gives way again
QUIET_SECONDS = 0.02  # in which no branch has begun a step, before an async job leaves its slot
SIBLING_SECONDS = 10.0  # that a failed async job waits for the steps that are still running


class Host(Struct):
    """What a flow needs from whoever runs its job, and what they ask of it."""

    producer: Producer
    claim: Claim
    retries: int  # the task's
    offset: float  # from the monotonic clock to the store's
    on_first_step: "Callable[[Host], None] | None" = None
    main_branch: object = None  # the thread or the asyncio task that calls the job's function
    began: float = 0.0
    slot_wanted: bool = False  # by much shorter work
    stopping: bool = False
    flow: "Flow | None" = None

    @property
    def halted(self) -> Suspended | None:
        """Why the run is ending, whatever exception its task has made of that."""
        return self.flow.halted if self.flow else None

    def open_flow(self) -> "Flow":
        if self.flow is None:
            with _opening:
                self.flow = self.flow or Flow(self)
        return self.flow


_opening = threading.Lock()


class Flow:
    """Made at a run's first step, wait or report, so that other jobs pay nothing for it."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self.backend = host.producer.backend
        self.keys = StepKeys(host.main_branch)
        self.reporter = Reporter(partial(self.backend.store.steps.report, host.claim))
        self.halted: Suspended | None = None  # once set, nothing new starts
        self.joining: dict[str, list[str]] = {}  # the unfinished jobs of each join under way
        # By step: the calls that raised, each as the digest of its arguments and its record.
        self.raised: defaultdict[str, list[tuple[str, StepRecord]]] = defaultdict(list)
        self.replay_seconds: float | None = None  # until the first thing that was not stored
        self._journal: Journal | None = None
        self._lock = threading.Lock()
        self._busy: list[object] = []  # the branch of each step that is running
        self._busy_at = 0.0
        self._polls = 0  # how many of those are only waits that look at the store
        self._announced = False

    @property
    def journal(self) -> Journal:
        if self._journal is None:
            with self._lock:
                self._journal = self._journal or Journal(self.host.producer, self.host.claim)
        return self._journal

    async def aload(self) -> None:
        """Read the journal without blocking the loop."""
        if self._journal is None:
            with self.busy():
                await in_thread(lambda: self.journal)

    def now(self) -> float:
        return monotonic() + self.host.offset

    def stored(self, key: str) -> StepRecord | None:
        """Every step and wait begins here, so none goes on in a run that has been halted."""
        if self.halted:
            self.halt(self.halted)
        return self.journal.records.get(key)

    def begin(self, name: str) -> None:
        """Note that the replay is over, and that something new starts."""
        if problem := self.journal.order.problem():
            self.fail("StepChanged", problem)
        if self.replay_seconds is None:
            self.replay_seconds = monotonic() - self.host.began
        with self.storing():
            self.journal.check_step_limit(name)

    def should_give_way(self) -> bool:
        """Ask before a new step. Each run outweighs its replay, so a job's time stays linear."""
        host = self.host
        if not self._announced and host.on_first_step:
            self._announced = True
            host.on_first_step(host)
        if host.stopping or not host.slot_wanted or not self.journal.advanced:
            return host.stopping
        replay = (self.replay_seconds or 0.0) if self.journal.resumed else 0.0
        return monotonic() - host.began >= (1 + WORK_PER_REPLAY) * replay

    @contextmanager
    def busy(self, *, waiting: bool = False) -> Iterator[None]:
        self._busy.append(branch := current_branch())
        if waiting:  # only ever on the loop
            self._polls += 1
        try:
            yield
        finally:
            if waiting:
                self._polls -= 1
            self._busy.remove(branch)
            self._busy_at = monotonic()

    @property
    def may_leave_at_once(self) -> bool:
        """Steps on other threads run to their ends, but those on this loop would be cancelled."""
        return not self._busy or isinstance(current_branch(), int)

    async def quiet(self, patience: float) -> bool:
        """Wait until no step is running or about to, so that leaving would cut none off."""
        import asyncio

        until = monotonic() + patience
        margin = 0.0 if current_branch() == self.host.main_branch else QUIET_SECONDS
        while self._busy or monotonic() < self._busy_at + margin:
            if monotonic() >= until and len(self._busy) > self._polls:
                return False
            margin = QUIET_SECONDS
            await asyncio.sleep(QUIET_SECONDS)
        return True

    @contextmanager
    def storing(self) -> Iterator[None]:
        try:
            yield
        except ClaimLost:
            self.halt(Suspended("interrupted"))
        except OverLimit as error:
            self.fail("StepLimit", str(error))

    def fail(self, type_: str, message: str) -> NoReturn:
        """Fail the job for good, in a way that its code cannot catch and go on from."""
        self.halt(Suspended("failed", Failure(type_, message)))

    def halt(self, why: Suspended) -> NoReturn:
        """Leave the task. From a branch, cancel it: `gather` might make a value of an exception."""
        first, self.halted = self.halted is None, self.halted or why
        asyncio, branch, main = sys.modules.get("asyncio"), current_branch(), self.host.main_branch
        if asyncio and asyncio.isfuture(branch) and asyncio.isfuture(main) and branch is not main:
            if first:
                cast("Future[object]", main).cancel()
            raise asyncio.CancelledError from None
        raise self.halted from None

    def conclude(self, outcome: Outcome) -> Outcome:
        """Store what is left, and return how the run really ended, whatever its code caught."""
        return self._conclude(self._close(outcome), outcome)

    def _close(self, outcome: Outcome) -> Suspended | None:
        """Keep branches that outlive the task from starting steps."""
        why, self.halted = self.halted, self.halted or Suspended("interrupted")
        replayed = self._journal if outcome.ending == "succeeded" and not why else None
        if problem := replayed and replayed.order.problem():
            return Suspended("failed", Failure("StepChanged", problem))
        return why

    def _conclude(self, why: Suspended | None, outcome: Outcome) -> Outcome:
        self.reporter.close()
        if why is None or outcome.ending in ("timeout", "cancelled"):
            return outcome
        try:
            if why.ending in ("suspended", "yielded"):
                self.journal.flush()
            if why.ending == "suspended" and self.joining:
                self._watch()
        except ClaimLost:
            why = Suspended("interrupted")
        except InvalidInput as error:
            why = Suspended("failed", Failure("InvalidJoin", str(error)))
        failure, retry_in = (why.failure.to_json(), None) if why.failure else (None, 0.0)
        return replace(outcome, ending=why.ending, result=None, error=failure, retry_in=retry_in)

    async def aconclude(self, outcome: Outcome) -> Outcome:
        """A step that raises under `gather` leaves its siblings running. Let them be stored."""
        import asyncio

        why = self._close(outcome)
        with suppress(asyncio.CancelledError):
            if self._busy and outcome.ending not in ("succeeded", "timeout", "cancelled"):
                await self.quiet(SIBLING_SECONDS)
        for branch in filter(asyncio.isfuture, self._busy):
            branch.cancel()
        if why is None and not self.reporter.started:
            return outcome
        concluding = asyncio.ensure_future(in_thread(partial(self._conclude, why, outcome)))
        while not concluding.done():
            with suppress(asyncio.CancelledError):
                await asyncio.shield(concluding)
        return concluding.result()

    def _watch(self) -> None:
        store, claim = self.backend.store, self.host.claim
        ids = {id_ for each in self.joining.values() for id_ in each}
        if retrying(partial(store.steps.watch, claim, ids)):
            # It was cancelled as it ran. Cancel it again, to reach the children that it now joins.
            retrying(partial(store.control.cancel, Selection(ids=(claim.id,))))
