"""A flow's journal, as one run reads it and adds to it: which entry a call has, and their order."""

import math
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from itertools import islice

from sooner.flows.journal.arguments import by_name, short_hash
from sooner.flows.journal.version_2 import OldEntries
from sooner.store.flows.entries import Committed, Entry

MAX_COMPARED = 1000  # equal calls, among which one of the same branch is looked for

_Series = tuple[str, str, str, str]  # a scope, a kind, a name, and what tells its calls apart


class Journal:
    """It does no I/O. Hold `lock` to change an entry, since another thread may be storing it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.entries: dict[str, Entry] = {}
        self.unasked = 0  # stored entries whose calls this run has not made
        self.keyed: dict[str, Collection[str]] = {}  # the steps that have a key=
        self.head: Entry | None = None  # the stored ending whose turn is next
        self.retried: set[Entry] = set()  # calls whose exceptions ended the last attempt
        self.has_outside = False  # an earlier run had branches that waited outside steps
        self._old: OldEntries | None = None
        self._series: defaultdict[_Series, deque[Entry]] = defaultdict(deque)
        self._counts: defaultdict[_Series, int] = defaultdict(int)
        self._left_over: defaultdict[str, dict[Entry, None]] = defaultdict(dict)  # by step
        self._by_origin: defaultdict[str, list[Entry]] = defaultdict(list)  # the stored calls
        self._passed: set[str] = set()  # the origins from which this run has made calls
        self._asked: set[Entry] = set()
        self._within: defaultdict[str, dict[Entry, None]] = defaultdict(dict)  # those, by scope
        self._replay: deque[Entry] = deque()
        self._to_replay: set[Entry] = set()
        self._skipped: dict[Entry, Entry] = {}  # each with the ending that went ahead of it
        self._number = self._last_position = 0
        self._cursor = -math.inf  # the position of the last ending to reach the flow

    def load(self, stored: list[Entry]) -> None:
        self.entries, self.unasked = {entry.key: entry for entry in stored}, len(stored)
        self.retried = {entry for entry in stored if entry.error and not entry.finished}
        self.has_outside = any(entry.outside or entry.kind == "thread" for entry in stored)
        if old := [entry for entry in stored if not entry.number]:
            self._old = OldEntries(old)
        for entry in stored[len(old) :]:
            self._series[_series_of(entry)].append(entry)
        for entry in stored:
            if entry.origin:
                self._by_origin[entry.origin].append(entry)
            if entry.kind == "step" and entry.finished_at and not entry.scope:
                self._left_over[entry.name][entry] = None
        if ended := sorted([e for e in stored if e.position is not None], key=position_of):
            self._replay, self._to_replay, self.head = deque(ended), set(ended), ended[0]
            self._last_position = max(0, position_of(ended[-1]))
        self._number = stored[-1].number if stored else 0

    def find(
        self,
        call: Entry,
        keys: Collection[str] | None = None,
        old_digest: Callable[[], str] | None = None,
        *,
        early: bool = False,
    ) -> Entry:
        """Return a call's stored entry, or else the call itself, with a key of its own.

        Equal calls get their entries in turn, but one that followed the same call goes first.
        One that may be `early` leaves alone the entries that other branches may yet come to.
        """
        with self.lock:
            series = _series_of(call)
            if keys is not None:
                self._index_by(call.name, keys)
                series = (call.scope, f"step {keys}", call.name, call.arguments or "")
            # Of equal calls, those that 0.2 stored were made first.
            found = self._old.take(call, old_digest) if self._old else None
            if found is None and (stored := self._series.get(series)):
                found = self._take(stored, call, early)
            self._passed.add(call.origin)
            if found:
                self.unasked -= 1
                self._ask(found)
                if not found.finished:  # it is this branch's from now on
                    found.origin = call.origin
                self._left_over[found.name].pop(found, None)
                return found
            while not call.key or call.key in self.entries:
                self._counts[series] += 1
                call.key = short_hash(repr((series, self._counts[series])).encode())
            return call

    def add(self, entry: Entry) -> None:
        self._number += 1
        entry.number, self.entries[entry.key] = self._number, entry
        self._ask(entry)

    def left_over(self, step: str) -> list[Entry]:
        """Return the finished calls of a step that this run has not made."""
        with self.lock:
            return list(islice(self._left_over[step], MAX_COMPARED))

    def committed_later(self, entry: Entry) -> bool:
        """Whether an equal call that this run has not made was committed with its writes."""
        keys = self.keyed.get(entry.name)

        def identity(call: Entry) -> str | None:
            given = call.arguments
            return given if keys is None else _only(by_name(given or "").items(), keys)

        committed = (e for e in self.left_over(entry.name) if isinstance(e, Committed))
        return identity(entry) in map(identity, committed)

    def unmade_before(self, ending: Entry, origins: Iterable[str]) -> bool:
        """Whether a call that followed one of these, and began before this ending, is unmade."""
        with self.lock:
            calls = (call for origin in origins for call in self._by_origin.get(origin, ()))
            ended_at = ending.finished_at or 0.0
            return any(call not in self._asked and call.started_at < ended_at for call in calls)

    def has_left_over(self, step: str) -> bool:
        return bool(self._left_over[step])

    def give_back(self, entry: Entry) -> None:
        """Leave a stored entry for a later, equal call."""
        with self.lock:
            self.unasked += 1
            self._asked.discard(entry)
            self._series[_series_of(entry)].appendleft(entry)
            self.keyed.pop(entry.name, None)

    def rewind(self, scope: str) -> None:
        """Let a step that is tried again find the steps within it that it has already called."""
        with self.lock:
            for entry in [each for each in self._within[scope] if each in self._asked]:
                self._asked.discard(entry)
                if self._old and not entry.number:
                    self._old.put_back(entry)
                else:
                    self._series[_series_of(entry)].append(entry)
                self.keyed.pop(entry.name, None)
                self.rewind(entry.key)

    def clear(self) -> None:
        """Let go of the entries now, as the flow's objects refer to each other."""
        with self.lock:
            self.entries, self._asked = {}, set()
            self._series.clear()
            self._by_origin.clear()

    def began_after(self, entry: Entry) -> bool:
        """Whether a finished step that this run has not called began after this one had ended."""
        with self.lock:
            left = (other for others in self._left_over.values() for other in others)
            return any(other.started_at > (entry.finished_at or 0.0) for other in left)

    def replays(self, entry: Entry) -> bool:
        """Whether it is a stored ending whose turn has yet to come."""
        return entry in self._to_replay

    def to_replay(self) -> list[Entry]:
        with self.lock:
            return [entry for entry in self._replay if entry in self._to_replay]

    def next_position(self) -> int:
        self._last_position += 1
        return self._last_position

    def skip_to(self, entry: Entry) -> None:
        """Pass over the endings before this one, as the flow no longer makes their calls."""
        with self.lock:
            while (head := self.head) is not entry and head is not None:
                self._skipped[head] = entry
                self.pass_over(head)

    def overtaken_by(self, entry: Entry) -> Entry | None:
        """Return the ending that has gone ahead of this one, if the two calls once ran together."""
        other = self._skipped.pop(entry, None)
        return other if other and other.started_at < (entry.finished_at or 0.0) else None

    def pass_over(self, entry: Entry) -> None:
        """Take an ending out of the replay."""
        with self.lock:
            self._to_replay.discard(entry)
            while self._replay and self._replay[0] not in self._to_replay:
                self._replay.popleft()
            self.head = self._replay[0] if self._replay else None

    def reach(self, entry: Entry) -> bool:
        """Note that an ending reaches the flow now. Return True if it needed a new position."""
        with self.lock:
            self.pass_over(entry)
            if moved := entry.position is None or entry.position <= self._cursor:
                entry.position = self.next_position()
            self._cursor = position_of(entry)
            return moved

    def _ask(self, entry: Entry) -> None:
        self._asked.add(entry)
        if entry.scope:
            self._within[entry.scope][entry] = None

    def _take(self, stored: deque[Entry], call: Entry, early: bool) -> Entry | None:
        while stored:
            found = stored[0]
            if found.origin != call.origin:
                same = (each for each in islice(stored, MAX_COMPARED) if each.origin == call.origin)
                found = next(same, found)
                if early and found.origin != call.origin and found.origin not in self._passed:
                    return None
            stored.remove(found)
            if found not in self._asked:
                return found
        return None

    def _index_by(self, step: str, keys: Collection[str]) -> None:
        if self.keyed.get(step) == keys:
            return
        self.keyed[step] = keys
        for entry in self.entries.values():
            if entry.name == step and entry.kind == "step" and entry.number:
                identity = _only(by_name(entry.arguments or "").items(), keys)
                self._series[entry.scope, f"step {keys}", step, identity].append(entry)


def position_of(entry: Entry) -> int:
    return entry.position or 0


def _series_of(entry: Entry) -> _Series:
    name = "" if entry.kind == "receive" else entry.name  # which changes once a message has come
    return entry.scope, entry.kind, name, entry.arguments or ""


def _only(digests: Iterable[tuple[str, str]], names: Collection[str]) -> str:
    return " ".join(f"{name}={digest}" for name, digest in digests if name in names)
