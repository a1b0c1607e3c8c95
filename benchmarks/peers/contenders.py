"""Who is measured, how each is tuned, and the environment that each peer runs in."""

import os
import platform
import subprocess
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sooner-benchmarks"


@dataclass(frozen=True, kw_only=True)
class Tuning:
    options: str = ""
    env: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return " ".join([*(f"{name}={value}" for name, value in self.env.items()), self.options])


@dataclass(frozen=True, kw_only=True)
class Contender:
    name: str
    library: str
    requirements: str = ""  # none for Sooner, which runs in this environment
    installed: Path | None = None  # the Python of another installation of Sooner
    engine: str
    synced: bool  # whether an enqueue is on disk when it returns
    after_kill: str  # what becomes of a running job when its worker is killed, by its own docs
    imports: str
    tasks: tuple[str, ...] = ("mark",)
    ways: tuple[str, ...] = ("enqueue",)  # of those that its module may have
    jobs: int  # to drain: a second or two of work; fewer if they take long to enqueue
    worker: str
    drain: Tuning = Tuning()
    pick_up: Tuning = Tuning()
    gap: Tuning | None = None  # one job at a time
    shop: Tuning | None = None  # four at a time
    tenants: Tuning | None = None
    stream: Tuning | None = None  # 800 jobs a second, beside an old transaction

    @property
    def is_ours(self) -> bool:
        return not (self.requirements or self.installed)

    @property
    def fastest_way(self) -> str:
        return "enqueue_many" if "enqueue_many" in self.ways else "enqueue"

    @property
    def module(self) -> str:
        return f"benchmarks.peers.apps.{self.library.partition('-')[0]}"

    @property
    def python(self) -> Path:
        if not self.requirements:
            return self.installed or Path(sys.executable)
        return CACHE / f"{self.library}-{platform.python_version()}" / "bin" / "python"

    def install(self) -> None:
        folder = self.python.parents[1]
        receipt = folder / "installed"
        if self.requirements and not (
            receipt.exists() and receipt.read_text() == self.requirements
        ):
            print(f"installing {self.requirements} in {folder}", file=sys.stderr)
            subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
            pip = [self.python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
            subprocess.run([*pip, *self.requirements.split()], check=True)
            receipt.write_text(self.requirements)

    def evaluate(self, code: str) -> str:
        """Return what a new interpreter prints."""
        return subprocess.check_output([self.python, "-c", code], text=True).strip()

    def version(self) -> str:
        return self.evaluate(f"from importlib.metadata import *; print(version({self.library!r}))")


_SOONER = Contender(
    name="sooner-sqlite",
    library="sooner",
    engine="sqlite",
    synced=True,
    after_kill="runs again",
    imports="from sooner import App",
    tasks=("mark", "amark"),
    ways=("enqueue", "aenqueue", "enqueue_many"),
    jobs=100_000,
    worker="-m sooner worker {module}:app",
    gap=Tuning(options="--slots 1"),
    shop=Tuning(options="--slots 4"),
    tenants=Tuning(),
)
_HUEY = Contender(
    name="huey-sqlite",
    library="huey",
    requirements="huey==3.6.* redis[hiredis]",
    engine="sqlite",
    synced=True,
    after_kill="is lost",
    imports="from huey import SqliteHuey",
    jobs=10_000,
    worker="-m huey.bin.huey_consumer {module}.app --quiet",
    drain=Tuning(options="--workers 1"),
    pick_up=Tuning(options="--workers 1"),
)
_DBOS = Contender(
    name="dbos-sqlite",
    library="dbos",
    requirements="dbos==3.9.*",
    engine="sqlite",
    synced=True,
    after_kill="runs again when that worker restarts",
    imports="from dbos import DBOS",
    tasks=("mark", "amark"),
    jobs=1_500,
    worker="-m {module}",
    drain=Tuning(options="polling_interval_sec=0.01"),
    pick_up=Tuning(options="polling_interval_sec=0.005"),
    tenants=Tuning(options="polling_interval_sec=0.01"),
)
CONTENDERS = (
    _SOONER,
    _HUEY,
    _DBOS,
    Contender(
        name="taskito",
        library="taskito",
        requirements="taskito==0.22.*",
        engine="sqlite",
        synced=False,
        after_kill="runs again",
        imports="from taskito import Queue",
        tasks=("mark", "amark"),
        ways=("enqueue", "enqueue_many"),
        jobs=2_000,
        worker="-c 'from taskito.cli import main; main()' worker --app {module}:app",
    ),
    replace(_HUEY, name="huey-redis", engine="redis", synced=False, shop=Tuning(options="-w 4")),
    Contender(
        name="dramatiq",
        library="dramatiq",
        requirements="dramatiq[redis]==2.2.* hiredis",
        engine="redis",
        synced=False,
        after_kill="runs again",
        imports="import dramatiq",
        jobs=10_000,
        worker="-m dramatiq {module}:app --processes 1",
        drain=Tuning(options="--threads 1", env={"dramatiq_queue_prefetch": "1000"}),
        pick_up=Tuning(options="--threads 8"),
        shop=Tuning(options="--threads 4", env={"dramatiq_queue_prefetch": "1000"}),
    ),
    Contender(
        name="taskiq",
        library="taskiq",
        requirements="taskiq==0.13.* taskiq-redis hiredis uvloop",
        engine="redis",
        synced=False,
        after_kill="runs again",
        imports="import taskiq",
        tasks=("amark", "mark"),
        ways=("enqueue", "aenqueue"),
        jobs=8_000,
        worker="-m taskiq worker {module}:app --workers 1 --log-level WARNING",
        drain=Tuning(options="--max-async-tasks 100 --no-parse"),
    ),
    Contender(
        name="celery",
        library="celery",
        requirements="celery[redis]==5.7.* hiredis",
        engine="redis",
        synced=False,
        after_kill="runs again in an hour",
        imports="from celery import Celery",  # `import celery` alone puts off nearly all the work
        jobs=4_000,
        worker="-m celery --app {module}:app worker --without-mingle --without-gossip"
        " --without-heartbeat",
        drain=Tuning(options="--pool solo --prefetch-multiplier 64"),
        pick_up=Tuning(options="--pool solo --prefetch-multiplier 64"),
        shop=Tuning(options="--pool prefork --concurrency 4"),
    ),
    replace(_SOONER, name="sooner-postgres", engine="postgres", jobs=60_000, stream=Tuning()),
    Contender(
        name="pgqueuer",
        library="pgqueuer",
        requirements="pgqueuer[asyncpg]==1.6.* uvloop",
        engine="postgres",
        synced=True,
        after_kill="runs again",
        imports="from pgqueuer import PgQueuer",
        tasks=("amark",),
        ways=("enqueue", "aenqueue", "enqueue_many"),
        jobs=60_000,
        worker="-m {module}",
        drain=Tuning(options="batch_size=1000"),
        pick_up=Tuning(options="batch_size=100"),
        gap=Tuning(options="batch_size=1"),  # a larger batch would also hold outcomes back
        shop=Tuning(options="batch_size=1 max_concurrent_tasks=4"),
        stream=Tuning(options="batch_size=100"),
    ),
    Contender(
        name="awa",
        library="awa-pg",
        requirements="awa-pg==0.6.* uvloop",
        engine="postgres",
        synced=True,
        after_kill="runs again",
        imports="from awa import AsyncClient",
        tasks=("amark",),
        ways=("enqueue", "aenqueue", "enqueue_many"),
        jobs=20_000,
        worker="-m {module}",
        drain=Tuning(options="max_workers=4096 deadline_duration_ms=0"),
        pick_up=Tuning(options="max_workers=16"),
        stream=Tuning(options="max_workers=256 deadline_duration_ms=0"),
    ),
    replace(_DBOS, name="dbos-postgres", engine="postgres"),
    Contender(
        name="absurd",
        library="absurd-sdk",
        requirements="absurd-sdk==0.5.* absurdctl==0.5.* psycopg[binary]",
        engine="postgres",
        synced=True,
        after_kill="runs again",
        imports="from absurd_sdk import Absurd",
        jobs=2_000,
        worker="-m {module}",
        drain=Tuning(options="batch_size=100"),
        pick_up=Tuning(options="poll_interval=0.005"),
    ),
)
