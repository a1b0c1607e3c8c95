"""The progress of simulated jobs that reach checkpoints, where they can give way."""

from collections.abc import Sequence

from sooner.errors import InvalidInput

MAX_STEPS = 20_000_000  # This bounds the steps of all jobs together, as each is an event.


class StepDurations:
    def __init__(self, durations: Sequence[float], lengths: Sequence[float]) -> None:
        """Job `row` can be paused after every `lengths[row]` seconds of its run; 0 means never."""
        pairs = zip(durations, lengths, strict=True)
        if sum(duration / length for duration, length in pairs if length) > MAX_STEPS:
            raise InvalidInput(
                f"the jobs have over {MAX_STEPS:,} steps in all: check the steps' unit, or take a "
                "shorter period"
            )
        self._lengths = lengths
        self.left = list(durations)  # The run time that each job has left after its present step.
        self.paused = [0.0] * len(durations)  # How long each job was paused to let others run.
        self.yielded_at: dict[int, float] = {}

    def begin(self, row: int, now: float) -> float:
        """Begin job `row`'s next step, and return the time at which the step ends."""
        self.paused[row] += now - self.yielded_at.pop(row, now)
        left, length = self.left[row], self._lengths[row]
        seconds = length if 0 < length < left - 1e-9 else left  # 1e-9 absorbs rounding errors.
        self.left[row] = left - seconds
        return now + seconds
