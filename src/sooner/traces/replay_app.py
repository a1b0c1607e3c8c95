"""The app that a replay's workers load, in the replay's temporary folder."""

import os
from pathlib import Path

from sooner.traces.stand_ins import stand_ins

app = stand_ins(os.environ["SOONER_URL"]).app


@app.on_startup
def report_ready() -> None:
    Path(f"ready-{os.getpid()}").touch()
