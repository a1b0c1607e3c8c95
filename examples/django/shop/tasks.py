from django.tasks import task

from shop.models import Order
from sooner.integrations.django import limit, task_options


@task
def write_invoice(order_id):
    order = Order.objects.get(pk=order_id)
    order.invoice = f"Invoice {order.pk}: one {order.item}"
    order.save()
    return order.invoice


@task(priority=-10)
@task_options(cron="0 3 * * *", retries=3, timeout=600)
def write_missing_invoices():
    for order in Order.objects.filter(invoice=""):
        write_invoice.enqueue(order.pk)


crm = limit("crm", concurrency=2, per_tenant=True)


@task
@task_options(tenant=lambda account_id: account_id, limits=[crm])
def sync_account(account_id): ...
