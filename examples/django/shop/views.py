from django.http import Http404, JsonResponse
from django.tasks.exceptions import TaskResultDoesNotExist, TaskResultMismatch
from django.views.decorators.http import require_POST

from shop.models import Order
from shop.tasks import write_invoice


@require_POST
def place_order(request):
    order = Order.objects.create(item=request.POST["item"])
    result = write_invoice.enqueue(order.pk)  # no worker sees it before the order is committed
    return JsonResponse({"id": result.id}, status=202)


def invoice_status(request, result_id):
    try:
        result = write_invoice.get_result(result_id)
    except (TaskResultDoesNotExist, TaskResultMismatch):
        raise Http404 from None
    invoice = result.return_value if result.status == "SUCCESSFUL" else None
    return JsonResponse({"status": result.status, "invoice": invoice})
