from django.test import TestCase

from shop.models import Order
from sooner.integrations.django.testing import InlineWorker


class OrderTests(TestCase):
    def test_an_order_gets_its_invoice(self):
        with InlineWorker() as worker:
            self.client.post("/orders/", {"item": "teapot"})
            [result] = worker.run()
        self.assertEqual(result.status, "SUCCESSFUL")
        self.assertIn("teapot", Order.objects.get().invoice)
