"""Reads what suspended flows wait for, named as `Selection.waiting_for` names it."""

from collections.abc import Collection

from msgspec import Struct

from sooner.store.engines.database import Session
from sooner.store.queries.jobs import SUSPENDED

MAX_COUNTED = 20_000  # `waiting_flows` reads this many waits, of the newest flows

_OPEN = "FROM sooner.journal WHERE finished_at IS NULL AND kind IN ('sleep', 'receive', 'join')"
_OF_FLOWS = f"""
    {{each seq BIGINT, attempt INTEGER |
        SELECT job, kind, name {_OPEN} AND job = each.seq AND attempt = each.attempt LIMIT 5
    }}
"""
_GROUPS = f"""
    SELECT task, sort, wait.name, count(DISTINCT flow), min(since) FROM (
        SELECT job AS flow, attempt AS made_in, kind AS sort, name, started_at AS since {_OPEN}
        ORDER BY job DESC LIMIT :limit
    ) AS wait JOIN sooner.job ON seq {{is flow}}
    WHERE {{filter attempt = made_in AND {SUSPENDED}}} GROUP BY task, sort, wait.name
"""
_MORE = f"SELECT 1 {_OPEN} ORDER BY job DESC LIMIT 1 OFFSET :limit"


class WaitGroup(Struct):
    """The flows of one task that wait for one thing."""

    waiting_for: str  # "sleep", "join" or "receive:NAME"
    task: str
    flows: int
    since: float  # when the longest of these waits began


class WaitingFlows(Struct):
    groups: list[WaitGroup]  # messages first, and then the largest groups
    complete: bool  # if false, so many flows wait that only the newest were counted


def waiting_flows(session: Session) -> WaitingFlows:
    groups: dict[tuple[str, str], WaitGroup] = {}
    for task, kind, names, flows, since in session.query(_GROUPS, limit=MAX_COUNTED):
        for awaited in _awaited(kind, names):
            group = groups.setdefault((awaited, task), WaitGroup(awaited, task, 0, since))
            group.flows, group.since = group.flows + flows, min(group.since, since)
    ranked = sorted(groups.values(), key=lambda g: (":" not in g.waiting_for, -g.flows, g.since))
    return WaitingFlows(ranked, not session.query(_MORE, limit=MAX_COUNTED))


def waits_of(session: Session, attempts: Collection[tuple[int, int]]) -> dict[int, list[str]]:
    """Given suspended flows' seqs and attempt numbers, return the first few waits of each."""
    found: dict[int, list[str]] = {}
    for seq, kind, names in session.query(_OF_FLOWS, each=list(attempts)) if attempts else ():
        found[seq] = list(dict.fromkeys(found.get(seq, []) + _awaited(kind, names)))
    return found


def _awaited(kind: str, names: str) -> list[str]:
    return [f"receive:{name}" for name in names.split("\n")] if kind == "receive" else [kind]
