"""Where waiting time went: attribution, verdicts and log readers.

Times are seconds, and moments are seconds since the epoch.
"""

from collections.abc import Iterable, Mapping

from msgspec.structs import asdict

from sooner.insight.explanation import Explanation
from sooner.insight.logs.reader import read_logs
from sooner.insight.report.stored import read_store
from sooner.insight.report.summary import summarize
from sooner.insight.report.terminal import Report
from sooner.insight.why import why
from sooner.store import Store
from sooner.support.reading import Source

__all__ = ["Explanation", "Report", "read_logs", "read_store", "report", "report_logs", "why"]


def report(
    store: Store,
    *,
    since: float | None = None,
    limit: int | None = None,
    floor: float | None = None,
    groups: Mapping[str, str] | None = None,
) -> Report:
    """Report on a store's jobs that had not finished before `since`.

    `limit` keeps to about that many of the newest, in a time that does not grow with the store.
    `floor` is the longest that a free slot may take to pick a job up. `groups` maps shell
    patterns of queue names to the classes that they count in.
    """
    ledger = read_store(store, since=since, limit=limit)
    if floor is not None:
        ledger.floor = floor
    return Report(**asdict(summarize(ledger, groups)))


def report_logs(
    sources: Iterable[Source],
    *,
    since: float | None = None,
    floor: float | None = None,
    groups: Mapping[str, str] | None = None,
) -> Report:
    """Report on logs of Sooner or of Shaken Fist: files, plain or gzipped, or `-`."""
    ledger = read_logs(sources, since=since, floor=floor)
    return Report(**asdict(summarize(ledger, groups)))
