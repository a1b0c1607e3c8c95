from typing import Annotated

from fastapi import Body, FastAPI, HTTPException, Query
from tasks import app, count_words

import sooner
from sooner.web import Site

api = FastAPI()


@api.post("/counts", status_code=202)
async def start_count(text: Annotated[str, Body(embed=True, max_length=100_000)]):
    job = await count_words.aenqueue(text)
    return {"id": job.id}


@api.get("/counts/{job_id}")
async def read_count(job_id: str, wait: Annotated[float, Query(ge=0, le=30)] = 0):
    try:
        job = await app.ajob(job_id)
    except sooner.JobNotFound:
        raise HTTPException(404) from None
    if job.task != count_words.name:
        raise HTTPException(404)
    try:
        return {"words": await job.aresult(timeout=wait), "state": job.state}
    except (TimeoutError, sooner.JobError):
        return {"words": None, "state": job.state}


api.mount("/sooner", Site(app))
