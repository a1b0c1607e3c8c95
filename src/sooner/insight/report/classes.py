"""Groups queues into classes, so that a fleet's per-node queues make one row."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from sooner.insight.report.ledger import LedgerLine

UUID = "[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_NODE_ID = re.compile(
    rf"{UUID}|(?<![a-z0-9])(?=[a-f]*\d)[0-9a-f]{{8,}}(?![a-z0-9])"  # a UUID or a hash
    r"|(?<![a-z])(node|host|worker|server|ip)([-_.:]?)\d+(?:[-.]\d+)*",  # a numbered machine
    re.IGNORECASE,
)


def classes(lines: Iterable[LedgerLine], groups: Mapping[str, str]) -> dict[str, str]:
    """Map each queue to a name shared with similar queues, as `node-1` and `node-2` to `node-*`.

    `groups` maps shell patterns of queue names to such shared names, and overrides other rules.
    """
    given = {line.queue: line.group for line in lines}
    masked = {queue: _NODE_ID.sub(r"\1\2*", queue) for queue in given}
    alike = Counter(masked.values())

    def class_of(queue: str) -> str:
        for pattern, name in groups.items():
            if fnmatchcase(queue, pattern):
                return name
        return given[queue] or (masked[queue] if alike[masked[queue]] > 1 else queue)

    return {queue: class_of(queue) for queue in given}
