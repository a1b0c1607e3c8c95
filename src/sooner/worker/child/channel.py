"""What a supervisor and a child say to each other, over a socket."""

import socket
from collections.abc import Callable
from typing import Generic, Literal, TypeVar

import msgspec
from msgspec import Struct

from sooner.core.attempts import Claim, Key, Outcome
from sooner.core.kinds import Kind


class _Message(Struct, array_like=True, tag=True):
    pass


class ChildSetup(_Message):
    app: str  # MODULE:APP
    url: str | None  # On the child's command line, other users could read the URL's password.
    path: list[str]
    tasks: list[str]
    log_format: str
    isolated: bool = False  # Whether it is for jobs that need a process of their own.
    slots: int = 1
    queues: tuple[str, ...] = ()  # It runs these queues' hooks, beside those of no queue.
    relay: tuple[int, str] | None = None  # From `Database.serve_worker`.


class TaskJobs(Struct, array_like=True):
    kind: Kind
    predicted: float | None
    claims: list[Claim]


class Work(_Message):
    slots: int
    offset: float  # Add this to the monotonic clock to get the store's.
    jobs: list[TaskJobs]
    releases: int  # How many "released" events the supervisor had read.


class Order(_Message):
    """What the supervisor wants of one job."""

    key: Key
    name: Literal[
        "timeout",  # Stop the job.
        "cancelled",  # Stop the job, and run no clean-up steps.
        "clean_up",  # Cancel the job. If it is a flow, let it run its clean-up steps.
        "give_way",  # Have the flow pause before its next step.
        "keep_slot",  # Withdraw a "give_way".
        "resume",  # Nothing else ends a pause, so the supervisor knows which slots are taken.
    ]


class Leave(_Message):
    by: float  # When the stopping worker's grace ends, on the monotonic clock.


class Quit(_Message):
    """The child is to cancel its async jobs, run the app's shutdown hooks, and exit."""


class Heartbeat(_Message):
    """The child's event loop is running. The first heartbeat says that the app has loaded."""


class JobEvent(_Message):
    key: Key
    name: Literal[
        "started",  # The job's timeout starts now. A job without one does not send this.
        "stepping",  # The job has begun a step, so it can be asked to give way.
        "paused",  # The job has lent its slot, and waits for "resume".
        "cleaning_up",  # The job is a cancelled flow, and its time for clean-up steps starts now.
        "released",  # The child hands back this job and all later ones, even any in transit.
    ]


class Ended(_Message):
    outcomes: list[Outcome]


ToChild = ChildSetup | Work | Order | Leave | Quit
FromChild = Heartbeat | JobEvent | Ended
Send = Callable[[FromChild], None]

M = TypeVar("M")
_encoder = msgspec.msgpack.Encoder()


class Channel(Generic[M]):
    """Length-prefixed messages. On a non-blocking socket, what does not fit waits in `unsent`."""

    def __init__(self, connection: socket.socket, incoming: object) -> None:
        self.socket = connection
        self._decode = msgspec.msgpack.Decoder(incoming).decode
        self._received = bytearray()
        self.unsent = bytearray()
        self.closed = False

    def send(self, message: _Message) -> None:
        data = _encoder.encode(message)
        self.unsent += len(data).to_bytes(4)
        self.unsent += data
        self.flush()

    def flush(self) -> None:
        try:
            while self.unsent:
                del self.unsent[: self.socket.send(self.unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:  # The next read will find that the socket has closed.
            self.unsent.clear()

    def receive(self) -> list[M]:
        """Return the whole messages that have come, without waiting."""
        try:
            while data := self.socket.recv(1 << 16, socket.MSG_DONTWAIT):
                self._received += data
            self.closed = True
        except BlockingIOError:
            pass
        except ConnectionError:
            self.closed = True
        messages, buffer = [], self._received
        while len(buffer) >= (end := 4 + int.from_bytes(buffer[:4])):
            messages.append(self._decode(buffer[4:end]))
            del buffer[:end]
        return messages
