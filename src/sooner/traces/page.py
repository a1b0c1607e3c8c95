"""A comparison as a self-contained page with plots."""

from collections.abc import Callable

from markupsafe import Markup

from sooner.pages import plots, render
from sooner.pages.axes import SECONDS
from sooner.traces.advice import on_predictability
from sooner.traces.comparison import Comparison, Scenario
from sooner.traces.gate import WINDOWS
from sooner.traces.scores import Figures
from sooner.traces.tables import tables


def page(comparison: Comparison, by_key: bool = False) -> str:
    first, *others = comparison.scenarios
    return render(
        "traces/page.html",
        comparison=comparison,
        scenario=None if others else first,
        plots=_by_slots(comparison.scenarios) if others else _by_policy(first, comparison.span),
        tables=tables(comparison, by_key),
        predictability=on_predictability(comparison.predictability),
    )


def _by_policy(scenario: Scenario, span: float) -> list[Markup]:
    scores = scenario.policies

    def bars(title: str, lengths: list[str], figure: Callable[[Figures[float]], float]) -> Markup:
        series = {s.policy: [figure(s.by_length[name].seconds) for name in lengths] for s in scores}
        return plots.bars(title, [f"{name} jobs" for name in lengths], series)

    lengths = list(scores[0].by_length)
    middles = [span * (window + 0.5) / WINDOWS for window in range(WINDOWS)]
    over_time = {score.policy: score.over_time for score in scores}
    overall = {s.policy: [s.overall.seconds.mean, s.overall.seconds.median] for s in scores}
    return [
        plots.bars("Latency of all jobs", ["mean", "median"], overall),
        plots.lines("Mean latency over time", middles, over_time, SECONDS, x_title="arrival"),
        bars("Who gains: mean latency", lengths, lambda figures: figures.mean),
        bars("Who pays: longest wait", lengths, lambda figures: figures.longest_wait),
    ]


def _by_slots(scenarios: list[Scenario]) -> list[Markup]:
    def lines(title: str, figure: Callable[[Figures[float]], float]) -> Markup:
        series = {
            score.policy: [figure(each.policies[index].overall.seconds) for each in scenarios]
            for index, score in enumerate(scenarios[0].policies)
        }
        return plots.lines(title, [each.slots for each in scenarios], series, x_title="slots")

    return [
        lines("Mean latency", lambda figures: figures.mean),
        lines("Longest wait", lambda figures: figures.longest_wait),
    ]
