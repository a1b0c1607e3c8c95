"""The dashboard, the HTTP API and metrics, as one ASGI app. It needs the `web` extra."""

from sooner.web.site import Site

__all__ = ["Site"]
