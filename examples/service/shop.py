"""The shop's tables and tasks. The web app and the workers both import this."""

import logging
import os

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

import sooner
from sooner.integrations import opentelemetry

log = logging.getLogger("shop")

engine = create_async_engine(os.environ.get("DATABASE_URL", "sqlite+aiosqlite:///shop.db"))
Session = async_sessionmaker(engine, expire_on_commit=False)

tracing = TracerProvider()
tracing.add_span_processor(BatchSpanProcessor(ConsoleSpanExporter()))  # or your collector's
trace.set_tracer_provider(tracing)

app = sooner.App()
app.on_shutdown(engine.dispose)
opentelemetry.install(app)


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"

    id: Mapped[int] = mapped_column(primary_key=True)
    account: Mapped[str]
    address: Mapped[str]
    status: Mapped[str] = mapped_column(default="placed")


@app.task
async def ship(order_id: int) -> None:
    async with Session.begin() as session:
        order = await session.get_one(Order, order_id, with_for_update=True)
        if not order.address.strip():
            raise sooner.GiveUp(f"order {order_id} has no address")
        if order.status == "placed":  # a job may run twice
            order.status = "shipped"
            await send_receipt.using(connection=session).aenqueue(order_id)


@app.task(queue="mail")
async def send_receipt(order_id: int) -> None:
    log.info("mailed %s the receipt for order %d", sooner.current_job().tenant, order_id)


@app.on_failure
async def alert(job: sooner.FailedJob) -> None:
    log.critical("page the team: %s for %s %s: %s", job.task, job.tenant, job.state, job.error)
