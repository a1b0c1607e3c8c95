"""The `sooner` command. Each subcommand is a module here, imported only when it is called."""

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


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(import_module(f"{__name__}.{cmd_name}"), cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly when the reader of a pipe has had enough
        except (SoonerError, OSError) as error:
            raise click.ClickException(printable(str(error), lines=True)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="sooner")
def main() -> None:
    """A job queue that runs short jobs first, under a bound on every wait."""
    atexit.register(gc.freeze)  # or the exit would spend 20 ms on collecting what was imported
