"""Secrets: values that are stored encrypted, with the keys of $SOONER_KEYS.

A stored secret is the text `$secret:KEY_ID:BASE64`, which holds a nonce and an AES-SIV ciphertext.
A value gets a random nonce, so the store does not show which secrets are equal. Where Sooner must
know that, it stores a `digest`: a hash, encrypted with a fixed nonce. A digest cannot be guessed
without the key, and whoever has two keys can turn one's digest into the other's.
"""

import os
import re
from binascii import a2b_base64, b2a_base64
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, Generic, TypeVar

from sooner.errors import InvalidInput
from sooner.support.text import HIDDEN

T = TypeVar("T", str, bytes)

SEALED = re.compile(r"\$secret:[0-9a-f]{8}:[\w-]+", re.ASCII)
COMPARABLE = re.compile(rb"\$unsealed:[0-9a-f]{64}")  # matches what `comparable` returns
MASKS = (f"Secret({HIDDEN})", "*" * 10)  # how Sooner's secrets and pydantic's print
_URL_SAFE = bytes.maketrans(b"+/", b"-_")
_NONCE = 16  # bytes
_PADDED = 32  # a secret is padded to a multiple of this many bytes, to hide its exact length

# The secrets that the running job has read, with the spellings to keep out of its errors and log.
seen: ContextVar[dict[bytes, set[str]] | None] = ContextVar("sooner.secrets", default=None)


class Secret(Generic[T]):
    """Text or bytes that are encrypted when Sooner stores them, and that print as hidden."""

    __slots__ = ("_value",)
    __module__ = "sooner"

    def __init__(self, value: T) -> None:
        if not isinstance(value, str | bytes):
            raise InvalidInput(f"a Secret holds str or bytes, got {type(value).__name__}")
        self._value: T = value

    def get_secret_value(self) -> T:
        remember(self._value)
        return self._value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Secret) and self._value == other._value

    def __hash__(self) -> int:
        return hash(self._value)

    def __repr__(self) -> str:
        return f"Secret({HIDDEN})"

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_plain_validator_function(
            lambda value: value if isinstance(value, Secret) else Secret(value),
            serialization=core_schema.to_string_ser_schema(),
        )


class MissingKey(InvalidInput):
    """This process cannot decrypt a stored secret."""


def is_secret(type_: Any) -> bool:
    """Say whether a class is Sooner's secret or one of pydantic's, without importing pydantic."""
    return hasattr(type_, "get_secret_value")


def ciphers() -> dict[str, Any]:
    """Return a cipher for each key by the key's id, the newest first."""
    return _parse_keys(os.environ.get("SOONER_KEYS", "").strip())


@lru_cache(maxsize=4)
def _parse_keys(listed: str) -> dict[str, Any]:
    if not listed:
        return {}
    from hmac import digest  # here, because these are slow to import

    from cryptography.hazmat.primitives.ciphers.aead import AESSIV

    found = {}
    for number, text in enumerate(listed.split(","), 1):
        if not re.fullmatch(r"[\w+/-]{43}=?", text := text.strip(), re.ASCII):
            raise InvalidInput(
                f"key {number} of $SOONER_KEYS is not 32 bytes in URL-safe base64: make one with"
                " `openssl rand -base64 32 | tr +/ -_`"
            )
        key = _from_base64(text)
        found[digest(key, b"id", "sha256").hex()[:8]] = AESSIV(digest(key, b"encrypt", "sha512"))
    return found


def encrypt(data: bytes) -> str:
    return _encrypt(os.urandom(_NONCE), data + b"\x80" + bytes(-(len(data) + 1) % _PADDED))


def decrypt(sealed: str) -> bytes:
    return _decrypt(sealed)[1].rstrip(b"\0")[:-1]


def seal(value: str | bytes) -> str:
    return encrypt(_as_bytes(value))


def unseal(sealed: str) -> Any:
    remember((data := decrypt(sealed))[1:])
    return data[1:] if data[:1] == b"b" else data[1:].decode(errors="surrogatepass")


def comparable(value: str | bytes) -> str:
    """Return text that is equal for equal secrets. It may be stored only as part of a `digest`."""
    from hashlib import sha256

    return f"$unsealed:{sha256(_as_bytes(value)).hexdigest()}"


