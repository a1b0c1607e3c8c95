"""Storing jobs if and only if a caller's transaction commits.

On the store's own database they are part of that transaction. Elsewhere, as on SQLite in
development and in tests, they are stored just before its commit and confirmed just after it.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from sooner.client.backend import Backend
from sooner.errors import InvalidInput, StoreError
from sooner.store.engines.callers.drivers import SQLAlchemy, Wait, adapt
from sooner.support.threads import in_own_thread

T = TypeVar("T")
Insert = Callable[..., None]  # it stores the jobs, given a `connection` or an `outbox` or neither


def join(backend: Backend, connection: object, insert: Insert) -> None:
    driver = adapt(connection)
    if driver.is_async and driver.wait is None:
        raise InvalidInput(
            "connection= is async: await aenqueue() or aenqueue_many(), or use `async with` a batch"
        )
    if backend.store.db.reaches(driver) or not isinstance(driver, SQLAlchemy):
        insert(driver)  # this raises if the connection is to another database
        return
    from sooner.store.transactions.sqlalchemy_commits import follow

    session = driver.connection if driver.bind is driver.bind.engine else None
    if not driver.on_connection(partial(follow, lambda box: insert(outbox=box), session)):
        insert()


async def ajoin(backend: Backend, connection: object, insert: Insert) -> None:
    driver = adapt(connection)

    def work(wait: Wait) -> None:
        driver.wait = wait if driver.is_async else None
        join(backend, driver, insert)

    await on_own_thread(work)


async def on_own_thread(function: Callable[[Wait], T]) -> T:
    """Run `function(wait)` on a thread. There, `wait(call)` has this task await `call()`."""
    import asyncio

    loop = asyncio.get_running_loop()
    requests: asyncio.Queue[Callable[[], Awaitable[Any]] | None] = asyncio.Queue()
    replies: SimpleQueue[tuple[Any, Exception | None]] = SimpleQueue()

    def wait(call: Callable[[], Awaitable[Any]]) -> Any:
        loop.call_soon_threadsafe(requests.put_nowait, call)
        value, error = replies.get()
        if error:
            raise error
        return value

    work = in_own_thread(partial(function, wait))
    work.add_done_callback(lambda _: requests.put_nowait(None))
    # If this task is cancelled, it still waits for the thread, which must roll back a partial
    # enqueue and stop using the connection before the caller can use the connection again.
    cancel = None
    while not work.done():
        call = None
        try:
            if call := await requests.get():
                replies.put((await call(), None))
        except Exception as error:
            replies.put((None, error))
        except asyncio.CancelledError as error:
            cancel = error
            if call:
                replies.put((None, StoreError("the enqueue was cancelled")))
    if cancel:
        work.exception()  # retrieve the thread's error, so that asyncio does not log it
        raise cancel
    return work.result()
