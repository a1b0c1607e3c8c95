"""What the benchmarks of peers, scale and features share."""
