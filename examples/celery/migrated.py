"""The same tasks on Sooner alone: python migrated.py; sooner worker migrated:app"""

import time

import sooner

app = sooner.App()


@app.task
def email(address: str) -> None:
    time.sleep(0.01)


@app.task(size=lambda rows: rows)
def export(rows: int) -> None:
    time.sleep(rows / 100_000)


if __name__ == "__main__":
    done = export.enqueue(30_000)
    email.using(after=[done]).enqueue("ada@example.com")
