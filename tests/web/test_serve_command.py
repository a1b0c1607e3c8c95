import re
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import MagicMock, patch
from urllib.parse import urlsplit

import psutil
import pytest

from sooner import App
from sooner.errors import InvalidInput
from sooner.store import open_store
from sooner.web import server as web_server
from tests.conftest import or_skip
from tests.project import Worker
from tests.servers import program, wait_for
from tests.web.serving import TOKEN, Client, command
from tests.web.tls import tls_proxy

NODE = Path(__file__).parents[2] / "examples" / "node"


def test_by_default_it_listens_on_loopback_and_prints_a_link_with_a_new_token(local):
    server, link = command(local, token="")
    address, _, token = link.partition("?token=")
    listening = [c.laddr for c in psutil.Process(server.pid).net_connections() if not c.raddr]
    assert listening == [("127.0.0.1", urlsplit(link).port)] and len(token) >= 32
    with Client(address, token=None) as browser, Client(address, token) as api:
        assert "No jobs yet" in browser.get(link, follow_redirects=True).text
        with ThreadPoolExecutor() as threads:
            poll = threads.submit(api.pull, wait=60)
            wait_for(open_store(local.url).workers.live)
            server.send_signal(signal.SIGINT)
            assert poll.result() == []
    assert server.wait(60) == 0
    assert server.log.count(token) == 1 and "Traceback" not in server.log


def test_a_port_in_use_is_a_clear_error(local):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = local.sooner("serve", "--port", taken.getsockname()[1], check=False)
    assert done.returncode == 1 and "already in use" in done.stderr
    assert "Traceback" not in done.stderr and not Path(local.url).exists()


def test_a_short_token_is_refused_where_other_machines_could_guess_it(sqlite_url, monkeypatch):
    listener = MagicMock()
    listener.__enter__().getsockname.return_value = ("0.0.0.0", 8710)
    listener.__exit__.return_value = False
    monkeypatch.setenv("SOONER_TOKEN", "short")
    with (
        patch.multiple(
            web_server, _listen=lambda *_: listener, signal=MagicMock(), logs=MagicMock()
        ),
        pytest.raises(InvalidInput, match="at least 16 characters"),
    ):
        web_server.run(App(sqlite_url), "", 0, "", print, prune=False)


def test_an_ack_works_after_the_server_was_killed(local):
    server, link = command(local)
    with Client(link) as api:
        id_ = api.submit()
        token = api.take(lease=600)["token"]
    assert TOKEN not in server.log
    server.destroy()
    with Client(command(local)[1]) as api:
        assert api.call("ack", token=token, result="done", seconds=3) == {"status": "accepted"}
        assert api.job(id_)["result"] == "done"
        assert [kind["estimate"] for kind in api.get("/v1/status").json()["kinds"]] == [3]


def test_the_node_producer_and_consumer_work_together_across_a_restart(local):
    with or_skip():
        node = program("node")
    server, link = command(local)
    env = {"SOONER_SERVER": link.rstrip("/"), "SOONER_TOKEN": TOKEN}
    log = local.folder / "consumer.log"
    local.workers.append(Worker([node, NODE / "consumer.mjs"], log, env=env))
    wait_for(open_store(local.url).workers.live)
    server.destroy()
    command(local, "--port", urlsplit(link).port)
    producer = [node, NODE / "producer.mjs", "stressed", "", "dé😀"]
    printed = subprocess.run(producer, env=env, capture_output=True, text=True, timeout=120)
    lines = ["desserts", "failed: there is nothing to reverse", "😀éd"]
    assert printed.stdout.splitlines() == lines, printed.stderr


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_the_node_consumer_outlives_what_it_cannot_report(local, api):
    with or_skip():
        node = program("node")
    tasks = {
        "large": ("'x'.repeat(2e6)", "over the limit"),
        "bigint": ("1n", "BigInt"),
        "half": ("'😀'[0]", "cannot read"),
        "text": ("{ throw 'only text'; }", "only text"),
        "cut": ("{ throw new RangeError('cut ' + '😀'[0]); }", "cut \ufffd"),
    }
    consumer = shutil.copytree(NODE, local.folder / "node") / "consumer.mjs"
    added = "".join(f"{name}: () => {body}," for name, (body, _) in tasks.items())
    consumer.write_text(consumer.read_text().replace("tasks = {", f"tasks = {{{added}"))
    env = {"SOONER_SERVER": str(api.base_url), "SOONER_TOKEN": TOKEN}
    local.workers.append(process := Worker([node, consumer], local.folder / "node.log", env=env))
    for name, (_, cause) in tasks.items():
        id_ = api.submit(name)
        wait_for(lambda id_=id_: api.job(id_)["error"] or process.poll() is not None)
        assert process.poll() is None, process.log
        assert cause in api.job(id_)["error"]["message"]


def test_both_tokens_work_behind_a_tls_proxy_that_strips_a_prefix(project):
    project.env["SOONER_VIEW_TOKEN"] = "only-looks"
    server, link = command(project, "--root-path", "queue/")
    with tls_proxy(project.folder, "/queue", link) as address:
        with Client(f"{address}/queue") as api:
            id_ = api.submit(arguments={"card": "xyzzy"})
        for token, status, state in (("only-looks", 403, "ready"), (TOKEN, 200, "cancelled")):
            with Client(address, token=None) as browser:
                browser.follow_redirects = True
                asked = browser.get("/queue/job", params={"id": id_})
                assert asked.status_code == 401 and 'action="/queue/sign-in"' in asked.text
                page = browser.post(
                    "/queue/sign-in", data={"token": token, "back": f"job?id={id_}"}
                )
                assert page.url == asked.url and ("xyzzy" in page.text) == (token == TOKEN)
                assert [(c.path, c.secure) for c in browser.cookies.jar] == [("/queue", True)]
                links = re.findall(r' (?:href|action)="(?!data:|#)([^"]*)', page.text)
                assert links and all(each.startswith("/queue/") for each in links)
                proof = re.search(r'name="proof" value="(\w+)"', page.text)[1]
                form = {"action": "cancel", "id": id_, "proof": proof}
                assert browser.post("/queue/act", data=form).status_code == status
                assert f'"pill {state}"' in browser.get(page.url).text
    server.terminate()
    assert server.wait(60) == 0
