"""The app that a replay's workers load, in the replay's temporary folder."""

import os
import stat
import threading
from pathlib import Path

from sooner.traces.harness.fake_tasks import fake_app

_keys, _auto = map(int, os.environ["SOONER_REPLAY_KEYS"].split())
app = fake_app(os.environ["SOONER_URL"], _keys, bool(_auto))


@app.on_startup
def report_ready() -> None:
    Path(f"ready-{os.getpid()}").touch()


def _end_with_the_replay() -> None:
    os.read(0, 1)
    os._exit(1)


# The replay holds a pipe to the supervisor's standard input, which closes even after `kill -9`.
if stat.S_ISFIFO(os.fstat(0).st_mode):
    threading.Thread(target=_end_with_the_replay, daemon=True).start()
