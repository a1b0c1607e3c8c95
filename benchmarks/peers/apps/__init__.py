"""The same tasks in each queue. A module here is imported in its own queue's environment.

Each has `unsettled()`, the number of started jobs whose end its store has yet to record, and maps
from a task's name to a function: `enqueue` and, if the queue has them, `aenqueue` and
`enqueue_many`. Any of these may be async. A module may also have `connect()` and `new_loop()`.
"""

import json
import os
import sys
from typing import Any

URL = os.environ["BENCHMARK_URL"]
SHOP_TASKS = os.environ.get("BENCHMARK_SHOP_TASKS", "").split()
TENANTS = "BENCHMARK_TENANTS" in os.environ  # `limited` is wanted: job n is of tenant n


def settings() -> dict[str, Any]:
    """Read `name=value` arguments, for a worker that has no command line of its own."""
    return {name: json.loads(value) for name, value in (each.split("=") for each in sys.argv[1:])}
