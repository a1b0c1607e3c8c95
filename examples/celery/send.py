"""Send a mix of short and long tasks to one of the Celery apps: python send.py shadow 200"""

import importlib
import sys
import time

shop = importlib.import_module(sys.argv[1])
for number in range(int(sys.argv[2])):
    if number % 4:
        shop.email.delay(f"user{number}@example.com")
    else:
        shop.export.delay(30_000)
    time.sleep(0.025)
