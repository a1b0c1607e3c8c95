"""Deciding which jobs of one claim their limits let start.

While limits have room, jobs go in the order of the worker's plan. Once a limit is scarce, `Turns`
gives the order, among all the jobs that the worker offers for the slots that its plan gave to that
limit. A worker that is refused leaves bids, which keep its jobs' turn against other workers.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from copy import copy
from typing import NamedTuple

from msgspec import Struct

from sooner.core.kinds import Kind
from sooner.core.limits import EVERYONE, Allowance, LimitKey
from sooner.core.records import Line
from sooner.scheduling.turns import LaneUsage, LimitGroup, Party, Turns, party_of
from sooner.support.grouping import grouped

RECHECK = 1.0  # a worker that waits for a shared limit asks again at least this often
SCARCE_SECONDS = 2 * RECHECK  # for how long a limit sets the order after it has kept a job waiting
BID_GRACE = 0.1  # for how long room is kept for another worker's bid


class Bid(Struct, array_like=True):
    """A job for which some worker has a free slot, and which a limit has refused."""

    kind: Kind
    costs: dict[str, float]  # under each of its shared limits
    price: float
    since: float
    until: float


class Ledger(Struct):
    """What the store keeps of one `LimitGroup`, besides its tenants' `Usage`."""

    scarce: dict[str, float] = {}  # until when each limit counts as scarce
    lanes: dict[int, LaneUsage] = {}
    bids: list[Bid] = []

    def expire(self, now: float) -> None:
        """Drop what has run out, or lies so far ahead that the clock must have been set back."""
        self.scarce = {name: at for name, at in self.scarce.items() if now < at < now + 3 * RECHECK}
        self.bids = [bid for bid in self.bids if now < bid.until < now + 3 * RECHECK]

    def found_scarce(self, name: str, now: float) -> None:
        self.scarce[name] = now + SCARCE_SECONDS


class Candidate(NamedTuple):
    """A job that could start next."""

    kind: Kind
    costs: Mapping[LimitKey, float]  # under each of its limits
    price: float
    parts: Mapping[Party, float] = {}  # who pays what fraction, as a batched call may mix tenants
    tiny: bool = False  # it may be claimed ahead of a free slot
    unread: bool = False  # it stands for the jobs of its kind that may wait beyond those read
    bid: Bid | None = None  # it is another worker's


class Room(Struct):
    """How many jobs a worker can take."""

    jobs: int
    slots: int  # past this many, only tiny jobs
    background: float  # of negative priorities


class Demand(Struct):
    """What a worker tells the store beside its picks, so that scarce limits can be divided."""

    groups: Mapping[str, LimitGroup] = {}  # by task
    scarce: Collection[str] = ()  # the limits for which its slots have lately stood free
    offers: list[Line] = []  # other jobs that it would start in place of its picks
    overdue: set[Kind] = set()  # offers that go before their party's picks
    rooms: dict[LimitGroup, Room] = {}  # what it can take of each group that has offers
    seconds: dict[Kind, float] = {}  # predicted run times
    tiny: set[Kind] = set()
    slots: float = math.inf  # of the whole fleet
    lane_share: float = 0.0


