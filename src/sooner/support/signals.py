"""Making TERM end a container's first process, as it ends any other."""

import os
import signal


def obey_term_as_init() -> None:
    """The kernel drops any signal for which pid 1 has no handler, so install one that exits.

    Call this before importing an app. A command that stops gracefully replaces the handler later.
    """
    if os.getpid() == 1 and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
