"""What a supervisor and a child say to each other, over a socket."""

import socket
from typing import Generic, TypeVar

import msgspec
from msgspec import Struct

from sooner.core.attempts import Claim, Key, Outcome
from sooner.core.kinds import Kind
from sooner.worker.child.attempt import StopReason


class _Message(Struct, array_like=True, tag=True):
    pass


class ChildSetup(_Message):
    app: str  # MODULE:APP
    url: str | None  # here and not in the command line, where others could read its password
    path: list[str]
    tasks: list[str]
    log_format: str
    isolated: bool = False  # report each job before starting the next, so a crash has one cause


class TaskJobs(Struct, array_like=True):
    kind: Kind
    predicted: float | None
    claims: list[Claim]


class Work(_Message):
    slots: int
    offset: float  # from the monotonic clock to the store's
    jobs: list[TaskJobs]
    releases: int  # how many `Released` messages the supervisor had read


class Stop(_Message):
    key: Key
    reason: StopReason
    may_clean_up: bool  # if it is a flow, cancel it in order and answer with `CleaningUp`


class GiveWay(_Message):
    """These jobs, and no others, should pause before their next step."""

    keys: set[Key]


class Resume(_Message):
    """Nothing else ends a pause, so the supervisor always knows which slots are taken."""

    key: Key


class Leave(_Message):
    by: float  # when the stopping worker's grace ends, on the monotonic clock


class Quit(_Message):
    pass


class Ping(_Message):
    """Is the event loop running? It answers with the same message."""


class Ready(_Message):
    pass


class Started(_Message):
    """An async job with a timeout has had its first turn on the loop."""

    key: Key


class Stepping(_Message):
    """This job has begun a step, so it can give way."""

    key: Key


class Advanced(_Message):
    """This job has stored a new step, so its earlier failures no longer count."""

    key: Key


class Paused(_Message):
    key: Key


class CleaningUp(_Message):
    """This flow has been cancelled, and its time for clean-up steps starts now."""

    key: Key


class Ended(_Message):
    outcomes: list[Outcome]


class Released(_Message):
    """This job will not be started, nor any sent after it, until the supervisor has read this.

    A job that was already on its way would otherwise pass older ones as they go back in line.
    """

    first: Key


ToChild = ChildSetup | Work | Stop | GiveWay | Resume | Leave | Ping | Quit
FromChild = Ready | Started | Stepping | Advanced | Paused | CleaningUp | Ended | Released | Ping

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
        except ConnectionError:  # the next read finds the end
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
