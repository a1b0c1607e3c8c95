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
from sooner.store import database_at
from sooner.store.engines.database import Database

_SERVER = ("service", "host", "hostaddr", "port")  # the libpq parameters that name a server
# Entries of a database's OPTIONS that Django or psycopg reads, and libpq does not.
_NOT_FOR_LIBPQ = frozenset(
    {"assume_role", "isolation_level", "pool", "server_side_binding"}
    | {"autocommit", "context", "cursor_factory", "prepare_threshold", "row_factory"}
    | {"client_encoding"}  # Django and Sooner each set this themselves
)


class BackendOptions(msgspec.Struct, frozen=True, rename="upper", forbid_unknown_fields=True):
    """A backend's OPTIONS."""

    url: str | None = None
    database: str = DEFAULT_DB_ALIAS  # an enqueue joins the transactions of this database
    modules: tuple[str, ...] = ()  # more modules to look for tasks in
    configure: str | None = None  # the path of a function that is given the app, to add hooks
    dedicated_queues: tuple[str, ...] = ()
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
    return _same(store, alias, (*_SERVER, "dbname", "user", "options"))


def would_be_within(config: BackendOptions, alias: str) -> bool:
    """Under test, say whether production would keep Sooner's store in Django's database `alias`.

    The test runner has renamed the database by now: `shop` has become `test_shop` or `test_shop_2`.
    """
    if connections[alias].vendor != "postgresql":
        return False
    store: Any = database_at(store_url(config))
    if not _same(store, alias, _SERVER):
        return False
    database = connections[alias].settings_dict
    if database["TEST"]["NAME"]:  # a custom test name hides the real one, so trust the options
        return alias == config.database
    name = re.escape(store.address.parameters.get("dbname", ""))
    return bool(re.fullmatch(rf"(test_)?{name}(_\w+)?", database["NAME"] or ""))


def _same(store: Any, alias: str, keys: tuple[str, ...]) -> bool:
    """Say whether the store and a Django database are on PostgreSQL, with equal values for keys."""
    if connections[alias].vendor != "postgresql" or not hasattr(store, "address"):
        return False
    defaults = {"port": os.environ.get("PGPORT", "5432")}
    ours, djangos = defaults | store.address.parameters, defaults | _libpq_parameters(alias)
    return all(ours.get(key) == djangos.get(key) for key in keys)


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


def _project_folder() -> Path:
    if folder := getattr(settings, "BASE_DIR", None):
        return Path(folder)
    module = sys.modules.get(os.environ.get("DJANGO_SETTINGS_MODULE", ""))
    file = getattr(module, "__file__", None)
    return Path(file).resolve().parent if file else Path.cwd()
