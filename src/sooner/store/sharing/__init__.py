"""What jobs share: limits, and slot time between tenants."""
