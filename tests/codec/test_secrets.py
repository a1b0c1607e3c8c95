"""Secrets are stored encrypted, come back whole, and compare as their plain values would."""

import base64
import subprocess
import sys
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, quote_plus

import httpx
import msgspec
import pydantic
import pytest
import requests
from pydantic import SecretBytes, SecretStr

import sooner
from sooner import Secret
from sooner.codec.calls import Codec
from sooner.codec.codecs import ValueCodec
from sooner.scheduling.auto.arguments import NOTHING, read_all
from sooner.testing import run_jobs
from tests.dumps import dump
from tests.keys import NEW, OLD, use_keys

MARK = "hunter2/xyzzy"


class Login(pydantic.BaseModel):
    user: str
    password: SecretStr
    spare: Secret | None = None

    @pydantic.field_serializer("password", when_used="json")
    def reveal(self, value):
        return value.get_secret_value()


@dataclass
class Account:
    logins: list[Login]
    key: Secret[bytes]


class Packed(msgspec.Struct):
    token: SecretStr | None


class Token(SecretStr):
    pass


LOGIN = Login(user="ada", password=MARK, spare=MARK)
VALUES = [
    (Secret(MARK), Secret),
    (Secret(MARK), Secret[str] | None),
    (Secret(MARK.encode() + b"\x80\0"), Any),
    (Secret(""), Any),
    (Secret("\ud800é"), Any),
    (SecretStr(MARK), SecretStr),
    (SecretBytes(MARK.encode()), SecretBytes),
    (Token(MARK), Token),
    ({"a": [(SecretStr(MARK), 1)], Secret(MARK): {SecretBytes(b"x")}}, Any),
    (LOGIN, Login),
    (LOGIN, Login | Packed),
    (Packed(SecretStr(MARK)), Packed),
    (Account([LOGIN], Secret(MARK.encode())), Account),
]


@pytest.fixture(autouse=True)
def _keys(monkeypatch):
    use_keys(monkeypatch, OLD)


@pytest.mark.parametrize(("value", "type_"), VALUES)
def test_a_secret_comes_back_from_text_that_does_not_show_it(value, type_):
    def task(given):
        pass

    task.__annotations__ = {"given": type_}
    calls, results = Codec(task, "task"), ValueCodec(type_)
    payload, result = calls.encode((value,), {}), results.encode(value, strict=False)
    assert calls.decode(payload) == ((), {"given": value}) and results.decode(result) == value
    assert "xyzzy" not in f"{payload} {result} {value!r} {value}"
    assert payload != calls.encode((value,), {})


def test_a_result_with_no_annotation_keeps_the_secrets_of_its_models():
    codec = ValueCodec()
    text = codec.encode([Account([LOGIN], Secret(b"k"))], strict=False)
    login = {"user": "ada", "password": SecretStr(MARK), "spare": Secret(MARK)}
    assert codec.decode(text) == [{"logins": [login], "key": Secret(b"k")}]
    assert b"xyzzy" not in text


def test_a_call_by_name_may_send_a_dict_of_secrets_for_a_model(app):
    producer = sooner.App(app.database.location)
    job = producer.remote("enter").enqueue(login={"user": "ada", "password": SecretStr(MARK)})
    producer.close()

    @app.task(name="enter")
    def enter(login: Login) -> bool:
        return login.password.get_secret_value() == MARK

    run_jobs(app)
    assert app.job(job.id).result(0) and "xyzzy" not in dump(app.store)


@pytest.mark.parametrize(
    ("keys", "message"),
    [("", r"\$SOONER_KEYS has no key"), (f"{OLD},{MARK}", r"key 2 of \$SOONER_KEYS is not 32")],
)
def test_without_a_good_key_the_enqueue_is_refused(embedded, monkeypatch, keys, message):
    task = embedded.task(name="task")(lambda given: None)
    monkeypatch.setenv("SOONER_KEYS", keys)
    for enqueue in (
        lambda: task.enqueue([SecretStr(MARK)]),
        lambda: task.using(lock=Secret(MARK)).enqueue(1),
    ):
        with pytest.raises(sooner.InvalidInput, match=message) as refused:
            enqueue()
        assert "xyzzy" not in str(refused.value) and OLD not in str(refused.value)
    task.enqueue("plain")


@pytest.mark.parametrize("option", ["coalesce", "lock"])
@pytest.mark.parametrize("secret", [Secret(MARK), SecretStr(MARK), SecretBytes(b"x")])
def test_a_key_that_would_be_the_same_for_every_secret_is_refused(embedded, option, secret):
    task = embedded.task(name="task", **{option: lambda token: f"sync {token}"})(lambda token: None)
    with pytest.raises(sooner.InvalidInput, match="the same for every secret"):
        task.enqueue(secret)


def test_a_secret_is_refused_where_it_would_be_stored_as_it_is(embedded):
    @embedded.task
    def task(text: str = "", secret: Secret | None = None) -> None: ...

    for enqueue in (
        lambda: task.enqueue(text=Secret(MARK)),
        lambda: task.enqueue(secret=MARK),
        lambda: task.enqueue(secret=pydantic.Secret[int](5)),
        *(lambda o=o: task.using(**{o: SecretStr(MARK)}) for o in ("id", "tenant", "label")),
        lambda: task.using(meta={"token": Secret(MARK)}),
    ):
        with pytest.raises(sooner.InvalidInput) as refused:
            enqueue()
        assert "xyzzy" not in str(refused.value)


