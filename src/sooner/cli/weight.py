"""`sooner weight`: read or set a tenant's share of slot time."""

from contextlib import closing

import click

from sooner.cli.common import url_option
from sooner.client import checks
from sooner.store import open_store


@click.command()
@click.argument("tenant")
@click.argument("value", metavar="[WEIGHT]", type=float, required=False)
@url_option
def weight(tenant: str, value: float | None, url: str) -> None:
    """Show or set a tenant's weight.

    While both have work, a tenant of weight 3 gets three times the slot time of one of weight 1,
    which is the default.
    """
    checks.tenant(tenant)
    with closing(open_store(url, create=False)) as store:
        if value is not None:
            store.shares.set_weight(tenant, checks.weight(value))
        click.echo(f"Tenant {tenant} has weight {store.shares.weights([tenant]).get(tenant, 1):g}.")
