"""Building and running the INSERT for a list of jobs.

Every enqueue pays for this statement, so it is kept small. A value that all the jobs share is sent
once, and a column that they all leave at its default is not named at all.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

from sooner.core.options import COLUMNS
from sooner.core.records import NewJob, first_state, fold_key
from sooner.store.engines.database import Row, Session, Statement
from sooner.store.engines.notation import chunks
from sooner.store.jobs.kinds import kind_id
from sooner.store.sharing.shares import announce

# A policy orders jobs of different kinds by their ages. To keep the order of a list that mixes
# kinds, each job is backdated by this many seconds more than the next. Encoding a job takes longer
# than that, so no job ends up older than one that its producer enqueued before.
TICK = 5e-7
ROW_BYTES = 250  # about what a job takes in the store, apart from its arguments


class _Field(NamedTuple):
    type: str
    default: object = None  # the column's default in the schema
    of: Callable[[NewJob], object] | None = None  # gets the value; by default, the field so named


def _first_blocker(job: NewJob) -> str:
    waits_for = "confirmation" if job.unconfirmed else "admission"
    return waits_for if first_state(job) == "blocked" else ""


_FIELDS = {
    "kind": _Field("BIGINT", None, lambda job: kind_id(job.kind)),
    "queue": _Field("TEXT", "", attrgetter("kind.queue")),
    "priority": _Field("INTEGER", 0, attrgetter("kind.priority")),
    "task": _Field("TEXT", "", attrgetter("kind.task")),
    "label": _Field("TEXT", None, attrgetter("kind.label")),
    "size_bin": _Field("INTEGER", -1, attrgetter("kind.size_bin")),
    "tenant": _Field("TEXT", "", attrgetter("kind.tenant")),
    "refused_by": _Field("TEXT", "", attrgetter("kind.refused_by")),
    "state": _Field("TEXT", None, first_state),
    "blocked_by": _Field("TEXT", "", _first_blocker),
    "pending": _Field("INTEGER", 0, lambda job: int(job.unconfirmed)),
    "fold_key": _Field("TEXT", None, fold_key),
    "lock_key": _Field("TEXT", None, attrgetter("lock")),
    "behind": _Field("BOOLEAN", False, lambda job: job.lock is not None),
    "size": _Field("FLOAT"),
    "costs": _Field("TEXT"),
    "schedule": _Field("TEXT"),
    **{name: _Field(type_) for name, type_ in COLUMNS.items()},
    # These four are not columns. `_statement` works out the job's times from them.
    "delay": _Field("FLOAT", None, lambda job: 0.0 if job.at else job.delay or None),
    "at": _Field("FLOAT"),
    "slack": _Field("FLOAT"),
    "expires": _Field("FLOAT"),
}
_TYPES = {"id": "TEXT", "payload": "TEXT", "head_start": "FLOAT"}
_TYPES |= {name: field.type for name, field in _FIELDS.items()}
_OPTIONS = [name for name in NewJob.__struct_fields__ if name not in ("id", "payload")]
_options = attrgetter(*_OPTIONS)


def insert(session: Session, jobs: Sequence[NewJob], *, if_new: bool = False) -> list[Row]:
    """Insert all or none. With `if_new`, skip ids that are taken; return the rest's id and seq."""
    sizes = [len(job.payload) + len(job.meta or "") for job in jobs]
    session.check_room(sum(sizes) + ROW_BYTES * len(jobs))
    if len(jobs) == 1 and not jobs[0].kind.tenant:
        return _insert(session, jobs, False, if_new)
    kinds, parts = {job.kind for job in jobs}, chunks(sizes)
    several_statements = len(parts) > 1 or any(kind.tenant for kind in kinds)
    with session.transaction() if several_statements else nullcontext():
        mixed = len(kinds) > 1
        return [row for part in parts for row in _insert(session, jobs[part], mixed, if_new)]


def _insert(session: Session, jobs: Sequence[NewJob], mixed: bool, if_new: bool) -> list[Row]:
    """`mixed` backdates the jobs by tiny steps, so that different kinds keep their order."""
    if len(jobs) == 1 and (statement := _for_one(jobs[0], if_new)):
        samples = jobs
    else:
        statement, samples = _for_many(jobs, mixed, if_new)
    [inserted] = session.commit([statement])
    if inserted:
        oldest = inserted[0][0] - (TICK * len(jobs) if mixed else 0.0)  # no job is older than this
        waiting = [(first_state(j), j.kind, j.at or oldest + (j.delay or 0)) for j in samples]
        announce(session, waiting)
    return [row[1:] for row in inserted] if if_new else []


def _for_one(job: NewJob, if_new: bool) -> Statement | None:
    """Return the INSERT with each value as a parameter, unless some have to travel as JSON."""
    prepare = _prepare.__wrapped__ if job.after else _prepare  # a list of parents may be long
    sql, shared, own = prepare(_options(job), if_new)
    if own or not (job.id.isascii() and job.payload.isascii()):
        return None
    return sql, {**shared, "id": job.id, "payload": job.payload}


@lru_cache(maxsize=1024)
def _prepare(options: Row, if_new: bool) -> tuple[str, dict[str, Any], dict[str, list[Any]]]:
    shared, own = _split([NewJob("", payload="", **dict(zip(_OPTIONS, options, strict=True)))])
    return _statement((), ("id", "payload", *shared), if_new), shared, own


def _for_many(
    jobs: Sequence[NewJob], mixed: bool, if_new: bool
) -> tuple[Statement, Sequence[NewJob]]:
    """Return the INSERT, and one job for each distinct set of options."""
    options = list(map(_options, jobs))
    samples = dict(zip(options, jobs, strict=True))
    shared, own = _split([*samples.values()])
    columns: dict[str, list[Any]] = {
        "id": [job.id for job in jobs],
        "payload": [job.payload for job in jobs],
    }
    for name, values in own.items():
        columns[name] = list(map(dict(zip(samples, values, strict=True)).get, options))
    if mixed:
        columns["head_start"] = [behind * TICK for behind in reversed(range(len(jobs)))]
    parameters = {"rows": list(zip(*columns.values(), strict=True)), **shared}
    return (_statement(tuple(columns), tuple(shared), if_new), parameters), [*samples.values()]


def _split(jobs: list[NewJob]) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """Return the columns whose value is the same for all jobs, and those sent once per job.

    Non-ASCII text is always sent per job, because those values travel as JSON, which can escape
    it for a caller's connection that is not in UTF-8.
    """
    shared, own = {}, {}
    for name, field in _FIELDS.items():
        values = list(map(field.of or attrgetter(name), jobs))
        value = values[0]
        if values.count(value) < len(values) or (isinstance(value, str) and not value.isascii()):
            own[name] = values
        elif value != field.default:
            shared[name] = value
    return shared, own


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
    return f"{{stamped {sql}}}"
