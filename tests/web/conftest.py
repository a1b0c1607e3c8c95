from contextlib import ExitStack

import pytest

from sooner.web import Site
from tests.web.serving import TOKEN, Client, in_thread


@pytest.fixture
def serve():
    """Start a server for an app, and return a client, whose `site` is the server's."""
    with ExitStack() as stack:

        def serve(app, wrap=lambda site: site, prefix="", **options):
            site = Site(app, token=TOKEN, **options)
            address = stack.enter_context(in_thread(wrap(site)))
            stack.callback(site.close)
            client = stack.enter_context(Client(address + prefix))
            client.site = site
            return client

        yield serve


@pytest.fixture
def api(app, serve):
    return serve(app)
