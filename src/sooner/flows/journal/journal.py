"""A flow's journal in memory: matching calls to stored entries, and the order of their replay."""

import threading
from bisect import insort
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from itertools import islice

from sooner.flows.journal.arguments import only, short_hash
from sooner.flows.journal.version_2 import OldEntries
from sooner.store.flows.entries import Committed, Entry

MAX_COMPARED = 1000  # the most stored calls that a new call is compared with

_Identity = tuple[str, str, str, str]  # what equal calls share: scope, kind, name and arguments


class Journal:
    """This class does no I/O. Take `lock` to change an entry, as a thread may be storing it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._number = self._last_position = 0
        self._cursor = 0  # the position of the last result or exception that the flow has seen
        self.load([])

    def forget(self) -> None:
        """Free the entries. Keep the counters, as a step that outlives its run is still stored."""
        with self.lock:
            self.load([])

    def load(self, stored: list[Entry]) -> None:
        """Reset the journal to these stored steps and waits, given in the order they began."""
        self.entries = {entry.key: entry for entry in stored}
        self.unmade = set(stored)  # the stored calls that this run has not made yet
        self.retried = {entry for entry in stored if entry.error and not entry.finished}
        self.has_outside = any(entry.outside or entry.kind == "thread" for entry in stored)
        self.keys: dict[str, Collection[str] | None] = {}  # by step: the parameters in key=
        self.origins: set[str] = set()  # for each call of this run, the call that preceded it
        self._old = OldEntries([entry for entry in stored if not entry.number])
        self._counts: defaultdict[_Identity, int] = defaultdict(int)
        # The calls nested in each step; and, by step name, the stored calls not yet repeated.
        self._made_within: defaultdict[str, list[Entry]] = defaultdict(list)
        self._left_over: defaultdict[str, dict[Entry, None]] = defaultdict(dict)
        self._by_origin: defaultdict[str, list[Entry]] = defaultdict(list)
        for entry in stored:
            self._by_origin[entry.origin].append(entry)
            if entry.kind == "step" and entry.finished and not entry.scope:
                self._left_over[entry.name][entry] = None
        self._index()
        ended = sorted((entry for entry in stored if entry.position is not None), key=position_of)
        self.replay = OrderedDict.fromkeys(ended)  # finished calls that are yet to be replayed
        # The calls made earlier in this run than in the stored run, each with the call before it.
        self._early: dict[Entry, str] = {}
        if stored:
            self._number = stored[-1].number
        if ended:
            self._cursor = position_of(ended[0]) - 1
            self._last_position = max(0, position_of(ended[-1]))

    @property
    def head(self) -> Entry | None:
        """The stored call whose result or exception is to be replayed next."""
        with self.lock:
            return next(iter(self.replay), None)

    def find(
        self,
        call: Entry,
        keys: Collection[str] | None = None,
        old_digest: Callable[[], str] | None = None,
        *,
        early: bool = False,
    ) -> Entry:
        """Return what an earlier run stored for a call, or else `call` itself with a new key."""
        with self.lock:
            if call.kind == "step" and self.keys.get(call.name) != keys:
                self.keys[call.name] = keys
                self._index()
            identity = self._identity(call)
            found = self._old.take(call, old_digest) or self._take(identity, call.origin, early)
            self.origins.add(call.origin)
            if found:
                self.unmade.discard(found)
                self._left_over[found.name].pop(found, None)
                if not found.finished:
                    found.origin = call.origin
                if self._cursor < found.made_after:
                    self._early[found] = call.origin
            call.made_after = self._cursor
            while not (found or call.key) or call.key in self.entries:
                self._counts[identity] += 1
                call.key = short_hash(repr((identity, self._counts[identity])).encode())
            if call.scope:
                self._made_within[call.scope].append(found or call)
            return found or call

    def _take(self, identity: _Identity, origin: str, early: bool) -> Entry | None:
        """Remove and return an equal stored call, preferring one with the same preceding call.

        `early` says that faster I/O may have let this call overtake other asyncio tasks. It then
        gets None, rather than the entry of a task that has yet to get that far.
        """
        if not (equal := self._equal.get(identity)):
            return None
        found = next((e for e in islice(equal, MAX_COMPARED) if e.origin == origin), equal[0])
        if early and found.origin != origin and found.origin not in self.origins:
            return None
        equal.remove(found)
        return found

    def is_another_threads(self, call: Entry) -> bool:
        """Whether the stored result that `call` matches belongs to another, slower thread."""
        with self.lock:
            equal = islice(self._equal.get(self._identity(call), ()), MAX_COMPARED)
            if not (origins := [each.origin for each in equal]) or call.origin in origins:
                return False
            before = self.entries.get(origins[0].removesuffix(" raised"))
            return bool(before and before.outside) and origins[0] not in self.origins

    def add(self, entry: Entry) -> None:
        self._number += 1
        entry.number, self.entries[entry.key] = self._number, entry

    def is_premature(self, entry: Entry) -> bool:
        """Whether a call that is being cancelled took the stored result of a later, equal call.

        Say that the first run timed out in I/O, and then called `pay()`. If the I/O is faster on a
        resume, the flow may reach another `pay()` inside the timeout, and match that stored call.
        """
        return entry in self._early and self._cursor <= entry.made_after

    def give_back(self, entry: Entry) -> str:
        """Free a stored call for the next equal call. Return what preceded it in this run."""
        with self.lock:
            self.unmade.add(entry)
            if entry.number:
                insort(self._equal[self._identity(entry)], entry, key=lambda each: each.number)
            else:
                self._old.give_back(entry)
            return self._early.pop(entry, entry.origin)

    def rewind(self, step: Entry) -> None:
        """Before a step is retried, let the steps nested in it reuse their stored results."""
        with self.lock:
            for entry in reversed(self._made_within.pop(step.key, ())):
                self.give_back(entry)
                self.rewind(entry)

    def left_over(self, step: str) -> list[Entry]:
        """Return the calls of a step that earlier runs finished and this run has not repeated."""
        with self.lock:
            return list(islice(self._left_over[step], MAX_COMPARED))

    def has_left_over(self, step: str) -> bool:
        return bool(self._left_over[step])

    def committed_later(self, entry: Entry) -> bool:
        """Whether a later, equal call of this step was committed in the user's own transaction."""
        with self.lock:
            equal = islice(self._equal[self._identity(entry)], MAX_COMPARED)
            return any(isinstance(each, Committed) for each in equal)

    def unmade_before(self, ending: Entry, origins: Iterable[str]) -> bool:
        """Whether one of these tasks has yet to repeat a call it made before `ending` finished.

        Each of `origins` identifies an asyncio task by the last step or wait that it called.
        """
        calls = (call for origin in origins if origin for call in self._by_origin.get(origin, ()))
        return any(call in self.unmade and call.made_after < position_of(ending) for call in calls)

    def began_after(self, entry: Entry) -> bool:
        """Whether an earlier run finished a step, not yet repeated, begun after `entry` ended."""
        with self.lock:
            left = (other for others in self._left_over.values() for other in others)
            return any(other.started_at > (entry.finished_at or 0.0) for other in left)

    def next_position(self) -> int:
        self._last_position += 1
        return self._last_position

    def pass_over(self, entry: Entry) -> None:
        """Remove a call from the queue of stored outcomes that are waiting to be replayed."""
        with self.lock:
            self.replay.pop(entry, None)

    def reach(self, entry: Entry) -> bool:
        """Note that the flow now sees a call's outcome. True if its place in the order is new."""
        self.pass_over(entry)
        if moved := entry.position is None or entry.position <= self._cursor:
            entry.position = self.next_position()
        self._cursor = position_of(entry)
        return moved

    def _index(self) -> None:
        self._equal: defaultdict[_Identity, deque[Entry]] = defaultdict(deque)
        for entry in self.entries.values():
            if entry.number and entry in self.unmade:
                self._equal[self._identity(entry)].append(entry)

    def _identity(self, entry: Entry) -> _Identity:
        name, arguments = entry.name, entry.arguments or ""
        if entry.kind == "receive":
            name = ""  # a receive's stored name changes to that of the message it gets
        elif entry.kind == "step" and (keys := self.keys.get(name)) is not None:
            arguments = only(arguments, keys)
        return entry.scope, entry.kind, name, arguments


def position_of(entry: Entry) -> int:
    return entry.position or 0


def began_before_end(one: Entry, other: Entry) -> bool:
    return one.started_at < (other.finished_at or 0.0)
