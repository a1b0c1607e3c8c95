"""Reading what a cancel, a retry or a delete would do, before it is done."""

from itertools import chain
from typing import Literal

from msgspec import Struct

from sooner.core.records import Selection
from sooner.store.engines.database import Session
from sooner.store.flows import joins
from sooner.store.queries.jobs import where

Action = Literal["cancel", "retry", "delete"]

_APPLIES_TO = {
    "cancel": "finished_at IS NULL AND external IS NULL AND NOT cancelling",
    "retry": "{filter state IN ('failed', 'expired', 'cancelled')} AND external IS NULL",
    "delete": "finished_at IS NOT NULL",
}
_BY_PARENT = "{filter state = 'cancelled'} AND substr(error, 10, 16) = 'DependencyFailed'"
# An action also concerns these dependents: a cancel ends them, or a parent's failure has.
_REACHES = {"cancel": "finished_at IS NULL", "retry": _BY_PARENT, "delete": _BY_PARENT}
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
    jobs: int  # how many of the selected jobs the action applies to
    dependent_ids: list[str]  # other jobs that a cancel would end too, or that these jobs' ends did
    running: int = 0  # this many of a cancel's jobs end only once they have stopped or cleaned up
    released: int = 0  # a cancel frees this many dependents that run however their parents end
    members: int = 0  # a retry also retries this many children of the flows that it selects
    needed: int = 0  # this many of a delete's jobs stay, since a dependent still needs them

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

    def descendants() -> list[str]:
        """Name the selected flows' children, at any depth, that the action changes too."""
        parts = {"chosen": chosen, "applies": _APPLIES_TO[action]}
        flows = session.column(_FLOWS % parts, **parameters)
        found = joins.descendants(session, flows, to_retry=action == "retry")
        return session.column(_OTHERS % parts, **parameters, seqs=[*chain.from_iterable(found)])

    effect = Effect(count("TRUE"), [])
    if action == "cancel":
        effect.running = count("(state = 'running' OR flow_since IS NOT NULL)")
        effect.dependent_ids += session.column(_FOLDED % {"chosen": chosen}, **parameters)
    if session.value("SELECT 1 FROM sooner.dependency LIMIT 1"):
        sql = _DEPENDENTS % {"chosen": chosen, "reaches": _REACHES[action]}
        effect.dependent_ids += session.column(sql, **parameters)
        if action == "cancel":
            effect.dependent_ids += descendants()
            effect.released = children(
                counted="child", edge="NOT strict AND position >= 0", child=_REACHES[action]
            )
        if action == "retry":
            effect.members = len(descendants())
        if action == "delete":
            needs = "state NOT IN ('succeeded', 'cancelled')"
            effect.needed = children(counted="parent", edge="TRUE", child=needs)
    effect.dependent_ids = list(dict.fromkeys(effect.dependent_ids))  # a child may be a dependent
    return effect
