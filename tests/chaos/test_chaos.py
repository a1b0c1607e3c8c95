"""A short chaos run on each store, and proof that each of its checks can fail."""

import pytest
from msgspec.structs import replace

from tests.chaos.audit import CHECKS, Evidence, audit
from tests.chaos.run import Plan, run
from tests.chaos.tasks import FLOWS, Call, Noted
from tests.conftest import or_skip
from tests.flows.programs import Note

ONCE = ["freezes", "locks", "clock_steps", "restores", "restarts", "silences", "failovers"]
SHORT = Plan(jobs=1500, kills=5, lease=1.0, outage=3, **dict.fromkeys(ONCE, 1))


@pytest.mark.timeout(600)
@pytest.mark.parametrize("engine", ["sqlite", "postgres"])
def test_nothing_is_lost_or_wrong_after_each_sort_of_fault(engine, tmp_path):
    with or_skip():
        report = run(SHORT, tmp_path, engine)
    assert {name: culprits for name, culprits in report.faults.items() if culprits} == {}
    assert report.figures["jobs acknowledged"] >= SHORT.jobs
    assert report.figures["jobs folded into another"] > 0
    assert report.figures["freezes that cost a worker its jobs"] == SHORT.freezes
    assert report.figures["of them undone by a restore or a failover"] > 0
    assert report.figures["flows that were cancelled"] > 0
    assert report.figures["flows that named an error"] <= 5
    causes = {"ValueError", "Timeout", "Crashed", "WorkerLost", "Expired"}
    assert causes <= set(report.evidence.heard.values())

    caught = set()
    for check, forged in forgeries(report.evidence):
        [name] = [name for name in CHECKS if check in name]
        assert audit(forged)[name], name
        caught.add(name)
    assert caught == CHECKS.keys()


def forgeries(evidence: Evidence):
    """Yield what a faulty store would have left, with words from the check that must object."""

    def with_jobs(jobs):
        return replace(evidence, jobs=evidence.jobs | {job.id: job for job in jobs})

    def altered(task, **changes):
        return with_jobs(replace(j, receipt=replace(r, **changes)) for j, r in evidence.runs(task))

    yield "did not succeed", replace(evidence, acknowledged=["never stored"])
    yield (
        "did not succeed",
        with_jobs([replace(evidence.jobs[evidence.acknowledged[0]], state="blocked")]),
    )
    yield "never heard", replace(evidence, heard={})
    yield "changed", altered("tiny", nonce="of another run")
    yield "stale", altered("slow", attempt=0)
    yield "stale", altered("slow", worker=1)
    yield "before a parent", altered("joined", parents=[None])
    yield "before a parent", altered("delayed", started_at=evidence.began_at)
    yield "older arguments", altered("folded", call=Call("folded", -1))
    yield "beyond a limit", altered("folded", started_at=evidence.began_at)
    yield "beyond a limit", altered("limited", started_at=evidence.began_at)
    yield "beyond a rate", altered("rated", started_at=evidence.began_at)
    yield "tenant's costs", altered("costly", started_at=evidence.began_at)
    yield "out of turn", replace(evidence, jobs=dict(reversed(evidence.jobs.items())))
    yield "beyond a limit", altered("tenanted", started_at=evidence.began_at)
    yield "another task", altered("tiny", call=Call("tiny", -1))
    yield "another task", replace(evidence, effects=[replace(evidence.effects[0], task="other")])
    held = [run for run in evidence.effects if run.task == "exclusive"]
    yield "breached", replace(evidence, effects=held * 2)
    long = [run for run in evidence.effects if run.task == "long"]
    yield "overlapped", replace(evidence, effects=long * 2, excuses=[])
    yield "outage restarted", replace(evidence, outlasted={long[0].job: (0.0, 1.0)})
    yield "timed out", replace(evidence, timed_out=["a-0"])

    def noted(*notes):
        flow = next(job.id for job in evidence.jobs.values() if job.task == "flow")
        notes = [Noted(flow, 0.0, Note(f"run {n}", n, *rest)) for n, *rest in notes]
        return replace(evidence, notes=notes)

    first = (1, "began"), (1, "got", ".0", "a"), (2, "began")
    yield "something else", noted(*first, (2, "got", ".0", "b"))
    yield "ran again", noted(*first, (2, "ran", ".0", "b"))
    yield "received twice", noted((1, "received", ".0", "a"), (1, "received", ".1", "a"))
    flows = [job for job in evidence.jobs.values() if job.task in FLOWS]
    yield "emitted twice", with_jobs(replace(job, events=job.events * 2) for job in flows)
    yield "events lost", with_jobs(replace(job, events=[]) for job in flows)
    yield "clean up", with_jobs(replace(job, state="cancelled") for job in flows)
    children = [job for job in evidence.jobs.values() if job.task == "child"]
    yield "child too many", with_jobs(replace(job, id=f"{job.id} twin") for job in children)
    ticks = [job for job in evidence.jobs.values() if job.task == "tick"]
    yield "cron", with_jobs(replace(job, id=f"{job.id} {n}") for job in ticks for n in range(99))
