"""When each call of a flow starts, and when its ending reaches the flow."""
