"""The options of `install`, once checked."""

from collections.abc import Callable, Mapping

from msgspec import Struct

from sooner.store.engines.database import Database
from sooner.store.records import Retention


class InstallOptions(Struct, frozen=True):
    database: Database
    routing: bool
    sizes: Mapping[str, Callable[..., object]]
    labels: Mapping[str, Callable[..., object]]
    keep_arguments: bool
    retention: Retention
