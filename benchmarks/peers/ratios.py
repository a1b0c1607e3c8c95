"""Sooner's figures as ratios to the best peer's."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import median

from benchmarks.harness.console import figure
from benchmarks.peers.contenders import Contender
from benchmarks.peers.measures import TITLES

Samples = Mapping[tuple[str, str], Sequence[float]]  # by figure and contender, in order of time

HEADER = ("Measure", "Store", "Sooner", "Best peer", "Among", "Ratio", "Round by round")
_RATES = ("drain", "drain-async", "tenants", "enqueue", "aenqueue", "bulk")
# A peer counts with whichever style of task, or of call, it runs faster.
_ALSO = {"drain": "drain-async", "drain-async": "drain", "aenqueue": "enqueue"}


def rows(contenders: Sequence[Contender], samples: Samples) -> Iterator[tuple[str, ...]]:
    """Compare with the peers that sync to the same store, and with all if another is better."""
    peers = [each for each in contenders if not each.is_ours]
    for sooner in (each for each in contenders if each.is_ours):
        alike = [peer for peer in peers if peer.engine == sooner.engine and peer.synced]
        for name, title in TITLES.items():
            if name == "shop-late" or not (ours := samples.get((name, sooner.name))):
                continue
            bests = _best(samples, name, alike), _best(samples, name, peers)
            for best in filter(None, dict.fromkeys(bests)):
                theirs = samples[best]
                yield (
                    *(title, sooner.engine, figure(median(ours))),
                    f"{figure(median(theirs))} ({best[1]})",
                    "same store, synced" if best == bests[0] else "all",
                    *_ratio(ours, theirs),
                )


def _best(samples: Samples, name: str, peers: Sequence[Contender]) -> tuple[str, str] | None:
    keys = [(each, peer.name) for peer in peers for each in (name, _ALSO.get(name, name))]
    choose = max if name in _RATES else min
    return choose(filter(samples.get, keys), key=lambda key: median(samples[key]), default=None)


def _ratio(ours: Sequence[float], theirs: Sequence[float]) -> tuple[str, str]:
    """Give the ratio of the medians, and the range of the ratios of samples taken together."""
    if not median(theirs):
        return "", ""
    each = [one / other for one, other in zip(ours, theirs, strict=False) if other]
    spread = f"{figure(min(each))} to {figure(max(each))}" if len(each) > 1 else "one round"
    return figure(median(ours) / median(theirs)), spread
