"""A comparison as rows of text, the same in a terminal and on a page."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from markupsafe import Markup
from msgspec.structs import astuple

from sooner.support.text import count, duration
from sooner.traces.comparison import Comparison, Scenario
from sooner.traces.gate import LEAST_GAIN, MOST_COST, Gate
from sooner.traces.scores import GroupScore

_FIGURES = ["mean", "median", "p99", "longest wait"]


class Compared(NamedTuple):
    """A time beside its ratio to FIFO's."""

    time: str
    ratio: str

    def __str__(self) -> str:
        return f"{self.time} {self.ratio:>5}"

    def __html__(self) -> str:
        return Markup('{} <b class="ratio">{}</b>').format(self.time, self.ratio)


class Table(NamedTuple):
    title: str
    headers: list[str]
    rows: Sequence[Sequence[object]]
    left: int  # This many columns on the left are text, and the others are figures.
    legend: str


def tables(comparison: Comparison, by_key: bool = False) -> Iterator[Table]:
    several = len(comparison.scenarios) > 1
    yield _by_slots(comparison) if several else _by_group(comparison, by_key)
    if comparison.tenants > 1 and not several:
        yield _by_tenant(comparison.scenarios[0])
    rows = [
        [str(scenario.slots)] * several + [score.policy, *_verdict(score.gate)]
        for scenario in comparison.scenarios
        for score in scenario.policies
        if score.gate
    ]
    if rows:
        headers = ["slots"] * several + ["policy", "gate", "mean", "95% interval"]
        legend = (
            f"To pass, a policy cuts the mean latency by {LEAST_GAIN:.0%} or more, with its whole "
            f"interval below 0, and keeps p99 and the long jobs' longest wait within "
            f"{MOST_COST:g}x of fifo's."
        )
        yield Table("Against fifo", headers, rows, len(headers) - 2, legend)
    if comparison.replay:
        yield _against_simulator(comparison)


def _by_group(comparison: Comparison, by_key: bool) -> Table:
    (scenario,) = comparison.scenarios
    columns = [
        [("all", score.overall), *(score.by_key if by_key else score.by_length).items()]
        for score in scenario.policies
    ]
    rows: list[list[object]] = []
    for groups in zip(*columns, strict=True):
        name, first = groups[0]
        titles = iter([name, f"({duration(first.mean_run)})"][: 1 + by_key])
        for score, (_, group) in zip(scenario.policies, groups, strict=True):
            rows.append([next(titles, ""), score.policy, *_cells(group, scenario)])
    legend = _legend(scenario)
    if by_key:
        legend += " Under each name is its mean run time." * (len(columns) > 1)
    else:
        legend += (
            f" Short jobs run up to {duration(comparison.short_up_to)}, and long ones over "
            f"{duration(comparison.medium_up_to)}."
        )
    title = f"Latency on {count(scenario.slots, 'slot')}, at load {_load(scenario)}"
    return Table(title, ["jobs", "policy", *_FIGURES], rows, 2, legend)


def _by_tenant(scenario: Scenario) -> Table:
    scores, whole = scenario.policies, scenario.policies[0].overall
    rows = [["(each counted once)", "", "", *(duration(score.tenant_wait) for score in scores)]]
    for name, group in scores[0].by_tenant.items():
        share = group.jobs * group.mean_run / (whole.jobs * whole.mean_run or 1)
        waits = (duration(score.by_tenant[name].mean_wait) for score in scores)
        rows.append([name, f"{group.jobs:,}", f"{share:.0%}", *waits])
    headers = ["tenant", "jobs", "slot time", *(score.policy for score in scores)]
    legend = (
        "The first row is the mean over tenants. Below it are those that use the slots most. The "
        "gate does not weigh these: sharing is meant to make the busiest tenants wait longer."
    )
    return Table("Mean wait by tenant", headers, rows, 1, legend)


def _by_slots(comparison: Comparison) -> Table:
    rows = [
        [
            "" if index else f"{each.slots} ({_load(each)})",
            score.policy,
            *_cells(score.overall, each),
        ]
        for each in comparison.scenarios
        for index, score in enumerate(each.policies)
    ]
    legend = _legend(comparison.scenarios[0])
    return Table("Latency by slots", ["slots (load)", "policy", *_FIGURES], rows, 2, legend)


def _against_simulator(comparison: Comparison) -> Table:
    (scenario,) = comparison.scenarios
    rows, fifo = [], comparison.replay.get("fifo")
    for score in scenario.policies:
        replay = comparison.replay[score.policy]
        mean = replay.simulated_mean
        simulated: object = duration(mean)
        if scenario.compared and fifo and fifo.simulated_mean:
            simulated = Compared(duration(mean), _ratio(mean / fifo.simulated_mean))
        real = _cells(score.overall, scenario)[0]
        delays = map(duration, (replay.producer_lag, replay.pick_up))
        rows.append([score.policy, real, simulated, *delays, _ratio(replay.overrun)])
    headers = ["policy", "mean", "simulated mean", "producer lag", "pick-up", "run time"]
    legend = (
        "Every job ran once. Latency counts from the trace's arrival, so it includes the "
        "producer's mean lag. Pick-up is how long a slot stood free for each job, with work "
        "waiting. Run time is what the jobs took over what the trace says."
    )
    return Table("Against the simulator", headers, rows, 1, legend)


def _legend(scenario: Scenario) -> str:
    ratios = " Beside each time is its ratio to fifo's." if scenario.compared else ""
    return f"Latency is wait plus run.{ratios}"


def _load(scenario: Scenario) -> str:
    return "-" if scenario.load is None else f"{scenario.load:.2f}"


def _cells(group: GroupScore, scenario: Scenario) -> Sequence[str | Compared]:
    times = [duration(seconds) for seconds in astuple(group.seconds)]
    if not scenario.compared:
        return times
    ratios = map(_ratio, astuple(group.vs_fifo)) if group.vs_fifo else ["1.00x"] * len(_FIGURES)
    return list(map(Compared, times, ratios))


def _ratio(ratio: float | None) -> str:
    if ratio is None:
        return "-"
    return "<.01x" if ratio < 0.005 else f"{ratio:.{(ratio < 9.995) + (ratio < 99.95)}f}x"


def _verdict(gate: Gate) -> list[str]:
    verdict = "passes" if gate.passed else f"fails: {', '.join(gate.failures)}"
    return [verdict, f"{gate.change:+z.0%}", f"{gate.low:+z.0%} to {gate.high:+z.0%}"]
