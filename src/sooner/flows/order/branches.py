"""Where in its flow some code is running: in which step, after which call, and in what block."""

import ast
import inspect
import linecache
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from types import FrameType
from typing import Any

from sooner.store.flows.entries import Entry

# Each asyncio task and each thread of a flow is a branch, with its own value of these.
current_step: ContextVar[Entry | None] = ContextVar("sooner.step", default=None)
origin: ContextVar[str] = ContextVar("sooner.origin", default="")  # stands for its last call


@contextmanager
def within(step: Entry) -> Iterator[None]:
    outer, before = current_step.set(step), origin.set(step.key)
    try:
        yield
    finally:
        origin.reset(before)
        current_step.reset(outer)


def unordered() -> AbstractContextManager[None]:
    """For Sooner's own I/O, whose end takes no place among the flow's endings."""
    return within(Entry("", "step", "", 0, None, 0.0))


def frames_of(coroutine: Any) -> list[FrameType]:
    """Return the frames of a suspended coroutine and of those that it awaits, outermost first."""
    frames = []
    while frame := getattr(coroutine, "cr_frame", None) or getattr(coroutine, "gi_frame", None):
        frames.append(frame)
        coroutine = getattr(coroutine, "cr_await", None) or getattr(coroutine, "gi_yieldfrom", None)
    return frames


def callers() -> Iterator[FrameType]:
    """Yield the frames of this thread's stack, as far out as the job's own function."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") != "sooner.worker.child.attempt":
        yield frame
        frame = frame.f_back


def is_cleaning_up(frames: Iterable[FrameType]) -> bool:
    """Whether any of these is in a `finally` or an `except` block, or is leaving a `with`.

    A cancel that was raised there would skip the very steps that it is meant to let run.
    """
    return any(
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
