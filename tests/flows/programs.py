"""Random flows: making them, running them, and judging what their runs saw.

Each run of a step returns a fresh token, so a flow that is handed another call's result, or whose
step has run again, sees something new. A place in a program is named by its path, such as `1.0.2`.
"""

import asyncio
import random
import secrets
import socket
import sys
import threading
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from itertools import count
from typing import Any

from msgspec import Struct

import sooner

TICK = 0.002  # seconds; steps, timers and I/O all take a few, so that they race
LONG = 0.3  # a wait for which a flow leaves its slot
NAMES = ("red", "blue")  # of messages
ON_A_THREAD = "~"  # in the path of a pool's branch, whose notes are in no particular order
NAMED_ERRORS = ("StepChanged", "InvalidStep")

STEPS = ("ask", "ask", "equal", "equal", "raises", "retried", "send")
WAITS = ("sleep", "receive", "receive_any", "call", "join")
SYNC_FORMS = ("sequence", "try", "finally", "emit")
ASYNC_FORMS = (
    *SYNC_FORMS,
    *("gather", "gather_errors", "group", "race", "race_on", "as_completed"),
    *("list_pool", "queue_pool", "semaphore", "timeout", "wait_for"),
)
IO_FORMS = ("socket", "blocking")
CAUGHT = (LookupError, ExceptionGroup, sooner.JobError)


class Node(Struct, array_like=True):
    form: str
    n: int = 0  # picks a length of time, a name or a variant
    children: list["Node"] = []

    def __repr__(self) -> str:
        return f"{self.form}:{self.n}" + (str(self.children) if self.children else "")

    def forms(self) -> set[str]:
        return {self.form}.union(*(child.forms() for child in self.children))


class Program(Struct):
    is_async: bool
    body: Node
    is_cancelled: bool = False

    @property
    def has_io(self) -> bool:
        """Handing a step to a thread counts: the thread may begin it after a timeout, or never."""
        return not self.body.forms().isdisjoint((*IO_FORMS, "to_thread"))


def generate(seed: object, is_async: bool | None = None) -> Program:
    rng = random.Random(str(seed))
    is_async = rng.random() < 0.7 if is_async is None else is_async
    has_io, is_cancelled = rng.random() < 0.3, rng.random() < 0.25

    def tree(depth: int, where: str, is_timed: bool = False) -> Node:
        n, on_loop = rng.randrange(6), where == "loop"
        if depth == 0 or rng.random() < 0.2:
            others = ("nap", "to_thread") * 2 * on_loop + ("cancel",) * is_cancelled
            leaf = Node(rng.choice(STEPS + WAITS + others), n)
            if leaf.form == "to_thread" and is_timed:
                leaf.n = 0  # a thread outlives its timeout, and an equal call beside it is refused
            if has_io and rng.random() < 0.4:
                # A race that the I/O itself won could come out either way, so a call follows it.
                return Node(rng.choice(IO_FORMS), n, [leaf])
            return leaf
        forms = SYNC_FORMS + ("threads", "asyncio_run") * 2 * (where == "main")
        form = rng.choice(ASYNC_FORMS if on_loop else forms)
        if form == "asyncio_run":
            return Node(form, n, [opened(tree(depth, "loop"))])
        where = "thread" if form == "threads" else where
        width = 1 if form in ("emit", "finally") else 2 + (rng.random() < 0.3)
        is_timed |= form in ("timeout", "wait_for")
        return Node(form, n, [tree(depth - 1, where, is_timed) for _ in range(width)])

    def opened(node: Node) -> Node:
        """Sooner sees a loop only from the first call on it, so nothing may race before that."""
        timed = {"nap", "to_thread", "timeout", "wait_for", "as_completed", *IO_FORMS}
        is_direct = node.form == "timeout" and node.children[0].form in STEPS + WAITS
        if is_direct or timed.isdisjoint(node.forms()):
            return node
        return Node("sequence", 0, [Node("ask"), node])

    parts = [tree(rng.choice([1, 2, 2, 3]), "loop" if is_async else "main") for _ in range(2)]
    first = [Node("ask")] * is_cancelled  # a job with no stored step has nothing to clean up
    parts = [*first, opened(parts[0]) if is_async else parts[0], Node("sleep", 1), parts[1]]
    return Program(is_async, Node("parts", 0, parts), is_cancelled)


