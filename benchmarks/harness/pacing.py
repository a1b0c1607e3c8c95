"""A producer at a steady rate. Peers' environments import this, so it needs no other library."""

import time
from collections.abc import Callable, MutableSequence


def send(enqueue: Callable[[int], object], sent: MutableSequence[float], rate: float) -> None:
    """Enqueue one job for each place in `sent`, and note there when its enqueue began."""
    began = time.monotonic()
    for number in range(len(sent)):
        time.sleep(max(0.0, began + number / rate - time.monotonic()))
        sent[number] = time.monotonic()
        enqueue(number)
