from fastapi.testclient import TestClient
from main import api
from tasks import app

from sooner.testing import run_jobs, temporary_store


def test_words_are_counted():
    with temporary_store(app), TestClient(api) as client:
        job_id = client.post("/counts", json={"text": "to be or not to be"}).json()["id"]
        assert client.get(f"/counts/{job_id}").json()["state"] == "ready"
        run_jobs(app)
        assert client.get(f"/counts/{job_id}").json()["words"]["be"] == 2
