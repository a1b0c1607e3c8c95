"""Deciding which failed calls a retry may make again: those to which the flow has not reacted.

A flow reacts to an exception by beginning another call, such as a clean-up step. The same rule
holds for the calls within a step, whose scope is that step's key. The flow's own scope is "".
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import count

from sooner.client.control_flow import ControlFlow
from sooner.flows.journal.journal import Journal
from sooner.store.flows.entries import Entry

_RAISED_BY = "_sooner_call"  # an exception's attribute: the key of the call that raised it
_HANDLED = "_sooner_handled"  # an exception's attribute: a call began while it was being handled


class Reactions:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.tick = count(1).__next__  # a logical clock for calls and exceptions
        # By enclosing step, the tick at which the flow saw each exception, timer or cancel, or inf.
        self._seen_at: defaultdict[str, dict[Entry, float]] = defaultdict(dict)
        # By enclosing step, the tick of the latest call.
        self._called_at: defaultdict[str, float] = defaultdict(float)
        self._known_until = 0.0  # the flow has reacted to exceptions that it saw before this tick

    def began(self, scope: str, handling: BaseException | None, isolated_since: float) -> None:
        """Note that a step or wait began. A retry must not rerun a failed step that led to it.

        Any exception that was already raised in the flow may have led to it, but for one case.
        An asyncio task that starts no other task cannot know what other tasks raised after it was
        made, at `isolated_since`. So a retry may rerun a failed branch of a `gather`, even if a
        semaphore has since let another branch begin.
        """
        now = self._called_at[scope] = self.tick()
        if not scope:
            known_until = now if handling else min(now, isolated_since)
            self._known_until = max(self._known_until, known_until)
            if handling is not None:
                vars(handling)[_HANDLED] = True

    def stored(self, entry: Entry) -> None:
        """Note that a step's exception is stored, but has not yet been raised in the flow."""
        self._seen_at[entry.scope][entry] = math.inf

    def saw(self, entry: Entry, error: BaseException | None = None) -> None:
        """Note when the flow saw an exception, timer or cancel, and tag `error` with its call."""
        self._seen_at[entry.scope][entry] = self.tick()
        if error is not None:
            vars(error)[_RAISED_BY] = entry.key

    def final_cause(self, error: BaseException) -> Entry | None:
        """Return the failed call behind `error`, if the flow has since made calls in response."""
        causes = self.causes(error, with_context=isinstance(error, ControlFlow))
        return next(filter(self.has_reacted_to, causes), None)

    def cleaned_up_after(self, error: BaseException) -> bool:
        """Whether code outside steps raised `error`, and the flow called steps while handling it.

        A retry might not raise it again, and would then go on as if there had been no clean-up.
        """
        errors = (error, error.__cause__, error.__context__)
        handled = any(_HANDLED in vars(each) for each in errors if each is not None)
        return handled and not any(self.causes(error))

    def to_undo(self, error: BaseException | None, scope: str) -> list[Entry]:
        """Return the calls that a retry should repeat, after `error` (None for a cancel)."""
        # A step's exception may have as its context one that the flow around it is handling.
        causes = (entry for entry in self.causes(error) if entry.scope == scope)
        undone = [entry for entry in causes if not self.has_reacted_to(entry)]
        undo_all = error is None or bool(undone)
        for entry, at in list(self._seen_at.pop(scope, {}).items()):
            if at > self._called_at[scope] and (undo_all or entry.interrupted or at == math.inf):
                undone.append(entry)
        return undone

    def has_reacted_to(self, entry: Entry) -> bool:
        seen_at = self._seen_at[entry.scope].get(entry, -1)
        is_flows_error = bool(entry.error) and not entry.scope
        # If this run has made no call since the exception, only an earlier run can have reacted.
        if seen_at > self._called_at[entry.scope]:
            return is_flows_error and self._journal.began_after(entry)
        own_branch_went_on = f"{entry.key} raised" in self._journal.origins
        return not is_flows_error or own_branch_went_on or seen_at < self._known_until

    def causes(self, error: BaseException | None, *, with_context: bool = True) -> Iterator[Entry]:
        """Yield the steps and waits that raised `error`, or an exception that it wraps."""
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
                errors.append(each.__cause__ or (each.__context__ if with_context else None))
