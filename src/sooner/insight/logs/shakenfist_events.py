"""Turns Shaken Fist's log events into a ledger's entries: one for each operation that ran.

A run is an `execution duration` event with a numeric `extra.wait_seconds`. Its folds are in
`extra.coalesce_folded`. An `Execution deferred` event states the length of one deferral.
"""

import re
import time
from array import array
from collections import defaultdict
from collections.abc import Callable
from math import inf, isnan, nan
from typing import Any

import numpy as np

from sooner.insight.logs import shakenfist
from sooner.insight.logs.events import EXACT, number, timestamp
from sooner.insight.report.ledger import NOWHERE, Ledger, LedgerLine
from sooner.insight.report.spans import Columns, Floats, columns

_DEFERRED = re.compile(r"Execution deferred for (\S+) seconds")
_QUARTER_HOUR = 900  # Every time zone is a whole number of these from UTC.
_SHIPPING = 60  # A line may take this many seconds to reach its collector.
# The numbers that are kept of an `execution duration` event. `key` is a hash by which its repeats
# are found, and `id` a hash of its operation's id. NaN stands for a field that it lacks.
_COLUMNS = ("key", "id", "line", "worker", "ts", "collected", "wait", "run", "defers", "folds")


class ShakenFistEvents:
    def __init__(self, number_of: Callable[[LedgerLine, str], tuple[int, int]]) -> None:
        self._number_of = number_of  # Gives integer ids for a group of jobs and for a worker.
        self._executions = array("d")
        # Logged deferral delays, by hashed job id and then by which deferral it was (1st, 2nd...).
        self._delays: dict[float, dict[float, float]] = defaultdict(dict)
        self._first = inf  # The earliest `ts` of any event.

    def take(self, event: dict[str, Any], collected: float) -> bool:
        """Record a log event if it reports a job's run or deferral, and return whether it did."""
        if (end := timestamp(event.get("ts"))) < self._first:
            self._first = end
        message, extra = event.get("message"), event.get("extra")
        if type(message) is not str or type(extra) is not dict:
            return False
        if message != "execution duration":
            return self._take_deferral(message, event, extra)
        waited, ran = extra.get("wait_seconds"), extra.get("seconds")
        # A log forwarder that quotes numbers quotes them all, so a mixture means a damaged event.
        if (type(waited) is str and type(ran) is not str) or isnan(wait := number(waited)):
            return False
        task, uuid = _operation(event)
        if type(queue := extra.get("queue_name")) is not str or not queue:
            queue = "unknown"
        line, worker = self._number_of(*shakenfist.parse(queue, task))
        run, count = number(ran), number(extra.get("defer_count"))
        when = (uuid or len(self._executions)) if isnan(end) else end
        key = hash((uuid, line, when, wait, run > 0 and run, count > 0 and count)) % EXACT
        folds = number(extra.get("coalesce_folded", 0 if "coalesce_outcome" in extra else None))
        self._executions.fromlist(
            [key, hash(uuid) % EXACT, line, worker, end, collected, wait, run, count, folds]
        )
        return True

    def _take_deferral(self, message: str, event: dict[str, Any], extra: dict[str, Any]) -> bool:
        if not (found := _DEFERRED.match(message)):
            return False
        _, uuid = _operation(event)
        count, delay = number(extra.get("defer_count")), number(found[1])
        if usable := bool(uuid and count > 0 and delay >= 0):
            self._delays[hash(uuid) % EXACT][count] = delay
        return usable

    def finish(self, ledger: Ledger, since: float) -> Floats:
        """Return a `LedgerEntry` row for each logged run, and put totals and notes on `ledger`."""
        if not self._executions:
            ledger.horizon = min(ledger.horizon, self._first)  # Any event shows the log's start.
            return np.empty(0)
        event = columns(self._executions, _COLUMNS)
        firsts = np.sort(np.unique(event["key"], return_index=True)[1])
        ledger.repeated += len(event["key"]) - len(firsts)
        event = {name: column[firsts] for name, column in event.items()}
        offsets = _zone_offsets(event["ts"], event["collected"])
        shifts, untimed = np.nan_to_num(offsets), np.isnan(event["ts"])
        end = np.where(untimed, 0.0, event["ts"] - shifts)
        start, counts = end - np.fmax(event["run"], 0), np.floor(np.fmax(event["defers"], 0))
        enqueued, worker = start - event["wait"], np.where(untimed, NOWHERE, event["worker"])
        put_off, margins = self._time_deferrals(event, counts, end, ledger)
        times = (enqueued, nan, enqueued + put_off, start, end, event["run"])
        entry = (event["key"], event["line"], *times, nan, worker, nan, nan, nan, counts, margins)

        kept = untimed | (end >= since)
        first = min(self._first - shifts.min(), end[~untimed].min(initial=inf))
        ledger.horizon = min(ledger.horizon, float(first))
        ledger.tick = next((tick for tick in (60.0, 1.0) if not (end % tick).any()), ledger.tick)
        if not np.isnan(folds := event["folds"][kept]).all():
            ledger.folds = int(np.fmax(folds, 0).sum())
        ledger.incomplete = int(np.isnan(event["run"] + event["defers"])[kept].sum())
        guessed = np.count_nonzero(margins[kept] < 0)
        notes = {
            f"{untimed.sum():,} samples have no readable `ts`. They count in the tables, but what "
            "ran while they waited is not known.": untimed.any(),
            f"{ledger.incomplete:,} samples lack a numeric `seconds` or `defer_count`, so their "
            "runs or deferrals are not known.": ledger.incomplete,
            f"The log does not time the deferrals of {guessed:,} samples, nor do "
            "their waits fit a known schedule. Each was taken as 0.1 s, doubling to 15 s, and as "
            "longer while slots stood free.": guessed,
        }
        ledger.notes += [note for note, applies in notes.items() if applies]
        ledger.source_notes += _zone_notes(end[~untimed], offsets[~untimed], since)
        return np.column_stack(np.broadcast_arrays(*entry))[kept]

    def _time_deferrals(
        self, event: Columns, counts: Floats, end: Floats, ledger: Ledger
    ) -> tuple[Floats, Floats]:
        """Return each job's seconds deferred, and their error: as logged, or else estimated."""
        seconds, margins = np.zeros(len(counts)), np.zeros(len(counts))
        rows = np.flatnonzero(counts)
        groups = np.array([line.group for line in ledger.lines])[event["line"][rows].astype(int)]
        for group in np.unique(groups):
            chosen = rows[groups == group]
            seconds[chosen], margins[chosen] = shakenfist.infer_deferrals(
                group, event["wait"][chosen], counts[chosen], end[chosen], ledger.floor
            )
        for row in rows.tolist():
            if len(delays := self._delays.get(event["id"][row], {})) == counts[row]:
                seconds[row], margins[row] = sum(delays.values()), 0.0
        return seconds, margins


