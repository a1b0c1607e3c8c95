"""A Django project's way to Sooner's hooks."""

HOOKS = """
def configure(app):
    @app.on_enqueue
    def stamp(job):
        job.meta["via"] = "django"

    @app.middleware
    def around(job):
        print("around", job.meta["via"], job.arguments)
        yield

    @app.on_failure
    def alert(job):
        print("heard of", job.task, job.error.type, flush=True)
"""
TASKS = """
from django.tasks import task

@task(takes_context=True)
def job(context, order, rush=False): raise KeyError
"""


def test_configure_adds_hooks_in_the_site_and_in_its_workers(make_site):
    site = make_site(options={"MODULES": ["listed"], "CONFIGURE": "hooks.configure"}, migrate=False)
    site.write("hooks.py", HOOKS)
    site.write("listed.py", TASKS)
    site.run("import listed; listed.job.enqueue(17)")
    output = site.manage("sooner", "worker", "--burst").stdout
    assert "around django {'order': 17, 'rush': False}" in output
    assert "heard of listed.job KeyError" in output


DECORATED = """
from functools import wraps
from django.tasks import task

def with_dry_run(function):
    @wraps(function)
    def wrapper(order, dry_run=False): return None if dry_run else function(order)
    return wrapper

@task
@with_dry_run
def job(order): pass
"""


def test_middleware_sees_an_argument_that_only_a_decorator_takes(make_site):
    site = make_site(options={"MODULES": ["listed"], "CONFIGURE": "hooks.configure"}, migrate=False)
    site.write("hooks.py", HOOKS)
    site.write("listed.py", DECORATED)
    site.run("import listed; listed.job.enqueue(17, dry_run=True)")
    output = site.manage("sooner", "worker", "--burst").stdout
    assert "around django {'order': 17, 'dry_run': True}" in output
