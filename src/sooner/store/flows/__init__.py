"""What the store keeps for flows: journals, messages, children and events."""
