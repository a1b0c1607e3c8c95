"""Source to put before a project's tasks, so that a stalled machine cannot change what they do."""

# A timeout can run out before a job's first line. This holds it back until the job calls `begun`.
ONCE_BEGUN = """
        begun = (HERE / "stop.allowed").touch

        if "shop:app" in sys.argv:
            from sooner.worker import process
            stop = process.Child._stop
            process.Child._stop = lambda *call: until("stop") or stop(*call)
"""

# Only a job's first attempt can time out, so that a retry may take as long as it needs.
FIRST_ATTEMPT_TIMED = """
        if "shop:app" in sys.argv:
            from sooner.worker.process import Child

            def of_first_attempts(child, deadlines=Child._deadlines):
                due = deadlines(child)
                return {key: due[key] for key in due if child._claim(key).attempt == 1}

            Child._deadlines = of_first_attempts
"""

# Each job is recorded as having run for as many seconds as it returns.
TIMED_BY_RESULT = """
    @app.on_startup
    def time_jobs_by_their_results():
        from sooner.worker.child.attempt import Attempt

        def times(attempt, real=Attempt._times):
            start, _ = real(attempt)
            return start, start + attempt.job.result

        Attempt._times = times
"""
