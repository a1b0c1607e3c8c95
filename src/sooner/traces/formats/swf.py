"""The Standard Workload Format of the Parallel Workloads Archive."""

from collections.abc import Iterable, Sequence

from sooner.errors import InvalidInput
from sooner.traces.formats.cells import Numbers, is_number
from sooner.traces.trace import Recorder, Trace

_FIELDS = 18
_SUBMIT_TIME, _RUN_TIME, _REQUESTED_TIME, _STATUS, _USER, _QUEUE = 1, 3, 8, 10, 11, 14
_PARTIAL_RUNS = ("2", "3", "4")  # These statuses mark the parts of a job that has a summary line.


def is_swf(head: Sequence[str]) -> bool:
    records = (fields for fields in map(_fields, head) if fields)
    return any(len(fields) == _FIELDS and all(map(is_number, fields)) for fields in records)


def read_swf(lines: Iterable[str]) -> Trace:
    """Read Standard Workload Format. Jobs are keyed by user and queue; size is time requested."""
    jobs, number, skipped = Recorder(), Numbers((), "."), 0
    for line, fields in enumerate(map(_fields, lines), 1):
        if not fields:
            continue
        try:
            if len(fields) != _FIELDS:
                raise InvalidInput(f"an SWF record has {_FIELDS} fields, got {len(fields)}")
            arrival = number(fields[_SUBMIT_TIME], "the submit time")
            seconds = number(fields[_RUN_TIME], "the run time")
            size = number(fields[_REQUESTED_TIME], "the requested time")
        except InvalidInput as error:
            raise InvalidInput(f"line {line}: {error}") from None
        if min(arrival, seconds) < 0 or fields[_STATUS] in _PARTIAL_RUNS:  # -1 means unknown.
            jobs.skip()
            skipped += 1
        else:
            queue = "" if fields[_QUEUE] == "-1" else f", queue {fields[_QUEUE]}"
            jobs.add(arrival, f"user {fields[_USER]}{queue}", seconds, size)
    jobs.notes.append("Each job takes one slot, however many processors it had.")
    if skipped:
        jobs.notes.append(f"Records left out, as partial or with unknown times: {skipped:,}.")
    return jobs.trace()


def _fields(text: str) -> list[str]:
    return text.partition(";")[0].split()
