"""Reading what a cancel, a retry or a delete would do, before it is done."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Literal

from msgspec import Struct

from sooner.core.records import STATES, Selection
from sooner.store.engines.database import Session
from sooner.store.flows import joins
from sooner.store.queries.jobs import where

Action = Literal["cancel", "retry", "delete"]

_APPLIES_TO = {
    "cancel": "finished_at IS NULL AND external IS NULL AND NOT cancelling",
    "retry": "state || '' IN ('failed', 'expired', 'cancelled') AND external IS NULL",
    "delete": "finished_at IS NOT NULL",
}
_DOOMED = "state || '' = 'cancelled' AND substr(error, 10, 16) = 'DependencyFailed'"
# The descendants that an action reaches, through dependents that need their parent to succeed.
_REACHES = {"cancel": "finished_at IS NULL", "retry": _DOOMED, "delete": _DOOMED}
_DEPENDENTS = """
    WITH RECURSIVE reached (seq) AS (
        SELECT child FROM sooner.dependency
        WHERE strict AND parent {in SELECT seq FROM sooner.job WHERE %(chosen)s}
            AND EXISTS (SELECT 1 FROM sooner.job WHERE seq = child AND %(reaches)s)
        UNION
        SELECT child FROM reached JOIN sooner.dependency ON parent {is reached.seq}
        WHERE strict AND EXISTS (SELECT 1 FROM sooner.job WHERE seq = child AND %(reaches)s)
    )
    SELECT id FROM sooner.job
    WHERE seq {in SELECT seq FROM reached} AND NOT coalesce(%(chosen)s, FALSE)
"""
_FLOWS = "SELECT seq FROM sooner.job WHERE flow_since IS NOT NULL AND %(chosen)s"
_OTHERS = """
    SELECT id FROM sooner.job
    WHERE seq {in :seqs BIGINT} AND %(applies)s AND NOT coalesce(%(chosen)s, FALSE)
"""
_CHILDREN = """
    SELECT count(DISTINCT %(counted)s) FROM sooner.dependency
    WHERE parent {in SELECT seq FROM sooner.job WHERE %(chosen)s} AND %(edge)s AND EXISTS (
        SELECT 1 FROM sooner.job
        WHERE seq = child AND %(child)s AND NOT coalesce(%(chosen)s, FALSE)
    )
"""
_FOLDED = """
    SELECT id FROM sooner.job WHERE finished_at IS NULL AND folded_into {in
        SELECT seq FROM sooner.job
        WHERE (state = 'running' OR flow_since IS NOT NULL) AND %(chosen)s
    }
"""


class Effect(Struct):
    jobs: int  # the selected jobs to which the action applies
    dependent_ids: list[str]  # others: cancelled with them, or else cancelled because of them
    running: int = 0  # of a cancel's jobs: these end only once they have stopped, or cleaned up
    released: int = 0  # by a cancel: dependents that run however their parents end
    members: int = 0  # of the flows among a retry's jobs: their children, which it retries too
    needed: int = 0  # of a delete's jobs: these stay, since a dependent still needs them

    @property
    def dependents(self) -> int:
        return len(self.dependent_ids)


def effect_of(session: Session, action: Action, selection: Selection) -> Effect:
    condition, parameters = where(selection)
    chosen = f"({condition} AND {_APPLIES_TO[action]})"

    def count(also: str) -> int:
        sql = f"SELECT count(*) FROM sooner.job WHERE {also} AND {chosen}"
        return int(session.value(sql, **parameters))

    def children(**parts: str) -> int:
        return int(session.value(_CHILDREN % {"chosen": chosen, **parts}, **parameters))

    def descendants(children_of: Callable[[Session, list[int]], Collection[int]]) -> list[str]:
        """Walk down from the flows as `Control` does, and name those that the action changes."""
        parts, seqs = {"chosen": chosen, "applies": _APPLIES_TO[action]}, list[int]()
        flows = session.column(_FLOWS % parts, **parameters)
        while flows := list(children_of(session, flows)):
            seqs += flows
        return session.column(_OTHERS % parts, **parameters, seqs=seqs)

    effect = Effect(count("TRUE"), [])
    if action == "cancel":
        effect.running = count("(state = 'running' OR flow_since IS NOT NULL)")
        effect.dependent_ids += session.column(_FOLDED % {"chosen": chosen}, **parameters)
    if session.value("SELECT 1 FROM sooner.dependency LIMIT 1"):
        sql = _DEPENDENTS % {"chosen": chosen, "reaches": _REACHES[action]}
        effect.dependent_ids += session.column(sql, **parameters)
        if action == "cancel":
            effect.dependent_ids += descendants(partial(joins.children, states=STATES))
            effect.released = children(
                counted="child", edge="NOT strict AND position >= 0", child=_REACHES[action]
            )
        if action == "retry":
            effect.members = len(descendants(joins.children_to_retry))
        if action == "delete":
            needs = "state NOT IN ('succeeded', 'cancelled')"
            effect.needed = children(counted="parent", edge="TRUE", child=needs)
    effect.dependent_ids = list(dict.fromkeys(effect.dependent_ids))  # a child may be a dependent
    return effect
