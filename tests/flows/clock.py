"""A way to let a flow's timeout run out at a chosen point, however slow the machine is."""

import sooner


def skip(seconds):
    """Move the clock of the current run forward. Call it from a flow or from one of its steps."""
    sooner.current_job().host.offset += seconds
