"""A flow's cancel: asked for by a caller, raised in the flow once, and followed by its clean-up."""

from collections.abc import Iterable
from time import monotonic
from types import FrameType

from sooner.flows.order.branches import is_cleaning_up
from sooner.flows.run import CLEANUP_SECONDS


class Cancel:
    def __init__(self) -> None:
        self._since: float | None = None  # when it was asked for, and later when it was raised
        self.raised = False
        self.call = ""  # the key of the sync call at which an earlier run raised it

    def ask(self) -> None:
        self._since = self._since or monotonic()

    def note_raised(self) -> None:
        self._since, self.raised = monotonic(), True

    @property
    def is_due(self) -> bool:
        return self._since is not None and not self.raised

    @property
    def is_out_of_time(self) -> bool:
        return self._since is not None and monotonic() >= self._since + CLEANUP_SECONDS

    def spares(self, frames: Iterable[FrameType]) -> bool:
        """Whether a step that is called from these frames runs first, as it is cleaning up."""
        return not self.is_out_of_time and is_cleaning_up(frames)
