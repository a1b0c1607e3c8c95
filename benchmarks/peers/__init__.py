"""Sooner beside other Python job queues, all measured by the same code."""
