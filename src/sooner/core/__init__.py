"""The records and rules that every layer shares. No I/O."""
