"""Self-contained HTML pages: one layout, one stylesheet and inline plots.

A template lies beside the code that fills it and is named by its path in the package, such as
`traces/page.html`. It extends `pages/base.html`, which has the blocks `title`, `head` and
`main`, and may import the macros of `pages/parts.html`. Every value is escaped.
"""

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from sooner.codec.secrets import masked
from sooner.support.text import duration, printable


def prose(text: str) -> Markup:
    """Turn a sentence that was written for a terminal into HTML, with backticks as code."""
    parts = printable(text).split("`")
    if len(parts) % 2 == 0:  # An unpaired backtick comes from a user's text, and stays.
        parts[-2:] = ["`".join(parts[-2:])]
    code = Markup("<code>{}</code>")
    return Markup().join(code.format(part) if at % 2 else part for at, part in enumerate(parts))


environment = Environment(
    loader=PackageLoader("sooner", ""),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
environment.filters.update(duration=duration, printable=printable, prose=prose)


def render(template: str, /, **context: object) -> str:
    return masked(environment.get_template(template).render(context))
