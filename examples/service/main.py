"""The shop's API. An order and its job are stored together, or not at all."""

from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Body, FastAPI, HTTPException
from shop import Base, Order, Session, engine, ship


@asynccontextmanager
async def lifespan(api: FastAPI):
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    yield
    await engine.dispose()


api = FastAPI(lifespan=lifespan)


@api.post("/{account}/orders", status_code=202)
async def place_order(account: str, address: Annotated[str, Body(embed=True)]):
    async with Session.begin() as session:
        session.add(order := Order(account=account, address=address))
        await session.flush()
        await ship.using(connection=session, tenant=account).aenqueue(order.id)
    return {"id": order.id}


@api.get("/{account}/orders/{order_id}")
async def read_order(account: str, order_id: int):
    async with Session() as session:
        order = await session.get(Order, order_id)
    if order is None or order.account != account:
        raise HTTPException(404)
    return {"status": order.status}
