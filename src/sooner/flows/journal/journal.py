"""A flow's journal in memory: which stored entry a call gets, and in what order endings replay."""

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
        self._cursor = 0  # the position of the last ending to reach the flow
        self.load([])

    def forget(self) -> None:
        """Drop the entries. The counts stay, as a step that outlives its run is still stored."""
        with self.lock:
            self.load([])

    def load(self, stored: list[Entry]) -> None:
        """Start afresh from these entries, which are in the order in which they began."""
        self.entries = {entry.key: entry for entry in stored}
        self.unmade = set(stored)  # the stored calls that this run has not made yet
        self.retried = {entry for entry in stored if entry.error and not entry.finished}
        self.has_outside = any(entry.outside or entry.kind == "thread" for entry in stored)
        self.keys: dict[str, Collection[str] | None] = {}  # the key= of each step
        self.origins: set[str] = set()  # of the calls that this run has made
        self._old = OldEntries([entry for entry in stored if not entry.number])
        self._counts: defaultdict[_Identity, int] = defaultdict(int)
        self._made_within: defaultdict[str, list[Entry]] = defaultdict(list)  # by outer step
        self._left_over: defaultdict[str, dict[Entry, None]] = defaultdict(dict)  # by step
        self._by_origin: defaultdict[str, list[Entry]] = defaultdict(list)
        for entry in stored:
            self._by_origin[entry.origin].append(entry)
            if entry.kind == "step" and entry.finished and not entry.scope:
                self._left_over[entry.name][entry] = None
        self._index()
        ended = sorted((entry for entry in stored if entry.position is not None), key=position_of)
        self.replay = OrderedDict.fromkeys(ended)  # the stored endings whose turns are to come
        self._early: set[Entry] = set()  # calls that this run has made sooner than the stored run
        if stored:
            self._number = stored[-1].number
        if ended:
            self._cursor = position_of(ended[0]) - 1
            self._last_position = max(0, position_of(ended[-1]))

    @property
    def head(self) -> Entry | None:
        """The stored ending whose turn is next."""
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
        """Return a call's stored entry. If it has none, give the call a key and return it."""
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
                    self._early.add(found)
            call.made_after = self._cursor
            while not (found or call.key) or call.key in self.entries:
                self._counts[identity] += 1
                call.key = short_hash(repr((identity, self._counts[identity])).encode())
            if call.scope:
                self._made_within[call.scope].append(found or call)
            return found or call

    def _take(self, identity: _Identity, origin: str, early: bool) -> Entry | None:
        """Take an equal stored call: one that followed the same call, or else the first.

        Faster I/O may have brought an `early` call ahead of other branches. So it gets None rather
        than an entry whose own branch has yet to come to it.
        """
        if not (equal := self._equal.get(identity)):
            return None
        found = next((e for e in islice(equal, MAX_COMPARED) if e.origin == origin), equal[0])
        if early and found.origin != origin and found.origin not in self.origins:
            return None
        equal.remove(found)
        return found

    def is_another_threads(self, call: Entry) -> bool:
        """Whether a call would take the entry of a thread that has yet to make its next call."""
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
        """Whether a call that is being cancelled has the entry of a call that is still to come.

        Say that a timeout once stopped a branch in its I/O, and the branch then called `pay()`. If
        the I/O is faster on a resume, the branch may reach an equal call inside the timeout.
        """
        return entry in self._early and self._cursor <= entry.made_after

    def give_back(self, entry: Entry) -> None:
        """Offer an entry again to the next equal call."""
        with self.lock:
            self.unmade.add(entry)
            self._early.discard(entry)
            if entry.number:
                insort(self._equal[self._identity(entry)], entry, key=lambda each: each.number)
            else:
                self._old.give_back(entry)

    def rewind(self, step: Entry) -> None:
        """Before a step is tried again, give back the entries of the steps that it called."""
        with self.lock:
            for entry in reversed(self._made_within.pop(step.key, ())):
                self.give_back(entry)
                self.rewind(entry)

    def left_over(self, step: str) -> list[Entry]:
        """Return the finished calls of a step that this run has not made."""
        with self.lock:
            return list(islice(self._left_over[step], MAX_COMPARED))

    def has_left_over(self, step: str) -> bool:
        return bool(self._left_over[step])

    def committed_later(self, entry: Entry) -> bool:
        """Whether an equal call that this run has not made was committed with its writes."""
        with self.lock:
            equal = islice(self._equal[self._identity(entry)], MAX_COMPARED)
            return any(isinstance(each, Committed) for each in equal)

    def unmade_before(self, ending: Entry, origins: Iterable[str]) -> bool:
        """Whether one of these branches has yet to make a call that once preceded this ending."""
        calls = (call for origin in origins if origin for call in self._by_origin.get(origin, ()))
        return any(call in self.unmade and call.made_after < position_of(ending) for call in calls)

    def began_after(self, entry: Entry) -> bool:
        """Whether a finished step that this run has not called began after this entry ended."""
        with self.lock:
            left = (other for others in self._left_over.values() for other in others)
            return any(other.started_at > (entry.finished_at or 0.0) for other in left)

    def next_position(self) -> int:
        self._last_position += 1
        return self._last_position

    def pass_over(self, entry: Entry) -> None:
        """Take an ending out of the replay."""
        with self.lock:
            self.replay.pop(entry, None)

    def reach(self, entry: Entry) -> bool:
        """Note that an ending reaches the flow now. Return True if it needed a new position."""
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
            name = ""  # its name changes when a message comes
        elif entry.kind == "step" and (keys := self.keys.get(name)) is not None:
            arguments = only(arguments, keys)
        return entry.scope, entry.kind, name, arguments


def position_of(entry: Entry) -> int:
    return entry.position or 0


def began_before_end(one: Entry, other: Entry) -> bool:
    return one.started_at < (other.finished_at or 0.0)
