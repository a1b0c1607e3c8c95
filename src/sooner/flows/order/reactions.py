"""Which of a flow's exceptions a retry may undo: those after which the flow began no other call."""

import math
from collections import defaultdict
from collections.abc import Iterator
from time import monotonic

from sooner.client.control_flow import ControlFlow
from sooner.flows.journal.journal import Journal
from sooner.flows.journal.version_2 import raised_before
from sooner.flows.order.branches import origin
from sooner.store.flows.entries import Entry

_RAISED_BY = "_sooner_call"  # on an exception: the key of the entry that raised it in the flow
_HANDLED = "_sooner_handled"  # on an exception: the flow began a call while handling it


class Reactions:
    """A step's body is followed as the flow's is, under the step's key as its scope."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._unanswered: defaultdict[str, list[Entry]] = defaultdict(list)  # by scope
        self._unseen: set[Entry] = set()
        self._passed_by: dict[Entry, float] = {}  # steps' exceptions, and when each was seen

    def began(self, scope: str, handling: BaseException | None, leaf_since: float) -> None:
        """Note a call, which may be the flow's answer to anything that it has seen.

        But a task that was there before a step raised, and that waits for no other task, has not
        heard of it. In a pool, such a task makes its call because the failure has freed a place.
        """
        if not scope and (handling or leaf_since == math.inf):
            self._passed_by.clear()
        elif not scope:
            heard = origin.get().removesuffix(" raised")
            self._passed_by = {
                entry: at
                for entry, at in self._passed_by.items()
                if leaf_since < at and entry.key != heard
            }
        self._unanswered.pop(scope, None)
        if handling is not None and not scope:
            vars(handling)[_HANDLED] = True

    def stored(self, entry: Entry) -> None:
        """Note an exception that has yet to reach the flow."""
        self._unseen.add(entry)

    def saw(self, entry: Entry, error: BaseException | None = None) -> None:
        """Note that an exception, a timer or a cancel has reached the flow."""
        self._unseen.discard(entry)
        self._unanswered[entry.scope].append(entry)
        if error is not None:
            vars(error)[_RAISED_BY] = entry.key
            if entry.error and not entry.scope:
                self._passed_by[entry] = monotonic()

    def answered(self, error: BaseException) -> Entry | None:
        """Return the call that `error` comes from, if the flow has reacted to its exception."""
        causes = self._causes(error, while_handling=isinstance(error, ControlFlow))
        return next((entry for entry in causes if self._is_answered(entry)), None)

    def cleaned_up_after(self, error: BaseException) -> bool:
        """Whether an error of the flow's own code ends the run, and calls were made on its way out.

        A retry might not raise it again, and would then go on as if they had never been made.
        """
        errors = (error, error.__cause__, error.__context__)
        handled = any(_HANDLED in vars(each) for each in errors if each is not None)
        return handled and not any(self._causes(error, while_handling=True))

    def raised_under_0_2(self, error: BaseException, attempt: int) -> bool:
        causes = self._causes(error, while_handling=True)
        return any(raised_before(e, attempt) and not self._is_answered(e) for e in causes)

    def to_undo(self, error: BaseException | None, scope: str = "") -> list[Entry]:
        """Return the endings to forget when `error` ends a scope. None stands for a cancel."""
        causes = [] if error is None else list(self._causes(error, while_handling=True))
        undone = [entry for entry in self._unseen if entry.scope == scope]
        undone += [entry for entry in causes if not self._is_answered(entry)]
        everything = error is None or not all(map(self._is_answered, causes))
        return undone + [e for e in self._unanswered.pop(scope, ()) if everything or e.interrupted]

    def _is_answered(self, entry: Entry) -> bool:
        if entry not in self._unanswered[entry.scope]:
            return entry not in self._passed_by
        return bool(entry.error) and not entry.scope and self._journal.began_after(entry)

    def _causes(self, error: BaseException | None, *, while_handling: bool) -> Iterator[Entry]:
        """Yield the nearest calls whose exceptions this one is, holds, or was raised from."""
        errors, visited = [error], set()
        for each in errors:  # the loop also visits what it appends
            if each is None or id(each) in visited:
                continue
            visited.add(id(each))
            if entry := self._journal.entries.get(vars(each).get(_RAISED_BY, "")):
                yield entry
            elif isinstance(each, BaseExceptionGroup):
                errors += each.exceptions
            else:
                errors.append(each.__cause__ or (each.__context__ if while_handling else None))
