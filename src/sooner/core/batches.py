"""Several jobs in one call of their task, and what each job makes of how that call ended.

A call that fails does not show whether a job is to blame or the service is down. So its jobs go
back in line with no retry spent, and single jobs are called as probes. Once a probe succeeds, the
rest are halved until a job fails alone. If the probes all fail, every job spends a retry. A job
with none left is called alone instead, since the probes may only have hit bad items.

The state of that search is in the jobs' rows. So it outlasts a crash, and each of its calls pays
its limits as any other call does.
"""

from msgspec.structs import replace

from sooner.core.attempts import Batch, Claim, Failure, Outcome, Split, unstarted

PROBES = 2  # if this many fail, the service counts as down
WITHHELD = "its text may quote another tenant's item, so it is only in the worker's log"


def job_outcomes(batch: Batch, call: Outcome) -> list[Outcome]:
    """Return an outcome for each job that was claimed for a call."""
    own = {outcome.seq: outcome for outcome in call.jobs or ()}
    called = [claim for _, claim in batch.called if claim.seq not in own]
    waiting = [claim for _, claim in batch.waiting]
    failed = call.ending in ("failed", "timeout", "crashed") and not call.for_all
    probed = waiting and call.ending == "succeeded"
    search = _search(batch, call, called, waiting) if failed or probed else {}

    outcomes = [replace(outcome, split=Split()) for outcome in own.values()]
    error = Failure.from_json(call.error)
    brief = error.brief() if error else None
    for claim in called:
        outcomes.append(each := replace(call, seq=claim.seq, token=claim.token, jobs=None))
        each.split = search.get(claim.seq)
        # A crash in a shared process stays a crash: it spends nothing, and gets the job isolated.
        if each.split and each.split.group and (call.ending != "crashed" or call.policy):
            each.ending, each.retry_in, each.policy, each.error = "split", 0.0, None, brief
    # Each job is accounted an equal part of the slot's time.
    others = 1 - 1 / len(batch.called)
    for outcome in outcomes:
        outcome.paused = others * (outcome.finished_at - outcome.started_at) or None
        outcome.cpu = call.cpu and call.cpu / len(batch.called)
        outcome.hogged = call.hogged and call.hogged / len(batch.called)
    for claim in waiting:
        split = search.get(claim.seq)
        each = unstarted(*claim.key)
        if split == Split() or call.for_all:
            each = replace(call, seq=claim.seq, token=claim.token, jobs=None, cpu=None, hogged=None)
            each.started_at = each.finished_at
        outcomes.append(replace(each, split=split))
    _retry_together(batch, outcomes)
    tenants = {kind.tenant for kind, _ in batch.called}
    if error and (outsiders := {c.seq for kind, c in batch.claimed if tenants != {kind.tenant}}):
        # Sooner words a timeout, a crash and a result of the wrong length, and quotes no item.
        ours = call.ending != "failed" or error.type == "InvalidResult"
        text = Failure(error.type, error.message if ours else WITHHELD).to_json()
        for outcome in outcomes:
            if outcome.error and outcome.seq in outsiders and outcome.seq not in own:
                outcome.error = text
    return outcomes


def _search(
    batch: Batch, call: Outcome, called: list[Claim], waiting: list[Claim]
) -> dict[int, Split]:
    """Say, by `seq`, how each job is called next. One that is left out ends as the call did."""
    probe, jobs = batch.split.probe, called + waiting
    if not (waiting or len(called) > 1):
        return dict.fromkeys((job.seq for job in jobs), Split()) if probe else {}
    # An error that is not worth a retry is an answer too, so it shows that the service is up.
    if call.retry_in is None or (batch.split.group and not probe):
        tried = max(0, probe - 1)
        rest = sorted((waiting[tried:] if probe else called), key=lambda job: job.seq)
        halves = rest[: len(rest) // 2], rest[len(rest) // 2 :]
        groups = [*halves, *([job] for job in waiting[:tried])]
        return {job.seq: Split(group[0].seq) for group in groups for job in group}
    if probe < PROBES:
        split = Split(min(job.seq for job in jobs), probe + 1)
        return {job.seq: split for job in jobs}
    search = {job.seq: Split() for job in jobs}
    for job in waiting:
        spent = job.crashes if call.ending == "crashed" else job.failures
        if call.policy and spent >= call.policy.retries:
            search[job.seq] = Split(job.seq)
    return search


def _retry_together(batch: Batch, outcomes: list[Outcome]) -> None:
    """Draw one backoff for jobs that have failed equally often. Jitter would scatter the batch."""
    failures = {claim.seq: claim.failures for _, claim in batch.claimed}
    delays: dict[int, float | None] = {}
    for outcome in outcomes:
        if (policy := outcome.policy) and policy.backoff and policy.delay is None:
            spent = failures[outcome.seq]
            outcome.policy = replace(policy, delay=delays.setdefault(spent, policy.retry_in(spent)))
