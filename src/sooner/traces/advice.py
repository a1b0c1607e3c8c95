"""What a comparison means, in plain words."""

import math
from collections.abc import Iterator, Mapping

from sooner.scheduling.auto.recipe import Recipe
from sooner.scheduling.policies import LIVE_POLICIES
from sooner.support.text import count, duration
from sooner.traces.comparison import Comparison, Predictability, Scenario
from sooner.traces.gate import LEAST_GAIN
from sooner.traces.scores import Score

_MOST_RECIPES = 10
_FEW_JOBS = 500
_TELLING = 0.3  # Keys count as unpredictable if they explain less of the run times' variance.
_EASY_LOAD = 0.8
_ABSURD_LOAD = 30
_NOTABLE_LOAD = 0.1  # A replay that adds this much load is no longer true to its trace.


def introduce(comparison: Comparison) -> str:
    facts = f"{comparison.jobs:,} jobs of {comparison.keys:,} keys in {duration(comparison.span)}."
    return " ".join([f"Trace: {comparison.source}, {facts}", *comparison.notes])


def advise(comparison: Comparison) -> Iterator[str]:
    first, *others = comparison.scenarios
    yield from _on_slots(comparison.scenarios) if others else _on_policy(comparison, first)
    yield from _on_overload(comparison.scenarios[-1], comparison.jobs)
    # Rounded arrivals come in bursts, which make jobs wait for up to the unit of rounding.
    if comparison.tick > first.policies[0].mean_wait and not _hardly_waits(first.policies[0]):
        yield (
            f"Jobs arrive in bursts, {duration(comparison.tick)} or more apart. If that is only "
            "because their times were rounded, these waits and gains are overstated: use a trace "
            "with finer times."
        )
    if comparison.replay:
        yield from on_fidelity(comparison)
    if comparison.jobs < _FEW_JOBS:
        yield f"This rests on few jobs ({comparison.jobs}); a longer trace would be surer."


def on_fidelity(comparison: Comparison) -> Iterator[str]:
    """Warn if queue overhead or a busy machine made a replay's load higher than its trace's."""
    [scenario], replays = comparison.scenarios, comparison.replay.values()
    if load := scenario.load:
        idle = max(each.pick_up for each in replays) * comparison.jobs / scenario.slots
        real = load * max(each.overrun for each in replays) + idle / comparison.span
        if real - load >= _NOTABLE_LOAD:
            yield (
                f"Pick-up and slower runs took the load from {load:.2f} to {real:.2f}, so these "
                "waits are longer than the trace alone would give. A busy machine or a slow disk "
                "does that, the more so in a replay that is sped up."
            )


def on_recipes(recipes: Mapping[str, Recipe]) -> list[str]:
    """Describe, for the commonest tasks, how `size="auto"` predicts run time from arguments."""
    return [f"{key}: {recipe.sentence()}" for key, recipe in recipes.items()][:_MOST_RECIPES]


def on_auto(recipes: Mapping[str, Recipe], slots: int, before: float, after: float) -> list[str]:
    """Advise whether to use `size="auto"`, given the mean latency `before` and `after` using it."""
    telling = {key: recipe for key, recipe in recipes.items() if recipe.terms}
    if not telling:
        nothing = 'size="auto" finds nothing that foretells run time in the arguments of '
        return [f"{nothing}{_listed([*recipes])}."] if recipes else []
    change = after / before - 1 if before else 0.0
    verdict = "Use" if change <= -LEAST_GAIN else "There is little to gain from"
    return [
        f'{verdict} size="auto" on {_listed([*telling])}: under learned with '
        f"{count(slots, 'slot')}, it takes the mean latency from {duration(before)} to "
        f"{duration(after)} ({change:+z.0%}).",
        *on_recipes(telling),
    ]


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_RECIPES
    return ", ".join(names[:_MOST_RECIPES]) + f" and {more:,} more" * (more > 0)


def on_predictability(keys: Predictability) -> str:
    if keys.explained is None:
        return "Every job takes the same time, so there is nothing to predict."
    word = "very" if keys.explained >= 0.7 else "fairly" if keys.explained >= _TELLING else "not"
    return (
        f"The keys are {word} predictable: earlier jobs of the same key and size explain "
        f"{keys.explained:.0%} of the variation in run time, half of the guesses are within "
        f"{keys.typical_miss:.1f}x, and {keys.first_seen:.0%} of jobs are the first of their kind."
    )


def _on_overload(most: Scenario, jobs: int) -> Iterator[str]:
    if not most.load or most.load < 1 or most.slots >= jobs:
        return
    if (enough := math.ceil(most.load * most.slots / _EASY_LOAD)) > jobs:
        yield "The jobs arrive almost at once, as a batch, so their load says little."
    else:
        yield (
            f"More work arrives than {count(most.slots, 'slot')} can do, so the backlog grows "
            f"under any policy. It takes {count(enough, 'slot')} to bring the load to {_EASY_LOAD}."
        )
    if most.load >= _ABSURD_LOAD:
        yield "If that is far from the truth, check the units of the trace's times."


