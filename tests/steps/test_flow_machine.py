"""Random operations on flows, and what must hold of them. SOONER_EXAMPLES makes a longer run."""

import os
from dataclasses import dataclass, field
from functools import partial
from itertools import count

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from sooner.errors import JobError
from sooner.store import joins
from sooner.store.records import FINAL_STATES
from sooner.store.steps import ClaimLost, StepRecord
from tests.store.driver import HOUR, Driver, job

picks = st.integers(0, 99)
RETRYABLE = ("failed", "cancelled")


@dataclass(eq=False)
class Flow:
    id: str
    state: str = "ready"  # or running, suspended, or a final state
    claim: object = None
    cancelling: bool = False
    steps: dict = field(default_factory=dict)  # the results of those that have finished
    mailbox: list = field(default_factory=list)
    children: list = field(default_factory=list)
    waits: dict = field(default_factory=dict)  # of its latest run, by kind: the key
    joined: list = field(default_factory=list)  # those whose ends it has yet to hear of


def having(*states):
    return lambda self: [flow for flow in self.flows if flow.state in states]


running = having("running")


class Machine(RuleBasedStateMachine):
    def __init__(self, store):
        super().__init__()
        with store.db.transaction() as session:
            for table in ("job", "attempt", "dependency", "step", "message"):
                session.query(f"DELETE FROM sooner.{table}")
        self.store, self.jobs = store, Driver(store)
        self.numbers, self.flows, self.stale = count(), [], []
        for _ in range(2):
            self.jobs.add(self.new().id)

    def new(self):
        self.flows.append(Flow(f"j{next(self.numbers)}"))
        return self.flows[-1]

    def pick(self, pick, *states):
        flows = having(*states)(self) if states else self.flows
        return flows[pick % len(flows)]

    def record(self, flow, kind, **fields):
        key = flow.waits.get(kind) or f"{kind} {next(self.numbers)}"
        return StepRecord(key, "n", kind, flow.claim.attempt, 1.0, **fields)

    def end(self, flow, state):
        flow.state = state
        for other in self.flows:
            if flow in other.joined:
                other.joined.remove(flow)
                if other.state == "suspended" and not other.joined:
                    other.state = "ready"

    @precondition(having("ready"))
    @rule()
    def claim(self):
        claims = {claim.id: claim for claim in self.jobs.claim()}
        assert claims.keys() == {flow.id for flow in having("ready")(self)}
        for flow in having("ready")(self):
            flow.state, flow.claim, flow.waits = "running", claims[flow.id], {}
            stored = self.store.steps.load(flow.claim)
            assert {each.key: each.result for each in stored if each.finished_at} == flow.steps

    @precondition(running)
    @rule(pick=picks, children=st.integers(0, 2))
    def finish_a_step_twice(self, pick, children):
        flow = self.pick(pick, "running")
        records = [self.record(flow, "step", finished_at=2.0, result=str(pick))]
        flow.steps[records[0].key] = str(pick)
        if flow.cancelling or not children or len(self.flows) > 8:
            self.store.steps.save(flow.claim, records, first=True)
            self.store.steps.save(flow.claim, records, first=False)
            return
        new = [self.new() for _ in range(children)]
        flow.children += new
        for ids in ([each.id for each in new], ["twice"]):
            self.store.enqueue(
                [job(id) for id in ids],
                only_if=partial(self.store.steps.save_before_jobs, flow.claim, records),
                then=partial(joins.adopt, flow.claim.seq),
            )

    @precondition(lambda self: self.stale)
    @rule(pick=picks)
    def write_with_a_lost_claim(self, pick):
        claim, records = self.stale[pick % len(self.stale)], [StepRecord("x", "n", "step", 1, 1, 2)]
        with pytest.raises(ClaimLost):
            self.store.steps.save(claim, records, first=bool(pick % 2))
        with pytest.raises(ClaimLost):
            self.store.steps.poll(claim, records)

    @precondition(running)
    @rule(pick=picks, kind=st.sampled_from(["receive", "receive", "sleep", "join", "join"]))
    def wait(self, pick, kind):
        flow = self.pick(pick, "running")
        until = self.jobs.now() + HOUR if kind == "sleep" else None
        wait = self.store.steps.poll(flow.claim, [self.record(flow, kind, until=until)])
        flow.waits[kind] = wait.key
        if kind == "receive" and flow.mailbox:
            flow.steps[flow.waits.pop(kind)] = flow.mailbox.pop(0)
        assert wait.result == flow.steps.get(wait.key)
        if kind == "join":
            wanted = flow.children[pick % 2 :]
            flow.joined = [each for each in wanted if each.state not in FINAL_STATES]
            assert self.store.steps.watch(flow.claim, [c.id for c in wanted]) == flow.cancelling

    @rule(pick=picks)
    def send(self, pick):
        flow, value = self.pick(pick), str(next(self.numbers))
        if flow.state in FINAL_STATES:
            with pytest.raises(JobError):
                self.store.steps.send(flow.id, "n", value)
            return
        self.store.steps.send(flow.id, "n", value)
        if flow.state == "suspended" and "receive" in flow.waits:
            flow.state, flow.steps[flow.waits.pop("receive")] = "ready", value
        else:
            flow.mailbox.append(value)

    @precondition(running)
    @rule(pick=picks, ending=st.sampled_from(["succeeded", "failed", "yielded", "lost"]))
    def stop(self, pick, ending):
        flow = self.pick(pick, "running")
        ending = "suspended" if flow.waits and ending != "lost" else ending
        final = ending in FINAL_STATES
        assert self.jobs.end(flow.claim, ending, None if final else 0) == 1
        self.stale.append(flow.claim)
        if flow.cancelling or final:
            self.end(flow, "cancelled" if flow.cancelling else ending)
        else:
            over = ("receive" in flow.waits and flow.mailbox) or (
                "join" in flow.waits and not flow.joined
            )
            flow.state = "suspended" if ending == "suspended" and not over else "ready"

    @rule(pick=picks)
    def cancel(self, pick):
        flows = [self.pick(pick)]
        assert self.jobs.cancel(flows[0].id) == (flows[0].state not in FINAL_STATES)
        for flow in flows:
            flows += flow.joined
            if flow.state == "running":
                flow.cancelling = True
            elif flow.state not in FINAL_STATES:
                self.end(flow, "cancelled")

    @precondition(having(*RETRYABLE))
    @rule(pick=picks)
    def retry(self, pick):
        flows = [self.pick(pick, *RETRYABLE)]
        assert self.jobs.retry(flows[0].id) == 1
        for flow in flows:
            flow.state, flow.cancelling = "ready", False
            flows += [child for child in flow.children if child.state in RETRYABLE]

    @invariant()
    def the_store_agrees(self):
        def shown(flow):
            if flow.state != "suspended":
                return flow.state
            return "scheduled" if "sleep" in flow.waits else "blocked"

        assert self.jobs.states() == {flow.id: shown(flow) for flow in self.flows}
        joining = dict(self.jobs.query("SELECT id, joining FROM sooner.job"))
        assert joining == {flow.id: len(flow.joined) for flow in self.flows}


def test_flows_do_as_their_model_does(store):
    run_state_machine_as_test(
        lambda: Machine(store),
        settings=settings(
            max_examples=int(os.environ.get("SOONER_EXAMPLES", 12)),
            stateful_step_count=60,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
