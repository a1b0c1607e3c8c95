"""An enqueue follows Django's transaction, and a job gets a connection that works."""

import pytest

from tests.integrations.django.sites import postgres_database


def test_id_comes_at_once_and_the_job_after_the_commit(live):
    live.run("""
        with transaction.atomic():
            result = item_of.enqueue(Order.objects.create(item="teapot").pk)
            result.refresh()
            assert result.id and result.status == "READY"
            assert not stored(result) and heard(result) == []
        assert stored(result) and "enqueued READY" in heard(result)
        assert finished(result).return_value == "teapot"
    """)


def test_rollback_leaves_nothing_of_its_transaction_or_savepoint(live):
    live.run("""
        from asgiref.sync import async_to_sync

        with transaction.atomic():
            dropped = [add.enqueue(1), async_to_sync(add.aenqueue)(1)]
            with transaction.atomic():
                dropped.append(add.enqueue(1))
            roll_back()
        with transaction.atomic():
            before = add.enqueue(2)
            with transaction.atomic():
                dropped.append(add.enqueue(1))
                roll_back()
            with raises(TaskResultDoesNotExist, dropped[-1].id):
                dropped[-1].refresh()
            after = add.enqueue(3)

        assert [finished(each).return_value for each in (before, after)] == [3, 4]
        assert not any(stored(each) or heard(each) for each in dropped)
    """)


def test_job_shares_the_fate_of_a_transaction_that_caught_a_database_error(live):
    live.run("""
        from django.db import DatabaseError, connection

        with transaction.atomic():
            order = Order.objects.create(item="vase")
            result = add.enqueue(1)
            with raises(DatabaseError, "nowhere"):
                connection.cursor().execute("SELECT * FROM nowhere")
        assert bool(stored(result)) == Order.objects.filter(pk=order.pk).exists()
    """)


def test_rollback_to_a_savepoint_made_by_hand_drops_only_the_jobs_since(live):
    live.run("""
        with transaction.atomic():
            first = transaction.savepoint()
            dropped = [add.enqueue(1)]
            transaction.savepoint_rollback(first)
            kept = [add.enqueue(2)]
            second = transaction.savepoint()
            with transaction.atomic():
                dropped.append(add.enqueue(1))
            transaction.savepoint_rollback(second)
            third = transaction.savepoint()
            kept.append(add.enqueue(3))
            transaction.savepoint_commit(third)
        assert all(stored(each) and heard(each) for each in kept)
        assert not any(stored(each) or heard(each) for each in dropped)
    """)


def test_committed_jobs_are_stored_whatever_other_hooks_and_receivers_do(live):
    live.run("""
        from django.tasks.signals import task_enqueued

        def fail(**_):
            raise KeyError("faulty")

        def place_orders():
            with transaction.atomic():
                dropped.append(add.enqueue(0))
                roll_back()
            for number in range(3):
                with transaction.atomic():
                    kept.append(add.enqueue(number))

        kept, dropped = [], []
        with raises(KeyError, "faulty"), transaction.atomic():
            transaction.on_commit(fail)
            place_orders()
        task_enqueued.connect(fail)
        with raises(KeyError, "faulty"), transaction.atomic():
            place_orders()
        assert [finished(each).return_value for each in kept] == [1, 2, 3] * 2
        assert not any(map(stored, dropped))
        with backend.app.store.db.session() as session:
            ids = session.column("SELECT id FROM sooner.job ORDER BY seq")
        assert ids[-6:] == [each.id for each in kept]
    """)


def test_committed_job_is_stored_though_an_earlier_hook_ends_the_process(live):
    id = live.run("""
        with transaction.atomic():
            transaction.on_commit(lambda: os._exit(0))
            print(add.enqueue(1).id, flush=True)
    """).strip()
    live.run(f"assert finished(backend.get_result({id!r})).return_value == 2")


def test_store_that_fails_rolls_the_transaction_back(make_site):
    make_site(options={"URL": "missing/jobs.db"}).run("""
        import sooner

        ran = []
        with raises(sooner.StoreError, "folder"), transaction.atomic():
            transaction.on_commit(lambda: ran.append(1))
            result = add.enqueue(Order.objects.create(item="cup").pk)
        assert not (ran or heard(result) or Order.objects.count())
    """)