class Division:
    """Once a limit refuses a job it refuses all later ones, or cheap jobs would starve others."""

    def __init__(self, allowances: Mapping[LimitKey, Allowance], now: float) -> None:
        self._actual = allowances
        self._allowances = {key: copy(allowance) for key, allowance in allowances.items()}
        self._now = now
        self._kept: list[Bid] = []  # other workers' jobs that come before ours, and have room
        self._waiting: dict[Party, Candidate] = {}  # each party's first job that was refused
        self.granted = Counter[Kind]()
        self.refused: dict[LimitKey, float] = {}  # the cost that each limit refused

    def run(
        self, jobs: Sequence[Candidate], room: Room, ledger: Ledger, turns: Turns | None
    ) -> None:
        """Grant what fits of one group's jobs: by `turns`, or with none in the order given."""
        lines = defaultdict[Party, deque[Candidate]](deque)
        for job in jobs:
            lines[party_of(job.kind) if turns else (0, "")].append(job)
        since = self._add_bids(lines, ledger) if turns else {}
        self._waiting = {}
        while room.jobs and (heads := self._heads(lines, room)):
            party = turns.first({p: job.price for p, job in heads.items()}) if turns else (0, "")
            if (job := heads[party]).unread:
                break
            if not self._fits(job, ledger):
                continue
            lines[party].popleft()
            if job.bid:
                job.bid.until = min(job.bid.until, self._now + BID_GRACE)
                self._kept.append(job.bid)
            elif room.slots > 0 or job.tiny:
                room.jobs, room.slots = room.jobs - 1, room.slots - 1
                room.background -= job.kind.priority < 0
                self.granted[job.kind] += 1
                since.pop(party, None)
                if turns and job.price:
                    kept = (party_of(bid.kind) for bid in ledger.bids if bid in self._kept)
                    waiting = {*heads, *kept}
                    for payer, part in (job.parts or {party: 1.0}).items():
                        turns.serve(payer, job.price * part, {payer, *waiting})
            else:
                break
            for key, cost in job.costs.items():
                self._allowances[key].take(cost)
        self._place_bids(ledger, since, turns or Turns({}, {}, 0.0))

    def closed(self) -> dict[LimitKey, float]:
        """Say when to ask each used-up limit again; infinity means when a job ends.

        Call this once the jobs that were really claimed have been taken from the allowances.
        """
        closed = {}
        for key, actual in self._actual.items():
            allowance = copy(actual)
            kept = [bid for bid in self._kept if key[0] in bid.costs]
            for bid in kept:
                allowance.take(bid.costs[key[0]])
            opens = allowance.opens_at(self.refused.get(key, 1.0))
            if (at := min([opens, *(bid.until for bid in kept)])) > self._now:
                closed[key] = at
        return closed

    def _heads(self, lines: Mapping[Party, deque[Candidate]], room: Room) -> dict[Party, Candidate]:
        """Return each party's next job, after dropping those that can no longer be granted."""
        for line in lines.values():
            while line:
                job = line[0]
                refusing = self.refused.keys() & job.costs.keys()
                if not refusing and (job.bid or job.kind.priority >= 0 or room.background > 0):
                    break
                if (
                    refusing
                    and not (job.bid or job.unread)
                    and all(who == EVERYONE for _, who in refusing)
                ):
                    self._waiting.setdefault(party_of(job.kind), job)
                line.popleft()
        return {party: line[0] for party, line in lines.items() if line}

    def _fits(self, job: Candidate, ledger: Ledger) -> bool:
        """Say whether a job can start now. If not, note the limits that refuse it."""
        closed = [k for k, n in job.costs.items() if self._allowances[k].opens_at(n) > self._now]
        # A job that waits for its own tenant's limit must not hold up a shared one.
        own = [key for key in closed if key[1] != EVERYONE]
        for key in own or closed:
            self.refused[key] = job.costs[key]
            if not own:
                ledger.found_scarce(key[0], self._now)
        return not closed

    def _add_bids(
        self, lines: defaultdict[Party, deque[Candidate]], ledger: Ledger
    ) -> dict[Party, float]:
        """Put the bids for jobs that this worker does not offer in `lines`.

        Workers whose jobs are of one party take turns. Return when this one began to wait for each.
        """
        shares = {_share(job.kind) for line in lines.values() for job in line}
        since: dict[Party, float] = {}
        for bid in sorted(ledger.bids, key=lambda bid: bid.since):
            party = party_of(bid.kind)
            costs = {(name, EVERYONE): cost for name, cost in bid.costs.items()}
            if _share(bid.kind) in shares:
                since.setdefault(party, bid.since)
            elif costs := {key: costs[key] for key in costs.keys() & self._allowances.keys()}:
                place = sum(job.bid is not None for job in lines[party]) + (party in since)
                lines[party].insert(place, Candidate(bid.kind, costs, bid.price, bid=bid))
        return since

    def _place_bids(self, ledger: Ledger, since: Mapping[Party, float], turns: Turns) -> None:
        """In each lane, bid for the refused job that goes next, and for the least served tenant's.

        The second keeps other workers from raising the lane's floor past a tenant that waits.
        """
        waiting, bids = self._waiting, {_share(bid.kind): bid for bid in ledger.bids}
        for kind in self.granted:
            bids.pop(_share(kind), None)
        for lane in grouped(waiting, lambda party: party[0]).values():
            least = min(lane, key=lambda party: turns.usage(party).spent)
            for party in {least, turns.first({party: waiting[party].price for party in lane})}:
                job = waiting[party]
                opens = max(self._allowances[key].opens_at(n) for key, n in job.costs.items())
                until = min(opens, self._now + RECHECK) + BID_GRACE
                costs = {name: cost for (name, who), cost in job.costs.items() if who == EVERYONE}
                began = since.get(party, self._now)
                bids[_share(job.kind)] = Bid(job.kind, costs, job.price, began, until)
        ledger.bids = list(bids.values())


def _share(kind: Kind) -> tuple[str, int, str, str]:
    return kind.queue, kind.priority, kind.task, kind.tenant