class Note(Struct, array_like=True):
    """One thing that happened in a run. `what` is one of these:

    began, emitted
    ran       a step's body started, and will return or raise `value`
    stored    the store took a step's ending; only a test that watches the store can note this
    got       the flow was given a step's token, which must therefore be stored
    received  a receive ended
    saw       any other call or form ended
    kept      all that the run has seen so far must be stored
    """

    run: str
    attempt: int
    what: str
    path: str = ""
    value: str = ""


class Client:
    """An argument that is not data, and is made anew for each call."""


_place: ContextVar[tuple["Run", str]] = ContextVar("place")


def _timeout_is_broken() -> bool:
    """Before 3.11.3, `asyncio.timeout` raises CancelledError in a task whose TaskGroup failed."""
    return sys.version_info < (3, 11, 3) and asyncio.current_task().cancelling() > 0


def _begin_step() -> str:
    """A step reads its place from the context, since an argument would tell equal calls apart."""
    run, path = _place.get()
    if threading.get_ident() == run.thread and not run.tries[path]:
        run.note("kept")
    run.note("ran", path, token := secrets.token_hex(5))
    return token


def _end_step(form: str, token: str) -> str:
    run, path = _place.get()
    run.tries[path] += 1
    if form == "raises":
        raise LookupError(token)
    if form == "retried" and run.tries[path] == 1:
        raise ConnectionError(token)
    if form == "send":
        run.send(random.choice(NAMES))
    if form == "cancel":
        run.cancel()
    return token


_RETRIES = {"retries": 100, "backoff": TICK, "retry_on": (ConnectionError, sooner.StoreUnavailable)}


@sooner.step(name="work", **_RETRIES)
def work(client: Client, form: str, text: str) -> str:
    token = _begin_step()
    time.sleep(random.uniform(0, TICK))
    return _end_step(form, token)


@sooner.step(name="awork", **_RETRIES)
async def awork(client: Client, form: str, text: str) -> str:
    token = _begin_step()
    await asyncio.sleep(random.choice([0, random.uniform(0, 3 * TICK)]))
    return _end_step(form, token)


@sooner.step(name="spawn", **_RETRIES)
def spawn(path: str) -> list[sooner.Job[Any]]:
    run, _ = _place.get()
    return run.child.enqueue_many([(run.job.id, f"{path} {n}") for n in range(2)])


