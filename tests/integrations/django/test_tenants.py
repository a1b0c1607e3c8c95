"""Tenants, locks and named limits on Django's tasks."""


def test_task_options_take_a_tenant_a_lock_and_limits(make_site):
    site = make_site(migrate=False)
    site.write(
        "shop/tasks.py",
        (site.folder / "shop/tasks.py").read_text()
        + """
import sooner
from sooner.integrations.django import limit

llm = limit("llm", rate="1000/s", burst=100, per_tenant=True)

@task
@task_options(
    tenant=lambda account, text: account,
    lock=lambda account, text: f"account {account}",
    limits=[llm.costing(lambda account, text: len(text))],
)
def summarise(account, text="hello"):
    return sooner.current_job().tenant
""",
    )
    site.worker()
    site.run("""
        from shop.tasks import llm, summarise

        llm.hold(3600, tenant=1)
        held, behind, free = (summarise.enqueue(account) for account in (1, 1, 2))
        assert finished(free).return_value == "2"
        jobs = [backend.app.job(result.id) for result in (held, behind)]
        assert [(job.tenant, job.state) for job in jobs] == [("1", "ready"), ("1", "blocked")]
        with raises(ValueError, "never allows more than 100"):
            summarise.enqueue(3, "x" * 101)
    """)


def test_task_options_keep_limits_that_come_from_an_iterator(make_site):
    make_site(migrate=False).run("""
        from django.tasks import default_task_backend
        from sooner.integrations.django import limit, task_options

        task_options(limits=(limit(name, concurrency=1) for name in "ab"))(add)
        add.enqueue(1, 2)
        [rules] = default_task_backend.app.task_limits().values()
        assert [rule.name for rule in rules] == ["a", "b"]
    """)
