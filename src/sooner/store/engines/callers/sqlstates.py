"""PostgreSQL's error codes, as a caller's library reports them."""

ABORTED = "25P02"  # the SQLSTATE of any statement after one that failed in its transaction


def sqlstate_of(error: BaseException) -> str:
    """Each library has its own place for it, and none for an error on the client's side."""
    error = getattr(error, "orig", None) or error
    fields = error.args[0] if error.args and isinstance(error.args[0], dict) else {}  # pg8000
    found = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or fields.get("C")
    disconnected = isinstance(error, OSError) or type(error).__name__ == "OperationalError"
    return found or ("08006" if disconnected else "XX000")
