"""The `sooner` command. A subcommand's module is imported only when it is needed."""

import atexit
import gc
from importlib import import_module

import click

from sooner.errors import SoonerError
from sooner.support.signals import obey_term_as_init
from sooner.support.text import printable

# Each command's module, and its line in --help, which therefore imports none of them.
COMMANDS = {
    "demo": ("comparing", "Run a shop's flash sale through the real queue."),
    "worker": ("worker", "Run jobs."),
    "status": ("status", "Show what keeps jobs waiting, and the queues and workers."),
    "jobs": ("jobs", "List, retry, cancel and pause jobs."),
    "schedules": ("schedules", "List, set and remove schedules."),
    "weight": ("tenants", "Show or set a tenant's weight."),
    "limit": ("tenants", "Show or set a tenant's own rate or concurrency under a limit."),
    "hold": ("tenants", "Start no job under a limit for a time."),
    "why": ("waits", "Explain why a job is waiting, or where its time went."),
    "report": ("waits", "Show where waiting time went, with a verdict for each priority."),
    "simulate": ("comparing", "Compare the policies on a trace, on a virtual clock."),
    "replay": ("comparing", "Send a trace through the real queue under each policy."),
    "export": ("sources", "Write the store's history as a CSV trace."),
    "copy": ("stores", "Copy a SQLite store to PostgreSQL."),
    "backup": ("stores", "Back a SQLite store up to a new FILE."),
    "restore": ("stores", "Replace a SQLite store with the backup in FILE."),
    "serve": ("serve", "Serve the dashboard, the HTTP API and metrics."),
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module, _ = COMMANDS[cmd_name]
        command: click.Command = getattr(import_module(f"sooner.cli.{module}"), cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> object:
        obey_term_as_init()
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # Click exits quietly when the pipe's reader, such as `head`, has closed it.
        except (SoonerError, OSError) as error:
            raise click.ClickException(printable(str(error), lines=True)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="sooner")
def main() -> None:
    """A job queue that runs short jobs first, and limits how long that can delay the others."""
    atexit.register(gc.freeze)  # Python then skips a last garbage collection, which takes 20 ms.
