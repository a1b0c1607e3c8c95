"""The policies by name, and their settings."""

import math
from collections.abc import Callable

from msgspec import Struct

from sooner.errors import InvalidInput
from sooner.scheduling.baselines.fair import Fair
from sooner.scheduling.baselines.tiers import Predictor, Tiers, Weighted
from sooner.scheduling.estimator import Estimator
from sooner.scheduling.fifo import Fifo
from sooner.scheduling.lanes import Lanes, StaticLanes
from sooner.scheduling.learned import Learned

LIVE_POLICIES = ("learned", "fifo", "tiers", "weighted", "static", "fair")
POLICIES = (*LIVE_POLICIES, "oracle")
TIER_AGING = 5.0


class Settings(Struct, frozen=True):
    policy: str = "learned"
    lane_share: float = 0.1  # of slot time, for a priority behind higher ones; 0 gives it none
    weights: tuple[float, float, float] = (8.0, 3.0, 1.0)  # of the tiers of `weighted`
    aging: float | None = None  # seconds of waiting that move a job up one level; 0 for never

    def __post_init__(self) -> None:
        if self.policy not in POLICIES:
            raise InvalidInput(f"unknown policy {self.policy!r}: choose from {', '.join(POLICIES)}")
        if not 0 <= self.lane_share < 1:
            raise InvalidInput(f"lane share must be at least 0 and under 1, got {self.lane_share}")
        if len(self.weights) != 3 or not all(0 < weight < math.inf for weight in self.weights):
            raise InvalidInput(f"weights must be three positive numbers, got {self.weights}")
        if self.aging is not None and not 0 <= self.aging < math.inf:
            raise InvalidInput(f"aging must be a number of seconds, or 0 for off, got {self.aging}")

    @property
    def aging_seconds(self) -> float:
        """The value of `aging`, or else the policy's default."""
        default = TIER_AGING if self.policy in ("tiers", "weighted") else 0.0
        return default if self.aging is None else self.aging


def make_policy(settings: Settings, estimator: Estimator) -> Lanes:
    """Return a scheduler that orders the jobs of each priority level by `settings.policy`."""
    if settings.policy == "static":
        return StaticLanes(estimator, settings.aging_seconds)
    return Lanes(_within_lane(settings, estimator), estimator, settings.lane_share)


def _within_lane(settings: Settings, estimator: Estimator) -> Callable[[], Fifo]:
    aging = settings.aging_seconds or math.inf
    match settings.policy:
        case "learned":
            return lambda: Learned(estimator)
        case "fifo":
            return Fifo
        case "fair":
            return lambda: Fair(estimator)
        case "tiers":
            predictor = Predictor(estimator)
            return lambda: Tiers(predictor, aging)
        case "weighted":
            predictor = Predictor(estimator)
            return lambda: Weighted(predictor, aging, settings.weights)
    raise InvalidInput(
        f"policy {settings.policy!r} needs run times in advance, so it can only be simulated:"
        f" choose from {', '.join(LIVE_POLICIES)}"
    )
