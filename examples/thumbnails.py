"""Make thumbnails, then a gallery of them.

In this folder, run `sooner worker thumbnails:app`, and beside it `python thumbnails.py`.
"""

import time

import sooner

app = sooner.App()


@app.task(size=lambda name, pixels: pixels)
def resize(name: str, pixels: int) -> str:
    time.sleep(pixels / 1e8)  # stands for the real work
    return f"small-{name}"


@app.task
def gallery() -> list[str]:
    return [parent.result() for parent in sooner.current_job().parents()]


if __name__ == "__main__":
    photos = [("poster.jpg", 48_000_000), ("cat.jpg", 2_000_000), ("icon.png", 4_096)]
    job = gallery.using(after=resize.enqueue_many(photos)).enqueue()
    print(job.result(timeout=60))
    print(job.why())
