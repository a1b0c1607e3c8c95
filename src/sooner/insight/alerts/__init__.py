"""What holds jobs at this moment, worst first, each with its way out.

A cause is a function from `Facts` to alerts, listed in `CAUSES`. Commands are in backticks.
"""

from collections.abc import Callable, Iterator
from typing import get_args

from sooner.insight.alerts import jobs, workers
from sooner.insight.alerts.facts import Alert, Facts, Severity

__all__ = ["CAUSES", "Alert", "Facts", "alerts"]

# Among alerts of one severity, the earlier cause is the worse.
CAUSES: dict[str, Callable[[Facts], Iterator[Alert]]] = {
    "no_worker": workers.no_worker,
    "silent_worker": workers.silent_worker,
    "unserved": workers.unserved,
    "refused": workers.refused,
    "abandoned": workers.abandoned,
    "stopping_worker": workers.stopping_worker,
    "paused": jobs.paused,
    "gate": jobs.gate,
    "failing": jobs.failing,
    "overrun": jobs.overrun,
    "limit": jobs.limit,
    "backlog": jobs.backlog,
    "put_off": jobs.put_off,
    "one_tenant": jobs.one_tenant,
}


def alerts(facts: Facts) -> list[Alert]:
    found = [alert for cause in CAUSES.values() for alert in cause(facts)]
    severities, causes = get_args(Severity), list(CAUSES)
    return sorted(
        found, key=lambda a: (severities.index(a.severity), causes.index(a.cause), -a.jobs)
    )
