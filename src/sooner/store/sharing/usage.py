"""What each tenant has had of the limits that all tenants share. It is kept in its share rows."""

from collections.abc import Collection, Mapping

from sooner.scheduling.turns import LimitGroup, Party, Usage
from sooner.store.engines.database import Session, Statement

_OF_PARTY = """
    share.tenant {is party.tenant} AND share.priority = party.priority AND task {in :tasks TEXT}
"""
_READ = f"""
    SELECT spent, correction,
        coalesce((SELECT weight FROM sooner.tenant WHERE name = share.tenant), 1),
        share.priority, share.tenant
    FROM {{rows priority INTEGER, tenant TEXT}} AS party JOIN sooner.share ON {_OF_PARTY}
"""
_WRITE = f"""
    UPDATE sooner.share SET spent = party.spent, correction = party.correction
    FROM {{rows tenant TEXT, priority INTEGER, spent FLOAT, correction FLOAT}} AS party
    WHERE {_OF_PARTY}
"""


def read_usage(session: Session, group: LimitGroup, of: Collection[Party]) -> dict[Party, Usage]:
    """Read named tenants' usage. Of a tenant's shares, the one that has spent most is right."""
    named = [party for party in of if party[1]]
    rows = session.query(_READ, rows=named, tasks=list(group.tasks)) if named else []
    return {(priority, tenant): Usage(*usage) for *usage, priority, tenant in sorted(rows)}


def write_usage(group: LimitGroup, usage: Mapping[Party, Usage]) -> list[Statement]:
    rows = [(who, lane, own.spent, own.correction) for (lane, who), own in usage.items() if who]
    return [(_WRITE, {"rows": sorted(rows), "tasks": list(group.tasks)})] if rows else []
