"""The HTTP API, for producers and consumers in other languages."""
