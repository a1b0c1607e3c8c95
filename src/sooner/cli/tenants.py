"""`sooner weight` and `hold`: set a tenant's share of the slots, and suspend a limit's jobs."""

import click

from sooner.cli.common import with_store
from sooner.core import checks
from sooner.store import Store
from sooner.support.text import duration


@click.command()
@click.argument("tenant")
@click.argument("value", metavar="[WEIGHT]", type=float, required=False)
@with_store
def weight(store: Store, tenant: str, value: float | None) -> None:
    """Show or set a tenant's weight.

    While both have work, a tenant of weight 3 gets three times the slot time of one of weight 1,
    which is the default.
    """
    checks.tenant(tenant)
    if value is not None:
        store.shares.set_weight(tenant, checks.weight(value))
    click.echo(f"Tenant {tenant} has weight {store.shares.weights([tenant]).get(tenant, 1):g}.")


@click.command()
@click.argument("name", metavar="LIMIT")
@click.argument("seconds", type=float)
@click.option("--tenant", help="Hold only this tenant's jobs, under a per-tenant limit.")
@with_store
def hold(store: Store, name: str, seconds: float, tenant: str | None) -> None:
    """For SECONDS, start no job that is subject to the rate or concurrency limit named LIMIT.

    This cannot be ended early. To stop jobs until you resume them, use `sooner jobs pause`.
    """
    from sooner.client.limits import Limit

    live = {task: own for w in store.workers.live() for task, own in w.spec.limits.items()}
    limit = Limit.named(store, name, live | store.workers.limits())
    limit.hold(seconds, tenant=tenant)
    whose = "" if tenant is None else f" for tenant {tenant}"
    click.echo(f"Limit {name} is held{whose} for at least {duration(seconds)}.")
