"""What a project's settings say: which store, and whether it is in Django's own database."""

import os
import re
import sys
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import msgspec
from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connections

from sooner.errors import InvalidInput
from sooner.store.engines.database import Database

# Entries of a database's OPTIONS that Django or psycopg reads, and libpq does not.
_NOT_FOR_LIBPQ = frozenset(
    {"assume_role", "isolation_level", "pool", "server_side_binding"}
    | {"autocommit", "context", "cursor_factory", "prepare_threshold", "row_factory"}
    | {"client_encoding"}  # Django and Sooner each set this themselves
)


class BackendOptions(msgspec.Struct, frozen=True, rename="upper", forbid_unknown_fields=True):
    """A backend's OPTIONS."""

    url: str | None = None
    database: str = DEFAULT_DB_ALIAS  # whose transactions an enqueue follows
    modules: tuple[str, ...] = ()  # with tasks that discovery would miss
    configure: str | None = None  # the path of a function that is given the app, to add hooks
    retries: int = 0  # code written for django.tasks does not expect to run again once it raises
    timeout: float | timedelta | None = None
    keep_for: float | timedelta = timedelta(days=7)
    keep_unserved: float | timedelta = timedelta(days=3)
    keep_jobs: int = 1_000_000
    max_payload: int = 1 << 20


def read_config(options: Mapping[str, Any]) -> BackendOptions:
    given = {key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in options.items()}
    try:
        config = msgspec.convert(given, BackendOptions)
    except msgspec.ValidationError as error:
        known = ", ".join(BackendOptions.__struct_encode_fields__)
        raise InvalidInput(f"{error} (the OPTIONS are {known})") from None
    if config.database not in connections:
        raise InvalidInput(f"DATABASE is {config.database!r}, which is not in DATABASES")
    return config


def store_url(config: BackendOptions) -> str:
    url = config.url or os.environ.get("SOONER_URL")
    if not url and connections[config.database].vendor == "postgresql":
        query = urlencode(_libpq_parameters(config.database), quote_via=quote)
        return f"postgresql://?{query}"
    path = (url or "sooner.db").removeprefix("sqlite:///")
    # A relative path must not depend on the folder that a server or a worker starts in.
    return path if ":" in path else str(_project_folder() / Path(path).expanduser())


def refuse_django_file(store: Database) -> None:
    """Refuse a store that is also one of Django's SQLite databases.

    Sooner has its own copy of SQLite, and two copies in one process drop each other's file locks.
    """
    for connection in connections.all():
        name = str(connection.settings_dict["NAME"]).removeprefix("file:").partition("?")[0]
        if connection.vendor == "sqlite" and str(Path(name).resolve()) == store.location:
            raise InvalidInput(
                f"{store.location} is Django's database {connection.alias!r}, and sharing it"
                " could corrupt it: give Sooner a file of its own, or leave URL out"
            )


def is_within(store: Database, alias: str) -> bool:
    """Say whether Django's connection is sure to reach the store's tables, as their owner."""
    if connections[alias].vendor != "postgresql":
        return False
    from sooner.store.engines.postgres.engine import PostgreSQL

    return isinstance(store, PostgreSQL) and (
        _identity(store.address.parameters) == _identity(_libpq_parameters(alias))
    )


def would_be_within(config: BackendOptions, alias: str) -> bool:
    """Say whether the store is in this database in production. A test run has renamed it."""
    url = store_url(config)
    if connections[alias].vendor != "postgresql" or not url.startswith("postgres"):
        return False
    from sooner.store.engines.postgres.url import Address

    store, django = Address.parse(url).parameters, _libpq_parameters(alias)
    if _server(store) != _server(django):
        return False
    if connections[alias].settings_dict["TEST"]["NAME"]:  # the test's name hides the real one
        return alias == config.database
    name = re.escape(store.get("dbname", ""))
    return bool(re.fullmatch(rf"(test_)?{name}(_\w+)?", django.get("dbname", "")))


def under_test() -> bool:
    """Say whether Django's test runner or pytest-django has set up a test environment.

    `mail.outbox` is the usual sign, but an email backend creates that outside tests too.
    """
    state = getattr(sys.modules.get("django.test.utils"), "_TestState", None)
    return hasattr(state, "saved_data")


def _libpq_parameters(alias: str) -> dict[str, str]:
    database = connections[alias].settings_dict
    options = database["OPTIONS"]
    parameters = {"dbname": database["NAME"]}
    parameters |= {key: value for key, value in options.items() if key not in _NOT_FOR_LIBPQ}
    parameters |= {k.lower(): v for k in ("USER", "PASSWORD", "HOST", "PORT") if (v := database[k])}
    if role := options.get("assume_role"):
        escaped = role.replace("\\", "\\\\").replace(" ", "\\ ")
        parameters["options"] = f"{options.get('options', '')} -c role={escaped}".lstrip()
    return {key: str(value) for key, value in parameters.items() if value not in (None, "")}


def _identity(parameters: Mapping[str, Any]) -> list[object]:
    return [*_server(parameters), *map(parameters.get, ("dbname", "user", "options"))]


def _server(parameters: Mapping[str, Any]) -> list[object]:
    keys = ("service", "host", "hostaddr")
    return [*map(parameters.get, keys), parameters.get("port", os.environ.get("PGPORT", "5432"))]


def _project_folder() -> Path:
    if folder := getattr(settings, "BASE_DIR", None):
        return Path(folder)
    module = sys.modules.get(os.environ.get("DJANGO_SETTINGS_MODULE", ""))
    file = getattr(module, "__file__", None)
    return Path(file).resolve().parent if file else Path.cwd()
