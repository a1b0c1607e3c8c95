"""What a supervisor and a child say to each other, over a socket."""

import socket
from typing import Generic, Literal, TypeVar

import msgspec
from msgspec import Struct

from sooner.core.attempts import Claim, Key, Outcome, StopReason
from sooner.core.kinds import Kind


class _Message(Struct, array_like=True, tag=True):
    pass


class ChildSetup(_Message):
    app: str  # It has the form MODULE:APP.
    url: str | None  # It is not on the command line, where other users could read its password.
    path: list[str]
    tasks: list[str]
    log_format: str
    isolated: bool = False  # Report each job before starting the next, so a crash has one cause.
    slots: int = 1


class TaskJobs(Struct, array_like=True):
    kind: Kind
    predicted: float | None
    claims: list[Claim]


class Work(_Message):
    slots: int
    offset: float  # Add this to the monotonic clock to get the store's.
    jobs: list[TaskJobs]
    releases: int  # How many `Released` messages the supervisor had read.


class Stop(_Message):
    key: Key
    reason: StopReason
    may_clean_up: bool  # If the job is a flow, let it run its clean-up steps.


class GiveWay(_Message):
    """These jobs, and no others, should pause before their next step."""

    keys: set[Key]


class Resume(_Message):
    """Nothing else ends a pause, so the supervisor always knows which slots are taken."""

    key: Key


class Leave(_Message):
    by: float  # When the stopping worker's grace ends, on the monotonic clock.


class Quit(_Message):
    pass


class Ping(_Message):
    """The child sends this back from its event loop, to show that the loop is running."""


class Ready(_Message):
    pass


class JobEvent(_Message):
    key: Key
    event: Literal[
        "started",  # The job's timeout starts now. A job without one does not send this.
        "stepping",  # The job has begun a step, so it can be asked to give way.
        "paused",  # The job has lent its slot, and waits for `Resume`.
        "cleaning_up",  # The job is a cancelled flow, and its time for clean-up steps starts now.
    ]


class Ended(_Message):
    outcomes: list[Outcome]


class Released(_Message):
    """The child hands back this job, and every job that was sent after it.

    That includes jobs that are still on their way, which would otherwise pass the older ones.
    """

    first: Key


ToChild = ChildSetup | Work | Stop | GiveWay | Resume | Leave | Ping | Quit
FromChild = Ready | JobEvent | Ended | Released | Ping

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
