"""Self-contained HTML pages: one layout, one stylesheet and inline plots.

A template lies beside the code that fills it and is named by its path in the package, such as
`traces/comparison.html`. It extends `pages/base.html`, which has the blocks `title`, `head` and
`main`, and may import the macros of `pages/parts.html`. Every value is escaped.
"""

from jinja2 import Environment, PackageLoader, StrictUndefined

from sooner.text import duration, printable, worker_command

environment = Environment(
    loader=PackageLoader("sooner", ""),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
environment.filters.update(duration=duration, printable=printable)
environment.globals.update(worker_command=worker_command)


def render(template: str, /, **context: object) -> str:
    return environment.get_template(template).render(context)