class Run:
    """One run of a program. `child` is a task that takes a flow's id and a path."""

    def __init__(
        self, app: sooner.App, program: Program, child: sooner.Task, write: Callable[[Note], object]
    ) -> None:
        self.app, self.program, self.child, self.write = app, program, child, write
        self.job, self.thread = sooner.current_job(), threading.get_ident()
        self.id = secrets.token_hex(5)
        self.tries: Counter[str] = Counter()
        self.tasks: list[asyncio.Future] = []
        self.is_over = False
        self.note("began")

    def send(self, name: str) -> None:
        self.app.job(self.job.id).send(name, f"message {secrets.token_hex(5)}")

    def cancel(self) -> None:
        self.app.job(self.job.id).cancel()

    def note(self, what: str, path: str = "", value: str = "") -> str:
        """What a flow sees as it is being unwound is no part of its history."""
        if what == "ran" or not (self.is_over or self.job.host.halted):
            self.write(Note(self.id, self.job.attempt, what, path, value))
        return value

    def main(self) -> str:
        with self._ending():
            try:
                value = self.do(self.program.body, "", "")
                for n in count() if self.program.is_cancelled else ():  # a restore may undo one
                    self.do(Node("cancel"), f"cancel {n}", "")
                    self.do(Node("sleep", 1), f"sleep {n}", "")
                return value
            except sooner.Cancelled:
                self.do(Node("ask"), "cleaned", self.do(Node("equal"), "cleaning", ""))
                raise

    async def amain(self) -> str:
        with self._ending():
            try:
                value = await self.ado(self.program.body, "", "")
                for n in count() if self.program.is_cancelled else ():
                    await self.ado(Node("cancel"), f"cancel {n}", "")
                    await self.ado(Node("sleep", 1), f"sleep {n}", "")
                return value
            except sooner.Cancelled:
                await self.ado(
                    Node("ask"), "cleaned", await self.ado(Node("equal"), "cleaning", "")
                )
                raise

    @contextmanager
    def _ending(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.is_over, halted = True, self.job.host.halted
            if halted and halted.ending == "suspended":
                self.write(Note(self.id, self.job.attempt, "kept"))

    @contextmanager
    def _calling(self, path: str) -> Iterator[None]:
        _place.set((self, path))
        try:
            yield
        except LookupError as error:
            self.note("got", path, error.args[0])
            raise

    def _emit(self, path: str) -> None:
        self.job.emit(path)
        self.note("emitted", path)

    def do(self, node: Node, path: str, last: str) -> str:
        if node.form in (*STEPS, "cancel"):
            with self._calling(path):
                return self.note("got", path, work(Client(), node.form, _text(node, path, last)))
        return self.note(_what(node), path, self._do(node, path, last))

    async def ado(self, node: Node, path: str, last: str) -> str:
        if node.form in (*STEPS, "cancel", "to_thread"):
            arguments = Client(), node.form, _text(node, path, last)
            with self._calling(path):
                if node.form == "to_thread":
                    return self.note("got", path, await asyncio.to_thread(work, *arguments))
                return self.note("got", path, await awork(*arguments))
        return self.note(_what(node), path, await self._ado(node, path, last))

    def _do(self, node: Node, path: str, last: str) -> str:
        def child(index: int, after: str = last) -> str:
            return self.do(node.children[index], f"{path}.{index}", after)

        def on_thread(index: int) -> str:
            # Threads are told apart only by their calls, so each begins with one of its own.
            own = f"{path}.{ON_A_THREAD}{index}"
            return self.do(node.children[index], f"{own}.0", self.do(Node("ask"), own, own))

        indexes = range(len(node.children))
        match node.form:
            case "sleep":
                sooner.sleep(_seconds(node))
                return "slept"
            case "receive" | "receive_any":
                with suppress(TimeoutError):
                    if node.form == "receive":
                        return sooner.receive(NAMES[node.n // 3], _seconds(node))
                    return sooner.receive_any(NAMES, _seconds(node))[1]
                return "nothing"
            case "call":
                return _digest(self.child.call(self.job.id, path))
            case "join":
                _place.set((self, path))
                return _digest(sooner.join(spawn(path)))
            case "socket" | "blocking":
                time.sleep(_io_seconds())
                return child(0)
            case "emit":
                self._emit(path)
                return child(0)
            case "sequence":
                for index in indexes:
                    last = child(index, last)
                return last
            case "parts" | "try":
                for index in indexes:
                    try:
                        last = child(index, last)
                    except CAUGHT as error:
                        last = _describe(error)
                return last
            case "finally":
                try:
                    return child(0)
                finally:
                    self.do(Node("equal"), f"{path}.finally", last)
            case "threads":
                with ThreadPoolExecutor(len(indexes)) as pool:
                    futures = [pool.submit(copy_context().run, on_thread, n) for n in indexes]
                errors = [future.exception() for future in futures]
                if stops := [each for each in errors if each and not isinstance(each, Exception)]:
                    raise stops[0]
                return _joined(future.result() for future in futures)
            case "asyncio_run":
                return asyncio.run(self.ado(node.children[0], f"{path}.0", last))
        raise AssertionError(node.form)

    async def _ado(self, node: Node, path: str, last: str) -> str:
        def child(index: int, after: str = last):
            return self.ado(node.children[index], f"{path}.{index}", after)

        def start() -> list[asyncio.Task[str]]:
            tasks = [asyncio.create_task(child(index)) for index in indexes]
            for task in tasks:  # nobody awaits a loser, whose exception would then be logged
                task.add_done_callback(lambda task: task.cancelled() or task.exception())
            self.tasks += tasks
            return tasks

        indexes = range(len(node.children))
        match node.form:
            case "nap":
                await asyncio.sleep((1 + node.n) * TICK / 2)
                return "napped"
            case "sleep":
                await sooner.asleep(_seconds(node))
                return "slept"
            case "receive" | "receive_any":
                with suppress(TimeoutError):
                    if node.form == "receive":
                        return await sooner.areceive(NAMES[node.n // 3], _seconds(node))
                    return (await sooner.areceive_any(NAMES, _seconds(node)))[1]
                return "nothing"
            case "call":
                return _digest(await self.child.acall(self.job.id, path))
            case "join":
                _place.set((self, path))
                return _digest(await sooner.ajoin(spawn(path)))
            case "socket":
                await _read_a_socket()
                return await child(0)
            case "blocking":
                await asyncio.to_thread(time.sleep, _io_seconds())
                return await child(0)
            case "emit":
                self._emit(path)
                return await child(0)
            case "sequence":
                for index in indexes:
                    last = await child(index, last)
                return last
            case "parts" | "try":
                for index in indexes:
                    try:
                        last = await child(index, last)
                    except CAUGHT as error:
                        last = _describe(error)
                return last
            case "finally":
                try:
                    return await child(0)
                finally:
                    await self.ado(Node("equal"), f"{path}.finally", last)
            case "gather":
                return _joined(await asyncio.gather(*map(child, indexes)))
            case "gather_errors":
                values = await asyncio.gather(*map(child, indexes), return_exceptions=True)
                return _joined(map(_describe, values))
            case "group":
                async with asyncio.TaskGroup() as group:
                    tasks = [group.create_task(child(index)) for index in indexes]
                return _joined(task.result() for task in tasks)
            case "race" | "race_on":
                done, _ = await asyncio.wait(tasks := start(), return_when=asyncio.FIRST_COMPLETED)
                for task in tasks if node.form == "race" else ():
                    task.cancel()
                return _joined(task.result() for task in tasks if task in done)
            case "as_completed":
                # Bare coroutines begin in the order of a set, which a sync step would not survive.
                are_tasks = node.n % 2 or "join" in node.forms()
                calls = start() if are_tasks else [child(index) for index in indexes]
                return _joined([await each for each in asyncio.as_completed(calls)])
            case "list_pool" | "queue_pool" | "semaphore":
                return await self._pool(node, path, last)
            case "timeout" | "wait_for":
                seconds = LONG / 2 if node.n == 5 else (1 + node.n) * TICK
                with suppress(TimeoutError):
                    if node.form == "wait_for" or _timeout_is_broken():
                        return await asyncio.wait_for(child(0), seconds)
                    async with asyncio.timeout(seconds):
                        return await child(0)
                return await child(1, "late")
        raise AssertionError(node.form)

    async def _pool(self, node: Node, path: str, last: str) -> str:
        items, values = list(enumerate([*node.children, Node("equal"), Node("equal")])), []
        queue, semaphore = asyncio.Queue(1), asyncio.Semaphore(2)

        async def handle(index: int, item: Node) -> None:
            try:
                values.append(await self.ado(item, f"{path}.{index}", last))
            except CAUGHT as error:
                values.append(_describe(error))

        async def drain_list() -> None:
            while items:
                await handle(*items.pop(0))

        async def fill_queue() -> None:
            for item in [*items, None, None]:
                await queue.put(item)

        async def drain_queue() -> None:
            while item := await queue.get():
                await handle(*item)

        async def limited(item: tuple[int, Node]) -> None:
            async with semaphore:
                await handle(*item)

        if node.form == "list_pool":
            await asyncio.gather(drain_list(), drain_list())
        elif node.form == "queue_pool":
            await asyncio.gather(fill_queue(), drain_queue(), drain_queue())
        else:
            await asyncio.gather(*map(limited, items))
        return _joined(values)


def _what(node: Node) -> str:
    return "received" if node.form.startswith("receive") else "saw"


def _text(node: Node, path: str, last: str) -> str:
    if node.form == "to_thread":
        return "" if node.n % 2 else path + last
    return "" if node.form in ("equal", "raises") else last


def _seconds(node: Node) -> float:
    return (0.0, LONG, 2 * TICK)[node.n % 3]


def _io_seconds() -> float:
    return random.choice([0, random.uniform(0, 5 * TICK)])


def _joined(values: Iterable[str]) -> str:
    return f"({' '.join(values)})"


def _digest(result: object) -> str:
    return f"{zlib.crc32(repr(result).encode()):x}"


def _describe(value: object) -> str:
    if isinstance(value, ExceptionGroup):
        return _joined(map(_describe, value.exceptions))
    if isinstance(value, LookupError):
        return f"!{value.args[0]}"
    if isinstance(value, BaseException) and not isinstance(value, CAUGHT):
        raise value
    return value if isinstance(value, str) else type(value).__name__


async def _read_a_socket() -> None:
    def answer() -> None:
        with theirs, suppress(OSError):
            theirs.send(b".")

    ours, theirs = socket.socketpair()
    with ours:
        ours.setblocking(False)
        threading.Timer(_io_seconds(), answer).start()
        await asyncio.get_running_loop().sock_recv(ours, 1)


def named_error(failure: object) -> str | None:
    """Return the error with which Sooner refused to go on. A cancelled flow's message names it."""
    return next((name for name in NAMED_ERRORS if name in str(failure)), None)


class History:
    """The notes of one job's runs, in the order in which they were written.

    `undone` names the runs whose writes the store may have forgotten.
    """

    def __init__(self, notes: list[Note], undone: Iterable[str] = ()) -> None:
        self.notes, self.undone = notes, set(undone)
        self.runs: defaultdict[str, list[Note]] = defaultdict(list)
        for note in notes:
            self.runs[note.run].append(note)

    @property
    def last(self) -> list[Note]:
        return max(reversed(self.runs.values()), key=lambda run: run[0].attempt, default=[])

    def _pairs(self) -> Iterator[tuple[list[Note], list[Note]]]:
        """Yield what a run had noted when a later one began, with all that the later one noted."""
        so_far: defaultdict[str, list[Note]] = defaultdict(list)
        for note in self.notes:
            for id_, earlier in so_far.items() if note.what == "began" else ():
                if earlier[0].attempt < note.attempt and id_ not in self.undone:
                    yield earlier, self.runs[note.run]
            so_far[note.run].append(note)

    def disagreements(self) -> Iterator[str]:
        """Each run must see what earlier ones saw, in the same order, as far as that was stored."""
        for earlier, later in self._pairs():
            end = max((at for at, note in enumerate(earlier) if note.what == "kept"), default=0)
            kept, now = _seen(earlier[:end]), _seen(later)
            who = f"attempts {earlier[0].attempt} and {later[0].attempt}"
            for path, value in (kept | _values(earlier, "got")).items():
                if now.get(path, value) != value:
                    yield f"{who} saw {value} and {now[path]} at {path}"
            before, after = ([p for p in seen if ON_A_THREAD not in p] for seen in (kept, now))
            if before[: len(after)] != after[: len(before)]:
                yield f"{who} saw the orders {before} and {after}"
            elif len(after) < len(before) and "cleaned" in now:
                yield f"{who}: the second cleaned up before it had seen {before[len(after) :]}"

    def repeated_steps(self) -> Iterator[str]:
        for earlier, later in self._pairs():
            stored = _values(earlier, "got") | _values(earlier, "stored")
            for path in stored.keys() & _values(later, "ran").keys():
                yield f"attempt {later[0].attempt} ran the stored step at {path}"

    def repeated_messages(self) -> Iterator[str]:
        for run in self.runs.values():
            for value, times in Counter(received(run)).items():
                if times > 1:
                    yield f"attempt {run[0].attempt} received {value} {times} times"


def received(run: list[Note]) -> list[str]:
    return [value for value in _values(run, "received").values() if value != "nothing"]


def _values(notes: list[Note], *whats: str) -> dict[str, str]:
    return {note.path: note.value for note in notes if note.what in whats}


def _seen(notes: list[Note]) -> dict[str, str]:
    return _values(notes, "got", "saw", "received")