def compared(stored: str) -> str:
    """Make the secrets in stored JSON `comparable`. One that no key opens stays as it is."""

    def opened(found: re.Match[str]) -> str:
        with suppress(MissingKey):
            return comparable(unseal(found[0]))
        return found[0]

    return SEALED.sub(opened, stored)


def digest(data: bytes) -> str:
    from hashlib import sha256

    return _encrypt(bytes(_NONCE), sha256(data).digest())


def rekeyed(text: str, key_id: str | None = None) -> str:
    """Turn each digest in a text into what another key gives, by default the newest."""
    return SEALED.sub(lambda found: _encrypt(*_decrypt(found[0]), key_id), text)


def masked(text: str) -> str:
    """Show stored secrets as hidden, since their ciphertext tells a reader nothing."""
    return SEALED.sub(HIDDEN, text)


def remember(value: str | bytes) -> None:
    """Note that the running job, if there is one, has read this secret."""
    data = value.encode(errors="replace") if isinstance(value, str) else value
    if (known := seen.get()) is not None and data not in known:
        known[data] = _spellings(data)


def found_in(text: str) -> dict[bytes, set[str]]:
    """Return the running job's secrets that a text holds, each with the spellings that it has."""
    known = dict(seen.get() or {})  # another thread may be adding one
    found = {
        data: {form for form in forms if form in text} | _in_urls(data, text)
        for data, forms in known.items()
    }
    return {data: forms for data, forms in found.items() if forms}


def scrubbed(text: str) -> str:
    if not seen.get() or not (forms := set[str]().union(*found_in(text).values())):
        return text
    return re.sub("|".join(map(re.escape, sorted(forms, key=len, reverse=True))), HIDDEN, text)


def _spellings(data: bytes) -> set[str]:
    """List how a repr or JSON spells a secret, and its lines, which a traceback indents."""
    from json import dumps

    text = data.decode(errors="surrogateescape")
    lines = (line for line in text.splitlines() if len(line) >= 16)
    escaped = repr(text)[1:-1], repr(data)[2:-1], dumps(text)[1:-1]
    return {text, text.strip(), *lines, *escaped} - {""}


def _in_urls(data: bytes, text: str) -> set[str]:
    """Find a secret with any of its characters percent-encoded, as libraries differ on which."""
    from urllib.parse import unquote

    secret = data.decode(errors="surrogateescape")
    plain = unquote(text.replace(secret, ""), errors="surrogateescape")
    if not secret or secret.replace("+", " ") not in plain.replace("+", " "):
        return set()  # The pattern below is slow to compile.
    codes = (letter.encode(errors="surrogateescape").hex("%") for letter in secret)
    letters = ("[ +]" if letter == " " else re.escape(letter) for letter in secret)
    return set(re.findall("".join(map("(?:(?i:%{})|{})".format, codes, letters)), text))


def _encrypt(nonce: bytes, data: bytes, key_id: str | None = None) -> str:
    if not (known := ciphers()):
        raise InvalidInput("it holds a secret, and $SOONER_KEYS has no key to encrypt that with")
    key_id = key_id or next(iter(known))
    text = b2a_base64(nonce + known[key_id].encrypt(data, [nonce]))
    return f"$secret:{key_id}:{text.translate(_URL_SAFE, b'=').decode().strip()}"


def _decrypt(sealed: str) -> tuple[bytes, bytes]:
    """Return the nonce and the data that `_encrypt` was given."""
    _, key_id, text = sealed.split(":")
    if (cipher := ciphers().get(key_id)) is None:
        raise MissingKey(f"a secret needs the key {key_id}, which is not in $SOONER_KEYS")
    try:
        data = _from_base64(text)
        return data[:_NONCE], cipher.decrypt(data[_NONCE:], [data[:_NONCE]])
    except Exception:
        raise MissingKey(f"the key {key_id} does not open a secret, so it is damaged") from None


def _as_bytes(value: str | bytes) -> bytes:
    if not isinstance(value, str | bytes):
        raise TypeError(f"a secret must hold str or bytes, not {type(value).__name__}")
    remember(value)
    return b"b" + value if isinstance(value, bytes) else b"s" + value.encode(errors="surrogatepass")


def _from_base64(text: str) -> bytes:
    return a2b_base64(text.replace("-", "+").replace("_", "/") + "==")
