"""`sooner weight`, `limit` and `hold`: what a tenant gets of the slots and of limits."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from sooner.cli.common import with_store
from sooner.core import checks
from sooner.store import Store
from sooner.support.text import duration

if TYPE_CHECKING:
    from sooner.client.limits import Limit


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
@click.option("--tenant", required=True, help="The tenant whose limit this is.")
@click.option("--rate", help="Starts or costs a second, or like 100/m.")
@click.option("--burst", type=float, help="How much of the rate may be spent at once.")
@click.option("--concurrency", type=int, help="The most jobs that run at once.")
@click.option("--reset", is_flag=True, help="Go back to what the code declares.")
@with_store
def limit(store: Store, name: str, tenant: str, reset: bool, **sizes: Any) -> None:
    """Show or set a tenant's own sizes of the per-tenant limit named LIMIT."""
    with suppress(TypeError, ValueError):  # a rate may be a plain number
        sizes["rate"] = float(sizes["rate"])
    named, given = _named(store, name), any(size is not None for size in sizes.values())
    if reset and given:
        raise click.UsageError("give either --reset or new sizes")
    if reset:
        named.reset(tenant=tenant)
    elif given:
        named.set(tenant=tenant, **sizes)
    rule = store.limits.of_tenant(named.rule, checks.tenant(tenant))
    sizes = {"rate": rule.rate, "burst": rule.burst, "concurrency": rule.concurrency}
    told = ", ".join(f"{k} {n:,.6g}{'/s' * (k == 'rate')}" for k, n in sizes.items() if n)
    whose = f"tenant {tenant}" if rule.per_tenant else "all tenants together"
    click.echo(f"Limit {name} for {whose}: {told or 'no rate or concurrency'}.")


@click.command()
@click.argument("name", metavar="LIMIT")
@click.argument("seconds", type=float)
@click.option("--tenant", help="Hold only this tenant's jobs, under a per-tenant limit.")
@with_store
def hold(store: Store, name: str, seconds: float, tenant: str | None) -> None:
    """For SECONDS, start no job that is subject to the rate or concurrency limit named LIMIT.

    This cannot be ended early. To stop jobs until you resume them, use `sooner jobs pause`.
    """
    _named(store, name).hold(seconds, tenant=tenant)
    whose = "" if tenant is None else f" for tenant {tenant}"
    click.echo(f"Limit {name} is held{whose} for at least {duration(seconds)}.")


def _named(store: Store, name: str) -> "Limit":
    from sooner.client.limits import Limit

    live = {task: own for w in store.workers.live() for task, own in w.spec.limits.items()}
    return Limit.named(store, name, live | store.workers.limits())
