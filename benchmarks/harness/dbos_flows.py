"""The flows of `flows.py` on DBOS, in its own environment: python dbos_flows.py URL STEPS MESSAGES.

Its workflows wait on threads of the process that sends to them, which is its quickest arrangement.
"""

import json
import random
import sys
import time

from dbos import DBOS

url, steps, messages = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
url = url if "://" in url else f"sqlite:///{url}"
DBOS(config={"name": "flows", "system_database_url": url, "log_level": "ERROR"})


@DBOS.step()
def work(n: int) -> int:
    return n


@DBOS.workflow()
def count(steps: int) -> float:
    began = time.perf_counter()
    for n in range(steps):
        assert work(n) == n
    return time.perf_counter() - began


@DBOS.workflow()
def listen() -> float:
    DBOS.recv("go", timeout_seconds=3600)
    return time.time()


DBOS.launch()
count(10)
seconds, delays = count(steps), []
for _ in range(messages):
    handle = DBOS.start_workflow(listen)
    time.sleep(random.uniform(0.05, 0.1))
    sent_at = time.time()
    DBOS.send(handle.workflow_id, None, "go")
    delays.append(handle.get_result(polling_interval_sec=0.05) - sent_at)
DBOS.destroy()
print(json.dumps({"seconds": seconds, "delays": delays}))
