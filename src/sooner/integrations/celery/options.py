"""The options of `install`, once checked."""

from collections.abc import Callable, Mapping

from msgspec import Struct

from sooner.core.records import Retention
from sooner.store.engines.database import Database


class InstallOptions(Struct, frozen=True):
    database: Database
    routing: bool
    sizes: Mapping[str, Callable[..., object]]
    labels: Mapping[str, Callable[..., object]]
    keep_arguments: bool
    retention: Retention
