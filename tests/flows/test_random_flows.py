"""Random flows, run straight through and cut off at each write. SOONER_EXAMPLES makes a longer run.

A seed fixes a program, but not how its steps race. So a failure shows what each run noted.
"""

import os
import random
import secrets
import threading
from collections import Counter
from contextlib import ExitStack
from unittest.mock import patch

import pytest
from msgspec.structs import replace

from sooner.core.records import FINAL_STATES, Selection
from sooner.testing import run_jobs
from tests.flows.programs import NAMES, History, Program, Run, generate, named_error, received

EXAMPLES = int(os.environ.get("SOONER_EXAMPLES", 14))
WAYS = ("straight through", "cut at each write", "cut at random", "resumed at each step")


class Bench:
    """Runs one program at a time, and stands between it and the store to cut its runs off."""

    def __init__(self, app):
        self.app, self.counts, bench = app, Counter(), self
        self.lock = threading.RLock()

        class Observed(Run):
            def send(self, name):
                bench.send(self.job.id, name)

            def cancel(self):
                super().cancel()
                if bench.rng.random() < 0.7:  # as its worker would tell it, sooner or later
                    self.job.cancelled = True
                    self.job.host.cancel(self.job)

        @app.task(name="child")
        def child(flow: str, path: str) -> str:
            self.children.append(path)
            return secrets.token_hex(5)

        @app.task(name="flow", retries=0)
        def flow(program: Program) -> str:
            return Observed(app, program, child, self.notes.append).main()

        @app.task(name="aflow", retries=0)
        async def aflow(program: Program) -> str:
            return await Observed(app, program, child, self.notes.append).amain()

        self.tasks = flow, aflow

    def send(self, id_, name):
        with self.lock:
            self.app.job(id_).send(name, value := f"message {secrets.token_hex(5)}")
            self.sent.append(value)

    def run(self, program, way, seed):
        """Return the name of the error that stopped the flow, if any, and what was wrong."""
        self.program, self.way, self.rng = program, way, random.Random(seed)
        self.notes, self.sent, self.children = [], [], []
        self.cut, self.endings, self.is_cut_due = set(), set(), False
        self.job = job = self.tasks[program.is_async].enqueue(program)
        self.seq = self.query("SELECT seq FROM sooner.job WHERE id = :id", id=job.id)[0]
        for name in self.rng.choices(NAMES, k=self.rng.randrange(3)):
            self.send(job.id, name)
        store = self.app.store
        with ExitStack() as stack:
            for name in ("save", "save_with_children"):
                write = self.cutting(getattr(store.journals, name))
                stack.enter_context(patch.object(store.journals, name, write))
            stack.enter_context(
                patch.object(store.claims, "settle", self.ending(store.claims.settle))
            )
            run_jobs(self.app, fast_forward=True, resume_every_step=way == "resumed at each step")
        job.refresh()
        history = History(list(self.notes))
        self.counts.update(flows=1, runs=len(history.runs), cuts=len(self.cut))
        error = named_error(job.error)
        faults = list(self.faults(history, error))
        store.control.cancel(Selection(states=("ready", "blocked", "scheduled")))
        return error, faults

    def query(self, sql, **parameters):
        with self.app.store.db.session() as session:
            return session.column(sql, **parameters)

    def should_cut(self):
        if self.way == "cut at each write":
            return self.is_cut_due
        return self.way == "cut at random" and self.rng.random() < 0.25

    def cutting(self, write):
        """A run that is cut off has lost its claim, so the store refuses all its writes."""

        def cut_or_write(claim, checkpoint, *rest):
            if claim.token in self.cut or claim.seq != self.seq or self.should_cut():
                self.cut.add(claim.token)
                return write(replace(claim, token=-1), checkpoint, *rest)
            result = write(claim, checkpoint, *rest)
            ended = [entry for entry in checkpoint.entries if entry.finished]
            news = {entry.key for entry in ended} | {event.number for event in checkpoint.events}
            self.is_cut_due |= not news <= self.endings  # only after progress, or it would not end
            self.endings |= news
            texts = " ".join(f"{entry.result} {entry.error}" for entry in ended)
            for note in [n for n in self.notes if n.what == "ran" and n.value in texts]:
                self.notes.append(replace(note, what="stored"))
            return result

        return cut_or_write

    def ending(self, settle):
        def cut_or_settle(outcomes, *rest, **options):
            if not (own := [outcome for outcome in outcomes if outcome.seq == self.seq]):
                return settle(outcomes, *rest, **options)
            [outcome] = own
            if outcome.token in self.cut or self.should_cut():
                self.cut.add(outcome.token)
                outcome = replace(outcome, ending="lost", result=None, error=None, retry_in=0.0)
            self.is_cut_due = False
            settled = settle([outcome], *rest, **options)
            if outcome.ending in ("lost", "suspended", "yielded"):
                self.meanwhile()
            return settled

        return cut_or_settle

    def meanwhile(self):
        """Do what a caller might between two runs."""
        if self.job.refresh().state == "cancelled":
            return
        if self.rng.random() < 0.15:
            self.send(self.job.id, self.rng.choice(NAMES))
        has_begun = any(note.what == "got" for note in self.notes)
        if self.program.is_cancelled and has_begun and self.rng.random() < 0.15:
            self.job.cancel()

    def faults(self, history, error):
        job, last = self.job, history.last
        yield from history.disagreements()
        yield from history.repeated_steps()
        yield from history.repeated_messages()
        has_ended = job.state in FINAL_STATES
        events = [event.value for event in job.stream(timeout=0)] if has_ended else []
        for what, values in (("event", events), ("child", self.children)):
            yield from (f"{what} {each} came twice" for each, n in Counter(values).items() if n > 1)
        if error and self.program.has_io:
            return
        if job.state != ("cancelled" if self.program.is_cancelled else "succeeded"):
            yield f"it ended as {job.state}: {job.error} {job.error and job.error.traceback}"
            return
        if self.program.is_cancelled and not any(note.path == "cleaned" for note in last):
            yield f"it did not clean up: {job.error} {job.error.traceback}"
        if (emitted := {note.path for note in last if note.what == "emitted"}) != set(events):
            yield f"it emitted {sorted(emitted)}, and readers got {events}"
        left = self.query("SELECT value FROM sooner.message WHERE job = :seq", seq=self.seq)
        if sorted(received(last) + [value.strip('"') for value in left]) != sorted(self.sent):
            yield f"of {self.sent}, it received {received(last)} and left {left}"

    def story(self):
        shown = (n for n in self.notes if n.what != "began")
        return "\n".join(f"{n.attempt} {n.what} {n.path} {n.value}" for n in shown)


@pytest.mark.timeout(180 + 5 * EXAMPLES)
def test_a_flow_sees_the_same_however_often_it_is_cut_off(app, url):
    bench, errors = Bench(app), Counter()
    for number in range(EXAMPLES):
        program = generate(seed := f"{'postgres' if '://' in url else 'sqlite'} {number}")
        for way in WAYS:
            error, faults = bench.run(program, way, seed)
            assert not faults, f"{seed}, {way}: {faults[0]}\n{program}\n{bench.story()}"
            errors[error] += 1
    print(dict(bench.counts), dict(errors))
    assert bench.counts["cuts"] > 5 * EXAMPLES
    assert errors.total() - errors[None] <= 2 + errors.total() // 50
