"""Which job goes next. Pure: no I/O, and the time is always passed in."""
