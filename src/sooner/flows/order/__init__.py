"""When each step or wait of a flow starts, and when the flow sees its result or exception."""
