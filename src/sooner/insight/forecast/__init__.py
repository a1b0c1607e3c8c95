"""When jobs will start, found by playing the policy over the backlog."""
