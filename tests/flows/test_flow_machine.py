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

from sooner.core.records import FINAL_STATES
from sooner.errors import JobError
from sooner.store.flows import joins
from sooner.store.flows.entries import Entry
from sooner.store.flows.journal import Checkpoint, ClaimLost
from tests.store.driver import HOUR, Driver, job, these

picks = st.integers(0, 99)
RETRYABLE = ("failed", "cancelled")


@dataclass(eq=False)
class Flow:
    id: str
    state: str = "ready"  # or running, suspended, or a final state
    claim: object = None
    cancelling: bool = False
    has_begun: bool = False  # it has stored something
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
            for table in ("job", "attempt", "dependency", "journal", "message"):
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

    def entry(self, flow, kind, **fields):
        key = flow.waits.get(kind) or f"{kind} {next(self.numbers)}"
        return Entry(key, kind, "n", 1, flow.claim.attempt, 1.0, **fields)

    def save(self, flow, entry, received=()):
        """Each write is made twice, as if the reply to the first had been lost."""
        for _ in range(2):
            checkpoint = Checkpoint([entry], list(received), begins=not flow.has_begun)
            self.store.journals.save(flow.claim, checkpoint)
        flow.has_begun = True

    def family(self, flows):
        for flow in flows:
            yield flow
            yield from self.family(flow.children)

    def cancel_each(self, flows):
        for flow in flows:
            if flow.state in FINAL_STATES:
                continue
            if flow.state == "running" or flow.has_begun:
                flow.cancelling = True
                flow.state = "running" if flow.state == "running" else "ready"
            else:
                self.end(flow, "cancelled")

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
            assert flow.claim.is_flow == flow.has_begun
            assert flow.claim.cleans_up == flow.cancelling
            stored = self.store.journals.load(flow.claim.seq)
            assert {each.key: each.result for each in stored if each.finished} == flow.steps

    @precondition(running)
    @rule(pick=picks, children=st.integers(0, 2))
    def finish_a_step_twice(self, pick, children):
        flow = self.pick(pick, "running")
        entry = self.entry(flow, "step", finished_at=2.0, result=str(pick))
        flow.steps[entry.key] = str(pick)
        if not children or len(self.flows) > 8:
            self.save(flow, entry)
            return
        new = [self.new() for _ in range(children)]
        flow.children += new
        checkpoint, flow.has_begun = Checkpoint([entry], begins=not flow.has_begun), True
        save = self.store.journals.save_with_children
        for ids in ([each.id for each in new], ["twice"]):
            self.store.enqueue(
                [job(id) for id in ids],
                only_if=lambda session: save(flow.claim, checkpoint, session).is_new,
                then=partial(joins.adopt, flow.claim.seq),
            )

    @precondition(lambda self: self.stale)
    @rule(pick=picks, begins=st.booleans())
    def write_with_a_lost_claim(self, pick, begins):
        claim = self.stale[pick % len(self.stale)]
        entry = Entry("x", "step", "n", 1, 1, 1.0, finished_at=2.0, result="1")
        messages = self.store.journals.messages(claim.seq, {"n": pick % 2})
        with pytest.raises(ClaimLost):
            self.store.journals.save(claim, Checkpoint([entry], messages, begins=begins))

    @precondition(running)
    @rule(pick=picks, kind=st.sampled_from(["receive", "receive", "sleep", "join", "join"]))
    def wait(self, pick, kind):
        flow = self.pick(pick, "running")
        entry = self.entry(flow, kind, until=self.jobs.now() + HOUR if kind == "sleep" else None)
        self.save(flow, entry)
        flow.waits[kind] = entry.key
        if kind == "join":
            wanted = flow.children[pick % 2 :]
            flow.joined = [each for each in wanted if each.state not in FINAL_STATES]
            self.store.journals.watch(flow.claim, [[each.id for each in flow.joined]])

    @precondition(running)
    @rule(pick=picks, stores=st.booleans())
    def read_a_message(self, pick, stores):
        flow = self.pick(pick, "running")
        messages = self.store.journals.messages(flow.claim.seq, {"n": 2})
        assert [message.value for message in messages] == flow.mailbox[:2]
        if messages and stores:
            entry = self.entry(flow, "receive", finished_at=2.0, result=flow.mailbox.pop(0))
            self.save(flow, entry, messages[:1])
            flow.steps[entry.key] = entry.result
            flow.waits.pop("receive", None)

    @rule(pick=picks)
    def send(self, pick):
        flow, value = self.pick(pick), str(next(self.numbers))
        if flow.state in FINAL_STATES:
            with pytest.raises(JobError):
                self.store.journals.send(flow.id, "n", value)
            return
        self.store.journals.send(flow.id, "n", value)
        flow.mailbox.append(value)
        if flow.state == "suspended" and "receive" in flow.waits:
            flow.state = "ready"

    @precondition(running)
    @rule(pick=picks, ending=st.sampled_from(["succeeded", "failed", "yielded", "lost"]))
    def stop(self, pick, ending):
        flow = self.pick(pick, "running")
        ending = "suspended" if flow.waits and ending in ("succeeded", "yielded") else ending
        final = ending in FINAL_STATES
        assert self.jobs.end(flow.claim, ending, None if final else 0) == 1
        self.stale.append(flow.claim)
        if final or (flow.cancelling and not flow.has_begun):
            self.end(flow, "cancelled" if flow.cancelling else ending)
        else:
            has_mail = "receive" in flow.waits and flow.mailbox
            over = flow.cancelling or has_mail or ("join" in flow.waits and not flow.joined)
            flow.state = "suspended" if ending == "suspended" and not over else "ready"

    @rule(pick=picks)
    def cancel(self, pick):
        flow = self.pick(pick)
        assert self.jobs.cancel(flow.id) == (flow.state not in FINAL_STATES)
        self.cancel_each(self.family([flow]))

    @precondition(having(*RETRYABLE))
    @rule(pick=picks)
    def retry(self, pick):
        flows = [self.pick(pick, *RETRYABLE)]
        assert self.jobs.retry(flows[0].id) == 1
        for flow in flows:
            flow.state, flow.cancelling = "ready", False
            flows += [child for child in flow.children if child.state in RETRYABLE]

    @precondition(having(*RETRYABLE))
    @rule(pick=picks)
    def restart(self, pick):
        flow = self.pick(pick, *RETRYABLE)
        assert self.store.control.retry(these(flow.id), restart=True) == 1
        self.cancel_each(self.family(flow.children))
        vars(flow).update(vars(Flow(flow.id)))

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