def test_commit_that_fails_leaves_no_job_and_one_that_is_killed_a_failed_job(make_site):
    make_site().run("""
        import signal
        from django.db import IntegrityError
        from sooner.store.transactions.outbox import CONFIRM_SECONDS
        from sooner.testing import run_jobs

        connection.cursor().execute(
            "CREATE TABLE t (id PRIMARY KEY, other REFERENCES t DEFERRABLE INITIALLY DEFERRED)"
        )
        with raises(IntegrityError, "FOREIGN KEY"), transaction.atomic():
            connection.cursor().execute("INSERT INTO t VALUES (1, 2)")
            assert not stored(refused := add.enqueue(1))
        assert not stored(refused)

        connection.close()
        if not os.fork():
            def commit(real=connection._commit):
                real()
                os.kill(os.getpid(), signal.SIGKILL)

            connection._commit = commit
            with transaction.atomic():
                item_of.enqueue(Order.objects.create(item="teapot").pk)
        assert os.WTERMSIG(os.wait()[1]) == signal.SIGKILL

        with backend.app.store.db.session() as session:
            age = "UPDATE sooner.job SET enqueued_at = enqueued_at - :seconds RETURNING id"
            [id] = session.column(age, seconds=CONFIRM_SECONDS)
        backend.app.store.maintenance.expire()
        assert backend.get_result(id).status == "FAILED"
        assert backend.app.job(id).error.type == "Unconfirmed"
        backend.app.job(id).retry()
        assert [job.result() for job in run_jobs(backend.app)] == ["teapot"]
    """)


def test_atomic_request_that_fails_enqueues_nothing(live):
    live.run("""
        from unittest import mock
        from django.test import Client
        from sooner.core.records import Selection

        client, invoices = Client(), Selection(task="shop.tasks.write_invoice")
        with mock.patch("shop.views.JsonResponse", side_effect=OSError("late")):
            with raises(OSError, "late"):
                client.post("/orders/", {"item": "cup"})
        assert backend.app.store.jobs.count(invoices) == 0

        id = client.post("/orders/", {"item": "cup"}).json()["id"]
        assert backend.app.store.jobs.count(invoices) == 1
        finished(backend.get_result(id))
        assert client.get(f"/invoices/{id}/").json()["invoice"].endswith("one cup")
        assert client.get("/invoices/%00/").status_code == 404
    """)


@pytest.mark.parametrize("url", [None, "same database", "other database"])
def test_job_is_in_the_commit_itself_only_if_the_store_is_in_that_database(
    make_site, postgres, postgres_url, url
):
    database = postgres_database(postgres)
    same = f"{postgres.url.removesuffix('postgres')}{database['NAME']}?schema=jobs"
    options = {"URL": {"same database": same, "other database": postgres_url}.get(url)}
    site = make_site(database=database, options=options, migrate=False)
    seen = site.run("""
        with transaction.atomic():
            result = add.enqueue(1)
            with connection.cursor() as cursor:  # only a transaction that has written has an id
                cursor.execute("SELECT txid_current_if_assigned() IS NOT NULL")
                print(cursor.fetchone()[0])
        assert stored(result)
    """)
    assert seen.strip() == str(url != "other database")


def test_manual_transactions_and_failed_enqueues_on_postgresql(make_site, postgres):
    make_site(database=postgres_database(postgres)).run("""
        import sooner

        transaction.set_autocommit(False)
        dropped = add.enqueue(1)
        transaction.rollback()
        kept = add.enqueue(1)
        assert not stored(kept)
        transaction.commit()
        assert stored(kept) and not stored(dropped)
        transaction.set_autocommit(True)

        with transaction.atomic():
            with raises(TypeError, "JSON"):
                add.enqueue({1})
            Order.objects.create(item="survives a refused argument")
        assert Order.objects.count() == 1

        with transaction.atomic():
            connection.cursor().execute("SET TRANSACTION READ ONLY")
            with raises(sooner.StoreError, "read-only"):
                add.enqueue(1)
            assert transaction.get_rollback()
    """)


@pytest.mark.parametrize(
    "settings", [{"CONN_MAX_AGE": None}, {"OPTIONS": {"pool": {"min_size": 1, "max_size": 1}}}]
)
def test_dead_connection_is_replaced_before_the_next_job(make_site, postgres, settings):
    site = make_site(database=postgres_database(postgres, **settings), migrate=False)
    site.worker("--slots", "1")
    site.run("""
        def pid_in(task):
            result = finished(task.enqueue())
            assert result.attempts == 1 and not result.errors, result
            return result.return_value

        for task in (backend_pid, abackend_pid):
            first = pid_in(task)
            if task is backend_pid:
                assert pid_in(task) == first
            connection.cursor().execute("SELECT pg_terminate_backend(%s, 30000)", [first])
            assert pid_in(task) != first
    """)


def test_connection_ends_with_its_job_by_default(make_site, postgres):
    site = make_site(database=postgres_database(postgres), migrate=False)
    with (site.folder / "lab" / "tools.py").open("a") as file:
        # Without receivers, an async job has no thread until it uses the ORM.
        file.write("for signal in _NAMES: signal.disconnect(_note)")
    site.worker()
    site.run("""
        def is_gone(pid):
            with connection.cursor() as cursor:
                cursor.execute("SELECT 1 FROM pg_stat_activity WHERE pid = %s", [pid])
                return not cursor.fetchall()

        for task in (backend_pid, abackend_pid):
            pid = finished(task.enqueue()).return_value
            wait_for(lambda: is_gone(pid))
    """)
