"""huey, on SQLite or Redis."""

from huey import RedisHuey, SqliteHuey

from benchmarks.harness.stamps import mark, nap
from benchmarks.peers.apps import SHOP_TASKS, URL

app = RedisHuey(url=URL) if URL.startswith("redis:") else SqliteHuey(filename=URL, fsync=True)
enqueue = {"mark": app.task()(mark)} | dict.fromkeys(SHOP_TASKS, app.task()(nap))


def unsettled() -> int:
    return 0  # huey deletes a job before it runs it
