"""The `sooner` command. A subcommand's module is imported only when it is needed."""

import atexit
import gc
from importlib import import_module

import click

from sooner.errors import SoonerError
from sooner.support.text import printable

COMMANDS = (
    *("demo", "worker", "status", "jobs", "schedules", "weight", "hold", "why", "report"),
    *("simulate", "replay", "export", "copy", "backup", "restore", "serve"),
)
# These commands share a module. Each of the others is in a module of its own name.
_MODULES = dict.fromkeys(("copy", "backup", "restore"), "stores")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = import_module(f"{__name__}.{_MODULES.get(cmd_name, cmd_name)}")
        command: click.Command = getattr(module, cmd_name)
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
    atexit.register(gc.freeze)  # This spares the exit 20 ms of collecting what was imported.
