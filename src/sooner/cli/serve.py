"""`sooner serve`: the dashboard, the HTTP API and metrics."""

import os
import shlex

import click

from sooner.errors import SoonerError

_PORT = click.IntRange(0, 65535)


@click.command()
@click.argument("reference", metavar="[MODULE:APP]", required=False)
@click.option("--url", help="The store. [default: the app's, else $SOONER_URL, else sooner.db]")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=_PORT, default=8710, show_default=True, help="0 picks a free one.")
@click.option("--root-path", default="", help="The path prefix that a proxy in front strips.")
def serve(reference: str | None, url: str | None, host: str, port: int, root_path: str) -> None:
    """Serve the dashboard, the HTTP API and metrics.

    With MODULE:APP, submitted jobs are checked against that app's task signatures, and the app's
    limits and retention apply. Every path but /health needs a token: $SOONER_TOKEN, or else a
    generated token, which is printed in a sign-in link.
    """
    try:
        from sooner.web.server import run
    except ModuleNotFoundError as error:
        raise SoonerError(f"sooner serve needs Sooner's 'web' extra: {error}") from error
    from sooner.client.app import App
    from sooner.worker.loading import load_app, refuse_green_threads

    if reference is None:
        app = App(url or os.environ.get("SOONER_URL") or "sooner.db")
    else:
        app = load_app(reference, url)
        refuse_green_threads()
    # Pages and the API quote this command when they advise starting a worker.
    command = f"sooner worker {shlex.quote(reference or 'MODULE:APP')}"
    if url:  # A server's URL may hold a password, so it is never shown.
        command += f" --url {'URL' if '://' in url else shlex.quote(url)}"
    os.environ.setdefault("SOONER_WORKER_COMMAND", command)
    run(app, host, port, root_path, click.echo, prune=reference is not None)
