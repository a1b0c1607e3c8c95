"""`sooner weight`: read or set a tenant's share of slot time."""

import click

from sooner.cli.common import with_store
from sooner.core import checks
from sooner.store import Store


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
