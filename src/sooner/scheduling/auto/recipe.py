"""A recipe: the rule that turns a job's arguments into hints of run time, a label and a size.

The learner finds and stores a recipe for each task. Processes that enqueue jobs apply it.
"""

import math
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, Literal

from msgspec import Struct

from sooner.core.kinds import NO_SIZE, Kind
from sooner.scheduling.auto.arguments import Path, Reading
from sooner.support.caching import cached_property

# A label is one of LABELS hashes of a job's values, so a recipe makes at most LABELS * SIZE_BINS
# kinds. A label also names its recipe's generation, modulo GENERATIONS, as in "auto-1-03f".
LABELS = 1024
SIZE_BINS = 16
GENERATIONS = 8
RANGES = 3  # Each doubling of an amount is divided into this many ranges.

_LEARNED = re.compile(r"auto-[0-7]-[0-9a-f]{3}")


class Term(Struct, frozen=True, array_like=True):
    """One use of one argument: in the label, by its value or its range, or as a factor of size."""

    path: Path
    use: Literal["category", "range", "size"]
    is_length: bool = False

    def __str__(self) -> str:
        if not self.path:
            return "the size of the arguments"
        keys = (f"[{key}]" if isinstance(key, int) else f".{key}" for key in self.path)
        name = "".join(keys).lstrip(".")  # For example, `options.steps` or `box[0]`.
        return f"the length of {name}" if self.is_length else name


class Recipe(Struct, frozen=True, dict=True):
    """Says which arguments make a task's hints. It has their names, and none of their values.

    A recipe is stored as JSON, so a field may be added, with a default, but never renamed.
    """

    terms: tuple[Term, ...] = ()  # The best predictor comes first. With none, jobs get no hints.
    generation: int = 0  # This grows whenever the same arguments may give other hints.
    salt: int = 0
    shift: int = 0  # Sizes are divided by 2**shift before they are put in bins.
    explains: float = 0.0  # The fraction of the variance of log run time that the terms predict.
    jobs: int = 0  # How many finished jobs `explains` was measured on.

    @cached_property
    def prefix(self) -> str:
        """The prefix of job labels made by this version of the learned rule, such as "auto-1-"."""
        return f"auto-{self.generation % GENERATIONS}-"

    @cached_property
    def _sized(self) -> bool:
        return any(term.use == "size" for term in self.terms)

    def hinted(self, kind: Kind, read: Callable[[Path], Reading]) -> Kind:
        """Return `kind` with a label and size bin computed from job arguments (via `read`)."""
        parts, doublings = [], 0.0
        for term in self.terms:
            reading = read(term.path)
            if term.use == "category":
                parts.append(reading.category)
            elif term.use == "range":
                parts.append(math.floor(doublings_of(reading.amount) * RANGES) & 0xFFFF)
            else:
                doublings += doublings_of(reading.amount)
        return self._kind_of(kind, math.floor(doublings), *parts)

    @cached_property
    def _kind_of(self) -> Callable[..., Kind]:
        @lru_cache(maxsize=4096)  # Every enqueue calls this, and a cache hit beats rehashing.
        def kind_of(kind: Kind, doublings: int, *parts: int) -> Kind:
            size_bin = max(0, min(doublings - self.shift, SIZE_BINS - 1))
            return self.kind(kind, bucket(self.salt, parts) if parts else 0, size_bin)

        return kind_of

    def kind(self, kind: Kind, label: int, size_bin: int) -> Kind:
        """Return `kind` with this learned label and size bin. A user's own label is kept."""
        size_bin = size_bin if self._sized else NO_SIZE
        if kind.label and not is_learned(kind.label):
            return kind._replace(size_bin=size_bin)
        name = f"{self.prefix}{label:03x}" if self.terms else ""
        return kind._replace(label=name, size_bin=size_bin)

    def outdates(self, kind: Kind) -> bool:
        """Whether `kind` lacks the label or size bin this rule gives, or has another version's."""
        if is_learned(kind.label):
            return not kind.label.startswith(self.prefix)
        return kind.size_bin == NO_SIZE and (self._sized if kind.label else bool(self.terms))

    def sentence(self) -> str:
        if not self.jobs:
            return "Too few jobs have finished to tell what run time follows."
        if not self.terms:
            return f"Run time follows none of the arguments, judging by {self.jobs:,} recent jobs."
        size = " times ".join(str(term) for term in self.terms if term.use == "size")
        *first, last = dict.fromkeys(size if t.use == "size" else str(t) for t in self.terms)
        named = f"{', '.join(first)} and {last}" if first else last
        if self.explains < 0.01:
            return f"Hints come from {named}, but foretold little over {self.jobs:,} recent jobs."
        return (
            f"Run time follows {named}, which {'explain' if first else 'explains'} "
            f"{math.floor(self.explains * 100)}% of its variation over {self.jobs:,} recent jobs."
        )


def is_learned(label: str) -> bool:
    return _LEARNED.fullmatch(label) is not None


def label_name(label: str, prefix: str = "") -> str:
    """Name a label for a reader. A learned one is a hash, so its values cannot be shown."""
    if is_learned(label):
        return f"similar calls, group {int(label[-3:], 16) + 1}"
    return label and prefix + label


def size_of(kind: Kind) -> float | None:
    """Return the size bin's lower edge. Storing a job's exact size would reveal an argument."""
    return None if kind.size_bin == NO_SIZE else 2.0 ** (kind.size_bin - 1)


def doublings_of(amount: float) -> float:
    """Return the base-2 logarithm, or for 0 a number far below any other result."""
    return math.log2(amount) if amount else -5000.0


def bucket(salt: int, parts: Iterable[Any]) -> Any:
    """Hash whole numbers, or NumPy arrays of them, to an integer from 0 to `LABELS - 1`."""
    mixed: Any = salt
    for part in parts:
        mixed = (mixed ^ part) * 0x9E3779B97F4A7C15 & 0xFFFFFFFFFFFFFFFF
        mixed ^= mixed >> 32
    return (mixed >> 24) % LABELS
