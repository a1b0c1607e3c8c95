"""Keys for $SOONER_KEYS."""

from base64 import urlsafe_b64encode

OLD, NEW = (urlsafe_b64encode(letter * 32).decode() for letter in (b"o", b"n"))


def use_keys(monkeypatch, *keys):
    monkeypatch.setenv("SOONER_KEYS", ",".join(keys))
