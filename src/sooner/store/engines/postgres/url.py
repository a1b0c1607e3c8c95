"""Reading a PostgreSQL URL without ever repeating its password."""

import re
from typing import Any, NamedTuple, Self
from urllib.parse import unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from sooner.errors import StoreError

# These make a dead server show as an error within seconds. TCP's own defaults take 15 minutes.
_DEFAULTS = {
    "application_name": "sooner",
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "10000",
}


class Address(NamedTuple):
    parameters: dict[str, Any]
    schema: str

    @classmethod
    def parse(cls, url: str) -> Self:
        base, _, query = url.partition("://")[2].partition("?")
        options = [option for option in query.split("&") if option]
        schemas = [unquote(option[7:]) for option in options if option.startswith("schema=")]
        others = "&".join(option for option in options if not option.startswith("schema="))
        malformed = StoreError(
            "the PostgreSQL URL is malformed or has an unknown option: expected"
            " postgresql://user:password@host:port/database, with any @ / ? % or space in the"
            " password percent-encoded"
        )
        # libpq reads what follows an unescaped @ or / in a password as a host, and errors leak it.
        if base.count("@") > 1 or "@" in base.partition("/")[2]:
            raise malformed
        try:
            parameters = conninfo_to_dict(f"postgresql://{base}?{others}")
        except (psycopg.Error, UnicodeError):
            raise malformed from None
        shown = " ".join(str(value) for name, value in parameters.items() if name != "password")
        if re.search(r"(?i)password\s*=", shown):  # a & or a ; was typed for the ?
            raise malformed
        if not re.fullmatch(r"[\d,]*", str(parameters.get("port", ""))):
            raise malformed
        schema = schemas[-1] if schemas else "sooner"
        if not re.fullmatch(r"[a-z_][a-z0-9_]{0,49}", schema):
            raise StoreError("schema= must be up to 50 lower-case letters, digits and underscores")
        several = "," in str(parameters.get("host", ""))
        primary = {"target_session_attrs": "primary"} if several else {}
        return cls(_DEFAULTS | primary | parameters | {"client_encoding": "utf8"}, schema)

    def redact(self, text: str) -> str:
        password = self.parameters.get("password")
        return text.replace(password, "***") if password else text

    def __str__(self) -> str:
        get = self.parameters.get
        user = f"{get('user')}@" if get("user") else ""
        port = f":{get('port')}" if get("port") else ""
        schema = "" if self.schema == "sooner" else f"?schema={self.schema}"
        return f"postgresql://{user}{get('host', '')}{port}/{get('dbname', '')}{schema}"

    def __repr__(self) -> str:
        return str(self)  # the default would show the password
