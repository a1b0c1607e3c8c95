"""The app of `benchmarks.server`."""

import sooner
from benchmarks.harness.stamps import mark

app = sooner.App()
plain = app.task(name="plain")(mark)
tenanted = app.task(name="tenanted", tenant=lambda number: number % 19)(mark)
limited = app.task(name="limited", concurrency=8, rate="1000/s")(mark)
locked = app.task(name="locked", lock=lambda number: str(number % 47))(mark)
delayed = app.task(name="delayed")(mark)
