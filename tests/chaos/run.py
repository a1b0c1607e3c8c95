"""One run: a seeded series of faults, each struck while jobs are flowing."""

import math
import random
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from sooner import StoreUnavailable
from sooner.core.attempts import MAX_LOST
from sooner.core.kinds import Kind
from sooner.core.records import FINAL_STATES, NewJob, Selection, State
from sooner.store import open_store
from sooner.store.fleet.lease_files import LeaseFile
from tests.chaos.audit import Evidence, Excuse, Sighting, audit, read_jobs, read_receipt
from tests.chaos.fleet import Member, send
from tests.chaos.producer import acknowledged
from tests.chaos.stores import STORES, PostgresStore, Rewind
from tests.chaos.tasks import FLOWS, Noted
from tests.chaos.workloads import PARCEL
from tests.flows.programs import named_error

WORKERS = 4
PRODUCERS = ("a", "b")
STALL_SECONDS = 60.0  # without a job ending, after which the audit says what is left
FREEZE_TRIES = 20
CLOCK_STEP = 120
RECOVERY_SECONDS = 8.0  # for the server to start and the workers to reach it, on a busy machine
KILLS = ("supervisor", "producer", "child", "whole worker", "machine")

_HOLDERS = """
    SELECT name, task FROM sooner.job
    JOIN sooner.worker_session AS worker ON worker.id = job.worker
    WHERE state = 'running'
"""
_LOST = """
    SELECT count(*) FROM sooner.attempt
    JOIN sooner.worker_session AS worker ON worker.id = attempt.worker
    WHERE ending = 'lost' AND name LIKE :name
"""
_LONG_JOBS = """
    SELECT job.id, name, worker.lease_until - seen_at, seen_at FROM sooner.job
    JOIN sooner.worker_session AS worker ON worker.id = job.worker
    WHERE state = 'running' AND task = 'long' ORDER BY job.id
"""
_TIMED_OUT = "SELECT id FROM sooner.attempt JOIN sooner.job ON seq = job WHERE ending = 'timeout'"


class Plan(Struct, frozen=True):
    jobs: int = 100_000
    kills: int = 100
    freezes: int = 10
    locks: int = 3
    clock_steps: int = 3  # each back, and then forward again
    restores: int = 3
    partitions: int = 1  # of a worker with a long job from its store
    restarts: int = 5  # this and the next three are for PostgreSQL only
    silences: int = 6
    failovers: int = 2
    outage: int = 90  # seconds for which the server is down under long jobs
    lease: float = 2.0
    seed: int = 0


class Report(Struct):
    figures: dict[str, int]
    faults: dict[str, list[str]]  # by check; all empty after a good run
    evidence: Evidence


def run(plan: Plan, folder: Path, engine: str) -> Report:
    with ExitStack() as stack:
        return _Run(plan, folder, engine, stack).go()


