"""The statement that inserts jobs. It is made to measure, as every enqueue pays for it.

What all the jobs share is sent once, and what they leave at its default is not sent at all.
"""

from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any

from sooner.core.records import NewJob, first_state, fold_key
from sooner.store.engines.database import Row, Session
from sooner.store.jobs.kinds import kind_id
from sooner.store.jobs.locking import UNADMITTED
from sooner.store.sharing.shares import announce

# Between kinds a policy sees only ages, so each job of a mixed list is made this much older than
# the next. Packing a job takes longer, so none can get ahead of its producer's earlier ones.
TICK = 5e-7

# What `_values` gives, with each one's type and default. The last four only go into times.
_FIELDS: dict[str, tuple[str, object]] = {
    "kind": ("BIGINT", None),
    "queue": ("TEXT", ""),
    "priority": ("INTEGER", 0),
    "task": ("TEXT", ""),
    "label": ("TEXT", None),
    "size_bin": ("INTEGER", -1),
    "tenant": ("TEXT", ""),
    "refused_by": ("TEXT", ""),
    "state": ("TEXT", None),
    "blocked_by": ("TEXT", ""),
    "unmet": ("INTEGER", 0),
    "size": ("FLOAT", None),
    "costs": ("TEXT", None),
    "meta": ("TEXT", None),
    "fold_key": ("TEXT", None),
    "lock_key": ("TEXT", None),
    "behind": ("BOOLEAN", False),
    "delay": ("FLOAT", None),
    "at": ("FLOAT", None),
    "slack": ("FLOAT", None),
    "expires": ("FLOAT", None),
}
_TYPES = {"id": "TEXT", "payload": "TEXT", "head_start": "FLOAT"}
_TYPES |= {name: type_ for name, (type_, _) in _FIELDS.items()}
_OPTIONS: tuple[str, ...] = ("kind", "size", "costs", "meta", "coalesce", "lock", "after")
_OPTIONS += ("delay", "at", "slack", "expires", "series")
_options = attrgetter(*_OPTIONS)


def _values(job: NewJob) -> Row:
    state = first_state(job)
    return (
        *(kind_id(job.kind), *job.kind, state),
        *(("admission", UNADMITTED) if state == "blocked" else ("", 0)),
        *(job.size, job.costs, job.meta, fold_key(job), job.lock, job.lock is not None),
        *(0.0 if job.at else job.delay or None, job.at, job.slack, job.expires),
    )


def insert(session: Session, jobs: Sequence[NewJob], *, mixed: bool, if_new: bool) -> list[Row]:
    """With `if_new`, skip the ids that are taken, and return the `id` and `seq` of the rest.

    `mixed` says that these are part of a list that holds several kinds.
    """
    options = list(map(_options, jobs))
    samples = dict(zip(options, jobs, strict=True))
    if len(samples) == 1 and not jobs[0].after:
        shared, own = _split_one(options[0])
    else:
        shared, own = _split(list(map(_values, samples.values())))
    first = jobs[0]
    if len(jobs) == 1 and not own and first.id.isascii() and first.payload.isascii():
        sql = _statement((), ("id", "payload", *shared), if_new)
        inserted = session.query(sql, id=first.id, payload=first.payload, **shared)
    else:
        columns: dict[str, list[Any]] = {
            "id": [job.id for job in jobs],
            "payload": [job.payload for job in jobs],
        }
        for name, values in own.items():
            columns[name] = list(map(dict(zip(samples, values, strict=True)).get, options))
        if mixed:
            columns["head_start"] = [behind * TICK for behind in reversed(range(len(jobs)))]
        rows = list(zip(*columns.values(), strict=True))
        inserted = session.query(
            _statement(tuple(columns), tuple(shared), if_new), rows=rows, **shared
        )
    if inserted:
        oldest = inserted[0][0] - (TICK * len(jobs) if mixed else 0.0)  # or a little earlier
        waiting = [
            (first_state(j), j.kind, j.at or oldest + (j.delay or 0)) for j in samples.values()
        ]
        announce(session, waiting)
    return [row[1:] for row in inserted] if if_new else []


def _split(rows: list[Row]) -> tuple[dict[str, Any], dict[str, Row]]:
    """Part the fields into those that are sent once, and those that are sent for each job.

    Text that is not ASCII goes with the latter, escaped: a caller's encoding might not hold it.
    """
    shared, own = {}, {}
    for (name, (_, default)), values in zip(_FIELDS.items(), zip(*rows, strict=True), strict=True):
        value = values[0]
        if values.count(value) < len(values) or (isinstance(value, str) and not value.isascii()):
            own[name] = values
        elif value != default:
            shared[name] = value
    return shared, own


@lru_cache(maxsize=1024)
def _split_one(options: Row) -> tuple[dict[str, Any], dict[str, Row]]:
    return _split([_values(NewJob("", payload="", **dict(zip(_OPTIONS, options, strict=True))))])


@lru_cache(maxsize=256)
def _statement(varying: tuple[str, ...], shared: tuple[str, ...], if_new: bool) -> str:
    given = {name: f"new.{name}" for name in varying}
    given |= {name: f"CAST(:{name} AS {_TYPES[name]})" for name in shared}
    head_start, delay = given.pop("head_start", "0"), given.pop("delay", None)
    given["enqueued_at"] = given["ready_at"] = f"{{now}} - {head_start}"
    due = f"{{now}} + {delay}" if delay else "NULL"
    if at := given.pop("at", None):
        due = f"CASE WHEN {at} > {{now}} THEN {at} ELSE {due} END"
    if delay:
        given["due_at"] = due
        given["ready_at"] = f"coalesce({due}, {{now}} - {head_start})"
    if slack := given.pop("slack", None):
        given["latest_at"] = f"{due} + {slack}"
    if expires := given.pop("expires", None):
        given["expires_at"] = f"coalesce({due}, {{now}}) + {expires}"
    sql = f"INSERT INTO sooner.job ({', '.join(given)}) SELECT {', '.join(given.values())}"
    if varying:
        sql += f" FROM {{rows {', '.join(f'{name} {_TYPES[name]}' for name in varying)}}} AS new"
    if if_new:
        return f"{sql} WHERE TRUE ON CONFLICT (id) DO NOTHING RETURNING {{now}}, id, seq"
    return f"{{stamped {sql}}}" if varying else f"{sql} RETURNING {{now}}"
