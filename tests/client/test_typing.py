"""What a type checker makes of a user's program."""

import subprocess
import sys

PROGRAM = """\
from typing import assert_type
import sooner

app = sooner.App()

@app.task(retries=3, size=lambda path, pixels: pixels)
def resize(path: str, pixels: int) -> str: return path

@app.task
async def fetch(url: str) -> bytes: return b""

@app.batched(max_size=8)
def embed(texts: list[str]) -> list[float]: return []

@app.batched()
async def score(texts: list[str]) -> list[int | Exception]: return []

async def main() -> None:
    assert_type(embed.enqueue("text"), sooner.Job[float])
    assert_type(score.using(priority=1).enqueue("text").result(), int)
    embed(["a", "b"])
    embed.enqueue(["text"])  # wrong
    assert_type(resize.enqueue("a.jpg", 1), sooner.Job[str])
    assert_type(resize("a.jpg", 1), str)
    assert_type(resize.using(priority=1).enqueue("a.jpg", pixels=1).result(), str)
    assert_type(await (await fetch.aenqueue("u")).aresult(), bytes)
    assert_type(await fetch("u"), bytes)
    resize.using(after=resize.enqueue("a.jpg", 1)).using(after=["id", fetch.enqueue("u")])
    resize.enqueue("a.jpg", "big")  # wrong
    resize.using(priority=1).enqueue("a.jpg")  # wrong
    resize.using(priority="high")  # wrong
    await fetch.aenqueue(5)  # wrong
    app.task(retrys=3)  # wrong
"""


# Most of mypy's time would go on the store, its drivers and numpy, which no user's types involve.
CONFIG = """\
[mypy]
strict = True
cache_dir = /dev/null
follow_imports = skip

[mypy-sooner,sooner.errors,sooner.client.*,sooner.core.*,sooner.codec.values]
follow_imports = silent
"""


def test_wrong_calls_fail_mypy_and_right_ones_keep_their_types(tmp_path):
    (path := tmp_path / "shop.py").write_text(PROGRAM)
    (config := tmp_path / "mypy.ini").write_text(CONFIG)
    # In this process, mypy would change the recursion limit and the collector for later tests.
    command = [sys.executable, "-m", "mypy", "--config-file", config, path]
    report = subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout
    flagged = {int(line.split(":")[1]) for line in report.splitlines() if ": error:" in line}
    wrong = {at for at, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert flagged == wrong, report