def _operation(event: dict[str, Any]) -> tuple[str, str]:
    """Give the task name and job id from a log event's `<name>_op` key and that key's value."""
    for key in event:
        if key.endswith("_op"):
            return key, uuid if type(uuid := event[key]) is str else ""
    return "unknown", ""


def _zone_offsets(written: Floats, collected: Floats) -> Floats:
    """Infer each `written` time's UTC offset from the log collector's time, or give NaNs.

    The logging program labels local time as UTC. The offset can vary by machine and by season.
    """
    ahead = written - collected
    offsets = np.round(ahead / _QUARTER_HOUR) * _QUARTER_HOUR
    plausible = (abs(ahead - offsets) <= _SHIPPING) & (abs(offsets) <= 14 * 3600)
    zones, counts = np.unique(offsets[plausible], return_counts=True)
    if 2 * counts.sum() <= np.count_nonzero(~np.isnan(ahead)):
        return np.full(len(written), nan)
    # A rare offset means that the line was collected late, so use the commonest offset instead.
    common = plausible & np.isin(offsets, zones[counts >= counts.max() / 20])
    return np.where(common, offsets, zones[counts.argmax()])


def _zone_notes(ends: Floats, offsets: Floats, since: float) -> list[str]:
    if not len(ends):
        return []
    notes = []
    if zones := [zone for zone in np.unique(offsets).tolist() if abs(zone) > 0]:
        named = " and ".join(f"UTC{zone / 3600:+g}" for zone in zones)
        notes.append(f"The collector's times show that `ts` is in {named}, so it was converted.")
    elif np.isnan(offsets[0]) and (since > -inf or ends.max() > time.time() + _SHIPPING):
        notes.append(
            "Shaken Fist writes `ts` in local time, though with a Z, and nothing in this log "
            "shows the time zone. Times are taken as written, so an age such as --since 1h is "
            "out by the zone's offset: give --since a time on the log's clock."
        )
    if since > -inf and (notes or since > ends.max()):
        first, last = (time.strftime("%FT%T", time.gmtime(at)) for at in (ends.min(), ends.max()))
        kept = np.count_nonzero(ends >= since)
        notes.append(
            f"--since kept {kept:,} of {len(ends):,} samples, which run {first} to {last}."
        )
    return notes
