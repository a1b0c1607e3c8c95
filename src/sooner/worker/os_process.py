"""A child as the operating system sees it: starting, inspecting, killing and reaping it."""

import math
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple

import psutil


class Vitals(NamedTuple):
    dead: bool
    frozen_seconds: float = 0.0
    memory: int = 0  # Its resident size, in bytes.


class OsProcess:
    """We hold one end of a pipe, `_lifeline`. If we die it closes, and the child kills itself."""

    def __init__(self, *inherited: int) -> None:
        self.socket, theirs = socket.socketpair()
        lifeline, self._lifeline = os.pipe()
        fds = (theirs.fileno(), lifeline)
        try:
            # In a session of its own, the child misses the terminal's Ctrl-C, and it can be killed
            # together with whatever its jobs have started.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "sooner.worker.child", *map(str, fds)],
                stdin=subprocess.DEVNULL,
                pass_fds=(*fds, *inherited),
                start_new_session=True,
            )
        except OSError:
            self.close()
            raise
        finally:
            theirs.close()
            os.close(lifeline)
        self.socket.setblocking(False)
        self.pid = self._process.pid
        self._frozen_since = math.inf
        self._switches = 0  # How often the process had left the CPU, at the last check.

    def vitals(self, now: float) -> Vitals:
        try:
            process = psutil.Process(self.pid)
            status, switches = process.status(), sum(process.num_ctx_switches())
            memory = process.memory_info().rss
        except psutil.NoSuchProcess:
            return Vitals(dead=True)
        if status != psutil.STATUS_STOPPED:
            self._frozen_since = math.inf
        elif switches != self._switches or now < self._frozen_since:
            # It has just stopped, or has run since the last check (as under cpulimit).
            self._frozen_since = now
        self._switches = switches
        return Vitals(status == psutil.STATUS_ZOMBIE, max(0.0, now - self._frozen_since), memory)

    def kill(self) -> None:
        """Send SIGKILL to the child's process group. Dying can take long, so do not wait."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def reap(self) -> str | None:
        """If the process is gone, say how it ended."""
        if (code := self._process.poll()) is None:
            return None
        if code >= 0:
            return f"exited with status {code}"
        return f"was killed by signal {-code} ({signal.strsignal(-code)})"

    def close(self) -> None:
        self.socket.close()
        os.close(self._lifeline)


def reap_orphans(children: set[int], seen: set[int]) -> set[int]:
    """Reap the orphans that jobs leave, as init would. Return the set to pass as `seen` next time.

    A zombie is reaped only when it is seen twice, since user code in this process (an `app.gate`
    check) may have started it, and be about to read its exit status.
    """
    zombies = set()
    for process in psutil.Process().children():
        with suppress(psutil.Error, OSError):
            adopted = os.getpid() == 1 or os.getsid(process.pid) != os.getsid(0)
            if adopted and process.pid not in children and process.status() == psutil.STATUS_ZOMBIE:
                if process.pid in seen:
                    os.waitpid(process.pid, os.WNOHANG)
                else:
                    zombies.add(process.pid)
    return zombies
