"""Running the live policy code over a trace, on a virtual clock."""