def _on_policy(comparison: Comparison, scenario: Scenario) -> Iterator[str]:
    if (fifo := scenario.score("fifo")) is None:
        return
    short_jobs = _on_short_jobs(fifo, scenario.score("learned"))
    if _hardly_waits(fifo):
        yield short_jobs or (
            f"FIFO is as good here: jobs hardly wait ({duration(fifo.mean_wait)} on average), so "
            "their order cannot matter much. Try fewer --slots, or --load 0.9, for a busier day."
        )
        return
    rivals = [(s, s.gate) for s in scenario.policies if s.gate and s.policy in LIVE_POLICIES]
    if not rivals:
        return
    # Prefer a policy that clearly beats FIFO, then "learned" (it limits waits), then the most gain.
    rivals.sort(key=lambda pair: (not pair[1].passed, pair[0].policy != "learned", pair[1].change))
    best, gate = rivals[0]
    if gate.passed:
        caveat = " Unlike learned, it puts no bound on any job's wait." * (best.policy != "learned")
        yield f"Use {best.policy}. {outcome(fifo, best)}{caveat}"
    elif gate.change <= -LEAST_GAIN:
        yield (
            f"{best.policy} helps, but does not pass the gate ({', '.join(gate.failures)}). "
            f"{outcome(fifo, best)}"
        )
    elif short_jobs:
        yield short_jobs
    elif scenario.score("learned") is None:
        yield f"{best.policy} gains little here. Add --policy learned to see the default."
    else:
        yield (
            f"FIFO is as good here: {best.policy} changes the mean latency by {gate.change:+z.0%}, "
            f"and the gate asks for {-LEAST_GAIN:.0%}."
        )
        yield from _on_hints(comparison, scenario)
    for other, its in rivals[1:]:
        if its.passed and 1 + its.change < 0.9 * (1 + gate.change):
            yield (
                f"{other.policy} cuts the mean further here ({its.change:+z.0%}), but puts no "
                "bound on any job's wait."
            )


def outcome(fifo: Score, score: Score) -> str:
    ours, base = score.overall.seconds, fifo.overall.seconds
    return (
        f"From fifo to {score.policy}, the mean latency goes from {duration(base.mean)} to "
        f"{duration(ours.mean)} ({ours.mean / base.mean - 1:+z.0%}), and the longest wait from "
        f"{duration(base.longest_wait)} to {duration(ours.longest_wait)}."
    )


def _on_short_jobs(fifo: Score, learned: Score | None) -> str | None:
    """Report if "learned" halves short jobs' latency, a gain that the overall mean can hide."""
    if learned is None:
        return None
    base, ours = _short_mean(fifo), _short_mean(learned)
    if ours >= base / 2:
        return None
    return (
        f"FIFO is as good here for the mean of all jobs, but not for the short ones: learned takes "
        f"their mean latency from {duration(base)} to {duration(ours)}. {outcome(fifo, learned)}"
    )


def _on_hints(comparison: Comparison, scenario: Scenario) -> Iterator[str]:
    """When the "learned" policy gains little, say whether better run-time estimates would help."""
    # "oracle" knows all run times, but starves low priorities: with several, it is no best case.
    oracle = scenario.score("oracle") if comparison.lanes == 1 else None
    if (explained := comparison.predictability.explained) is None:
        return
    if oracle and oracle.gate and oracle.gate.change > -LEAST_GAIN:
        yield "Even knowing every run time would gain little: only more slots will cut these waits."
    elif explained < _TELLING and not comparison.auto:
        yield (
            "The keys say little about run time. A size hint, labels that part slow calls from "
            'quick ones, or size="auto" would give the scheduler something to learn.'
        )


def _on_slots(scenarios: list[Scenario]) -> Iterator[str]:
    for policy in (score.policy for score in scenarios[0].policies):
        scores = {each.slots: score for each in scenarios if (score := each.score(policy))}
        most = max(scores)
        enough = next((slots for slots, score in scores.items() if _hardly_waits(score)), None)
        if enough is None:
            yield f"Under {policy}, jobs still queue with {count(most, 'slot')}."
            continue
        verdict = f"Under {policy}, jobs hardly wait with {count(enough, 'slot')}"
        if (best := _short_mean(scores[most])) < (short := _short_mean(scores[enough])) / 2:
            yield (
                f"{verdict} on average, but short ones do: their mean latency is "
                f"{duration(short)}, and {duration(best)} with {most:,}."
            )
        else:
            yield f"{verdict}; more would gain little."
    matches = [
        (more.slots - fewer.slots, fewer.slots, more.slots)
        for fewer in scenarios
        for more in scenarios
        if (learned := fewer.score("learned"))
        and learned.gate
        and learned.gate.change <= -LEAST_GAIN  # With less gain, fifo needs no more slots either.
        and (fifo := more.score("fifo"))
        and learned.overall.seconds.mean <= fifo.overall.seconds.mean
    ]
    saved, fewer_slots, more_slots = max(matches, default=(0, 0, 0))
    if saved > 0:
        yield (
            f"learned with {count(fewer_slots, 'slot')} has a mean latency no worse than fifo's "
            f"with {more_slots}. Compare their longest waits before you give up slots."
        )


def _short_mean(score: Score) -> float:
    return score.by_length["short"].seconds.mean


def _hardly_waits(score: Score) -> bool:
    """Whether waiting is at most LEAST_GAIN of the mean latency, so reordering gains little."""
    return score.mean_wait <= LEAST_GAIN * score.overall.seconds.mean
