"""A flow's cancel: asked for by a caller, raised in the flow once, and followed by its clean-up."""

import ast
import linecache
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from time import monotonic
from types import FrameType

from sooner.flows.run import CLEANUP_SECONDS


class Cancel:
    def __init__(self) -> None:
        self._since: float | None = None  # when the cancel was requested; later, when it was raised
        self.raised = False
        self.call = ""  # the key of the sync call at which an earlier run raised the cancel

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

    def must_wait(self, frames: Iterable[FrameType]) -> bool:
        """Whether to delay a cancel, as the user's code is in a `finally`, `except` or `__exit__`.

        A cancel that was raised there would skip the very clean-up that it is meant to let run.
        """
        return not self.is_out_of_time and any(
            frame.f_code.co_name in ("__exit__", "__aexit__")
            or frame.f_lineno in _clean_up_lines(frame.f_code.co_filename)
            for frame in frames
            if frame.f_globals.get("__name__", "").partition(".")[0] not in ("sooner", "asyncio")
        )


@lru_cache(maxsize=128)
def _clean_up_lines(file: str) -> set[int]:
    lines: set[int] = set()
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
            if isinstance(node, ast.Try | ast.TryStar):
                blocks: list[ast.stmt | ast.ExceptHandler] = [*node.handlers, *node.finalbody]
                for block in blocks:
                    lines.update(range(block.lineno, (block.end_lineno or 0) + 1))
    return lines
