"""Restarting a worker when its code changes, for development."""

import multiprocessing
import os
import signal
import sys
import threading
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from sooner.errors import InvalidInput, SoonerError
from sooner.support.text import printable
from sooner.worker.config import WorkerConfig
from sooner.worker.process import QUIT_SECONDS
from sooner.worker.supervisor import run_worker


def run_reloading(reference: str, config: WorkerConfig, url: str | None) -> None:
    """Run a worker, and restart it when a Python file changes, even if it failed to start."""
    try:
        import watchfiles
    except ImportError as error:
        raise SoonerError(f"--reload needs Sooner's 'reload' extra: {error}") from error
    if config.burst:
        raise InvalidInput("--reload runs until it is stopped, so it cannot be given with --burst")
    watchfiles.run_process(
        *_folders(reference),
        target=_run,
        args=(reference, config, url),
        watch_filter=watchfiles.PythonFilter(),
        callback=lambda changes: _say(f"{min(path for _, path in changes)} changed: reloading"),
        sigint_timeout=int(config.grace + QUIT_SECONDS),
        ignore_permission_denied=True,
    )


def _folders(reference: str) -> set[Path]:
    """Return the current folder, and the app's package if that is elsewhere."""
    folders = {Path.cwd()}
    with suppress(ImportError, ValueError):
        spec = find_spec(reference.partition(":")[0].partition(".")[0])
        folders |= {Path(each) for each in (spec and spec.submodule_search_locations) or ()}
    return folders


def _run(reference: str, config: WorkerConfig, url: str | None) -> None:
    threading.Thread(target=_stop_with_watcher, daemon=True).start()
    try:
        with suppress(KeyboardInterrupt):  # A file may change while the worker is still starting.
            run_worker(reference, config, url)
    except SoonerError as error:
        _say(f"Error: {error}\nWaiting for a file to change.")


def _stop_with_watcher() -> None:
    """Stop this worker if its file-watching parent dies, or it would go on running old code."""
    if watcher := multiprocessing.parent_process():
        watcher.join()
        os.kill(os.getpid(), signal.SIGTERM)


def _say(text: str) -> None:
    print(printable(text, lines=True), file=sys.stderr, flush=True)
