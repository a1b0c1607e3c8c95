from django.db import models


class Order(models.Model):
    item = models.CharField(max_length=100)
    invoice = models.TextField(blank=True)
