"""What the view token may ask for, and what it sees of the answer.

Both are lists of what is allowed, so a new query parameter or a new text field is closed to
viewers until it is added here.
"""

from typing import Any

from msgspec import Raw, Struct, structs

from sooner.core.attempts import Failure
from sooner.support.text import HIDDEN, without_quotes

# A filter on arguments or errors would give them away by what it matches, so `text` is not here.
_PARAMETERS = """
    token did window start before resume after limit offset wait
    id relation state task queue tenant label cause name schedule flow waiting_for event
"""
# The fields and template variables whose text is a name or Sooner's own words. Records inside
# such a field are still checked by their own fields.
_PUBLIC = """
    id ids call folded_into waiting_for last_job jobs relation relatives
    task tasks task_names only queue queues unpausable paused_tasks tenant label lane limit name
    state states shown_state kind ending severity scope filters external policy workers store avoids
    cause causes seconds waits unserved successes last_minute tenant_holds hogs status verdict
    summary advice evidence doubt reason notes follows expression zone last
    blocked_by worker step
"""
PARAMETERS, PUBLIC = frozenset(_PARAMETERS.split()), frozenset(_PUBLIC.split())


def redacted(value: Any, public: bool = False) -> Any:
    """Copy a value with its text hidden, except in the fields named in PUBLIC. Numbers stay."""
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, str):
        return without_quotes(value) if public else value and HIDDEN
    if isinstance(value, Failure):
        return Failure(value.type, value.message and HIDDEN)
    if isinstance(value, Struct):
        return structs.replace(value, **redacted_fields(structs.asdict(value)))
    if hasattr(value, "_asdict"):
        return value._replace(**redacted_fields(value._asdict()))
    if isinstance(value, dict):
        return {redacted(key, public): redacted(part, public) for key, part in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return type(value)(redacted(part, public) for part in value)
    return Raw(f'"{HIDDEN}"') if isinstance(value, Raw | bytes) else HIDDEN


def redacted_fields(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: redacted(value, name in PUBLIC) for name, value in fields.items()}
