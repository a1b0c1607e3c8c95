"""Values as JSON, typed by their annotations.

Each value is decoded again as soon as it is encoded, and refused unless it comes back as it was
sent. It is stored as plain JSON wherever that is enough, and otherwise with type tags beside it.
"""

import re
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw, Struct

from sooner.codec import convert
from sooner.codec.secrets import SEALED, MissingKey, Secret
from sooner.codec.type_tags import Tag, flatten, revive
from sooner.codec.values import encode, encode_arguments, first_change, first_dropped
from sooner.errors import InvalidInput

TYPES = "$types"  # the key of a call's tags, which cannot be the name of a parameter

# A result or a message that needs a tag is stored as {"$types": tag, "value": json}, with the
# dollar sign escaped. No JSON encoder escapes one, so no value of a user's starts with these bytes.
_WRAPPER = b'{"\\u0024types":'


class Unfit(InvalidInput):
    """A value cannot be stored or read as its type.

    When decoding, the message is for the caller to put after a name: " must be int, got str".
    """


class Altered(Unfit):
    """A value can be stored as `text`, but it would not be read back as it was given."""

    text: bytes


class _Wrapped(Struct):
    value: Raw
    tag: Tag = msgspec.field(name=TYPES)


def unwrap(text: bytes | Raw) -> tuple[bytes | Raw, Tag]:
    """Split a stored value into its plain JSON and its tag, which records its Python types."""
    if memoryview(text)[: len(_WRAPPER)] != _WRAPPER:
        return text, None
    wrapped = msgspec.json.decode(text, type=_Wrapped)
    return wrapped.value, wrapped.tag


def has_secret(payload: str) -> bool:
    """Say whether a call's tags name a secret. Its text alone may only look like one."""
    if not SEALED.search(payload):
        return False
    return b'"Secret' in bytes(msgspec.json.decode(payload, type=dict[str, Raw]).get(TYPES, b""))


def untagged(json: str) -> str:
    """Prefix a space to outside JSON that starts like Sooner's own wrapper for typed values."""
    return f" {json}" if json.startswith(_WRAPPER.decode()) else json


class ValueCodec:
    """Values of one type. `decode(encode(value))` equals `value`, or `encode` raises `Unfit`.

    Arguments, results, steps' results, messages and events are all encoded here. A task's result
    alone is not `strict`, because its work is done and cannot be refused. If it has no annotation,
    an object of a user's class is stored as plain JSON. If it does not fit its annotation, it is
    read as if it had none.
    """

    def __init__(self, type_: Any = Any) -> None:
        self.type = Any if type_ is object else type_
        self.holds_records = convert.holds_records(self.type)
        self._typed = self.type is not Any
        self._decoder = convert.decoder_for(self.type)
        self.needs_tags = self._decoder is None  # as for a union of two dataclasses

    def encode(
        self, value: object, what: str = "", most: int | None = None, *, strict: bool = True
    ) -> bytes:
        """Return the text to store, of at most `most` bytes. `what` names the value in errors.

        The text is JSON, plus a "tag" for any Python types that JSON loses. Without `strict`, the
        tag does not count towards `most`, and a value that would be read back changed raises
        `Altered`, which carries the text so that the caller can still store it.
        """
        plain, tag, change = self.split(value, what, strict=strict)
        text = plain if tag is None else b'%b%b,"value":%b}' % (_WRAPPER, encode(tag), plain)
        if most is not None and (size := len(text if strict else plain)) > most:
            raise Unfit(f"{what} takes {size:,} bytes, and the limit is {most:,}")
        if change:
            error = Altered(what + change)
            error.text = text
            raise error
        return text

    def decode(self, text: bytes | Raw, *, strict: bool = True) -> Any:
        try:
            return self.join(*unwrap(text), strict=strict)
        except Unfit:
            if strict:
                raise
            return decode_untyped(text)

    def split(self, value: object, what: str, *, strict: bool) -> tuple[bytes, Tag, str | None]:
        """Return a value's plain JSON, its tag, and a message if decoding would alter the value.

        The tag records the Python types that JSON loses, such as tuples. It is None if not needed.
        """
        checked = strict or self._typed
        with suppress(Exception):  # decoding runs the user's code, such as a `__post_init__`
            plain = encode_arguments(value) if strict else encode(value)
            if self._decoder is not None:
                back = self._decoder.decode(plain)
                if not first_change(value, back, typed=self._typed) if checked else back == value:
                    return plain, None, None
        try:
            data, tag = flatten(value, classes=checked)
            plain = encode(data)
        except Exception as error:
            deep = isinstance(error, RecursionError)
            cause = "it is nested too deeply, or holds itself" if deep else error
            if not strict and isinstance(error, ValueError | RecursionError):
                with suppress(Exception):
                    return encode(value), None, f" cannot be stored faithfully: {cause}"
            raise Unfit(f"{what} cannot be encoded: {cause}") from None
        change = self._change(value, plain, tag, strict=strict) if checked else None
        if change and strict:
            raise Unfit(what + change)
        return plain, tag, change

    def join(self, plain: bytes | Raw, tag: Tag, *, strict: bool = True) -> Any:
        """Decode JSON, restoring the Python types in `tag`. `strict` refuses unknown fields."""
        try:
            if tag is not None or self._decoder is None:
                return convert.convert(revive(msgspec.json.decode(plain), tag), self.type)
            value = self._decoder.decode(plain)
        except MissingKey:
            raise
        except Exception as error:
            found = re.fullmatch(r"Expected `[^`]*`, got `([^`]*)`", str(error))
            if found and tag is None and self._decoder:
                got = {"array": "list", "object": "dict", "null": "None"}.get(found[1], found[1])
                raise Unfit(f" must be {convert.name_of(self.type)}, got {got}") from None
            cause = error if isinstance(error, convert.MISFITS) else repr(error)
            raise Unfit(f" does not fit its type: {cause}") from None
        checked = strict and self.holds_records
        if checked and (field := first_dropped(value, msgspec.json.decode(plain))):
            raise Unfit(f" has an unknown field, {field}")
        return value

    def _change(self, value: object, plain: bytes, tag: Tag, *, strict: bool) -> str | None:
        """Say how a value would be changed by being stored and read, or None if it would not."""
        try:
            return first_change(value, self.join(plain, tag, strict=strict), typed=self._typed)
        except Unfit as error:
            changed = strict or first_change(value, _join_untyped(plain, tag), typed=True)
            return str(error) if changed else None


class _MessageCodec(ValueCodec):
    """Encodes messages and events. It cannot try decoding them: only their reader has the type."""

    def _change(self, value: object, plain: bytes, tag: Tag, *, strict: bool) -> None:
        return None


UNTYPED, MESSAGES = ValueCodec(), _MessageCodec()


def message_from_json(json: str, *, secret: bool) -> str:
    """Return what to store for a message that was given over HTTP, in a form or to a command."""
    if not secret:
        return untagged(json)
    if not isinstance(text := msgspec.json.decode(json), str):
        raise InvalidInput("a secret message must be JSON text, in double quotes")
    return MESSAGES.encode(Secret(text), "the message").decode()


def decode_untyped(text: bytes | Raw) -> Any:
    """Decode a value without its annotation. Objects of the user's classes are plain JSON."""
    return _join_untyped(*unwrap(text))


def _join_untyped(plain: bytes | Raw, tag: Tag) -> Any:
    if tag is not None:
        with suppress(Unfit):
            return UNTYPED.join(plain, tag)
    return msgspec.json.decode(plain)
