"""A comparison as rows of text, the same in a terminal and on a page."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from markupsafe import Markup
from msgspec.structs import astuple

from sooner.support.text import count, duration
from sooner.traces.comparison import Comparison, Scenario
from sooner.traces.gate import LEAST_GAIN, MOST_COST
from sooner.traces.scores import GroupScore

_FIGURES = ["mean", "median", "p99", "longest wait"]


class Compared(NamedTuple):
    """A time beside its ratio to FIFO's."""

    seconds: float
    ratio: float | None

    def __str__(self) -> str:
        return f"{duration(self.seconds)} {_ratio(self.ratio):>5}"

    def __html__(self) -> str:
        cell = Markup('{} <b class="ratio">{}</b>')
        return cell.format(duration(self.seconds), _ratio(self.ratio))


class Table(NamedTuple):
    title: str
    headers: list[str]
    rows: Sequence[Sequence[object]]
    left: int  # This many columns on the left are text, and the others are figures.
    legend: str


def tables(comparison: Comparison, by_key: bool = False) -> Iterator[Table]:
    first, *others = scenarios = comparison.scenarios
    compared = any(score.gate for score in first.policies)
    legend = "Latency is wait plus run." + " Beside each time is its ratio to fifo's." * compared
    rows: list[list[object]] = []

    def add_rows(titles: list[str], groups: list[GroupScore]) -> None:
        labels = iter(titles)
        for score, group in zip(first.policies, groups, strict=True):
            rows.append([next(labels, ""), score.policy, *_cells(group, compared)])

    if others:
        for each in scenarios:
            add_rows([f"{each.slots} ({_load(each)})"], [score.overall for score in each.policies])
        yield Table("Latency by slots", ["slots (load)", "policy", *_FIGURES], rows, 2, legend)
    else:
        columns = [
            [("all", score.overall), *(score.by_key if by_key else score.by_length).items()]
            for score in first.policies
        ]
        for same in zip(*columns, strict=True):
            name, group = same[0]
            add_rows([name, f"({duration(group.mean_run)})" * by_key], [each for _, each in same])
        if by_key:
            legend += " Under each name is its mean run time." * (len(columns) > 1)
        else:
            short, medium = map(duration, (comparison.short_up_to, comparison.medium_up_to))
            legend += f" Short jobs run up to {short}, and long ones over {medium}."
        title = f"Latency on {count(first.slots, 'slot')}, at load {_load(first)}"
        yield Table(title, ["jobs", "policy", *_FIGURES], rows, 2, legend)
        if comparison.tenants > 1:
            yield _by_tenant(first)
    if compared:
        yield _against_fifo(scenarios)
    if comparison.replay:
        yield _against_simulator(comparison, compared)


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


def _against_fifo(scenarios: list[Scenario]) -> Table:
    rows, several = [], len(scenarios) > 1
    for scenario in scenarios:
        for policy, gate in ((s.policy, s.gate) for s in scenario.policies if s.gate):
            verdict = "passes" if gate.passed else f"fails: {', '.join(gate.failures)}"
            figures = [f"{gate.change:+z.0%}", f"{gate.low:+z.0%} to {gate.high:+z.0%}"]
            rows.append([scenario.slots] * several + [policy, verdict, *figures])
    headers = ["slots"] * several + ["policy", "gate", "mean", "95% interval"]
    legend = (
        f"To pass, a policy cuts the mean latency by {LEAST_GAIN:.0%} or more, with its whole "
        f"interval below 0, and keeps p99 and the long jobs' longest wait within "
        f"{MOST_COST:g}x of fifo's."
    )
    return Table("Against fifo", headers, rows, len(headers) - 2, legend)


def _against_simulator(comparison: Comparison, compared: bool) -> Table:
    rows, base = [], comparison.replay["fifo"].simulated_mean if compared else 0
    for score in comparison.scenarios[0].policies:
        lag, pick_up, overrun, mean = astuple(comparison.replay[score.policy])
        real, simulated = _cells(score.overall, compared)[0], duration(mean)
        means = real, Compared(mean, mean / base) if base else simulated
        rows.append([score.policy, *means, duration(lag), duration(pick_up), _ratio(overrun)])
    headers = ["policy", "mean", "simulated mean", "producer lag", "pick-up", "run time"]
    legend = (
        "Every job ran once. Latency counts from the trace's arrival, so it includes the "
        "producer's mean lag. Pick-up is how long a slot stood free for each job, with work "
        "waiting. Run time is what the jobs took over what the trace says."
    )
    return Table("Against the simulator", headers, rows, 1, legend)


def _load(scenario: Scenario) -> str:
    return "-" if scenario.load is None else f"{scenario.load:.2f}"


def _cells(group: GroupScore, compared: bool) -> list[object]:
    times = astuple(group.seconds)
    ratios = astuple(group.vs_fifo) if group.vs_fifo else [1.0] * len(times)
    return [*(map(Compared, times, ratios) if compared else map(duration, times))]


def _ratio(ratio: float | None) -> str:
    if ratio is None:
        return "-"
    return "<.01x" if ratio < 0.005 else f"{ratio:.{(ratio < 9.995) + (ratio < 99.95)}f}x"
