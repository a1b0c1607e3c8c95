"""What Sooner aims for, and how a run's figures compare."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from benchmarks.harness.console import figure
from benchmarks.peers.contenders import CONTENDERS, Contender
from benchmarks.peers.measures import TITLES

Medians = Mapping[tuple[str, str], float]  # by figure and contender

HEADER = ("Measure", "Store", "Sooner", "Best peer", "Ratio", "Target", "Met")
_RATES = ("drain", "drain-async", "enqueue", "aenqueue", "bulk")
_DRAINS = ("drain", "drain-async")


@dataclass(frozen=True)
class Target:
    figure: str
    engine: str
    bound: float  # on the ratio to the best rival, or with no rivals on the figure itself
    rivals: Callable[[Contender], bool] | None = None
    against: tuple[str, ...] = ()  # the rivals' figures, if not the same one

    def row(self, medians: Medians) -> tuple[str, ...] | None:
        if (ours := medians.get((self.figure, f"sooner-{self.engine}"))) is None:
            return None
        start, is_rate = (TITLES[self.figure], self.engine, figure(ours)), self.figure in _RATES
        if self.rivals is None:
            return *start, "", "", f"under {self.bound:g}", _verdict(ours < self.bound)
        aim = f"{'at least' if is_rate else 'at most'} {self.bound:g}x"
        theirs = [
            (medians[name, peer.name], peer.name)
            for peer in CONTENDERS
            for name in self.against or [self.figure]
            if peer.library != "sooner" and self.rivals(peer) and (name, peer.name) in medians
        ]
        if not theirs:
            return *start, "not measured", "", aim, ""
        best, name = max(theirs) if is_rate else min(theirs)
        ratio = ours / best
        met = ratio >= self.bound if is_rate else ratio <= self.bound
        return *start, f"{figure(best)} ({name})", f"{ratio:.2f}x", aim, _verdict(met)


def _verdict(met: bool) -> str:
    return "yes" if met else "NO"


def _on(*engines: str, synced: bool = False) -> Callable[[Contender], bool]:
    return lambda peer: peer.engine in engines and peer.synced >= synced


def _targets(engine: str) -> Iterator[Target]:
    embedded = engine == "sqlite"
    for name in _DRAINS:
        # A peer counts with whichever style of task it runs faster.
        rivals = _on("sqlite", "redis") if embedded else _on(engine)
        yield Target(name, engine, 3 if embedded else 2, rivals, _DRAINS)
    yield Target("bulk", engine, 2, _on(engine))
    yield Target("enqueue", engine, 1, _on(engine, synced=True))
    yield Target("aenqueue", engine, 2, _on(engine, synced=True), ("enqueue",))
    for name in ("pick-up", "idle"):
        yield Target(name, engine, 0.5 if embedded else 1, _on(engine))
    yield Target("idle-cpu", engine, 1)
    yield Target("shop", engine, 0.4, lambda peer: True)
    yield Target("import", engine, 0.5, lambda peer: peer.library == "celery")
    yield Target("memory", engine, 100)


def rows(medians: Medians) -> list[tuple[str, ...]]:
    targets = [*_targets("sqlite"), *_targets("postgres")]
    return [row for target in targets if (row := target.row(medians))]
