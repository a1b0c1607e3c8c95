"""How a shared rate is divided between tenants and priorities, on live workers."""

import time
from typing import TypeVar

import numpy as np

from benchmarks.harness import metered
from benchmarks.harness.bench import Bench, Figures
from benchmarks.harness.metered import BURST, LARGE, RATE, SLOW_RATE, app, ask, ask_slowly, linger
from benchmarks.harness.solo import Solo

ONE_PROCESS = "--processes 1"

T = TypeVar("T")


def _trial(bench: Bench, jobs: int) -> Solo:
    return Solo(bench, jobs, module=metered, app="app")


def _cases(bench: Bench, cases: list[T]) -> list[T]:
    """Keep only the first case at a size that is too small to mean anything."""
    return cases if bench.size >= 0.1 else cases[:1]


def weights(bench: Bench) -> Figures:
    """Tokens of two busy tenants, whose jobs cost 50 and 1,500, on four workers."""
    seconds = max(0.3, 10 * bench.size)
    enough = 1.5 * RATE * seconds + 2 * BURST
    small, large = int(enough / 50), int(enough / 1500)
    costs = np.array([50] * small + [1500] * large)
    for pair in _cases(bench, [(1, 1), (3, 1), (1, 3)]):
        with _trial(bench, len(costs)) as trial:
            app.pause(queue="default")
            for tenant, weight in zip((50, 1500), pair, strict=True):
                app.set_weight(tenant, weight)
                numbers = np.flatnonzero(costs == tenant).tolist()
                ask.using(tenant=tenant).enqueue_many([(n, tenant) for n in numbers])
            trial.work(f"{ONE_PROCESS} --slots 4", bench.sized(4))
            app.resume(queue="default")
            begin = trial.wait_for_job(0) + seconds / 10  # by when the burst is spent
            time.sleep(max(0.0, begin + seconds - time.monotonic()) + seconds / 20)
            spent = costs * ((trial.stamps >= begin) & (trial.stamps < begin + seconds))
            name, part = "weights {} to {}".format(*pair), spent[:small].sum() / max(1, spent.sum())
            yield f"{name}: % of the tokens to the cheap jobs", 100 * part
            yield f"{name}: % of the rate used", 100 * spent.sum() / (RATE * seconds)


def urgent(bench: Bench) -> Figures:
    """Waits of jobs that cost 200, at 44% of a rate, beside a backlog of jobs that cost 6,400."""
    calls, gap = bench.sized(50), 200 / (0.44 * SLOW_RATE) * min(1, 100 * bench.size)
    cases = {
        "weight 10 beside 1": ({"tenant": "paying"}, {"tenant": "free"}, ""),
        "priority 10 beside -10": ({"priority": 10}, {"priority": -10}, ""),
        "the same, --lane-share 0": ({"priority": 10}, {"priority": -10}, "--lane-share 0"),
    }
    for name, (small, large, options) in _cases(bench, [*cases.items()]):
        with _trial(bench, calls + 20) as trial:
            app.set_weight("paying", 10)
            ask_slowly.using(**large).enqueue_many([(calls + n, LARGE) for n in range(20)])
            trial.work(f"{ONE_PROCESS} {options}", 1 if bench.size < 1 else 4)
            began, sent = trial.wait_for_job(calls), []
            for number in range(calls):
                time.sleep(gap)
                sent.append(time.monotonic())
                ask_slowly.using(**small).enqueue(number, 200)
            trial.wait_for_all(0, calls)
            waits = trial.stamps[:calls] - sent
            yield f"{name}: median wait, ms", 1000 * np.median(waits)
            yield f"{name}: longest wait, ms", 1000 * waits.max()
            if time.monotonic() - began > 2 * LARGE / SLOW_RATE:
                yield f"{name}: large jobs started", np.count_nonzero(trial.stamps[calls:])


def fill(bench: Bench) -> Figures:
    """Seconds to fill 2,000 slots from 6,000 long jobs: of 2,000 tenants, and of none."""
    slots = bench.sized(2000)
    for name, tenant in (("no tenants", lambda n: None), (f"{slots:,} tenants", lambda n: n // 3)):
        with _trial(bench, 3 * slots) as trial:
            app.pause(queue="default")
            with app.batch():
                for number in range(3 * slots):
                    linger.using(tenant=tenant(number)).enqueue(number)
            trial.work(f"{ONE_PROCESS} --slots {slots}")
            before, began = trial.cpu_seconds(), time.monotonic()
            app.resume(queue="default")
            trial.wait(lambda: np.count_nonzero(trial.stamps) >= slots)
            yield f"{name}, s", trial.stamps.max() - began
            yield f"{name}, CPU s", trial.cpu_seconds() - before


MEASURES = weights, urgent, fill