class _Run:
    def __init__(self, plan: Plan, folder: Path, engine: str, stack: ExitStack) -> None:
        self.plan, self.folder, self.server = plan, folder, STORES[engine](folder, stack)
        self.rng = random.Random(plan.seed)
        self.began_at = time.time()
        self.figures: Counter[str] = Counter()
        self.mishaps: list[str] = []
        self.sightings: dict[
            tuple[str, str, bytes], tuple[float, float]
        ] = {}  # and when first made
        self.excuses: list[Excuse] = []
        self.crashes: list[float] = []
        self.outlasted: dict[str, tuple[float, float]] = {}
        self.parcels = math.ceil(plan.jobs / PARCEL / len(PRODUCERS))
        self.allowed = 0
        (folder / "allowance").write_text("0")
        (folder / "effects").touch()
        (folder / "failures").touch()
        (folder / "notes").touch()

        self.store = stack.enter_context(closing(open_store(self.server.url("audit"))))

        def member(name: str, *arguments: object) -> Member:
            environment = {"SOONER_URL": self.server.url(name), **self.server.clock.environment}
            stack.callback((member := Member(folder, environment, name, *arguments)).destroy)
            return member

        worker = ("sooner", "worker", "tests.chaos.tasks:app", "--lease", plan.lease)
        self.workers = [member(f"worker{n}", *worker) for n in range(WORKERS)]
        producer = "tests.chaos.producer"
        self.producers = [member(name, producer, name, plan.seed) for name in PRODUCERS]
        self.over = threading.Event()
        self.watcher = threading.Thread(target=self.watch)
        self.watcher.start()
        stack.callback(self.stop_watching)

    def go(self) -> Report:
        try:
            self.wreak_havoc()
            self.until(lambda: not self.count("blocked", "scheduled", "ready", "running"))
            self.until(self.all_heard)
        except TimeoutError as stall:
            self.mishaps.append(str(stall))
        self.stop_watching()
        for member in self.workers + self.producers:
            member.destroy()
        return self.report()

    def wreak_havoc(self) -> None:
        plan = self.plan
        strikes = [partial(self.kill, KILLS[n % len(KILLS)]) for n in range(plan.kills)]
        strikes += (
            [self.pause, self.lose_a_job] + [self.freeze] * plan.freezes + [self.lock] * plan.locks
        )
        strikes += [self.step_clock] * plan.clock_steps + [self.partition] * plan.partitions
        strikes += [partial(self.rewind, self.server.back_up, "restores")] * plan.restores
        if isinstance(self.server, PostgresStore):
            strikes += [self.restart] * plan.restarts + [self.outage] * bool(plan.outage)
            strikes += [partial(self.silence, n % 2 == 0) for n in range(plan.silences)]
            strikes += [partial(self.rewind, self.server.add_standby, "failovers")] * plan.failovers
        self.rng.shuffle(strikes)
        self.until(lambda: len(self.store.workers.live()) == WORKERS)
        for done, strike in enumerate(strikes, 1):
            self.allow(max(self.allowed + 1, math.ceil(self.parcels * done / len(strikes))))
            time.sleep(self.rng.uniform(0, 0.03))
            strike()
            self.until(self.all_sent)
            self.until(lambda: self.count("ready") < max(500, plan.jobs / 20))

    def pause(self) -> None:
        self.store.control.pause("task", "tiny")
        time.sleep(0.3)
        self.store.control.resume("task", "tiny")

    def lose_a_job(self) -> None:
        """Kill the worker of a job that has been lost with its worker as often as it may be."""
        self.store.enqueue([NewJob("stuck", Kind("default", 0, "stuck"), "{}")])
        with self.store.db.session() as session:
            session.query("UPDATE sooner.job SET losses = :n WHERE id = 'stuck'", n=MAX_LOST - 1)
        self.until(lambda: self.holders("stuck") or self.count("failed", task="stuck"))
        self.kill("whole worker", "stuck")

    def restart(self) -> None:
        with self.lingering():
            self.crash(0)
            time.sleep(self.plan.lease)
        self.figures["immediate restarts of PostgreSQL"] += 1

    def crash(self, seconds: float) -> None:
        with self.server.down():
            self.crashes.append(time.time())
            time.sleep(seconds)

    def outage(self) -> None:
        with self.long_jobs(self.plan.outage + RECOVERY_SECONDS) as jobs:
            since = time.time()
            self.crash(self.plan.outage)
            back_at = time.time()
            self.until(lambda: min((j[3] for j in self.running_long()), default=0) > back_at)
            time.sleep(self.plan.lease)
            self.outlasted |= dict.fromkeys(jobs, (since, back_at))
        self.figures["seconds of outage under long jobs"] += self.plan.outage

    def partition(self) -> None:
        """Part a worker from the store until another has its long job. On SQLite it must die."""
        with self.long_jobs(max(2 * self.plan.lease, self.plan.outage / 3)), ExitStack() as stack:
            id, name, lease, _ = self.until(self.running_long)[0]
            [member] = [w for w in self.workers if name.endswith(f":{w.process.pid}")]
            if isinstance(self.server, PostgresStore):
                stack.enter_context(self.server.silent(member.name, cut_off=True))
                self.figures["workers cut off from the store under a long job"] += 1
            else:
                self.kill("machine", member=member)
            time.sleep(lease)
            self.until(lambda: any(j[0] == id and j[1] != name for j in self.running_long()))
            time.sleep(self.plan.lease)

    @contextmanager
    def long_jobs(self, seconds: float) -> Iterator[list[str]]:
        """Keep some jobs running, and yield their ids once their leases are this long."""
        self.until(lambda: not self.count("ready", "running", task="long"))
        ids = [f"long {self.rng.getrandbits(32)}" for _ in range(WORKERS)]
        (stay := self.folder / "stay").touch()
        self.store.enqueue([NewJob(id, Kind("default", 0, "long"), "{}") for id in ids])
        self.allow(self.allowed + 1)
        time.sleep(seconds)
        self.until(lambda: sum(job[2] >= seconds for job in self.running_long()) == len(ids))
        yield ids
        stay.unlink()

    def running_long(self) -> list[Any]:
        with suppress(StoreUnavailable):
            return self.store.db.query(_LONG_JOBS)
        return []

    def lock(self) -> None:
        with self.lingering():
            with self.server.locked():
                time.sleep(2 * self.plan.lease)
            time.sleep(self.plan.lease / 2)
        self.figures["locks held past the lease"] += 1

    def silence(self, cut_off: bool) -> None:
        with (
            self.lingering() as holder,
            self.server.silent(holder.name, cut_off=cut_off),
            self.server.silent(self.rng.choice(PRODUCERS), cut_off=False),
        ):
            time.sleep(3 * self.plan.lease)
        self.figures["silences past the lease"] += 1

    def step_clock(self) -> None:
        self.server.clock.set(-CLOCK_STEP)
        with self.lingering():  # so these jobs start by the earlier time
            self.server.clock.set(0)
            time.sleep(1.5 * self.plan.lease)
        self.figures["steps of the clock"] += 2

    def rewind(self, save: Callable[[], Rewind], figure: str) -> None:
        """Have the store forget some parcels, with the producers at work on the next."""
        since = time.time()
        put_back = save()
        self.allow(self.allowed + 1)
        self.until(self.all_sent)
        self.allow(self.allowed + 2)
        put_back()
        self.excuses.append(Excuse(None, since, time.time()))
        self.allow(self.allowed + 1)
        self.figures[figure] += 1

    @contextmanager
    def lingering(self) -> Iterator[Member]:
        """Keep jobs that are under a limit running, and yield the worker of the exclusive one."""
        (linger := self.folder / "linger").touch()
        self.allow(self.allowed + 1)
        yield self.until(lambda: self.holders("exclusive"))[0]
        linger.unlink()

    def kill(self, whom: str, task: str | None = None, member: Member | None = None) -> None:
        members = self.producers if whom == "producer" else self.holders(task) or self.workers
        member = member or self.rng.choice(members)
        if whom == "child":  # a worker whose first child dies as it starts gives up, and says so
            self.until(lambda: "is ready" in member.last_words() and member.family()[1:])
        family = member.family()
        if whom != "child":
            self.excuses.append(Excuse(member.process.pid, time.time(), math.inf))
        if whom == "machine":  # its lease file goes with it, so nobody can know that it is dead
            for worker in self.store.workers.live():
                if worker.spec.name.endswith(f":{member.process.pid}"):
                    LeaseFile(self.store.db, worker.id).remove()
        victims = {"child": family[1:2], "whole worker": family, "machine": family}
        send(victims.get(whom, family[:1]), signal.SIGKILL)
        if whom != "child":
            member.process.wait()
            member.start()
        self.figures[f"kill -9 of a {whom}"] += 1

    def freeze(self) -> None:
        if not any(self.try_to_freeze() for _ in range(FREEZE_TRIES)):
            raise TimeoutError("nobody takes the jobs of a frozen worker")

    def try_to_freeze(self) -> bool:
        """Stop a busy worker until others have taken its jobs, and say if they did.

        They cannot if it holds SQLite's write lock, and need not if its jobs had just ended.
        """
        while not (holders := self.holders("slow")):
            self.allow(self.allowed + 1)  # to have something to be busy with
            self.until(self.all_sent)
            self.until(lambda: not self.count("ready", task="slow") or self.holders("slow"))
        member = self.rng.choice(holders)
        frozen = member.family()[: self.rng.choice([1, None])]  # its children may run on

        def lost() -> int:
            with self.store.db.session() as session:
                return int(session.value(_LOST, name=f"%:{member.process.pid}"))

        before, thaw_at = lost(), time.monotonic() + 3 * self.plan.lease
        since = time.time()
        send(frozen, signal.SIGSTOP)
        while not (taken := lost() > before) and time.monotonic() < thaw_at:
            time.sleep(0.02)
        send(frozen, signal.SIGCONT)
        self.excuses.append(Excuse(member.process.pid, since, time.time() + self.plan.lease))
        self.figures["freezes past the lease"] += 1
        self.figures["freezes that cost a worker its jobs"] += taken
        return taken

    def holders(self, task: str | None = None) -> list[Member]:
        rows = []
        with suppress(StoreUnavailable), self.store.db.session() as session:
            rows = session.query(_HOLDERS)
        pids = {int(name.rpartition(":")[2]) for name, held in rows if task in (None, held)}
        return [member for member in self.workers if member.process.pid in pids]

    def allow(self, parcels: int) -> None:
        """Let each producer go on to this many parcels, and return once they are under way."""
        self.allowed, before = parcels, self.sent()
        (self.folder / "next").write_text(str(parcels))
        (self.folder / "next").replace(self.folder / "allowance")
        self.until(lambda: self.sent() > before)

    def sent(self) -> int:
        logs = self.folder.glob("*.acknowledged")
        return sum(log.read_bytes().count(b"\n") for log in logs)

    def all_sent(self) -> bool:
        return self.sent() >= self.allowed * len(PRODUCERS)

    def all_heard(self) -> bool:
        with suppress(StoreUnavailable), self.store.db.session() as session:
            return not session.query("SELECT 1 FROM sooner.failure_notice LIMIT 1")
        return False

    def count(self, *states: State, task: str | None = None) -> float:
        with suppress(StoreUnavailable):  # as the first call after a restore may find it
            return self.store.jobs.count(Selection(states=states, task=task))
        return math.inf

    def until(self, condition: Callable[[], Any]) -> Any:
        """Keep the fleet whole while waiting. Give up only when nothing has ended for long."""
        seen, moved_at = len(self.sightings), time.monotonic()
        while not (value := condition()):
            for member in self.workers + self.producers:
                if member.process.poll() is not None:
                    self.replace(member)
            if len(self.sightings) > seen:
                seen, moved_at = len(self.sightings), time.monotonic()
            elif time.monotonic() - moved_at > STALL_SECONDS:
                raise TimeoutError(f"no job ended for {STALL_SECONDS:g} s")
            time.sleep(0.02)
        return value

    def replace(self, member: Member) -> None:
        """A worker may refuse to start while the store is away, and end for no other reason."""
        words = member.last_words()
        if "is ready" in words or "is unavailable" not in words:
            self.mishaps.append(
                f"{member.name}, status {member.process.returncode}: {words[-1000:]}"
            )
        member.start()

    def watch(self) -> None:
        """Be the caller who looks at outcomes the moment that they show."""
        while not self.over.wait(0.05):
            with suppress(StoreUnavailable):
                for state in FINAL_STATES:
                    asked_at = time.time()
                    jobs = self.store.jobs.find(Selection(states=(state,)), limit=300)
                    span = asked_at, time.time()
                    for job in (job for job in jobs if job.task != "tick"):
                        self.sightings.setdefault((job.id, job.state, bytes(job.result)), span)

    def stop_watching(self) -> None:
        self.over.set()
        self.watcher.join()

    def forgotten(self, since: float, until: float) -> bool:
        return any(excuse.covers(since, until) for excuse in self.excuses)

    def report(self) -> Report:
        logs = {name: acknowledged(self.folder, name) for name in PRODUCERS}
        parcels = [parcel for log in logs.values() for parcel in log]
        ids = [id for p in parcels if not self.forgotten(p.sent_at, p.returned_at) for id in p.ids]
        sightings: list[Sighting] = [
            (id, state, read_receipt(result))
            for (id, state, result), span in self.sightings.items()
            if not self.forgotten(*span)
        ]
        lines = (self.folder / "effects").read_bytes().splitlines()
        runs = list({run.nonce: run for run in map(read_receipt, lines)}.values())
        with self.store.db.session() as session:
            timed_out = session.column(_TIMED_OUT)
        jobs, steps = read_jobs(self.store), self.figures["steps of the clock"]
        told = (self.folder / "failures").read_text().splitlines()
        heard = dict(line.split() for line in told)
        notes = msgspec.json.Decoder(Noted).decode_lines((self.folder / "notes").read_bytes())
        evidence = Evidence(
            began_at=self.began_at,
            acknowledged=ids,
            sightings=sightings,
            jobs=jobs,
            effects=runs,
            excuses=self.excuses,
            timed_out=timed_out,
            clock_steps=steps,
            heard=heard,
            notes=notes,
            returned_at={name: [each.returned_at for each in log] for name, log in logs.items()},
        )
        evidence.crashes, evidence.outlasted = self.crashes, self.outlasted
        effects = Counter(run.job for run in runs if not run.task.endswith("flow"))
        flows = [job for job in jobs.values() if job.task in FLOWS]
        sent = [id for parcel in parcels for id in parcel.ids]
        figures = {
            "seconds": round(time.time() - self.began_at),
            "jobs acknowledged": len(sent),
            "of them undone by a restore or a failover": len(set(sent) - set(ids) - jobs.keys()),
            "jobs stored, with cron's and unacknowledged ones": len(evidence.jobs),
            "flows that succeeded": sum(job.state == "succeeded" for job in flows),
            "flows that were cancelled": sum(job.state == "cancelled" for job in flows),
            "flows that named an error": sum(bool(named_error(job.error)) for job in flows),
            "runs of flows": sum(each.note.what == "began" for each in notes),
            "jobs folded into another": sum(job.folded for job in evidence.jobs.values()),
            **dict(sorted(self.figures.items())),
            **{f"failures heard of: {cause}": n for cause, n in Counter(heard.values()).items()},
            "failures heard of again": len(told) - len(heard),
            "outcomes seen as the run went on": len(sightings),
            "outcomes refused as stale or repeated": sum(
                w.refused_outcomes() for w in self.workers
            ),
            "jobs whose work was done more than once": sum(n > 1 for n in effects.values()),
            "repeats in all": effects.total() - len(effects),
        }
        faults = audit(evidence) | {"stalls, and processes that ended by themselves": self.mishaps}
        return Report(figures, faults, evidence)