def test_a_changed_ciphertext_is_never_read_as_a_value():
    text = ValueCodec().encode(Secret(MARK))
    changed = text[:-9] + (b"A" if text[-9:-8] != b"A" else b"B") + text[-8:]
    with pytest.raises(sooner.InvalidInput, match="damaged"):
        ValueCodec().decode(changed, strict=False)


def test_the_stored_text_gives_no_hint_of_a_short_secrets_length_or_value():
    codec = Codec(lambda token: None, "task")
    payloads = [codec.encode((Secret("x" * length),), {}) for length in (1, 30)]
    assert read_all(payloads[0]) == read_all(payloads[1])
    assert read_all(payloads[0])["token",] == NOTHING


@pytest.mark.parametrize("by_name", [False, True])
def test_an_id_sees_equal_calls_as_equal_across_a_rotation(app, monkeypatch, by_name):
    task = app.remote("task") if by_name else app.task(name="task")(lambda token: None)
    task.using(id="a").enqueue(token=SecretStr(MARK))
    use_keys(monkeypatch, NEW, OLD)
    assert task.using(id="a").enqueue(token=SecretStr(MARK)).existed
    with pytest.raises(sooner.IdConflict):
        task.using(id="a").enqueue(token=SecretStr("other"))


@pytest.mark.parametrize("option", [{"debounce": 60}, {"coalesce": lambda login: (1, login)}])
def test_equal_calls_coalesce_across_a_rotation(app, monkeypatch, option):
    runs = []

    @app.task(**option)
    def sync(login: Login) -> None:
        runs.append(login.password.get_secret_value())

    for keys in ([OLD], [NEW, OLD], [OLD, NEW]):
        use_keys(monkeypatch, *keys)
        sync.enqueue(LOGIN)
        sync.enqueue(Login(user="ada", password="other"))
    assert "xyzzy" not in dump(app.store)
    run_jobs(app, fast_forward=True)
    assert sorted(runs) == [MARK, "other"]


def test_a_lock_holds_across_a_rotation_and_then_moves_to_the_new_key(app, monkeypatch):
    task = app.task(name="task", lock=lambda token: token)(lambda token: None)
    first = task.enqueue(Secret(MARK))
    use_keys(monkeypatch, NEW, OLD)
    second, other = task.enqueue(Secret(MARK)), task.enqueue(Secret("other"))
    assert [job.state for job in (first, second, other)] == ["ready", "blocked", "ready"]
    assert "the lock “[hidden]”" in second.why().summary
    run_jobs(app)
    task.enqueue(Secret(MARK))
    use_keys(monkeypatch, NEW)
    assert task.enqueue(Secret(MARK)).state == "blocked"


def test_each_job_of_a_batch_has_its_own_secret_hidden_in_its_error(embedded):
    @embedded.batched(retries=0)
    def check(keys: list[Secret]) -> list[Exception | None]:
        errors = [ValueError(key.get_secret_value()) for key in keys]
        return [ExceptionGroup("bad key", [error]) for error in errors]

    jobs = check.enqueue_many(
        [(Secret(f"line one of {MARK}\nline two of {MARK}{n}"),) for n in "12"]
    )
    run_jobs(embedded, fast_forward=True)
    assert all("ValueError: [hidden]" in job.refresh().error.traceback for job in jobs)
    assert "xyzzy" not in dump(embedded.store)


@pytest.mark.parametrize("key", ["xyzzy/+ é=", "xyzzy 100%", "xyzzy@a|b^c"])
def test_a_secret_is_hidden_however_a_library_puts_it_in_a_url(embedded, key):
    @embedded.task(retries=0)
    def fetch(secret: Secret) -> None:
        url = f"https://shop.test/{(text := secret.get_secret_value())}?key={text}"
        prepared = requests.Request("GET", url).prepare()
        raise ValueError(str(httpx.URL(url)), prepared.url, quote(text), quote_plus(text, "/"))

    job = fetch.enqueue(Secret(key))
    run_jobs(embedded)
    assert job.refresh().error.message.count("[hidden]") == 6
    assert "xyzzy" not in dump(embedded.store)


def test_a_result_that_no_key_can_encrypt_fails_its_job(embedded, monkeypatch):
    use_keys(monkeypatch)
    job = embedded.task(name="task")(lambda: LOGIN).enqueue()
    run_jobs(embedded)
    assert job.refresh().error.type == "InvalidResult" and "$SOONER_KEYS" in job.error.message
    assert "xyzzy" not in dump(embedded.store)


def test_a_plain_enqueue_does_not_import_the_cipher(tmp_path):
    script = f"""if True:
        import sys, sooner
        app = sooner.App({str(tmp_path / "sooner.db")!r})
        app.task(name="task")(lambda x: x).enqueue(1)
        assert not {{"cryptography", "pydantic"}} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_key_may_be_in_either_base64(monkeypatch):
    key = b"\xfb\xff" * 16
    use_keys(monkeypatch, base64.b64encode(key).decode())
    text = ValueCodec().encode(Secret(MARK))
    use_keys(monkeypatch, f" {base64.urlsafe_b64encode(key).decode().rstrip('=')}\n")
    assert ValueCodec().decode(text) == Secret(MARK)
