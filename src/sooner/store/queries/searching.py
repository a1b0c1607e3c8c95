"""Matching a search text against jobs, whose arguments and errors are stored as JSON."""

import json
import re
from typing import Any

# This is an error's text without the names of its JSON fields, which a search must not match.
_ERROR_TEXT = """
    replace(replace(substr(error, 10), '","message":"', ': '), '","traceback":"', ' ')
"""
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")  # A store holds these only as JSON's escapes.


def spellings(text: str) -> list[str]:
    """List how stored JSON may spell a search text: escaped, or without spaces outside strings."""
    pieces = text.split('"')
    forms = [text, *(json.dumps(text, ensure_ascii=only)[1:-1] for only in (False, True))]
    for outside in (0, 1) if pieces[1:] else ():  # The text may begin inside a JSON string.
        bare = (p.replace(" ", "") if at % 2 == outside else p for at, p in enumerate(pieces))
        forms.append('"'.join(bare))
    ascii_only = [re.sub(r"[^ -~]+", lambda m: json.dumps(m[0])[1:-1], form) for form in forms]
    return [form for form in dict.fromkeys(forms + ascii_only) if not _UNSTORABLE.search(form)]


def mentions(text: str, parameters: dict[str, Any]) -> str:
    """Return SQL that matches jobs containing `text`, and add its patterns to `parameters`."""
    places = [("id || ' ' || task || ' ' || tenant || ' ' || label", 0)]
    for at, form in enumerate(spellings(text)):
        parameters[f"text{at}"] = "%" + re.sub(r"[\\%_]", r"\\\g<0>", form) + "%"
        places += [("payload", at), (_ERROR_TEXT, at)]
    return " OR ".join(rf"lower({place}) LIKE lower(:text{at}) ESCAPE '\'" for place, at in places)
