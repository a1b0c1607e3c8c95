"""How a worker is to run."""

from msgspec import Struct

from sooner.core import checks
from sooner.errors import InvalidInput
from sooner.scheduling.estimator import Estimator
from sooner.scheduling.policies import Settings, make_policy
from sooner.store.fleet.leases import LEASE


class WorkerConfig(Struct, frozen=True, kw_only=True):
    slots: int = 8  # Each process has this many.
    processes: int = 1
    queues: tuple[str, ...] = ()  # If this is empty, the worker serves every queue.
    reserve: int = 0  # This many slots are kept free of jobs of negative priority.
    settings: Settings = Settings()
    burst: bool = False
    lease: float = LEASE
    grace: float = 25.0  # This fits in the 30 s that Kubernetes and Heroku allow.
    max_jobs: int | None = None
    max_memory: int | None = None  # A child is replaced once it is larger than this many bytes.
    log_format: str = "text"
    health: str | None = None  # The address at which to answer probes.
    stuck_after: float = 60.0

    def __post_init__(self) -> None:
        checks.whole(self.slots, "--slots", 1, 10_000)
        checks.whole(self.processes, "--processes", 1, 256)
        checks.seconds(self.grace, "--grace")
        if checks.seconds(self.stuck_after, "--stuck-after") < 2:
            raise InvalidInput(f"--stuck-after must be at least 2 seconds, got {self.stuck_after}")
        make_policy(self.settings, Estimator())  # Refuse bad settings before a store is created.
        for queue in self.queues:
            checks.name(queue, "--queue")
        if checks.seconds(self.lease, "--lease") < 0.1:
            raise InvalidInput(f"--lease must be at least 0.1 seconds, got {self.lease}")
        if not 0 <= self.reserve < self.all_slots:
            raise InvalidInput(
                f"--reserve must leave background jobs at least one of the {self.all_slots} slots,"
                f" and cannot be negative; got {self.reserve}"
            )

    @property
    def all_slots(self) -> int:
        return self.slots * self.processes
