"""Jobs through real workers that are killed, frozen and cut off from their store, then audited."""
