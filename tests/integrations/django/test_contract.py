"""What `django.tasks` promises of a backend, with a real worker on each store."""

import pytest

pytestmark = pytest.mark.parametrize("live", ["sqlite", "postgres"], indirect=True)


def test_result_follows_its_job_from_ready_to_successful(live):
    live.run("""
        result = hold.using(priority=7, queue_name="mail").enqueue(name="go")
        assert (result.status, result.attempts, result.started_at) == ("READY", 0, None)
        assert abs(timezone.now() - result.enqueued_at) < datetime.timedelta(minutes=5)
        wait_for(lambda: result.refresh() or result.status == "RUNNING")
        assert result.attempts == 1 and result.started_at and result.finished_at is None

        (HERE / "go").touch()
        finished(result)
        assert (result.status, result.return_value, result.errors) == ("SUCCESSFUL", None, [])
        assert result.enqueued_at <= result.started_at == result.last_attempted_at
        assert result.started_at <= result.finished_at
        assert sorted(heard(result)) == ["enqueued READY", "finished SUCCESSFUL", "started RUNNING"]

        again = hold.get_result(result.id)
        assert again == result and (again.args, again.kwargs) == ([], {"name": "go"})
        assert (again.task.priority, again.task.queue_name) == (7, "mail")
        with raises(TaskResultMismatch, "hold"):
            add.get_result(result.id)
        for id in ("missing", "", 5):
            with raises(TaskResultDoesNotExist, ""):
                add.get_result(id)
    """)


def test_values_arrive_as_json_or_are_refused_at_enqueue(live):
    live.run("""
        from django.db.models import IntegerChoices, TextChoices
        from django.utils.safestring import mark_safe

        Size, Queue = IntegerChoices("Size", "SMALL LARGE"), TextChoices("Queue", "mail")
        sent = echo.using(queue_name=Queue.mail).enqueue(
            (1, 2**70), Size.LARGE, mark_safe("<b>\\0é"), b"raw", {1: None}, args=0.5, to=Queue.mail
        )
        expected = [[[1, 2**70], 2, "<b>\\0é", "raw", {"1": None}], {"args": 0.5, "to": "mail"}]
        assert finished(sent).return_value == expected == [sent.args, sent.kwargs]

        itself = []
        itself.append(itself)
        for bad in (timezone.now(), Order(), 1e999, b"\\xff", "\\ud800", itself, "x" * 2**21):
            with raises(TypeError, "cannot enqueue lab.tasks.echo"):
                echo.enqueue(bad)
        with raises(TypeError, "cannot enqueue lab.tasks.add: missing a required argument: 'a'"):
            add.enqueue(b=1)
        with raises(InvalidTask, "Queue 'other'"):
            add.using(queue_name="other")
    """)


def test_failure_is_final_by_default_and_names_an_importable_class(live):
    live.run("""
        import sooner

        tasks = {fail: OutOfStock, afail: KeyError, hang: TimeoutError, ahang: TimeoutError}
        tasks[returns_a_set] = TypeError  # which is not worth its retries
        for result, kind in [(task.enqueue(), kind) for task, kind in tasks.items()]:
            [error] = finished(result).errors
            assert (result.status, result.attempts) == ("FAILED", 1), result
            assert issubclass(error.exception_class, kind), error
            if kind in (OutOfStock, KeyError):
                assert "teapot" in error.traceback and "lab/tasks.py" in error.traceback
                assert f"finished FAILED {kind.__name__}" in heard(result)

        tomorrow = timezone.now() + datetime.timedelta(days=1)
        result = add.using(run_after=tomorrow).enqueue(1)
        assert backend.app.job(result.id).cancel()
        assert (finished(result).status, result.attempts) == ("FAILED", 0)
        assert [error.exception_class for error in result.errors] == [sooner.JobCancelled]
    """)


def test_retries_show_in_the_context_the_result_and_the_signals(live):
    live.run("""
        result = finished(flaky.using(priority=-3, queue_name="mail").enqueue(2))
        assert result.attempts == 3 and all(result.worker_ids)
        assert result.return_value == {
            "id": result.id, "args": [2], "status": "RUNNING", "queue": "mail", "priority": -3,
            "errors": 2, "workers": result.worker_ids,
            "enqueued_at": result.enqueued_at.isoformat(),
        }
        assert [error.traceback.split()[-1] for error in result.errors] == ["1", "2"]
        assert result.started_at < result.last_attempted_at

        def ends(result):
            return [line.removeprefix("finished ") for line in heard(result) if "finished" in line]

        hopeless = finished(flaky.enqueue(3))
        assert (hopeless.status, len(hopeless.errors)) == ("FAILED", 3)
        assert ends(hopeless) == ["READY OutOfStock", "READY OutOfStock", "FAILED OutOfStock"]
        assert backend.app.job(hopeless.id).retry()
        assert (finished(hopeless).attempts, len(hopeless.errors)) == (4, 3)

        assert ends(finished(choosy.enqueue())) == ["READY ConnectionError", "FAILED KeyError"]

        deferred = finished(defers_once.enqueue())
        assert (deferred.attempts, deferred.errors) == (2, [])
        assert ends(deferred) == ["READY Defer", "SUCCESSFUL"]
        assert finished(echo.enqueue("break the receiver")).status == "SUCCESSFUL"
    """)


def test_run_after_holds_a_job_until_then(live):
    live.run("""
        def after(seconds):
            return add.using(run_after=timezone.now() + datetime.timedelta(seconds=seconds))

        with transaction.atomic():
            late, soon, past = after(3600).enqueue(1), after(0.3).enqueue(1), after(-9).enqueue(1)
        assert finished(past).status == "SUCCESSFUL"
        assert finished(soon).started_at >= soon.task.run_after
        assert add.get_result(late.id).task.run_after == late.task.run_after
        assert add.get_result(late.id).status == "READY"
    """)


def test_async_tasks_use_the_orm_side_by_side(live):
    live.run("""
        async def main():
            order = await Order.objects.acreate(item="kettle")
            results = [await aitem_of.aenqueue(order.pk)]
            results += [await ameet.aenqueue("a", "b"), await ameet.aenqueue("b", "a")]
            for result in results:
                await (await backend.app.ajob(result.id)).aresult(timeout=60)
                await result.arefresh()
                assert result.status == "SUCCESSFUL" and len(heard(result)) == 3
            assert (await aitem_of.aget_result(results[0].id)).return_value == "kettle"

        asyncio.run(main())
    """)


def test_task_enqueues_tasks_and_twins_coalesce(live):
    live.run("""
        child = add.get_result(finished(fan_out.enqueue(4)).return_value)
        assert finished(child).return_value == 5

        backend.app.pause(task="lab.tasks.reindex")
        twins = [reindex.enqueue("shop"), reindex.enqueue(key="shop", pages=9)]
        other = reindex.enqueue("blog")
        backend.app.resume(task="lab.tasks.reindex")
        assert [finished(each).return_value for each in (*twins, other)] == [9, 9, 5]
        assert sum("started RUNNING" in heard(each) for each in twins) == 1
    """)
