"""Reads what a cancel, a retry, a restart or a delete would do, before it is done."""

from itertools import chain
from typing import Any, Literal

from msgspec import Struct

from sooner.core.records import Selection
from sooner.store.engines.database import Session
from sooner.store.flows import joins
from sooner.store.jobs.deletion import still_needed
from sooner.store.queries.jobs import where

Action = Literal["cancel", "retry", "restart", "delete"]

_RETRYABLE = "{filter state IN ('failed', 'expired', 'cancelled')} AND external IS NULL"
_APPLIES_TO = {
    "cancel": "finished_at IS NULL AND external IS NULL AND NOT cancelling",
    "retry": _RETRYABLE,
    "restart": _RETRYABLE,
    "delete": "finished_at IS NOT NULL",
}
_BY_PARENT = "{filter state = 'cancelled'} AND substr(error, 10, 16) = 'DependencyFailed'"
_STARTED = "(state = 'running' OR flow_since IS NOT NULL)"
_CHOSEN = "FROM sooner.job WHERE %(chosen)s"
_OTHER = "NOT coalesce(%(chosen)s, FALSE)"
_CHILD = "SELECT 1 FROM sooner.job WHERE seq = child"
_EDGES = f"FROM sooner.dependency WHERE parent {{in SELECT seq {_CHOSEN}}}"
_DEPENDENTS = f"""
    WITH RECURSIVE reached (seq) AS (
        SELECT child {_EDGES} AND %(edge)s AND EXISTS ({_CHILD} AND %(reaches)s)
        UNION
        SELECT child FROM reached JOIN sooner.dependency ON parent {{is reached.seq}}
        WHERE %(edge)s AND EXISTS ({_CHILD} AND %(reaches)s)
    )
    SELECT id FROM sooner.job WHERE seq {{in SELECT seq FROM reached}} AND {_OTHER}
"""
_MEMBERS = f"SELECT id FROM sooner.job WHERE seq {{in :seqs BIGINT}} AND %(applies)s AND {_OTHER}"
_FOLDED = f"""
    SELECT id FROM sooner.job
    WHERE finished_at IS NULL AND folded_into {{in SELECT seq {_CHOSEN} AND {_STARTED}}}
"""
_RELEASED = f"""
    SELECT count(DISTINCT child) {_EDGES} AND NOT strict AND position >= 0
        AND EXISTS ({_CHILD} AND finished_at IS NULL AND {_OTHER})
"""
_ANY_LINK = """
    SELECT {any child FROM sooner.dependency}
        OR {any folded_into FROM sooner.job WHERE folded_into IS NOT NULL}
"""


class Effect(Struct):
    jobs: int  # The action applies to this many of the selected jobs.
    dependent_ids: list[str]  # Other jobs that a cancel would end too, or that a failure has ended.
    running: int = 0  # This many of a cancel's jobs end only once they have stopped or cleaned up.
    released: int = 0  # A cancel frees this many dependents that run however their parents end.
    members: int = 0  # This many of its flows' children are retried, or cancelled by a restart.
    needed: int = 0  # A delete leaves out this many selected jobs, which others still need.
    flow_ids: list[str] = []  # The failed parent flows that a retry leaves failed.

    @property
    def dependents(self) -> int:
        return len(self.dependent_ids)


def effect_of(session: Session, action: Action, selection: Selection) -> Effect:
    condition, parameters = where(selection)
    parts = {
        "chosen": f"({condition} AND {_APPLIES_TO[action]})",
        "applies": _APPLIES_TO["cancel" if action == "restart" else action],  # to flows' children
        # The dependents that are affected: those a cancel would end, or that a failure has ended.
        "reaches": "finished_at IS NULL" if action == "cancel" else _BY_PARENT,
        "edge": "strict",
    }

    def ask(sql: str, **more: object) -> list[Any]:
        return session.column(sql % parts, **parameters, **more)

    if action == "cancel":
        counts = f"SELECT count(*), count(*) FILTER (WHERE {_STARTED}) {_CHOSEN}"
        [(jobs, started)] = session.query(counts % parts, **parameters)
        effect = Effect(jobs, ask(_FOLDED) if started else [], started)
    else:
        effect = Effect(ask(f"SELECT count(*) {_CHOSEN}")[0], [])
    if action == "delete" and session.value(_ANY_LINK):
        effect.needed = len(still_needed(session, set(ask(f"SELECT seq {_CHOSEN}"))))
        effect.jobs = max(0, effect.jobs - effect.needed)
    if not session.value("SELECT 1 FROM sooner.dependency LIMIT 1"):
        return effect  # Each query below reads all the selected jobs, and would find nothing.
    effect.dependent_ids += ask(_DEPENDENTS)
    if action == "delete":
        return effect
    flows = ask(f"SELECT seq {_CHOSEN} AND flow_since IS NOT NULL")
    generations = joins.descendants(session, flows, to_retry=action == "retry")
    members = ask(_MEMBERS, seqs=list(chain.from_iterable(generations)))
    if action != "cancel":
        parts |= {"edge": "position < 0", "reaches": "{filter state = 'failed'}"}  # parent flows
        effect.members, effect.flow_ids = len(members), ask(_DEPENDENTS)
    else:
        effect.dependent_ids = list(dict.fromkeys(effect.dependent_ids + members))
        [effect.released] = ask(_RELEASED)
    return effect
