"""Failed jobs by cause."""

import pytest

from sooner.core.attempts import Failure
from sooner.core.records import Selection
from sooner.store.jobs import failures
from sooner.store.queries import failed
from tests.store.driver import Driver


def cause(message, type="RuntimeError", line=9, task="charge", folder="/srv"):
    frames = f'  File "{folder}/shop.py", line {line}, in charge\n    raise error\n'
    return failures.cause_of(task, Failure(type, message, frames))


@pytest.mark.parametrize(
    "messages",
    [
        ("no order 7", "no order 123456", "no order ORD-7"),
        ("user 'ada' is gone", "user 'grace' is gone"),
        ("job 0b9f3c1e-7a5d-4c2b-9e1f-aa00bb11cc22", "job deadbeef-0000-4c2b-9e1f-ffffffffffff"),
        ("bounced: ada@example.com", "bounced: grace@example.org"),
        ("no customer cus_NffrFeUfNVHib", "no customer cus_9s6XKzkNRiz8i3"),
        ("cannot open /tmp/a/b.png", "cannot open /tmp/c.png"),
        ("missing [1, 2, 3]", "missing [4]"),
        ("can't reach it after 1.5 s", "can't reach it after 30 s"),
    ],
)
def test_messages_that_differ_only_in_particulars_have_one_cause(messages):
    assert len({cause(message) for message in messages}) == 1


def test_another_message_type_place_or_task_is_another_cause():
    messages = ("PAYMENT_URL is not set", "card already charged", "'DB_URL'", "'PAYMENT_URL'")
    causes = [*map(cause, (*messages, "HTTP 500", "HTTP 429", "x"))]
    causes += [cause("x", type="KeyError"), cause("x", line=10), cause("x", task="refund")]
    assert len(set(causes)) == len(causes)
    assert cause("x", folder="/releases/2") == cause("x")


def test_every_failed_job_is_grouped_and_a_retry_forgets_the_cause(store, monkeypatch):
    monkeypatch.setattr(failures, "BATCH", 2)
    driver = Driver(store)

    def groups():
        with store.db.session() as session:
            chosen = Selection(states=("failed",), as_of=session.now())
            found = failed.by_cause(session, chosen, start=0, limit=9)
        return found.ungrouped, [(group.latest[0].task, group.jobs) for group in found.groups]

    for number, task in enumerate("baaaa"):
        driver.end(driver.start(str(number), task=task), "failed")
    assert failures.group_some(store.db) and groups() == (3, [("a", 2)])
    while failures.group_some(store.db):
        pass
    assert groups() == (0, [("a", 4), ("b", 1)])
    driver.retry("0")
    driver.end(driver.claim(), "failed")
    assert groups() == (1, [("a", 4)])
