import json
import re
import subprocess
from pathlib import Path

from tests.conftest import or_skip
from tests.servers import program
from tests.web.serving import TOKEN, Client, in_thread

DOCS = Path(__file__).parents[2] / "docs"


def block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1]


def test_the_mounted_site_runs_the_walkthrough_and_has_the_listed_metrics(local, monkeypatch):
    with or_skip():
        bash, _ = program("bash"), program("curl")
    local.tasks("")
    monkeypatch.setenv("SOONER_TOKEN", TOKEN)
    exec(block("dashboard.md", "python"), names := {})
    with in_thread(names["api"]) as address, Client(f"{address}/queue") as api:
        script = block("http.md", "bash").replace("http://127.0.0.1:8710", f"{address}/queue")
        env = {"PATH": local.env["PATH"], "SOONER_TOKEN": TOKEN}
        printed = subprocess.check_output([bash, "-ec", script], env=env)
        served = re.findall(r"# TYPE (\w+)", api.get("/metrics").text)
        names["api"].routes[-1].app.close()
    submitted, acked, job = map(json.loads, printed.splitlines())
    assert (submitted["id"], acked["status"]) == ("upload-17", "accepted")
    assert (job["state"], job["result"]) == ("succeeded", "a.small.jpg")
    assert set(served) == set(re.findall(r"`(sooner_\w+)`", (DOCS / "dashboard.md").read_text()))
