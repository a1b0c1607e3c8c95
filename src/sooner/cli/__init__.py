"""The `sooner` command. A subcommand's module is imported only when it is needed."""

import atexit
import gc
from importlib import import_module

import click

from sooner.errors import SoonerError
from sooner.support.text import printable

# Each command's module, in the order of --help.
COMMANDS = {
    "demo": "comparing",
    **{name: name for name in ("worker", "status", "jobs", "schedules")},
    **dict.fromkeys(("weight", "hold"), "tenants"),
    **dict.fromkeys(("why", "report"), "waits"),
    **dict.fromkeys(("simulate", "replay"), "comparing"),
    "export": "sources",
    **dict.fromkeys(("copy", "backup", "restore"), "stores"),
    "serve": "serve",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = vars(import_module(f"sooner.cli.{COMMANDS[cmd_name]}"))[cmd_name]
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # Click ends quietly when the reader of a pipe has had enough.
        except (SoonerError, OSError) as error:
            raise click.ClickException(printable(str(error), lines=True)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="sooner")
def main() -> None:
    """A job queue that runs short jobs first, under a bound on every wait."""
    atexit.register(gc.freeze)  # Python then skips a last garbage collection, which takes 20 ms.
